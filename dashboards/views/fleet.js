// "How is the fleet drifting?": operation × device × week, then one operation across the generations.

const HEAT_ROWS = 15;
const NAME_SLOTS = 6;
const FULL_RATIO = 1.3; // the change, either way, and the MAPE at which a cell's colour is strongest
const FULL_MAPE = 25;
const signedWhole = (value) => `${value > 0 ? "+" : ""}${whole(value + 0)}%`; // adding 0 takes the sign off −0
const percentChange = known((ratio) => signedWhole(Math.round(100 * (ratio - 1))));
const ofRatio = (key, label) => ({
  key,
  label,
  format: percentChange,
  heat: (ratio) => Math.log(ratio) / Math.log(FULL_RATIO),
  scale: [1 / FULL_RATIO, 0.9, 1, 1.1, FULL_RATIO],
});
const MEASURES = {
  baseline: ofRatio("ratio", "Cost against the baseline"),
  first: ofRatio("cost", "Cost against the first period"),
  error: {
    key: "mape",
    label: "Prospective error",
    format: percent,
    heat: (mape) => mape / FULL_MAPE,
    scale: [0, 5, 10, FULL_MAPE],
  },
};
const FLEET_EXPORTS = ["week", "version", "verdict", "accepted"];

function heatStyle(measure, value) {
  const heat = measure.heat(value);
  return `--hue: var(${heat > 0 ? "--slower" : "--faster"}); --heat: ${100 * Math.min(1, Math.abs(heat))}%`;
}

/** One period. A week with several versions has one for each. */
function heatCell(measure, row) {
  const [value, low, high] = ["", "_low", "_high"].map((end) => row[measure.key + end]);
  const figure = value === null ? "nothing to compare" : `${measure.format(value)} ${span(low, high, measure.format)}`;
  const title = present([row.series, row.period, figure, row.verdict, row.accepted && "accepted"]).join("\n");
  const marks = [
    value === null && "blank",
    row.switched && "switched",
    row.is_change && (row.accepted ? "accepted" : "changed"),
  ];
  const attributes = { class: present(marks).join(" "), style: value !== null && heatStyle(measure, value), title };
  const text = h("span", null, value === null ? "·" : measure.format(value));
  return h("a", { ...attributes, "aria-label": title, ...to({ view: "changes", series: row.series }) }, text);
}

