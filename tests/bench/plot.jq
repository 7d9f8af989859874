# From the results to a gnuplot script for one plot.
{
  memory: ["WinVerbs, shared memory", "lc '#0072b2' lw 3 pt 7"],
  ucx_posix: ["UCX, posix", "lc '#0072b2' dt 2 pt 6"],
  libfabric_shm: ["libfabric, shm", "lc '#0072b2' dt 3 pt 4"],
  udp: ["WinVerbs, UDP", "lc '#d55e00' lw 3 pt 7"],
  ucx_tcp: ["UCX, TCP", "lc '#d55e00' dt 2 pt 6"],
  libfabric_tcp: ["libfabric, TCP", "lc '#d55e00' dt 3 pt 4"]
} as $styles
| reduce (.sizes.figures | to_entries[] | (.key | split(".")) + [.value] | select(.[0] == $plot))
    as [$_, $series, $size, $figure] ({}; .[$series] += ["\($size) \($figure.median) \($figure.min) \($figure.max)"])
| "set terminal svg size 720,420 font 'sans-serif,13' background 'white'",
  "set logscale xy; set grid; set bars 0.5; set xrange [5:1600000]; set xlabel 'Message size'",
  "set xtics ('8 B' 8, '256 B' 256, '4 KiB' 4096, '64 KiB' 65536, '1 MiB' 1048576)",
  if $plot == "latency"
  then "set ylabel 'One way, µs (lower is better)'; set key top left reverse Left"
  else "set ylabel 'Sends, MB/s (higher is better)'; set key bottom right"
  end,
  "plot " + (keys_unsorted | map("'-' with yerrorlines \($styles[.][1]) title '\($styles[.][0])'") | join(", ")),
  (.[] | .[], "e")
