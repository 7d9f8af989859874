# shellcheck shell=bash
# NetworkDirect programs that MinGW builds with our header, on whichever host the suite has set up. For
# the Wine suites to source after two-machines.sh, whose variables it uses.
# shellcheck disable=SC2154

echo "NetworkDirect"
exe libs "$work/nd" >/dev/null
mingw_cxx() { x86_64-w64-mingw32-g++-win32 -std=c++17 -Wall -Wextra -Werror -static -I"$work/nd/include" "$@" -lws2_32; }
# As one unit, so that Windows's headers are read once.
printf '#include "%s"\n' tests/networkdirect/*.cpp | mingw_cxx -I. -x c++ - -o "$work/nd-scenarios.exe"
# nd_scenarios ADDRESS [NAME [ARGUMENT]]
nd_scenarios() { exe run -- "$work/nd-scenarios.exe" "$@"; }

nd_scenarios 127.0.0.1
nd_scenarios 127.0.0.1 a_wildcard_listener_refuses_other_adapters "198.51.100.$WINDOWS_HOST"
if is_full; then
	nd_scenarios ::1
	WINVERBS_LINK=udp nd_scenarios "198.51.100.$WINDOWS_HOST"
fi

echo "  with rping on the Linux build, in both roles"
on_linux() { WINVERBS_HOST=embedded linux_afar "$@"; }
RPING=(rping -V -C 10 -S 5000 -p 7174)
on_linux run -- "${RPING[@]}" -s -a "198.51.100.$LINUX_HOST" >"$work/rping" 2>&1 &
rping=$!
for ((try = 0; ; try++)); do
	! on_linux status | grep -q "listener 198.51.100.$LINUX_HOST:7174" || break
	((try < 600)) || fail "rping has not started: $(<"$work/rping")"
	sleep 0.05
done
nd_scenarios "198.51.100.$WINDOWS_HOST" rping_client "198.51.100.$LINUX_HOST"
wait $rping || fail "rping -s: $(<"$work/rping")"

exec {said}< <(nd_scenarios "198.51.100.$WINDOWS_HOST" rping_server)
rping=$!
read -r -u "$said" _ || fail "the server has not started"
on_linux run -- "${RPING[@]}" -c -a "198.51.100.$WINDOWS_HOST" >"$work/rping" 2>&1 || fail "rping -c: $(<"$work/rping")"
wait $rping || fail "the server has failed"
exec {said}<&-
