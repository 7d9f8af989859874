# shellcheck shell=bash
# What the library's examples must print. The suite that sources this says how `example NAME` runs one.

check_examples() {
	[[ $(example hello) == "HELLO OVER RDMA" ]] || fail "hello is broken"
	[[ $(example one_sided) == "no server code ran" ]] || fail "one_sided is broken"
	[[ $(example srq_server | grep -c 'from client') == 12 ]] || fail "srq_server is broken"
	[[ $(example echo_server 2>&1) == $'one\ntwo\nthree' ]] || fail "echo_server is broken"
	[[ $(example key_value) == $'transport: RoCEv2\nport: 4791\ncolour: not found' ]] ||
		fail "key_value is broken"
	[[ $(example tokio_server) == "200 clients got 40200 in all" ]] || fail "tokio_server is broken"
}

check_http_example() {
	cargo build --locked -q -p winverbs --features http-example --example http_server
	[[ $(example http_server) == "$(printf 'HTTP/1.1 200 OK: /%s over RDMA\n' one two three)" ]] ||
		fail "http_server is broken"
}
