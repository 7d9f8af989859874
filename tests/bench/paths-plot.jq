# From the results to a gnuplot script for the plot of rate against round trip.
.network.figures as $figures
| [["write", "WinVerbs, writes", "lc '#0072b2' lw 3 pt 7"], ["read", "WinVerbs, reads", "lc '#009e73' lw 3 pt 5"],
   ["tcp", "TCP (cubic)", "lc '#d55e00' dt 2 pt 6"]]
| "set terminal svg size 720,420 font 'sans-serif,13' background 'white'",
  "set logscale x; set grid; set bars 0.5; set xrange [0.8:62]; set yrange [0:1000]; set xtics (1, 5, 20, 50)",
  "set xlabel 'Round trip of a path of 1 Gbit/s, ms'; set ylabel 'Mbit/s (higher is better)'; set key bottom left",
  "plot " + (map("'-' with yerrorlines \(.[2]) title '\(.[1])'") | join(", ")),
  (.[][0] as $who | ((1, 5, 20, 50) as $time | $figures["\($time)ms.\($who)"] | "\($time) \(.median) \(.min) \(.max)"), "e")
