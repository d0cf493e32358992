// "What did the new hardware buy?": one operation across the generations.

const place = (prefix, label) => ({
  key: `${prefix}device`,
  label,
  exports: ["device", "cluster", "framework"].map((name) => prefix + name),
  show: (row) => [deviceName(row[`${prefix}device`]), " ", h("small", null, row[`${prefix}cluster`])],
});
const SPEEDUP_COLUMNS = [
  { ...column.text("operation", "Operation"), exports: ["op", "dtype", "timing", "size"] },
  place("baseline_", "Baseline"),
  place("", "Against"),
  { ...column.prose("software", "Framework"), exports: ["caveat"] },
  column.number("shapes", "Shapes", whole),
  column.interval("speedup", "Speed-up", times, hundredths),
  column.number("datasheet_speedup", "Datasheet", times),
];

VIEWS.push({
  id: "hardware",
  question: "What did the new hardware buy?",
  filters: Object.keys(FILTERS),
  parts() {
    const comparisons = filtered("speedups");
    const offered = [...ordered(comparisons, "shapes", -1), ...filtered("transfers"), ...filtered("peaks")];
    const unshared = empty(
      "speedups",
      "No two devices or clusters share a shape.",
      "calib ingest other-device/ --cluster NAME",
    );
    if (!offered.length) return unshared;
    const operation = choice("operation", distinct(offered, "operation"));
    const sizes = distinct(having(comparisons, { operation }), "size");
    const size = choice("size", sizes);
    const own = (name) => having(filtered(name), name === "speedups" ? { operation, size } : { operation });
    const mixed =
      own("speedups").some((row) => row.caveat) && "* The frameworks differ, so software has a share in it.";
    return [
      pickers(
        picker("operation", "Operation and dtype", distinct(ordered(offered, "operation"), "operation"), {
          chosen: operation,
        }),
        sizes.length > 1 && picker("size", "Size (thirds of the shared shapes)", sizes, { chosen: size }),
      ),
      chartCard("speedup", own, { about: mixed, otherwise: unshared }),
      chartCard("share_of_peak", own, {
        width: "half",
        otherwise: empty("peaks", "These devices have no datasheet figure for this operation. Add one in calib.toml."),
      }),
      chartCard("next_generation", own, {
        width: "half",
        otherwise: empty("transfers", "This needs fitted models of two generations.", "calib fit"),
      }),
      tableCard(
        { id: "speedups", title: `Every operation, ${size === "all" ? "all sizes" : `${size} shapes`}` },
        SPEEDUP_COLUMNS,
        ordered(having(comparisons, { size }), "shapes", -1),
      ),
    ];
  },
});
