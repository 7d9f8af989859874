# shellcheck shell=bash
# Debian's RDMA programs, as pairs of a server and a client. For suites to source after common.sh.
#
# For each side that it names, the suite sets ADDRESS[SIDE], DEVICE[SIDE] and GID[SIDE], and defines
# `on_SIDE COMMAND...`. The side "linux" is Soft-RoCE; the others log at the level "info".

declare -A ADDRESS DEVICE GID
stock_logs=$(mktemp -d)
readonly stock_logs stock_log=$stock_logs/server
stock_port=18600 stock_server=''

# The server is the child of the shell that `serve` has started.
stop_server() {
	local program
	program=$(pgrep -P "$stock_server") && kill "$program" && { wait "$stock_server" || true; }
}

stock_clean_up() {
	[[ -z $stock_server ]] || stop_server || true
	rm -rf "$stock_logs"
}

stock_fail() {
	tail -n 25 "$stock_logs"/* >&2
	fail "$server_side serving $client_side: $*"
}

# says TEXT COMMAND...: it must print that, whatever its status.
says() {
	local said
	said=$("${@:2}" 2>&1) || true
	[[ $said == *"$1"* ]] || fail "'${*:2}' should have said \"$1\", not: $said"
}

# exports_all_of FOLDER OURS: each symbol of that rdma-core, with its kind and version.
exports_all_of() {
	local name missing
	symbols() { nm -D --defined-only "$1" | awk -v at="$2" '$3 ~ at { sub(/@@/, "@", $3); print $2 ~ /[TW]/, $3 }' | sort; }
	for name in libibverbs.so.1 librdmacm.so.1; do
		missing=$(comm -23 <(symbols "$1/$name" @@) <(symbols "$2/$name" @))
		[[ -f $1/$name && -z $missing ]] || fail "we lack these symbols of $1/$name: $missing"
	done
}

# find_gid SIDE: the index of its IPv4 address.
find_gid() {
	GID[$1]=$("on_$1" ibv_devinfo -v -d "${DEVICE[$1]}" |
		sed -nE "s/.*GID\[ *([0-9]+)\]:\s*::ffff:${ADDRESS[$1]}, RoCE v2/\1/p")
	[[ -n ${GID[$1]} ]] || fail "ibv_devinfo shows no GID for ${ADDRESS[$1]}"
}

listens() {
	case $server_side,$1 in
	here,tcp | plain,tcp) [[ -n $(ss -Hltn "sport = $stock_port") ]] ;;
	*,tcp) [[ -n $("on_$server_side" ss -Hltn "sport = $stock_port") ]] ;;
	*,udp) [[ -n $("on_$server_side" ss -Hlun "sport = $stock_port") ]] ;;
	linux,cm) on_linux rdma resource show cm_id | grep -q 'LISTEN.* pid ' ;;
	*,cm) grep -q ': listening$' "$stock_log" ;;
	*) grep -q "$1" "$stock_log" ;;
	esac
}

# serve tcp|udp|cm|TEXT COMMAND...: starts a server, and waits until it listens or has printed TEXT.
serve() {
	local deadline=$((SECONDS + 120))
	rm -f "$stock_logs"/* && : >"$stock_log"
	"on_$server_side" "${@:2}" >"$stock_log" 2>&1 &
	stock_server=$!
	until listens "$1"; do
		if ! kill -0 $stock_server 2>/dev/null || ((SECONDS > deadline)); then
			stock_fail "never listened: ${*:2}"
		fi
		sleep 0.02
	done
}

# call PATTERN COMMAND...: a client, which must succeed and print the pattern.
call() {
	local log=$stock_logs/client-$BASHPID
	"on_$client_side" "${@:2}" >"$log" 2>&1 || stock_fail "failed: ${*:2}"
	[[ -z $1 ]] || grep -qE "$1" "$log" || stock_fail "printed nothing like '$1': ${*:2}"
}

# passed NAME: the server must end well too.
passed() {
	wait $stock_server || stock_fail "the server failed: $*"
	report "$@"
}

report() {
	stock_server='' stock_port=$((stock_port + 1))
	echo "  $server_side serving $client_side: $*"
}

# pingpong ROUNDS PROGRAM OPTIONS...
pingpong() {
	local command=("${@:2}" -p "$stock_port" -n "$1" -c)
	serve tcp "${command[@]}" -d "${DEVICE[$server_side]}" -g "${GID[$server_side]}"
	call "^$1 iters in" "${command[@]}" -d "${DEVICE[$client_side]}" -g "${GID[$client_side]}" \
		"${ADDRESS[$server_side]}"
	! grep -q 'invalid data' "$stock_log" || stock_fail "the data was wrong: ${*:2}"
	passed "${@:2}"
}

# rping_pair ROUNDS OPTIONS...
rping_pair() {
	local command=("${RPING:-rping}" -V -a "${ADDRESS[$server_side]}" -p "$stock_port" -C "$1" "${@:2}")
	serve cm "${command[@]}" -s
	call "rdma-ping-$(($1 - 1)):" "${command[@]}" -c -v
	passed "${RPING:-rping}" -V "${@:2}"
}

# rping_persistent ROUNDS CLIENTS OPTIONS...: they overlap. The server never ends by itself.
rping_persistent() {
	local command=(rping -V -a "${ADDRESS[$server_side]}" -p "$stock_port" "${@:3}") client clients=()
	serve cm "${command[@]}" -s -P
	for ((client = 0; client < $2; client++)); do
		call "rdma-ping-$(($1 - 1)):" "${command[@]}" -c -v -C "$1" &
		clients+=($!)
		# The server keeps a request in one variable, which the next overwrites if it comes at once.
		sleep 0.3
	done
	for client in "${clients[@]}"; do wait "$client" || stock_fail "a client of rping -P failed"; done
	stop_server || stock_fail "rping -P has ended"
	report "rping -V -P, with $2 clients"
}

# cm_pair PROGRAM OPTIONS...: ucmatose and udaddy.
cm_pair() {
	serve cm "$@" -b "${ADDRESS[$server_side]}"
	call 'return status 0' "$@" -s "${ADDRESS[$server_side]}"
	passed "$@"
}

mckey_pair() {
	local command=(stdbuf -oL mckey -m 239.71.0.1 -C 5)
	serve 'joined dgid' "${command[@]}" -b "${ADDRESS[$server_side]}"
	call 'return status 0' "${command[@]}" -b "${ADDRESS[$client_side]}" -s
	passed mckey
}

rdma_server_pair() {
	serve cm rdma_server -p $stock_port
	call 'rdma_client: end 0' rdma_client -p $stock_port -s "${ADDRESS[$server_side]}"
	passed rdma_server with rdma_client
}

# perftest ROUNDS PROGRAM OPTIONS...
perftest() {
	local command=("${@:2}" -p "$stock_port" -n "$1" -F) meeting=tcp
	[[ $* != *' -R'* ]] || meeting=cm
	serve $meeting "${command[@]}" -d "${DEVICE[$server_side]}" -x "${GID[$server_side]}"
	call "^ *[0-9]+ +$1 +[0-9]" "${command[@]}" -d "${DEVICE[$client_side]}" -x "${GID[$client_side]}" \
		"${ADDRESS[$server_side]}"
	passed "${@:2}"
}

# every_pair SERVER_SIDE CLIENT_SIDE ROUNDS
every_pair() {
	server_side=$1 client_side=$2
	local rounds=$3 program
	pingpong "$rounds" ibv_rc_pingpong
	pingpong "$rounds" ibv_rc_pingpong -e
	pingpong "$rounds" ibv_rc_pingpong -N
	pingpong "$rounds" ibv_uc_pingpong
	pingpong "$rounds" ibv_ud_pingpong -s 1024
	pingpong "$rounds" ibv_srq_pingpong
	rping_pair "$rounds"
	rping_pair "$rounds" -q -S 5000
	# Enough rounds for the clients to overlap. The lab's guest is slow enough as it is.
	if [[ $* == *linux* ]]; then rping_persistent "$rounds" 4; else rping_persistent 5000 4; fi
	cm_pair ucmatose -c 1000
	cm_pair ucmatose -m -S 5000
	cm_pair udaddy
	rdma_server_pair
	mckey_pair
	for program in ib_{send,write,read,atomic}_{lat,bw}; do
		perftest "$rounds" "$program"
		perftest "$rounds" "$program" -R
	done
}
