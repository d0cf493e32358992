// "Can I trust the models?": what needs attention, then the grid of operations and devices.

const DEVICES_IN_SIGHT = 5; // at 1280 pixels
const GRADES = [
  { name: "good", below: 5, label: "under 5%" },
  { name: "fair", below: 10, label: "5 to 10%" },
  { name: "weak", below: 20, label: "10 to 20%" },
  { name: "poor", below: Infinity, label: "▲ over 20%" },
];
const ACCURACY_COLUMNS = [
  { ...column.series(), show: (row) => link(seriesAddress(row), row.series) },
  column.number("shapes", "Shapes", whole),
  column.interval("mape", "MAPE", percent, tenths),
  column.interval("median_error", "Median error", percent, tenths),
  column.number("bias", "Bias", signedPercent),
  column.number("linear_mape", "Linear fit", percent),
  column.number("noise", "Noise", percent),
];

/** A link to a series' own view. The whole-run correction is shown with the runs. */
const seriesAddress = (row) =>
  row.op === "training_step" ? { view: "runs", device: row.device } : { view: "series", series: row.series };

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

/** The best supported of a cell's series. Errors of different series are never averaged. */
function gridCell(rows) {
  if (!rows.length) return h("td", null, h("span"));
  const scored = rows.filter((row) => row.mape !== null);
  const [row] = ordered(scored.length ? scored : rows, "shapes", -1);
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
    counted(row.shapes, row.op === "training_step" ? "setup" : "shape"),
    rows.length > 1 && ` · +${rows.length - 1} series`,
  );
  const title = rows.map((each) => `${each.series}: ${percent(each.mape)}`).join("\n");
  return h("td", null, h("a", { class: grade, href: address(seriesAddress(row)), title }, figures, support));
}

function gridCard(rows) {
  const measured = new Set(distinct(rows, "device"));
  const ids = [...devices.keys()].filter((id) => measured.has(id));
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
  const body = payload.choices.op.filter((op) => rows.some((row) => row.op === op)).map(line);
  const isLarge = ids.length > DEVICES_IN_SIGHT;
  const key = [...GRADES, { name: "unscored", label: "not scored" }].map(({ name, label }) =>
    h("span", null, h("i", { class: name }), label),
  );
  const about =
    "MAPE and median error on held-out shapes, with 95% intervals. Of several series, a cell shows the one with most shapes.";
  return card(
    { id: "grid", title: "Operations and devices", about, tools: csvButton("accuracy", ACCURACY_COLUMNS, () => rows) },
    h(
      "div",
      { class: "legend" },
      key,
      isLarge && h("b", null, `Scroll for all ${body.length} operations and ${ids.length} devices.`),
    ),
    h(
      "div",
      { class: isLarge ? "scroll window" : "scroll", tabindex: 0 },
      h(
        "table",
        { class: "matrix", style: `--devices: ${ids.length}` },
        h("thead", null, head),
        h("tbody", null, body),
      ),
    ),
  );
}

/** The series that matter most are drawn, in the grid's order, so that one operation's devices lie together. */
function inGridOrder(rows) {
  const scored = rows.filter((row) => row.mape !== null);
  const [limit, ids] = [rowLimit(payload.charts.accuracy), [...devices.keys()]];
  const place = (row) => payload.choices.op.indexOf(row.op) * ids.length + ids.indexOf(row.device);
  return [...scored.slice(0, limit).sort((a, b) => place(a) - place(b)), ...scored.slice(limit)];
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
      "Linear fit: the MAPE of a plain regression on the same shapes. Noise: the spread between repeats of a shape.";
    return [
      findingsCard(),
      gridCard(rows),
      chartCard("accuracy", () => inGridOrder(rows)),
      tableCard(
        { id: "accuracy", title: "Every series, the least accurate first", about },
        ACCURACY_COLUMNS,
        ordered(rows, "mape", -1),
      ),
    ];
  },
});
