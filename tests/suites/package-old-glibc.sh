# shellcheck shell=bash
# A part of the package suite: runs an unpacked archive in a root that has only the oldest glibc.
# It needs namespaces of its own for mounts and the network.
#
#   package-old-glibc.sh TREE NEW_FOLDER
# shellcheck source=packaging/common.sh
. packaging/common.sh
readonly tree=$1 root=$2
compiler=$(old_compiler) triple=$(uname -m)-conda-linux-gnu

mkdir -p "$root"/{dev,proc,sys,tmp}
cp -a "$compiler/$triple"/sysroot/lib{,64} "$root"
cp -L "$compiler/lib/libgcc_s.so.1" "$root/lib64"
cp -a "$tree" "$root/winverbs"
for folder in dev proc sys; do mount --rbind "/$folder" "$root/$folder"; done
ip link set lo up
"$compiler/bin/$triple-gcc" "$tree/share/doc/winverbs/examples/hello.c" -o "$root/hello" \
	-I"$tree/lib/winverbs/include" -L"$tree/lib/winverbs" -Wl,-rpath-link,"$tree/lib/winverbs:$root/lib64" -lrdmacm -libverbs

old() { env -i "$(command -v chroot)" "$root" "$@"; }
old /lib64/libc.so.6 | grep -F "release version $OLDEST_GLIBC"
old /winverbs/bin/winverbs demo

old /winverbs/bin/winverbs run --require -- /hello 7471 >"$root/said" &
server=$!
until old /winverbs/bin/winverbs status | grep 'listener .*:7471'; do
	kill -0 $server || fail "the server has ended"
	sleep 0.1
done
old /winverbs/bin/winverbs run --require -- /hello 7471 127.0.0.1 'hello from C'
wait $server
grep 'hello from C' "$root/said"
