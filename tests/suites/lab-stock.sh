# shellcheck shell=bash
# Stock programs on our C libraries against themselves on Soft-RoCE, in both roles. For the lab to
# source once its guest is up, with LAB set, and to end with `stock_clean_up`.

# shellcheck source=tests/suites/stock-programs.sh
. tests/suites/stock-programs.sh
# shellcheck source=tests/suites/stock-rsockets.sh
. tests/suites/stock-rsockets.sh
# shellcheck source=tests/suites/middleware-programs.sh
. tests/suites/middleware-programs.sh

on_linux() { "$LAB" guest timeout 900 "$@"; }
on_ours() {
	local preloaded=''
	[[ $* != *' -R '* ]] || preloaded=$stock_home/slow-connect.so
	"$LAB" host timeout 900 "${AS_NOBODY[@]}" env HOME="$stock_home" WINVERBS_LOG=info LD_PRELOAD="$preloaded" \
		"$stock_home/winverbs" run -- "$@"
}

stock_against_linux() {
	stock_home=$stock_logs/.home
	chmod 755 "$stock_logs"
	install -d -o nobody "$stock_home"
	cp "${CARGO_TARGET_DIR:-target}/debug/winverbs" "$stock_home"
	ADDRESS=([ours]=$RXE_LAB_HOST_IP4 [linux]=$RXE_LAB_GUEST_IP4)
	DEVICE=([ours]=wv_br0 [linux]=rxe0)
	find_gid ours
	find_gid linux
	# The guest is emulated, and slow.
	local rounds=20
	if ! is_full; then
		server_side=ours client_side=linux pingpong $rounds ibv_ud_pingpong -s 1024
		server_side=linux client_side=ours rping_pair $rounds
		return
	fi
	install_packages gcc libibverbs-dev librdmacm-dev
	cc -shared -fPIC tests/tools/slow-connect.c -o "$stock_home/slow-connect.so"
	every_pair ours linux $rounds
	every_pair linux ours $rounds

	WRITABLE=([ours]=$stock_home [linux]=$(on_linux printenv TMPDIR))
	cc -shared -fPIC tests/tools/route-to-self.c -o "$RXE_LAB_SHARE/route-to-self.so" -libverbs
	UDPONG_PRELOAD[linux]=$RXE_LAB_SHARE/route-to-self.so
	every_rsocket_pair ours linux 3
	every_rsocket_pair linux ours 3

	# On Soft-RoCE, Debian's UCX drops every datagram that comes over IPv4.
	local test on_rxe
	on_linux() { "$LAB" guest timeout 900 env UCX_TLS=rc_v,ud_v UCX_FENCE_MODE=weak "$@"; }
	local -x UCX_TLS=rc_v,ud_v UCX_FENCE_MODE=weak UCX_NET_DEVICES=wv_br0:1
	for test in tag_lat ucp_put_bw ucp_get ucp_fadd; do
		server_side=ours client_side=linux ucx_pair "$CONDA/newest/bin/ucx_perftest" $test $rounds
		server_side=linux client_side=ours ucx_pair "$CONDA/newest/bin/ucx_perftest" $test $rounds
	done

	echo "each test of pyverbs that passes on Linux"
	on_rxe=$({ on_linux "${PYVERBS[@]}" --dev rxe0 --gid "${GID[linux]}" 2>&1 || true; } | pyverbs_passes)
	test=$(on_ours env WINVERBS_LOG=off "${PYVERBS[@]}" --dev wv_br0 --gid "${GID[ours]}" 2>&1 | pyverbs_passes | comm -13 - <(echo "$on_rxe"))
	[[ $on_rxe && -z $test ]] || fail "these pass only on Linux: $test"
	echo "  $(wc -l <<<"$on_rxe") tests"

	echo "the C scenarios on Linux itself"
	cc -O1 -pthread tests/c/*.c -o "$RXE_LAB_SHARE/scenarios" -libverbs -lrdmacm
	on_linux "$RXE_LAB_SHARE/scenarios" "${ADDRESS[linux]}" --anywhere
}

# For a path with faults, after `stock_against_linux`. The other programs do not bear a lost datagram,
# and an `ibv_*_pingpong` leaves without waiting for its peer, which then fails if the last ACK was lost.
reliable_pairs_with_linux() {
	local sides program
	for sides in 'ours linux' 'linux ours'; do
		read -r server_side client_side <<<"$sides"
		rping_pair 20 -S 60000
		for program in ib_{send,write,read,atomic}_bw; do perftest 100 "$program"; done
	done
}
