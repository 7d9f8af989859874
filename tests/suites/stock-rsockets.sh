# shellcheck shell=bash
# Debian's programs for rsockets, and socket programs on librspreload.so. For suites to source after
# stock-programs.sh, whose variables it uses.
#
# The suite also sets WRITABLE[SIDE] to a folder that the side can write to.
# shellcheck disable=SC2154

declare -A WRITABLE UDPONG_PRELOAD
readonly RSPRELOAD=LD_PRELOAD=/usr/lib/x86_64-linux-gnu/rsocket/librspreload.so SAMPLE=/usr/bin/bash

# rstream_pair rstream|riostream OPTIONS...
rstream_pair() {
	serve cm "$@" -p "$stock_port" -b "${ADDRESS[$server_side]}"
	call '^custom ' "$@" -p "$stock_port" -s "${ADDRESS[$server_side]}"
	wait "$stock_server" || stock_fail "the server failed: $*"
	grep -q '^custom ' "$stock_log" || stock_fail "the server has no result: $*"
	report "$@"
}

rcopy_pair() {
	local copy=${WRITABLE[$server_side]}/copy-$stock_port
	serve cm rcopy -p "$stock_port"
	call 'closing...done' rcopy $SAMPLE "${ADDRESS[$server_side]}:$copy" -p "$stock_port"
	stop_server || stock_fail "rcopy has ended"
	"on_$server_side" cmp $SAMPLE "$copy" || stock_fail "rcopy's copy differs"
	report rcopy
}

# udpong_pair OPTIONS...
udpong_pair() {
	serve udp env LD_PRELOAD="${UDPONG_PRELOAD[$server_side]:-}" udpong -p "$stock_port" -b "${ADDRESS[$server_side]}"
	call '^custom ' env LD_PRELOAD="${UDPONG_PRELOAD[$client_side]:-}" udpong -p "$stock_port" -s "${ADDRESS[$server_side]}" "$@"
	stop_server || stock_fail "udpong has ended"
	report udpong "$@"
}

# Nothing listens on TCP's port, so neither program can fall back to that.
netcat_pair() {
	local copy=${WRITABLE[$server_side]}/copy-$stock_port host=${ADDRESS[$server_side]}
	serve cm sh -c "$RSPRELOAD nc.traditional -nl -s $host -p $stock_port </dev/null >$copy"
	call '' sh -c "$RSPRELOAD nc.traditional -n -q 0 $host $stock_port <$SAMPLE"
	passed nc on librspreload.so
	"on_$server_side" cmp $SAMPLE "$copy" || stock_fail "nc's copy differs"
}

iperf_pair() {
	serve cm env $RSPRELOAD iperf -p "$stock_port" -s -P 1 -B "${ADDRESS[$server_side]}"
	call ' 2.00 MBytes' env $RSPRELOAD iperf -p "$stock_port" -c "${ADDRESS[$server_side]}" -n 2M
	passed iperf on librspreload.so
}

# iperf3_pair OPTIONS...: on Linux's own rsockets it hangs.
iperf3_pair() {
	serve cm env $RSPRELOAD iperf3 -p "$stock_port" -s -1
	call 'MBytes .* receiver' env $RSPRELOAD iperf3 -p "$stock_port" -c "${ADDRESS[$server_side]}" -n 6M "$@"
	passed iperf3 "$@" on librspreload.so
}

# every_rsocket_pair SERVER_SIDE CLIENT_SIDE ROUNDS
every_rsocket_pair() {
	server_side=$1 client_side=$2
	rstream_pair rstream -T v -S 100001 -C 12 -I "$3"
	rstream_pair rstream -T v -T b -S 10 -C 1000 -I "$3"
	# Linux's rpoll reports the server's close while its last bytes are unread, which rstream takes for a failure.
	[[ $client_side == linux ]] || rstream_pair rstream -T a -S 5000 -C 10 -I "$3"
	rstream_pair riostream -T v -S 100001 -C 1 -I "$3"
	rstream_pair riostream -T b -S 64 -C 1000 -I "$3"
	rcopy_pair
	# With echoes, the client repeats itself each millisecond, and never ends once that has overrun the
	# server's queue. The lab's guest is that slow.
	[[ $server_side == linux ]] || udpong_pair -T e -S 1000 -C 10
	udpong_pair -T b -S 100 -C $((10 * $3))
	netcat_pair
	iperf_pair
}
