// "Can I trust the models?": what needs attention, then the grid of operations and devices.

const DEVICES_IN_SIGHT = 5; // at 1280 pixels
const NOTABLE_SHARE_PCT = 1;
const GRADES = [
  { name: "good", below: 5, label: "under 5%" },
  { name: "fair", below: 10, label: "5 to 10%" },
  { name: "weak", below: 20, label: "10 to 20%" },
  { name: "poor", below: Infinity, label: "▲ over 20%" },
];
const ACCURACY_COLUMNS = [
  { ...column.series(), show: (row) => link(seriesAddress(row), row.series) },
  column.number("time_share_pct", "Share of time", percent),
  column.number("shapes", "Shapes", whole),
  column.interval("mape", "MAPE", percent, tenths),
  column.interval("median_error", "Median error", percent, tenths),
  column.number("bias", "Bias", signedPercent),
  column.number("linear_mape", "Linear fit", percent),
  column.number("repeat_error", "Repeat error", percent),
  column.number("noise", "Noise", percent),
];

/** A link to a series' own view. The whole-run correction is shown with the runs. */
const seriesAddress = (row) =>
  isRun(row) ? { view: "runs", device: row.device } : { view: "series", series: row.series };

function findingsCard() {
  const item = ({ topic, tone, text, place }, index, all) => {
    const onward = place && [" ", h("a", { href: `#${new URLSearchParams(place)}` }, "Look →")];
    return h(
      "li",
      null,
      topic === all[index - 1]?.topic ? h("span") : chip(topic, tone),
      h("span", null, text, onward),
    );
  };
  return h("section", { id: "findings", class: "card" }, h("ul", { class: "findings" }, payload.findings.map(item)));
}

/** Series by the time that they take; those that take next to none, by their shapes. */
const notableShare = (row) => (row.time_share_pct >= NOTABLE_SHARE_PCT ? row.time_share_pct : 0);
const byWeight = (rows) => rows.toSorted((a, b) => notableShare(b) - notableShare(a) || b.shapes - a.shapes);
const foremost = (rows) => byWeight(rows).find((row) => row.mape !== null) ?? byWeight(rows)[0];

/** One of a cell's series. Errors of different series are never averaged. */
function gridCell(rows) {
  if (!rows.length) return h("td", null, h("span"));
  const row = foremost(rows);
  const grade = row.mape === null ? "unscored" : GRADES.find(({ below }) => row.mape < below).name;
  const line = (...text) => h("small", { class: "line" }, text);
  const figures =
    row.mape === null
      ? [line("too few to hold out"), row.noise !== null && line(`noise ${percent(row.noise)}`)]
      : [
          h("b", null, grade === "poor" && "▲ ", percent(row.mape)),
          " ",
          h("small", null, span(row.mape_low, row.mape_high, tenths)),
          line(`median ${tenths(row.median_error)} ${span(row.median_error_low, row.median_error_high, tenths)}`),
        ];
  const support = line(
    counted(row.shapes, isRun(row) ? "setup" : "shape"),
    rows.length > 1 && ` · +${rows.length - 1} series`,
  );
  const variant = present([row.dtype, row.framework]).join(" · ");
  const share = notableShare(row) > 0 && line(`${percent(row.time_share_pct)} of traced time`);
  const title = rows.map((each) => `${each.series}: ${percent(each.mape)}`).join("\n");
  const lines = [h("small", { class: "line variant" }, variant), figures, support, share];
  return h("td", null, h("a", { class: grade, ...to(seriesAddress(row)), title }, lines));
}

function gridCard(all) {
  const measured = [...Map.groupBy(all, (row) => row.device).values()];
  const weight = (own) => total(own, "time_share_pct") / 100 + total(own, "shapes") / total(all, "shapes");
  const rows = measured
    .sort((a, b) => weight(b) - weight(a))
    .slice(0, state.has("wide") ? Infinity : DEVICES_IN_SIGHT)
    .flat();
  const ids = distinct(ordered(rows, "device"), "device");
  const cells = Map.groupBy(rows, (row) => JSON.stringify([row.op, row.device]));
  const line = (op) =>
    h(
      "tr",
      null,
      h("th", { scope: "row" }, op.replace("_backward", " backward")),
      ids.map((id) => gridCell(cells.get(JSON.stringify([op, id])) ?? [])),
    );
  const head = h(
    "tr",
    null,
    h("th"),
    ids.map((id) => h("th", { scope: "col" }, deviceName(id))),
  );
  const share = (op) => total(having(rows, { op }), "time_share_pct");
  const ops = distinct(inFleetOrder(rows), "op").sort((a, b) => share(b) - share(a));
  const fewer = ids.length < measured.length && [
    `The ${ids.length} most measured devices. `,
    h("a", { id: "widen", ...to({ wide: "yes" }) }, `Show all ${measured.length}`),
  ];
  const key = [...GRADES, { name: "unscored", label: "not scored" }].map(({ name, label }) =>
    h("span", null, h("i", { class: name }), label),
  );
  const about =
    "MAPE and median error on held-out shapes, with 95% intervals. Of several series, a cell shows the costliest, else the best measured.";
  return card(
    { id: "grid", title: "Operations and devices", about, tools: csvButton("accuracy", ACCURACY_COLUMNS, () => all) },
    h("div", { class: "legend" }, key, fewer && h("b", null, fewer)),
    h(
      "div",
      { class: "scroll window", tabindex: 0 },
      h(
        "table",
        { class: "matrix", style: `--devices: ${ids.length}` },
        h("thead", null, head),
        h("tbody", null, ops.map(line)),
      ),
    ),
  );
}

/** The series that matter most are drawn, in the grid's order, so that one operation's devices lie together. */
function inGridOrder(rows) {
  const [scored, limit] = [byWeight(rows).filter((row) => row.mape !== null), rowLimit(payload.charts.accuracy)];
  return [...inFleetOrder(scored.slice(0, limit)), ...scored.slice(limit)];
}

VIEWS.push({
  id: "trust",
  question: "Can I trust the models?",
  filters: Object.keys(FILTERS),
  parts() {
    const rows = filtered("accuracy");
    const command = sheet("sources").length ? "calib fit" : "calib ingest traces/ && calib fit";
    if (!rows.length) return [findingsCard(), empty("accuracy", "No cost models have been fitted.", command)];
    const about =
      "Linear fit: the MAPE of a plain regression. Repeat error: that of a measured shape's later calls. Noise: the spread between repeats of a shape.";
    return [
      findingsCard(),
      gridCard(rows),
      chartCard("accuracy", () => inGridOrder(rows)),
      tableCard(
        { id: "accuracy", title: "Every series, the most time first", about },
        ACCURACY_COLUMNS,
        byWeight(rows),
      ),
    ];
  },
});
