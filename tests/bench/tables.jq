# Rewrites each table of $page that stands between <!-- NAME --> and <!-- end -->, from the results.
def three_digits: pow(10; 2 - (log10 | floor)) as $scale | if $scale < 1 then (. * $scale | round) * (1 / $scale | round) else . * $scale | round / $scale end;
def number: three_digits | tostring | if test("\\.") then . else gsub("(?<=\\d)(?=(\\d{3})+$)"; ",") end;
def figure($name): .figures[$name] // error("\($name) has not been measured");
def shown($name; $unit):
  (if $unit == "M/s" then 1e6 else 1 end) as $per | figure($name) | map_values(. / $per | number)
  | "\(.median) \($unit) (\(.min) to \(.max))";
def ratio($ours; $theirs): figure($ours).median / figure($theirs).median;
def two_places: . * 100 | round | "\(. / 100 | floor).\(. % 100 + 100 | tostring | .[1:])";
def row: "| \(join(" | ")) |\n";
def header: row + "|\("---|" * length)\n";

def meets($relation; $bound):
  {"at most": (. <= $bound), below: (. < $bound), "at least": (. >= $bound), above: (. > $bound)}[$relation];

# Part, work, ours, the peer's name, theirs, unit, and the target for the ratio.
def targets:
  ["loopback", "8-byte send, UDP", "udp.send", "`udp_one_way`", "udp_one_way", "µs", "at most", 1.35],
  ["loopback", "8-byte send, UDP", "udp.send", "UCX on TCP", "ucx_tcp.latency", "µs", "below", 1],
  ["loopback", "8-byte send, UDP", "udp.send", "libfabric on TCP", "libfabric_tcp.latency", "µs", "below", 1],
  ["loopback", "1 MiB write, UDP", "udp.write_bandwidth", "`udp_segmented`", "udp_segmented", "MB/s", "at least", 0.6],
  ["loopback", "1 MiB write, UDP", "udp.write_bandwidth", "UCX put on TCP", "ucx_tcp.put", "MB/s", "above", 1],
  ["loopback", "1 MiB read, UDP", "udp.read_bandwidth", "`udp_segmented`", "udp_segmented", "MB/s", "at least", 0.6],
  ["loopback", "1 MiB read, UDP", "udp.read_bandwidth", "UCX get on TCP", "ucx_tcp.get", "MB/s", "above", 1],
  ["loopback", "64-byte sends in lists, UDP", "udp.rate", "UCX on TCP", "ucx_tcp.rate", "M/s", "at least", 3],
  ["loopback", "8-byte send, shared memory", "memory.send", "UCX `posix`", "ucx_posix.latency", "µs", "at most", 2],
  ["loopback", "1 MiB write, shared memory", "memory.write_bandwidth", "UCX `posix`", "ucx_posix.bandwidth", "MB/s", "at least", 1],
  ["loopback", "Whole connections, UDP", "udp.connections", "`tcp_connect`", "tcp_connect", "a second", "at least", 1],
  ["loopback", "Sends on 1,000 QPs, UDP", "udp.rate_1000", "One QP", "udp.rate", "M/s", "at least", 0.7],
  ["loopback", "Sends on 1,000 QPs, shared memory", "memory.rate_1000", "One QP", "memory.rate", "M/s", "at least", 0.7],
  ((["send_lat", "write_lat", "read_lat"][] | [., "µs", "below"]), (["write_bw", "read_bw"][] | [., "MB/s", "above"])
    | ["guest", "`ib_\(.[0])`, UDP, emulated guest", "udp.\(.[0])", "Soft-RoCE", "soft_roce.\(.[0])", .[1], .[2], 1]);

def judged:
  targets as [$part, $work, $ours, $peer, $theirs, $unit, $relation, $bound] | .[$part] | ratio($ours; $theirs) as $ratio
  | {
      $work, $peer, name: $ours, ours: shown($ours; $unit), theirs: shown($theirs; $unit),
      ratio: ($ratio | two_places), target: "\($relation) \($bound)",
      verdict: (if $ratio | meets($relation; $bound) then "Met" else "**Missed**" end)
    };

