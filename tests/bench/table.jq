# From lines of "name value", several for each name, to Markdown tables.
def rounded: if . >= 100 then round else . * 100 | round / 100 end;
def median: sort | .[length / 2 | floor];
def shown($unit): "\(median | rounded) \($unit) (\(min | rounded) to \(max | rounded))";

reduce (inputs | split(" ")) as [$name, $value] ({}; .[$name] += [$value | tonumber])
| . as $all
| def table($link; $peer): "| \($link) | WinVerbs | \($peer) | Ratio |", "|---|---|---|---|", (
    .[] as [$work, $ours, $theirs, $unit]
    | "| \($work) | \($all[$ours] | shown($unit)) | `\($theirs)` \($all[$theirs] | shown($unit)) | \(($all[$ours] | median) / ($all[$theirs] | median) | rounded) |"
  );
  (
    [
      ["8-byte send, one way", "memory_send", "tag_lat", "µs"],
      ["8-byte write, watched in memory after polling its completion", "memory_write", "tag_lat", "µs"],
      ["1 MiB sends", "memory_send_bandwidth", "tag_bw", "MB/s"],
      ["1 MiB writes", "memory_write_bandwidth", "tag_bw", "MB/s"],
      ["1 MiB reads", "memory_read_bandwidth", "tag_bw", "MB/s"]
    ] | table("Through shared memory"; "UCX")
  ), "", (
    [
      ["8-byte send, one way", "send", "udp_one_way", "µs"],
      ["8-byte write, watched in memory after polling its completion", "write", "udp_blocking_one_way", "µs"],
      ["8-byte write, watched in memory with no polling", "write_unpolled", "udp_blocking_one_way", "µs"],
      ["1 MiB writes", "write_bandwidth", "udp_segmented", "MB/s"],
      ["1 MiB reads", "read_bandwidth", "udp_segmented", "MB/s"],
      ["Whole connections", "connections", "tcp_connect", "a second"]
    ] | table("Over UDP"; "Plain sockets")
  )
