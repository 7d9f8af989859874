# Rewrites each table of $page that stands between <!-- NAME --> and <!-- end -->, from the results.
def three_digits: pow(10; 2 - (log10 | floor)) as $scale | if $scale < 1 then (. * $scale | round) * (1 / $scale | round) else . * $scale | round / $scale end;
def number: three_digits | tostring | if test("\\.") then . else gsub("(?<=\\d)(?=(\\d{3})+$)"; ",") end;
def shown($unit):
  if . == null then "not measured" else
    (if $unit == "M/s" then 1e6 else 1 end) as $per | map_values(. / $per | number)
    | "\(.median) \($unit)" + if .min == .max then "" else " (\(.min) to \(.max))" end
  end;
def two_places: . * 100 | round | "\(. / 100 | floor).\(. % 100 + 100 | tostring | .[1:])";
def row: "| \(join(" | ")) |\n";
def header: row + "|\("---|" * length)\n";

def meets($relation; $bound):
  {"at most": (. <= $bound), below: (. < $bound), "at least": (. >= $bound), above: (. > $bound)}[$relation];

# A row is: work, our figure, unit, the peer's name, its figure, the target's relation and bound, and
# "readme" if the README has it too. With a peer the target is for the ratio, and else for our figure.
def targets:
  ["loopback", (
    ["`ib_send_lat`, 8 bytes, shared memory", "memory.perftest_send", "µs"]
      + (["UCX `posix`", "ucx_posix.latency", "at most", 2, "readme"], ["libfabric `shm`", "libfabric_shm.latency", "below", 1]),
    ["`ib_send_bw` in lists, 64 bytes, shared memory", "memory.perftest_rate", "M/s", "UCX `posix`", "ucx_posix.rate", "at least", 0.8, "readme"],
    ["`ib_send_lat`, 8 bytes, UDP", "udp.perftest_send", "µs"]
      + (["`udp_one_way`", "udp_one_way", "at most", 1.3, "readme"], ["UCX on TCP", "ucx_tcp.latency", "below", 1], ["libfabric on TCP", "libfabric_tcp.latency", "below", 1]),
    ["`ib_write_bw`, 1 MiB, UDP", "udp.perftest_write_bandwidth", "MB/s", "`udp_segmented`", "udp_segmented", "at least", 0.82, "readme"],
    ["`ib_write_bw`, 1 MiB, shared memory", "memory.perftest_write_bandwidth", "MB/s", "UCX `posix`", "ucx_posix.bandwidth", "at least", 1.55, "readme"],
    ["64-byte writes, 16 deep, to a local process that never polls", "memory.unpolled_writes", "M/s", "The baseline build", "baseline.memory.unpolled_writes", "at least", 4],
    ["RDS messages of 64 KiB, UDP", "udp.rds", "MB/s", "RC sends", "udp.send_64k", "at least", 0.6],
    ["Whole connections, UDP", "udp.connections", "a second", "`tcp_connect`", "tcp_connect", "at least", 2, "readme"])],
  ["counts", ["One 8-byte message", "message", "instructions", null, null, "at most", 2000],
    ["One whole connection, at the client", "connection.ioctls", "ioctls", null, null, "at most", 10]];

def others:
  ["loopback",
    ((["memory", "shared memory"], ["udp", "UDP"]) as [$link, $title]
      | (["`ib_send_lat`, 8 bytes", "perftest_send", "µs"], ["`ib_write_bw`, 1 MiB", "perftest_write_bandwidth", "MB/s"])
      | ["\(.[0]), \($title)", "\($link).\(.[1])", .[2], "The baseline build", "baseline.\($link).\(.[1])"]),
    ["8-byte send in Rust, shared memory", "memory.send", "µs", "UCX `posix`", "ucx_posix.latency"],
    ["`ib_write_lat`, shared memory, two processors", "memory.perftest_write", "µs", "UCX `posix`", "ucx_posix.latency"],
    ["`ib_write_lat`, shared memory, one processor", "memory.perftest_write_one_cpu", "µs"],
    ["1 MiB send, shared memory", "memory.send_bandwidth", "MB/s", "UCX `posix`", "ucx_posix.bandwidth"],
    ["1 MiB read, shared memory", "memory.read_bandwidth", "MB/s", "UCX `posix`", "ucx_posix.bandwidth"],
    ["64-byte sends in lists in Rust, shared memory", "memory.rate", "M/s", "UCX `posix`", "ucx_posix.rate"],
    ["The same on 1,000 QPs", "memory.rate_1000", "M/s", "One QP", "memory.rate"],
    ["8-byte send in Rust, UDP", "udp.send", "µs", "`udp_one_way`", "udp_one_way"],
    ["`ib_write_lat`, UDP, two processors", "udp.perftest_write", "µs", "`udp_blocking_one_way`", "udp_blocking_one_way"],
    ["`ib_write_bw`, 1 MiB, UDP", "udp.perftest_write_bandwidth", "MB/s", "UCX on TCP", "ucx_tcp.bandwidth"],
    ["1 MiB read, UDP", "udp.read_bandwidth", "MB/s", "`udp_segmented`", "udp_segmented"],
    ["`ib_send_bw` in lists, 64 bytes, UDP", "udp.perftest_rate", "M/s", "UCX on TCP", "ucx_tcp.rate"],
    ["The same in Rust", "udp.rate", "M/s", "UCX on TCP", "ucx_tcp.rate"],
    ["The same on 1,000 QPs", "udp.rate_1000", "M/s", "One QP", "udp.rate"]],
  ["guest", (((["send_lat", "write_lat", "read_lat"][] | [., "µs"]), (["write_bw", "read_bw"][] | [., "MB/s"]))
    | ["`ib_\(.[0])`, UDP, emulated guest", "udp.\(.[0])", .[1], "Soft-RoCE", "soft_roce.\(.[0])"])];

