# shellcheck shell=bash
# C programs that MinGW builds with our headers, on our DLLs. For the Wine suites to source after
# two-machines.sh, whose variables it uses.
# shellcheck disable=SC2154

echo "C programs on the DLLs"
exe libs "$work/dlls" >/dev/null
mingw() {
	x86_64-w64-mingw32-gcc-win32 -O1 -Wall -Wextra -Werror -I"$work/dlls/include" "$@" \
		-L"$work/dlls" -libverbs -lrdmacm -lws2_32
}
mingw user/capi/examples/hello.c -o "$work/hello.exe"
mingw tests/c/{main,ends,transfers,queues,memory,connections,processes,misuse,extended,streams,datagram_sockets,windows}.c -o "$work/scenarios.exe"
for link in auto udp; do
	WINVERBS_LINK=$link exe run -- "$work/scenarios.exe" 127.0.0.1 2>"$work/warnings" | tail -n 1 ||
		fail "$(tail "$work/warnings")"
done

# hello_between SERVER CLIENT ADDRESS: each is a function that runs the example.
hello_between() {
	local server said line
	exec {said}< <("$1" 7471)
	server=$!
	read -r -u "$said" line || fail "$1 has not started"
	"$2" 7471 "$3" 'HELLO OVER RDMA'
	read -r -u "$said" line
	wait $server || fail "$1 has failed"
	exec {said}<&-
	[[ $line == 'HELLO OVER RDMA'* ]] || fail "$1 has received: $line"
	echo "  $2 to $1 at $3"
}
hello_exe() { exe run -- "$work/hello.exe" "$@"; }
hello_afar() { linux_afar run -- "$work/hello" "$@"; }
linux_afar libs "$work/libs" >/dev/null
cc -I"$work/libs/include" user/capi/examples/hello.c -o "$work/hello" -L"$work/libs" -libverbs -lrdmacm
hello_between hello_exe hello_exe 127.0.0.1
if is_full; then
	echo "  the example, compiled by clang as for Visual Studio, with Wine's headers"
	install_packages clang libwine-dev
	clang --target=x86_64-pc-windows-msvc -Wall -Wextra -Werror -D_UCRT -nostdlibinc -I"$work/dlls/include" \
		-isystem/usr/include/wine/wine/{windows,msvcrt} -c user/capi/examples/hello.c -o "$work/hello.obj"
	mingw "$work/hello.obj" -lucrt -o "$work/hello-msvc.exe"
	hello_msvc() { exe run -- "$work/hello-msvc.exe" "$@"; }
	hello_between hello_msvc hello_exe 127.0.0.1
fi
hello_between hello_exe hello_afar "198.51.100.$WINDOWS_HOST"
hello_between hello_afar hello_exe "198.51.100.$LINUX_HOST"

echo "a receiver on Windows that leaves at once, as a sender on Linux sees it"
cc -I"$work/libs/include" tests/c/{main,ends,processes}.c -o "$work/scenarios" -L"$work/libs" -libverbs -lrdmacm
# Wine keeps the socket of a process that ends in the middle of a call on it, until Wine itself ends.
cat >"$work/free-the-port" <<-END
	[ -z "\$(ip netns exec windows ss -Huan sport 4791)" ] || ip netns exec windows tests/tools/windows-target stop
END
cat >"$work/on-windows" <<-END
	sh "$work/free-the-port"
	exec ip netns exec windows env WINEPATH="$work/dlls" tests/tools/windows-target run "\$1.exe" "\$2" "\$3"
END
PEER_WRAPPER="sh $work/on-windows" WAYS_THAT_TELL=3 linux_afar run -- \
	"$work/scenarios" "198.51.100.$LINUX_HOST" a_send_succeeds_however_its_receiver_leaves_at_once | tail -n 1
sh "$work/free-the-port"
