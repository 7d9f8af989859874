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

# A row is: the work, our figure, its unit, the peer's name, and the peer's figure.
def headline:
  ["loopback",
    ["8-byte latency, shared memory", "memory.perftest_send", "µs", "UCX", "ucx_posix.latency"],
    ["64-byte messages, shared memory", "memory.perftest_rate", "M/s", "UCX", "ucx_posix.rate"],
    ["1 MiB messages, loopback", "udp.perftest_write_bandwidth", "MB/s", "UCX", "ucx_tcp.bandwidth"],
    ["64-byte messages, loopback", "udp.perftest_rate", "M/s", "UCX", "ucx_tcp.rate"]];

def memory:
  ["loopback",
    ["`ib_send_lat`, 8 bytes", "memory.perftest_send", "µs"]
      + (["UCX `posix`", "ucx_posix.latency"], ["libfabric `shm`", "libfabric_shm.latency"]),
    ["8-byte send in Rust", "memory.send", "µs", "UCX `posix`", "ucx_posix.latency"],
    ["`ib_write_lat`, two processors", "memory.perftest_write", "µs", "UCX `posix`", "ucx_posix.latency"],
    ["`ib_write_lat`, one processor", "memory.perftest_write_one_cpu", "µs"],
    ["`ib_write_bw`, 1 MiB", "memory.perftest_write_bandwidth", "MB/s", "UCX `posix`", "ucx_posix.bandwidth"],
    ["1 MiB send in Rust", "memory.send_bandwidth", "MB/s", "UCX `posix`", "ucx_posix.bandwidth"],
    ["1 MiB read in Rust", "memory.read_bandwidth", "MB/s", "UCX `posix`", "ucx_posix.bandwidth"],
    ["`ib_send_bw`, 64 bytes in lists", "memory.perftest_rate", "M/s", "UCX `posix`", "ucx_posix.rate"],
    ["The same in Rust", "memory.rate", "M/s", "UCX `posix`", "ucx_posix.rate"],
    ["The same on 1,000 queue pairs", "memory.rate_1000", "M/s", "WinVerbs on one", "memory.rate"],
    ["64-byte writes to a process that never polls", "memory.unpolled_writes", "M/s"]];

def udp:
  ["loopback",
    ["`ib_send_lat`, 8 bytes", "udp.perftest_send", "µs"]
      + (["`udp_one_way`", "udp_one_way"], ["UCX on TCP", "ucx_tcp.latency"], ["libfabric on TCP", "libfabric_tcp.latency"]),
    ["8-byte send in Rust", "udp.send", "µs", "`udp_one_way`", "udp_one_way"],
    ["`ib_write_lat`, two processors", "udp.perftest_write", "µs", "`udp_blocking_one_way`", "udp_blocking_one_way"],
    ["`ib_write_bw`, 1 MiB", "udp.perftest_write_bandwidth", "MB/s"]
      + (["`udp_segmented`", "udp_segmented"], ["UCX on TCP", "ucx_tcp.bandwidth"]),
    ["1 MiB read in Rust", "udp.read_bandwidth", "MB/s", "`udp_segmented`", "udp_segmented"],
    ["`ib_send_bw`, 64 bytes in lists", "udp.perftest_rate", "M/s", "UCX on TCP", "ucx_tcp.rate"],
    ["The same in Rust", "udp.rate", "M/s", "UCX on TCP", "ucx_tcp.rate"],
    ["The same on 1,000 queue pairs", "udp.rate_1000", "M/s", "WinVerbs on one", "udp.rate"],
    ["RDS messages of 64 KiB", "udp.rds", "MB/s", "WinVerbs's plain sends", "udp.send_64k"],
    ["Whole connections", "udp.connections", "a second", "`tcp_connect`", "tcp_connect"]];

def guest:
  ["guest", (((["send_lat", "write_lat", "read_lat"][] | [., "µs"]), (["write_bw", "read_bw"][] | [., "MB/s"]))
    | ["`ib_\(.[0])`", "udp.\(.[0])", .[1], "Soft-RoCE", "soft_roce.\(.[0])"])];

def baseline:
  ["loopback",
    ((["memory.perftest_send", "µs"], ["memory.perftest_write_bandwidth", "MB/s"], ["memory.unpolled_writes", "M/s"],
      ["udp.perftest_send", "µs"], ["udp.perftest_write_bandwidth", "MB/s"])
    | [.[0], .[0], .[1], "The baseline", "baseline.\(.[0])"])];

def counts:
  ["counts", ["One 8-byte message", "message", "instructions"],
    ["One completion, polled alone", "completion.singly", "instructions"],
    ["One completion, polled 16 at a time", "completion.in_arrays", "instructions"],
    ["One whole connection, at the client", "connection.ioctls", "ioctls"],
    ["What the cache of partition keys saves on a connection", "connection.saved_ioctls", "ioctl"]];

# Says in words who is ahead, since a low time is good and a low rate is bad.
def outcome($unit):
  two_places as $ratio | ($unit == "µs") as $is_time
  | if $ratio == "1.00" then "Tie" elif (. < 1) == $is_time then "Win" else "Loss" end
    + ": \($ratio) × the \(if $is_time then "time" else "rate" end)";

# `part` is the name of a part of the results, and then its rows.
def measured(part):
  . as $results | part | ($results[.[0]].figures // {}) as $figures
  | .[1:][] as [$work, $name, $unit, $peer, $peers_name]
  | [$figures[$name], $figures[$peers_name // ""]] as [$ours, $theirs]
  | [$work, ($ours | shown($unit)), (if $peer then "\($peer): \($theirs | shown($unit))" else "" end),
      (if $ours and $theirs then $ours.median / $theirs.median | outcome($unit) else "" end)];

def compared(part): (["Work", "WinVerbs", "Peer", "Outcome"] | header), (measured(part) | row);

# Rates in Mbit/s, each with its ratio to TCP's, and at a bottleneck with the share of frames that it dropped.
def paths:
  .network.figures as $figures
  | def rate($path; $who; $tcp):
      $figures["\($path).\($who)"] as $rate
      | ($rate | shown("") | sub("  "; " ") | rtrimstr(" "))
      + (if $who == $tcp then "" else ". \($rate.median / $figures["\($path).\($tcp)"].median | outcome("Mbit/s"))" end)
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
  if $name == "headline" then compared(headline) | gsub(" \\([^)]*\\)"; "")
  elif $name == "memory" then compared(memory)
  elif $name == "udp" then compared(udp)
  elif $name == "guest" then compared(guest)
  elif $name == "baseline" then compared(baseline)
  elif $name == "counts" then (["Work", "Cost"] | header), (measured(counts) | .[:2] | row)
  elif $name == "paths" then paths
  elif $name == "small" then small_messages
  else error("no table is called \($name)")
  end;

. as $results
| $page | split("<!-- end -->")
| map((capture("^(?<head>.*<!-- (?<name>[a-z]+) -->\n)"; "p") | .name as $name | .head + ([$results | table($name)] | add)) // .)
| join("<!-- end -->")
