# shellcheck shell=bash
# Builds winverbs.sys on the test double, and installs it under Wine. For suites to source.
# shellcheck source=tests/suites/common.sh
. tests/suites/common.sh

# A prefix of its own, so that no other Windows test finds a driver there.
cache=${WINDOWS_TARGET_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/windows-target}
export WINDOWS_TARGET_PREFIX=${WINVERBS_DRIVER_PREFIX:-$cache/driver-prefix}
readonly windows=$PWD/tests/tools/windows-target
readonly TARGET=${CARGO_TARGET_DIR:-$PWD/target}
readonly built=$TARGET/x86_64-pc-windows-msvc/debug
readonly IMAGE=$TARGET/sys/x86_64-pc-windows-msvc/release/winverbs_sys_image.dll
readonly drive=$WINDOWS_TARGET_PREFIX/drive_c
readonly double_log=$drive/wdfdouble.log

# two-machines.sh replaces this with one that runs in a namespace.
tool() { "$windows" "$@"; }

build_image() {
	"$windows" cargo build --locked -p winverbs-wine-kernel
	# Only the C library's memory functions come from Wine's kernel; all else is the double's.
	local flag flags=()
	for flag in /DRIVER /SUBSYSTEM:NATIVE /ENTRY:FxDriverEntry "$built/wdfdouble.dll.lib" ntoskrnl.lib; do
		flags+=(-C "link-arg=$flag")
	done
	"$windows" cargo rustc --locked --release --manifest-path tests/kmdf/sys/Cargo.toml \
		--target-dir "$TARGET/sys" -- --emit asm "${flags[@]}"
}

build_driver() {
	build_image
	tests/tools/stack-depth "$TARGET/sys/x86_64-pc-windows-msvc/release/deps/winverbs_sys_image.s"
}

# Waits for the double to log a line that starts so.
await_double() {
	local try
	for ((try = 0; try < 600; try++)); do
		! grep -qs "^$1" "$double_log" || return 0
		sleep 0.1
	done
	cat "$double_log" "$WINDOWS_TARGET_PREFIX/wine.log" >&2 || true
	fail "the driver has not $1"
}

# Takes the prefix for this shell, with no device in it.
claim_prefix() {
	"$windows" setup
	exec {claim}>"$WINDOWS_TARGET_PREFIX/claim"
	flock "$claim"
	reset_prefix
}

reset_prefix() {
	tool stop
	# The registry as it was before any device, whatever became of the last run.
	[[ -f $WINDOWS_TARGET_PREFIX/clean.reg ]] || cp "$WINDOWS_TARGET_PREFIX"/{system,clean}.reg
	cp "$WINDOWS_TARGET_PREFIX"/{clean,system}.reg
	rm -f "$double_log" "$WINDOWS_TARGET_PREFIX/wine.log"
	export WINDOWS_TARGET_LINGER=600
	tool run cmd /c exit {claim}>&-
}

# install_driver [IMAGE]
# shellcheck disable=SC2120
install_driver() {
	mkdir -p "$drive/winverbs"
	cp "$built/wdfdouble.dll" "$drive/windows/system32/"
	cp "${1:-$IMAGE}" "$drive/winverbs/winverbs.sys"
	# What stampinf does. Wine also cannot read the oldest build that the INF names.
	# shellcheck disable=SC2016
	sed 's/\$ARCH\$[.0-9]*/amd64/; s/\$KMDFVERSION\$/1.33/' inf/winverbs.inx >"$drive/winverbs/winverbs.inf"
	tool run "$built/device-setup.exe" install 'C:\winverbs\winverbs.inf'
	await_double started
}

# Unloads the driver, and fails if it has broken a rule of the double or left anything behind.
remove_driver() {
	tool run "$built/device-setup.exe" remove
	await_double unloaded
	! grep '^violation' "$double_log" >&2 || fail "the driver broke the test double's rules"
}
