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

const TRANSFER_COLUMNS = [
  column.device("baseline_device", "Model of"),
  column.device("device", "Scored on"),
  { ...column.text("operation", "Operation"), exports: ["op", "dtype"] },
  { ...column.text("framework", "Framework"), exports: ["framework", "timing"] },
  column.number("shapes", "Shapes", whole),
  column.interval("mape", "MAPE", percent, tenths),
  column.interval("median_error", "Median error", percent, tenths),
  column.number("bias", "Bias", signedPercent),
];

function transfersCard(rows, otherwise) {
  const title = "How each generation's model fares on later ones";
  const about = "The older model is given only the newer datasheet. A positive bias predicts too long a time.";
  return tableCard({ id: "transfers", title, about }, TRANSFER_COLUMNS, rows, otherwise);
}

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
    const operation = choose("operation", "Operation and dtype", distinct(inFleetOrder(offered), "operation"), {
      usual: offered[0].operation,
    });
    const sizes = distinct(having(comparisons, { operation }), "size");
    const size = choose("size", "Size (thirds of the shared shapes)", sizes, { usual: "all" });
    const own = (name) => having(filtered(name), name === "speedups" ? { operation, size } : { operation });
    const mixed =
      own("speedups").some((row) => row.caveat) && "* The frameworks differ, so software has a share in it.";
    return [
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
        inFleetOrder(having(comparisons, { size })),
      ),
      transfersCard(own("transfers")),
    ];
  },
});
