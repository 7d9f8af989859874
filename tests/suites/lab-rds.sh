# shellcheck shell=bash disable=SC2153,SC2154
# The lab's RDS part: against Linux's rds_rdma, in both roles and with either side connecting.
install_packages gcc libc6-dev
readonly RDS_PEER=$RXE_LAB_SHARE/rds-peer
gcc -O1 -Wall -Wextra -Werror -o "$RDS_PEER" tests/interop/rds-peer.c
guest /run/modprobe rds_rdma

# rds_converse ROLE START HOST: our side has that role, connects or accepts, and has that address.
# Linux keeps trying a peer that it has once known, so each conversation has an address of its own.
rds_converse() {
	local role=$1 start=$2 ours=${V4[0]%.*}.$3 linux=${V4[1]} linux_server=''
	echo "RDS: we are the $role, and $start"
	host ip address add "$ours/24" dev br0
	: >"$scratch/server"
	: >"$scratch/client"
	if [[ $role == client ]]; then
		guest "$RDS_PEER" server "$linux" >"$scratch/client" 2>&1 &
		linux_server=$!
		await grep -q listening "$scratch/client"
	fi
	$LAB host timeout 300 "$OURS" "rds-$role" "$ours" "$linux" "$start" >"$scratch/server" 2>&1 &
	server="$! $linux_server"
	await grep -q . "$scratch/server"
	if [[ $role == server ]]; then
		guest "$RDS_PEER" client "$linux" "$ours" >"$scratch/client" 2>&1
	elif [[ $start == accept ]]; then
		guest "$RDS_PEER" ping "$linux" "$ours"
	fi || rds_failed
	local process
	for process in $server; do wait "$process" || rds_failed; done
	server=''
	if [[ $start == connect ]]; then rds_starters+=("$ours $linux"); else rds_starters+=("$linux $ours"); fi
}

rds_failed() {
	tail -n 20 "$scratch/server" "$scratch/client" >&2
	fail "the RDS conversation failed"
}

rds_starters=()
rds_converse server accept 101
rds_converse client connect 102
rds_converse server connect 103
rds_converse client accept 104

# The first request for RDS's port between each two addresses.
starters=$(tshark -r "$scratch/all.pcap" -Y 'infiniband.cm.req.serviceid.dport == 18634' -T fields -e ip.src -e ip.dst 2>/dev/null |
	awk '!seen[$1 < $2 ? $1 $2 : $2 $1]++ { print $1, $2 }') || true
[[ $starters == "$(printf '%s\n' "${rds_starters[@]}")" ]] || fail "the wrong sides have connected: $starters"

for address in "${V4[1]}" "${V6[1]}"; do
	host "${OURS%-interop}" rds ping "$address" --count 3 --interval 0 --timeout 60 | grep '^3 sent, 3 answered'
done
