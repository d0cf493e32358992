// "Where is this one wrong?": one series, shape by shape.

const MOST_TILES = 5;
const SERIES_CHARTS = [
  "agreement",
  "error_by_flops",
  "error_by_bytes",
  "roofline",
  "bus_bandwidth",
  "memory_bandwidth",
];
const WORST_COLUMNS = [
  column.prose("shape", "Shape"),
  column.number("time_us", "Measured (µs)"),
  column.number("predicted_us", "Predicted (µs)"),
  column.number("error", "Error", signedPercent),
  column.path(),
];

function accuracyTiles(row) {
  const interval = (key) => row[`${key}_low`] !== null && `95%: ${span(row[`${key}_low`], row[`${key}_high`], tenths)}`;
  return tiles([
    ["MAPE", percent(row.mape), interval("mape")],
    ["Median error", percent(row.median_error), interval("median_error")],
    ["Bias", signedPercent(row.bias), row.p90_error !== null && `9 in 10 within ${percent(row.p90_error)}`],
    ["Linear fit", percent(row.linear_mape), "plain regression"],
    ["Noise", percent(row.noise), row.noise === null ? "needs repeats" : "between repeats"],
    row.repeat_error !== null && ["Repeat error", percent(row.repeat_error), "on measured shapes"],
    row.time_share_pct !== null && ["Share of time", percent(row.time_share_pct), "of the fitted traced time"],
    ["Shapes", whole(row.shapes), counted(row.calls, "call")],
  ]);
}

function remarks(row, drawn) {
  if (row.mape === null)
    return notice(`The error is unknown: ${row.note}.`, h("code", null, "calib measure --out DIR"));
  const thinned =
    drawn < row.held_out_shapes &&
    `The plots are thinned to ${whole(drawn)} of the ${whole(row.held_out_shapes)} held-out shapes, the worst included. The figures use them all.`;
  const text = present([row.note && `Note: ${row.note}.`, thinned]).join(" ");
  return text !== "" && note(text);
}

function parametersCard(rows) {
  const figure = ({ parameter, ranks, value, unit, share_of_peak: share }) => [
    ranks === null ? parameter : `${parameter}, ${ranks} ranks`,
    `${amount(value)} ${unit}`,
    share !== null && `${percent(share)} of the datasheet's`,
  ];
  const columns = [
    column.text("parameter", "Parameter"),
    column.number("ranks", "Ranks", whole),
    column.number("nodes", "Nodes", whole),
    column.number("value", "Value"),
    column.text("unit", "Unit"),
    column.number("share_of_peak", "Of the datasheet's", percent),
  ];
  if (rows.length > MOST_TILES) return tableCard({ id: "parameters", title: "Parameters" }, columns, rows);
  return (
    rows.length > 0 &&
    card(
      { id: "parameters", title: "Parameters", tools: csvButton("parameters", columns, () => rows) },
      tiles(rows.map(figure)),
    )
  );
}

VIEWS.push({
  id: "series",
  question: "Where is this one wrong?",
  filters: Object.keys(FILTERS),
  parts() {
    const [offered, ofRuns] = [false, true].map((is) => filtered("accuracy").filter((row) => isRun(row) === is));
    if (!offered.length && ofRuns.length)
      return notice("The model of whole runs has no shapes.", link({ view: "runs" }, "See its errors with the runs"));
    if (!offered.length)
      return empty("accuracy", "No operation has a fitted model.", "calib ingest traces/ && calib fit");
    const usual = foremost(offered).series;
    const series = choose("series", "Series", distinct(inFleetOrder(offered), "series"), { usual });
    const [row] = having(offered, { series });
    const own = (name) => having(sheet(name), { series });
    const shapes = own("shapes");
    const worst = shapes.filter(({ error }) => error !== null).sort((a, b) => Math.abs(b.error) - Math.abs(a.error));
    const charts = present(SERIES_CHARTS.map((name) => chartCard(name, own, { width: "third" })));
    return [
      accuracyTiles(row),
      remarks(row, shapes.length),
      charts,
      parametersCard(own("parameters")),
      tableCard({ id: "worst", title: "Worst shapes" }, WORST_COLUMNS, worst.slice(0, payload.worst_shapes)),
    ];
  },
});
