# Replaces one part of the results with the medians and spreads of lines of "name value".
def significant: pow(10; 3 - ([., 0.001] | max | log10 | floor)) as $scale | if $scale < 1 then round else . * $scale | round / $scale end;
def median: sort | (.[(length - 1) / 2 | floor] + .[length / 2 | floor]) / 2;

reduce (inputs | split(" ")) as [$name, $value] ({}; .[$name] += [$value | tonumber])
| ($old[0] // {}) + {
    ($part): {
      $machine,
      rounds: (first(.[]) | length),
      figures: map_values({median: median, min: min, max: max} | map_values(significant))
    }
  }