function heatCard(rows, measure) {
  const groups = (rows, ...keys) => [
    ...Map.groupBy(rows, (row) => JSON.stringify(keys.map((key) => row[key]))).values(),
  ];
  const changed = (rows) => rows.some((row) => row.is_change);
  const all = groups(inFleetOrder(rows), "operation", "framework", "timing").sort((a, b) => changed(b) - changed(a));
  const lines = all.slice(0, state.has("long") ? Infinity : HEAT_ROWS);
  const places = groups(ordered(ordered(lines.flat(), "cluster"), "device"), "device", "cluster").map((own) => {
    const weeks = distinct(own, "week").sort();
    const versions = (week) => Math.max(...groups(having(own, { week }), "series").map((rows) => rows.length));
    return { at: { device: own[0].device, cluster: own[0].cluster }, weeks, slots: weeks.map(versions) };
  });
  // Every period is as wide as every other, but a device has room for its name.
  const sum = (counts) => counts.reduce((a, b) => a + b);
  const least = Math.min(sum(places.flatMap(({ slots }) => slots)) / places.length, NAME_SLOTS);
  const widths = places.map(({ slots }) => slots.map((count) => count * Math.max(1, least / sum(slots))));
  const cols = (own) => [
    h("col", { class: "gap" }),
    own.map((width) => h("col", { style: `width: calc(${width} * var(--slot))` })),
  ];
  const placeHead = ({ at, weeks }) => [
    h("td"),
    h(
      "th",
      { scope: "colgroup", colspan: weeks.length, title: present([at.device, at.cluster]).join(" at ") },
      deviceName(at.device),
      at.cluster && h("small", null, ` ${at.cluster}`),
    ),
  ];
  const weekHead = (week) => h("th", { scope: "col", title: week }, h("div", null, h("span", null, week.slice(5))));
  const weekHeads = ({ weeks }) => [h("td"), weeks.map(weekHead)];
  const line = (own) => {
    const [{ operation, framework, timing }] = own;
    const isAmbiguous = distinct(having(rows, { operation, framework }), "timing").length > 1;
    const variant = present([framework, isAmbiguous && timing]).join(" · ");
    const cells = ({ at, weeks }) => {
      const byWeek = Map.groupBy(having(own, at), (row) => row.week);
      const periods = (week) => byWeek.get(week)?.map((row) => heatCell(measure, row));
      return [h("td"), weeks.map((week) => h("td", null, h("div", null, periods(week))))];
    };
    const name = h("th", { scope: "row", title: `${operation} ${variant}` }, operation, " ", h("small", null, variant));
    return h("tr", null, name, places.map(cells));
  };
  const key = (text, attributes) => h("span", null, h("i", attributes), text);
  const legend = [
    measure.scale.map((value) => key(measure.format(value), { style: heatStyle(measure, value) })),
    key("change", { class: "changed" }),
    key("accepted", { class: "accepted" }),
    key("new version", { class: "switched" }),
    key("first, or no like shapes", { class: "blank" }),
  ];
  const exports = [...SERIES_COLUMNS, ...FLEET_EXPORTS, ...["", "_low", "_high"].map((end) => measure.key + end)];
  const weeks = distinct(rows, "week").sort();
  const about = `${[...new Set([weeks[0], weeks.at(-1)])].join(" to ")}. The oldest generation is on the left, and operations that changed come first. A cell leads to its series.`;
  const head = h(
    "thead",
    null,
    h("tr", null, h("td", { rowspan: 2, class: "corner" }), places.map(placeHead)),
    h("tr", null, places.map(weekHeads)),
  );
  const colgroup = h("colgroup", null, h("col", { class: "names" }), widths.map(cols));
  const table = h(
    "table",
    { class: "heat", style: `--slots: ${sum(widths.flat())}; --places: ${places.length}` },
    colgroup,
    head,
    h("tbody", null, lines.map(line)),
  );
  return card(
    { id: "heat", title: measure.label, about, tools: csvButton("fleet", [{ exports }], () => rows) },
    h("div", { class: "scroll" }, table),
    h(
      "div",
      { class: "legend heat" },
      legend,
      lines.length < all.length &&
        h("a", { id: "lengthen", ...to({ long: "yes" }) }, `Show all ${all.length} operations`),
    ),
  );
}

/** The operation with most to show: a change, then many generations. */
function tellingOperation(rows) {
  const weight = (own) => 100 * own.some((row) => row.is_change) + distinct(own, "device").length;
  const operations = [...Map.groupBy(inFleetOrder(rows), (row) => row.operation).values()];
  return operations.sort((a, b) => weight(b) - weight(a))[0][0].operation;
}

VIEWS.push({
  id: "fleet",
  question: "How is the fleet drifting?",
  filters: Object.keys(FILTERS),
  parts() {
    const [periods, transfers] = [filtered("fleet"), inFleetOrder(filtered("transfers"))];
    if (!periods.length) return [noHistory("fleet"), transfersCard(transfers)];
    const measure = MEASURES[choose("measure", "Colour", Object.keys(MEASURES), { name: (id) => MEASURES[id].label })];
    const count = choose("weeks", "Latest weeks", [6, 13, 26, 52], { usual: 13 });
    const weeks = new Set(distinct(periods, "week").sort().slice(-count));
    const recent = periods.filter((row) => weeks.has(row.week));
    const operation = choose("operation", "Operation of the plots", distinct(inFleetOrder(periods), "operation"), {
      usual: tellingOperation(recent),
    });
    const own = () => having(periods, { operation });
    const errors = chartCard("fleet_error", own, { width: "half", subject: operation });
    return [
      heatCard(recent, measure),
      chartCard("fleet_cost", own, { width: errors && "half", subject: operation }),
      errors,
      transfersCard(
        transfers.sort((a, b) => (b.operation === operation) - (a.operation === operation)),
        empty("transfers", "This needs fitted models of two generations.", "calib fit"),
      ),
    ];
  },
});
