# shellcheck shell=bash disable=SC2154
# Sourced by the lab suite: four stock servers in four processes on one address, with clients on
# Soft-RoCE. The one that holds the address is killed, and then one that does not.

four_servers() {
	local winverbs=${CARGO_TARGET_DIR:-target}/debug/winverbs address=$RXE_LAB_HOST_IP4
	local n first=$port holder servers=() clients=() rounds_done=()
	port=$((port + 4))
	echo "four servers in four processes on $address"

	pid_of_server() {
		host "$winverbs" --json status |
			jq -e ".processes[] | select(.listeners[].address == \"$address:$((first + $1))\") | .id"
	}
	rounds_of() { grep -c '^ping data' "$scratch/client$1" || true; }
	has_gone_on() { (($(rounds_of "$1") >= rounds_done[$1] + 20)); }
	has_heard() { grep -q 'DISCONNECT EVENT' "$scratch/client$1"; }
	expect_progress() {
		for n; do rounds_done[n]=$(rounds_of "$n"); done
		for n; do await has_gone_on "$n"; done
		for n; do
			! grep -v '^ping data' "$scratch/client$n" || fail "client $n has seen an error"
			! grep . "$scratch/server$n" || fail "server $n has seen an error"
		done
	}
	kill_server() {
		kill -KILL "${servers[$1]}"
		await has_heard "$1"
	}

	for n in 0 1 2 3; do
		host "$winverbs" run -- rping -s -V -a "$address" -p $((first + n)) -S 3000 >"$scratch/server$n" 2>&1 &
		await pid_of_server $n >/dev/null
		servers[n]=$(pid_of_server $n)
		server+=" ${servers[n]}"
	done
	for n in 0 1 2 3; do
		$LAB guest timeout 300 stdbuf -oL rping -c -v -V -a "$address" -p $((first + n)) -S 3000 >"$scratch/client$n" 2>&1 &
		clients[n]=$!
		server+=" $!"
	done
	expect_progress 0 1 2 3

	holder_is() { host ss -Hunlp "src $address:4791" | grep -q "pid=${servers[$1]},"; }
	holder_is 0 || fail "the first server does not hold the address"
	kill_server 0
	expect_progress 1 2 3
	for n in 1 2 3; do ! holder_is $n || holder=$n; done
	kill_server $((holder % 3 + 1))
	expect_progress "$holder" $(((holder + 1) % 3 + 1))

	kill "${clients[@]}" "${servers[@]}" 2>/dev/null || true
	wait "${clients[@]}" 2>/dev/null || true
	server=''
}

install_packages jq
four_servers
