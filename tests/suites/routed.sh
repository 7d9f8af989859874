# shellcheck shell=bash disable=SC2034,SC2154
# Two machines, "near" and "far", with a router between them. Data flows from near to far, through the
# router's queue. For scripts to source after common.sh, in a mount namespace of their own.

readonly NEAR=198.51.100.1 FAR=203.0.113.1 NEAR6=2001:db8:1::1 FAR6=2001:db8:2::1 PORT=7471
readonly BUILT=${BUILT:-${CARGO_TARGET_DIR:-target}/release}
# In seconds. It catches hangs, and judges no speed.
readonly HANG_TIME=60

on() { ip netns exec "$@"; }
# ours MACHINE ARGUMENTS...
ours() { on "$1" timeout $HANG_TIME "${AS_NOBODY[@]}" "$work/network" "${@:2}"; }

await() {
	local deadline=$((SECONDS + HANG_TIME))
	until "$@"; do
		((SECONDS < deadline)) || fail "waited in vain for: $*"
		sleep 0.02
	done
}

remove_path() {
	local machine
	server=''
	for machine in near router far; do
		[[ -e /run/netns/$machine ]] || continue
		ip netns pids $machine | xargs -r kill -KILL 2>/dev/null || true
		ip netns delete $machine
	done
}

is_up() { ip -n "$1" link show cable | grep -q "state \(UP\|UNKNOWN\)"; }
has_relay() { ip -n router link show cable &>/dev/null; }

# address MACHINE DEVICE IPV4 IPV6
address() {
	ip -n "$1" -batch - <<-END
		address add $3/24 dev $2
		address add $4/64 dev $2 nodad
		link set lo up
		link set $2 up
	END
}

# bottleneck MACHINE DEVICE MEGABITS QUEUE_BYTES. The bucket holds a quarter of a millisecond.
bottleneck() {
	on "$1" tc qdisc replace dev "$2" root tbf rate "$3mbit" burst $((32 * $3)) limit "$4"
}

# make_path MEGABITS QUEUE_BYTES [ROUND_TRIP_MICROSECONDS LOST_PERCENT SWAPPED_PERCENT]
make_path() {
	local machine
	remove_path
	for machine in near router far; do ip netns add $machine; done
	ip -n near link add cable type veth peer name to-near netns router
	if (($# > 2)); then
		(on router chrt --fifo 1 "$work/path-relay" to-far cable "${@:3}" &) 2>/dev/null
		await has_relay
		ip -n router link set cable netns far
		ip -n router link set to-far txqueuelen 10000
		ip -n far link set cable txqueuelen 10000
	else
		ip -n far link add cable type veth peer name to-far netns router
	fi
	address near cable $NEAR $NEAR6
	address router to-near ${NEAR%1}2 ${NEAR6%1}2
	address router to-far ${FAR%1}2 ${FAR6%1}2
	address far cable $FAR $FAR6
	for machine in near:${NEAR%1}2 near:${NEAR6%1}2 far:${FAR%1}2 far:${FAR6%1}2; do
		ip -n "${machine%%:*}" route add default via "${machine#*:}"
	done
	on router sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1
	# The router must see single frames, as it would on a wire.
	on near ethtool -K cable tso off tx-udp-segmentation off >/dev/null
	bottleneck router to-far "$1" "$2"
	for machine in near far; do await is_up $machine; done
}

# The two machines with no router between them.
make_cable() {
	local machine
	remove_path
	for machine in near far; do ip netns add $machine; done
	ip -n near link add cable type veth peer name cable netns far
	address near cable $NEAR $NEAR6
	address far cable $FAR $FAR6
	for machine in near far; do
		ip -n $machine route add default dev cable
		on $machine ethtool -K cable tx-udp-segmentation off >/dev/null
		await is_up $machine
	done
}

# background NAME COMMAND...: returns when it listens.
background() {
	: >"$work/$1.log"
	("${@:2}" >>"$work/$1.log" 2>&1 &) 2>/dev/null
	await grep -qi 'listening\|connected' "$work/$1.log"
}

# serve_for write|read: starts the server for such a flow, in place of any other. One beside the client
# would hold their address, and pass the client's packets on.
serve_for() {
	local machine=far address=$FAR
	stop_server
	[[ $1 == write ]] || machine=near address=$NEAR
	background server on $machine "${AS_NOBODY[@]}" "$work/network" serve "$address:$PORT"
	server=$(jq .pid "$work/server.log")
}

has_ended() { [[ ! -e /proc/$1 ]]; }

stop_server() {
	[[ -z ${server:-} ]] || { kill -KILL "$server" && await has_ended "$server"; }
	server=''
}

# flow write|read SECONDS
flow() {
	if [[ $1 == write ]]; then ours near write "$FAR:$PORT" "$2"; else ours far read "$NEAR:$PORT" "$2"; fi
}

# The frames that the router's queue has passed and dropped, as a JSON array.
queue_counts() { on router tc -s -j qdisc show dev to-far | jq -c '.[0] | [.packets, .drops]'; }

# dropped_since COUNTS: in percent.
dropped_since() {
	queue_counts | jq --argjson old "$1" '(.[1] - $old[1]) as $lost | 100 * $lost / ($lost + .[0] - $old[0])'
}

mkdir -p /run/netns
mount -t tmpfs namespaces /run/netns
work=$(mktemp -d)
trap 'remove_path; rm -rf "$work"' EXIT
chmod a+rx "$work"
cp "$BUILT/network" "$work"
cc -O2 -Wall -Wextra -Werror -o "$work/path-relay" tests/tools/path-relay.c