def counts:
  ["counts", ["A completion, polled 16 at a time", "completion.in_arrays", "instructions", "One at a time", "completion.singly"],
    ["Ioctls that the pkey cache saves", "connection.saved_ioctls", "a connection", "Those that remain", "connection.ioctls"]];

# Each of `parts` is the name of a part, and then its rows.
def judged(parts):
  . as $results | parts | ($results[.[0]].figures // {}) as $figures
  | .[1:][] as [$work, $name, $unit, $peer, $peers_name, $relation, $bound, $flag]
  | [$figures[$name], $figures[$peers_name // ""]] as [$ours, $theirs]
  | (if $peer | not then $ours.median elif $ours and $theirs then $ours.median / $theirs.median else null end) as $value
  | {
      $work, $peer, $flag, ours: ($ours | shown($unit)),
      theirs: (if $peer then "\($peer): \($theirs | shown($unit))" else "" end),
      ratio: (if $peer and $value then $value | two_places else "" end),
      target: (if $relation then "\($relation) \($bound | number)" else "" end),
      verdict: (if $value and $relation | not then "" elif $value | meets($relation; $bound) then "Met" else "**Missed**" end)
    };

def compared(parts): (["Work", "WinVerbs", "Beside", "Ratio"] | header), (judged(parts) | [.work, .ours, .theirs, .ratio] | row);

# Rates in Mbit/s, each with its ratio to TCP's, and at a bottleneck with the share of frames that it dropped.
def paths:
  .network.figures as $figures
  | def rate($path; $who; $tcp):
      $figures["\($path).\($who)"] as $rate
      | ($rate | shown("") | sub("  "; " ") | rtrimstr(" "))
      + (if $who == $tcp then "" else ", \($rate.median / $figures["\($path).\($tcp)"].median | two_places) ×" end)
      + (if $path | endswith("k") then ", \($figures["\($path).\($who).dropped"].median | two_places)% dropped" else "" end);
    def rates($title; $path; $suffix): [$title, (("tcp", "write", "read") | rate($path; . + $suffix; "tcp" + $suffix))] | row;
    (["Path", "TCP", "Writes", "Reads"] | header),
    rates("1 ms"; "1ms"; ""), rates("20 ms"; "20ms"; ""),
    rates("1 ms, 1% swapped with the next"; "swapped"; ""), rates("1 ms, 1% lost"; "lost"; ""),
    (("16", "64") as $queue | "100 Mbit/s, \($queue) KB queue" as $title
      | rates($title; "\($queue)k"; ""), rates("The same, eight senders"; "\($queue)k"; "_eight"),
        (["The same, our share beside one TCP flow", "", (("write", "read") | $figures["\($queue)k.\(.)_share"] | shown("%") | sub(" %"; "%"))] | row)),
    (["A `veth` pair, no segmentation offload", "", (("write", "read") | $figures["cable.\(.)"] | shown("MB/s"))] | row);

def small_messages:
  .network.figures as $figures
  | (["Path", "Its queue holds", "Alone", "Beside bulk writes", "The same, 95th percentile"] | header),
    ((["100 Mbit/s, 64 KB queue", "5.1 ms", "64k"], ["1 Gbit/s, 20 ms", "20 ms", "20ms"]) as [$title, $queue, $path]
      | [$title, $queue, (("ping_alone", "ping", "ping_95") | $figures["\($path).\(.)"] | shown("ms"))] | row);

def table($name):
  if $name == "targets" then
    (["Work", "WinVerbs", "Peer", "Ratio", "Target", ""] | header),
    (judged(targets) | [.work, .ours, .theirs, .ratio, .target, .verdict] | row)
  elif $name == "headline" then
    (["Work", "WinVerbs", "Ratio", "Target", ""] | header),
    (judged(targets) | select(.flag == "readme")
      | [.work, (.ours | sub(" \\(.*"; "")), (if .ratio == "" then "" else "\(.ratio) × \(.peer)" end), .target, .verdict] | row)
  elif $name == "others" then compared(others)
  elif $name == "counts" then compared(counts)
  elif $name == "paths" then paths
  elif $name == "small" then small_messages
  else error("no table is called \($name)")
  end;

. as $results
| $page | split("<!-- end -->")
| map((capture("^(?<head>.*<!-- (?<name>[a-z]+) -->\n)"; "p") | .name as $name | .head + ([$results | table($name)] | add)) // .)
| join("<!-- end -->")
