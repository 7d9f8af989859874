# shellcheck shell=bash disable=SC2154
# A part of the package suite: the script of action.yml, with a folder in the place of GitHub.

echo "the action"
! is_full || "$python_tools/check-jsonschema" --builtin-schema vendor.github-actions action.yml
readonly runner=$work/runner release=$work/server/owner/name/releases/download/v$version
mkdir -p "$runner" "$release"
cp "$archive" "$release"
(cd "$release" && sha256sum winverbs* >SHA256SUMS)

# The arguments are variables.
action() {
	local architecture=X64
	[[ $host != aarch64-* ]] || architecture=ARM64
	: >"$runner/path"
	env -i -C "$work" PATH=/usr/bin:/bin RUNNER_OS=Linux RUNNER_ARCH=$architecture RUNNER_TEMP="$runner" \
		GITHUB_PATH="$runner/path" GITHUB_OUTPUT="$runner/output" GITHUB_ACTION_PATH="$checkout" \
		GITHUB_SERVER_URL="file://$work/server" ACTION_REPOSITORY=owner/name ACTION_REF="v$version" \
		"$@" bash "$checkout/packaging/install"
}

action_refuses() {
	! action "${@:2}" >"$runner/log" 2>&1 || fail "the action has succeeded with ${*:2}"
	grep "^::error::.*$1" "$runner/log" || fail "with ${*:2} the action says: $(<"$runner/log")"
	[[ ! -s $runner/path ]] || fail "the action has failed, and has changed the PATH all the same"
}

action
works as_user PATH="$(<"$runner/path")" winverbs
ls "$(sed -n 's/^libraries=//p' "$runner/output")/include/infiniband/verbs.h"
if is_full; then
	action ACTION_REF=main
	action ACTION_REF=v9.9.9 INPUT_VERSION=" V$version "
	action ACTION_REPOSITORY= ACTION_REF= INPUT_FROM="${release#"$work/"}"
fi
action_refuses 'cannot fetch .*v9.9.9' ACTION_REF=v9.9.9
action_refuses 'no version' INPUT_VERSION=latest
action_refuses 'no release for macOS' RUNNER_OS=macOS
action_refuses 'needs the input' ACTION_REPOSITORY=
echo >>"$release/${archive##*/}"
action_refuses 'does not match'
