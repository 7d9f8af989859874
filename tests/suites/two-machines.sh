# shellcheck shell=bash
# Two machines on a cable, as the network namespaces "windows" and "linux". For the Wine suites
# to source after common.sh, with TARGET set, in a mount namespace of their own.

readonly WINDOWS_HOST=1 LINUX_HOST=2 HANG_SECONDS=120

tool() { ip netns exec windows tests/tools/windows-target "$@"; }

# Each of these is the command: its build, and where it runs.
exe() {
	timeout $HANG_SECONDS ip netns exec windows tests/tools/windows-target \
		run "$TARGET/x86_64-pc-windows-msvc/debug/winverbs.exe" "$@"
}
linux_beside() { timeout $HANG_SECONDS ip netns exec windows "$TARGET/release/winverbs" "$@"; }
linux_afar() { timeout $HANG_SECONDS ip netns exec linux "$TARGET/release/winverbs" "$@"; }

# kill_listener ADDRESS: kills the Windows program that listens there, so that Wine closes its sockets.
kill_listener() {
	local id
	id=$(exe --json status | jq -e --arg at "$1" '.processes[] | select(.listeners[].address == $at) | .id')
	tool run "$TARGET/x86_64-pc-windows-msvc/debug/scenario-peer.exe" kill "$id"
}

make_machine() {
	ip -n "$1" -batch - <<-END
		address add 198.51.100.$2/24 dev cable
		address add 2001:db8::$2/64 dev cable nodad
		link set lo up
		link set cable up
	END
}

# refuses WORDS ARGUMENTS...
refuses() {
	local said
	! said=$(exe "${@:2}" 2>&1) || fail "'${*:2}' should have failed: $said"
	[[ $said == *"$1"* ]] || fail "'${*:2}' should have said \"$1\", not: $said"
	echo "  $said"
}

# transfer SENDER RECEIVER ADDRESS
transfer() {
	local receiver listening log
	exec {log}< <("$2" --json recv --listen "$3:0" "$work/copy")
	receiver=$!
	read -r -u "$log" listening || fail "$2 has not started"
	"$1" --json send "$work/file" "$(jq -er .address <<<"$listening")" >"$work/sent" ||
		fail "$1 to $2 at $3: $listening $(<"$work/sent")"
	wait $receiver || fail "$2 at $3: $(cat <&"$log")"
	exec {log}<&-
	cmp "$work/file" "$work/copy"
	rm "$work/copy"
	echo "  $1 to $2 at $3: $(tail -n 1 "$work/sent" | jq -r '"\(.bytes) bytes in \(.seconds) s"')"
}

clean_up() {
	tool stop
	{ ip netns pids windows && ip netns pids linux; } | xargs -r kill -KILL || true
	rm -rf "$work"
}

mkdir -p /run/netns
mount -t tmpfs namespaces /run/netns
ip netns add windows
ip netns add linux
work=$(mktemp -d)
trap clean_up EXIT
ip link add cable netns windows type veth peer name cable netns linux
make_machine windows $WINDOWS_HOST
make_machine linux $LINUX_HOST
