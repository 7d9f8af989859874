# shellcheck shell=bash
# What the scripts of this folder share.
set -euo pipefail
shopt -s inherit_errexit

top=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
# shellcheck disable=SC2034
readonly top OLDEST_GLIBC=2.28

fail() {
	echo "${0##*/}: $*" >&2
	exit 1
}

usage() {
	sed -n '2,/^[^#]/{/^# shellcheck/d;s/^# \?//p}' "$0" >&2
	exit 2
}

# Prints the oldest glibc on which the command and the libraries of an unpacked archive run.
glibc_needed() {
	readelf --version-info --wide "$1/bin/winverbs" "$1"/lib/winverbs/*.so* |
		sed -n 's/.* Name: GLIBC_\([0-9.]*\) .* Version: .*/\1/p' | sort -V | tail -n 1
}

# Prints the folder of a C compiler that links against OLDEST_GLIBC, and fetches it the first time.
old_compiler() {
	local folder platform
	folder=${XDG_CACHE_HOME:-$HOME/.cache}/winverbs-glibc-$OLDEST_GLIBC
	platform=linux-$(uname -m | sed s/x86_//)
	if [[ ! -f $folder/ready ]]; then
		command -v micromamba >/dev/null || fail "this needs micromamba, to fetch a compiler from conda-forge"
		micromamba create -y -q -p "$folder" -c conda-forge "gcc_impl_$platform=14" "sysroot_$platform=$OLDEST_GLIBC" >&2
		# All that this file adds is an RPATH to the folder, which no release may have.
		rm "$folder"/lib/gcc/*/*/specs
		touch "$folder/ready"
	fi
	echo "$folder"
}

# Prints a field of the command's Cargo.toml.
field() {
	cargo metadata --manifest-path "$top/Cargo.toml" --locked --no-deps --format-version 1 |
		jq -r --arg field "$1" '.packages[] | select(.name == "winverbs-cli")[$field]' | tr -d '\r'
}
