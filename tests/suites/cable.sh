# shellcheck shell=bash disable=SC2034
# Two machines, "near" and "far", on one cable, and the release build of the command on them. For
# suites to source after common.sh, in a mount namespace of their own.

readonly NEAR=198.51.100.1 FAR=198.51.100.2 FAR6='[2001:db8::2]' PORT=7471
# In seconds. They catch hangs, and judge no speed.
readonly FAILURE_TIME=30 TRANSFER_TIME=900

declare -A pids
wrapper=()

clean_up() {
	local machine
	for machine in near far; do
		ip netns pids $machine 2>/dev/null | xargs -r kill -KILL || true
	done
	umount -q "$work/small" 2>/dev/null || true
	rm -rf "$work"
}

is_up() { ip -n "$1" link show cable | grep -q "state UP"; }

make_network() {
	local machine host=1
	ip netns add near
	ip netns add far
	ip -n near link add cable type veth peer name cable netns far
	for machine in near far; do
		ip -n $machine address add "198.51.100.$host/24" dev cable
		ip -n $machine address add "2001:db8::$host/64" dev cable nodad
		ip -n $machine address add "fe80::$host/64" dev cable nodad
		# Or a whole batch would be one packet to the filter.
		ip netns exec $machine ethtool -K cable tx-udp-segmentation off
		ip -n $machine link set lo up
		ip -n $machine link set cable up
		host=$((host + 1))
	done
	# The system takes up to a second to call a new link up, and only then is it a device.
	for machine in near far; do await $FAILURE_TIME link is_up $machine; done
	printf '%s\n' '2001:db8::2 far' "$FAR far" >"$work/hosts"
	echo 'hosts: files' >"$work/nsswitch.conf"
	mount --bind "$work/hosts" /etc/hosts
	mount --bind "$work/nsswitch.conf" /etc/nsswitch.conf
}

# drop PERCENT: each machine loses that share of the RoCE packets that reach it.
drop() {
	local machine
	for machine in near far; do
		ip netns exec $machine nft flush ruleset
		(($1 == 0)) || ip netns exec $machine nft -f - <<-RULES
			table inet loss {
				counter dropped {}
				chain input {
					type filter hook input priority 0
					udp dport 4791 numgen random mod 100 <= $(($1 - 1)) counter name dropped drop
				}
			}
		RULES
	done
}

# start NAME MACHINE ARGUMENTS...: the command, as an ordinary user, in the background.
start() {
	: >"$work/$1.log"
	ip netns exec "$2" "${wrapper[@]}" "${AS_NOBODY[@]}" "$work/winverbs" --json "${@:3}" \
		>>"$work/$1.log" 2>&1 &
	pids[$1]=$!
}

# await SECONDS WHAT COMMAND...
await() {
	local deadline=$((SECONDS + $1))
	until "${@:3}"; do
		((SECONDS < deadline)) || fail "no $2 after $1 s: $(tail -n 3 "$work"/*.log)"
		sleep 0.02
	done
}

listen() {
	start "$@"
	await $FAILURE_TIME "listener" grep -q '"listening"' "$work/$1.log"
}

has_ended() { ! kill -0 "${pids[$1]}" 2>/dev/null; }

# finish NAME SECONDS CODE
finish() {
	local code=0
	await "$2" "end of the $1" has_ended "$1"
	wait "${pids[$1]}" || code=$?
	((code == $3)) || fail "the $1 exited with $code, not $3: $(<"$work/$1.log")"
}

last() { tail -n 1 "$work/$1.log" | jq -r "$2"; }

# expect_failure NAME CODE KIND WORDS
expect_failure() {
	local said
	finish "$1" $FAILURE_TIME "$2"
	said=$(last "$1" '"\(.kind): \(.message) (\(.hint // "no hint"))"')
	[[ $said == "$3: "*"$4"* ]] || fail "the $1 should have said $3 and \"$4\", not: $said"
	echo "  $said"
}

stop() {
	kill "${pids[$1]}"
	finish "$1" $FAILURE_TIME 130
}

mkdir -p /run/netns
mount -t tmpfs namespaces /run/netns
work=$(mktemp -d)
trap clean_up EXIT
chmod a+rx "$work"
cp "${CARGO_TARGET_DIR:-target}/release/winverbs" "$work"
make_network