def other_work:
  ["`ib_send_lat`, shared memory", "memory.perftest_send", "UCX `posix`", "ucx_posix.latency", "µs"],
  ["8-byte send, shared memory", "memory.send", "UCX `sm`", "ucx_sm.latency", "µs"],
  ["8-byte send, shared memory", "memory.send", "libfabric `shm`", "libfabric_shm.latency", "µs"],
  ["8-byte write, shared memory", "memory.write", "UCX `posix`", "ucx_posix.latency", "µs"],
  ["`ib_write_bw`, shared memory", "memory.perftest_write_bandwidth", "UCX `posix`", "ucx_posix.bandwidth", "MB/s"],
  ["1 MiB write, shared memory", "memory.write_bandwidth", "UCX `sm`", "ucx_sm.bandwidth", "MB/s"],
  ["1 MiB send, shared memory", "memory.send_bandwidth", "UCX `posix`", "ucx_posix.bandwidth", "MB/s"],
  ["1 MiB read, shared memory", "memory.read_bandwidth", "UCX `posix`", "ucx_posix.bandwidth", "MB/s"],
  ["64-byte sends in lists, shared memory", "memory.rate", "UCX `posix`", "ucx_posix.rate", "M/s"],
  ["`ib_send_bw` in lists, shared memory", "memory.perftest_rate", "UCX `posix`", "ucx_posix.rate", "M/s"],
  ["`ib_send_lat`, UDP", "udp.perftest_send", "`udp_one_way`", "udp_one_way", "µs"],
  ["8-byte write, UDP", "udp.write", "`udp_blocking_one_way`", "udp_blocking_one_way", "µs"],
  ["8-byte write with no polling, UDP", "udp.write_unpolled", "`udp_blocking_one_way`", "udp_blocking_one_way", "µs"],
  ["`ib_write_bw`, UDP", "udp.perftest_write_bandwidth", "`udp_segmented`", "udp_segmented", "MB/s"],
  ["1 MiB write, UDP", "udp.write_bandwidth", "UCX `tag_bw` on TCP", "ucx_tcp.bandwidth", "MB/s"],
  ["`ib_send_bw` in lists, UDP", "udp.perftest_rate", "UCX on TCP", "ucx_tcp.rate", "M/s"];

def choices:
  (["work_queue", "Connect and Accept on the work queue", "connect", "a second"],
   ["pkey_cache", "The pkey cache", "connect", "a second"],
   ["array_polling", "Array polling", "rate", "M/s"]) as [$choice, $title, $benchmark, $unit]
  | (["embedded", "Embedded"], ["driver", "`DeviceIoControl`, Wine"]) as [$host, $where]
  | "\($host).all.\($benchmark)" as $with | "\($host).no_\($choice).\($benchmark)" as $without
  | [$title, $where, shown($with; $unit), shown($without; $unit), (ratio($with; $without) | two_places)];

def table($name):
  if $name == "targets" then
    (["Work", "WinVerbs", "Peer", "Ratio", "Target", ""] | header),
    (judged | [.work, .ours, "\(.peer): \(.theirs)", .ratio, .target, .verdict] | row)
  elif $name == "headline" then
    (["Work", "WinVerbs", "Ratio", "Target", ""] | header),
    ([judged] | . as $all | to_entries[] | .key as $index | .value
      | select(.verdict != "Met" or ($index == 0 or $all[$index - 1].name != .name) and (.name | test("read|_1000|write_lat") | not))
      | [.work, (.ours | sub(" \\(.*"; "")), "\(.ratio) × \(.peer)", .target, .verdict] | row)
  elif $name == "others" then
    (["Work", "WinVerbs", "Peer", "Ratio"] | header),
    (.loopback | other_work as [$work, $ours, $peer, $theirs, $unit]
      | [$work, shown($ours; $unit), "\($peer): \(shown($theirs; $unit))", (ratio($ours; $theirs) | two_places)] | row)
  elif $name == "choices" then
    (["Choice", "Host", "With", "Without", "Ratio"] | header), (.choices | choices | row)
  else error("no table is called \($name)")
  end;

. as $results
| $page | split("<!-- end -->")
| map((capture("^(?<head>.*<!-- (?<name>[a-z]+) -->\n)"; "p") | .name as $name | .head + ([$results | table($name)] | add)) // .)
| join("<!-- end -->")
