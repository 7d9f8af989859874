# shellcheck shell=bash
# The fields in single quotes are awk's.
# shellcheck disable=SC2016
# Runs us or a peer once, and prints "NAME VALUE" in µs, MB/s or a count a second. For parts to source.
# shellcheck source=tests/suites/common.sh
. tests/suites/common.sh

readonly PORT=13337
winverbs=("${BUILT:?run this through tests/run bench}/winverbs")

# The first two that this process may use, which is also what socket-limit takes.
read -r CLIENT_CPU SERVER_CPU < <(
	awk '/^Cpus_allowed_list/ { print $2 }' /proc/self/status | tr ',' '\n' |
		while IFS=- read -r first last; do seq "$first" "${last:-$first}"; done | paste -sd' ' | cut -d' ' -f1,2
)
[[ -n $SERVER_CPU ]] || fail "this needs two processors"

# Runs this script again where only loopback exists, as the peers listen on every address.
isolate() {
	if [[ -z ${IS_ISOLATED:-} ]]; then
		local as_root=()
		((EUID == 0)) || as_root=(--map-root-user)
		IS_ISOLATED=yes exec unshare --net "${as_root[@]}" "$0" "$@"
	fi
	ip link set lo up
}

# report NAME VALUE
report() {
	[[ $2 =~ ^[0-9.e+]+$ && ! $2 =~ ^[0.]+$ ]] || fail "$1 has measured '$2'"
	echo "$1 $2"
}

# ours NAME BENCHMARK OPTIONS...
ours() {
	local figure='.mean_us // .messages_per_second // .connections_per_second // .bytes_per_second / 1e6' result
	result=$("${winverbs[@]}" bench "${@:2}" --duration "${DURATION:-0.4}" --cpus "$CLIENT_CPU,$SERVER_CPU" --json) ||
		fail "$1: $result"
	report "$1" "$(jq "$figure" <<<"$result")"
}

# rds NAME: plain messages of 64 KiB.
rds() {
	local result
	result=$("${winverbs[@]}" bench rds --duration 0.15 --json) || fail "$1: $result"
	report "$1" "$(jq '.messages.bytes_per_second / 1e6' <<<"$result")"
}

# pair SERVER_OPTION CLIENT_OPTION COMMAND...: prints the client's output. The options take a port.
pair() {
	local server
	timeout 600 taskset -c "$SERVER_CPU" "${@:3}" "$1" $PORT >/dev/null &
	server=$!
	until [[ -n $(ss -Hltn "sport = $PORT") ]]; do
		kill -0 $server 2>/dev/null || fail "the server has not started: ${*:3}"
		sleep 0.02
	done
	if ! timeout 600 taskset -c "$CLIENT_CPU" "${@:3}" "$2" $PORT "${SERVER:-127.0.0.1}"; then
		kill $server
		fail "the client has failed: ${*:3}"
	fi
	wait $server || fail "the server has failed: ${*:3}"
}

# ucx NAME TRANSPORTS TEST SIZE COUNT: small messages of a bandwidth test give a rate with RATE set.
ucx() {
	# Its megabytes are 2^20 bytes.
	local output field='$6 * 1.048576'
	[[ $3 != *_lat ]] || field='$4'
	[[ -z ${RATE:-} ]] || field='$8'
	output=$(UCX_TLS=$2 UCX_NET_DEVICES=lo UCX_LOG_LEVEL=error \
		pair -p -p ucx_perftest -f -v -t "$3" -s "$4" -n "$5" -w $(($5 / 10)))
	report "$1" "$(awk -F, "END { print $field }" <<<"$output")"
}

# libfabric NAME tcp|shm SIZE COUNT
libfabric() {
	local output endpoint=(-e rdm)
	[[ $2 == shm ]] || endpoint=(-e msg)
	output=$(pair -B -P fi_pingpong -p "$2" "${endpoint[@]}" -S "$3" -I "$4")
	report "$1" "$(awk 'END { print $7 }' <<<"$output")"
}

# perftest NAME PROGRAM SIZE COUNT OPTIONS...: on the libraries of WINVERBS, by default this build,
# unless STACK is set to a command.
perftest() {
	local output stack=("${WINVERBS:-${winverbs[0]}}" run --) field='$4 * 1.048576'
	[[ -z ${STACK:-} ]] || stack=("$STACK")
	[[ $2 != *_lat ]] || field='$6'
	[[ -z ${RATE:-} ]] || field='$5 * 1e6'
	output=$(pair -p -p "${stack[@]}" "$2" -F -s "$3" -n "$4" "${@:5}")
	report "$1" "$(awk "\$1 == $3 && \$2 == $4 { print $field }" <<<"$output")"
}

# sockets FIGURE...
sockets() { "$BUILT/socket-limit" "$@" | cut -d' ' -f1,2; }
