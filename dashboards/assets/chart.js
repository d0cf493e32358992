// Each kind of plot was rendered once by HoloViews. Here it is embedded on first use, and its data is swapped.

const ROW_PX = 30;
const AXIS_PX = 60;
const MOST_ROWS = 300; // a taller canvas is more than browsers allow
const PADDING = 0.05;
const NAMES_SHARE = 0.38; // of a plot's width, at most
const CHARACTER_PX = 7;
const figures = new Map();
const pendingDraws = [];

/** A layer's rows among those offered: the ones that it is meant for, and that have all of their coordinates. */
function layerRows(layer, rowsOf) {
  const meant = (row) => !layer.only || layer.only[1].includes(row[layer.only[0]]);
  return rowsOf(layer.sheet).filter((row) => meant(row) && layer.at.every((key) => row[key] != null));
}

/** The values of a layer on one axis. Coordinates alternate x and y, and a line's are lists. */
const coordinates = (layer, rows, axis) =>
  layer.at.filter((_, index) => index % 2 === axis).flatMap((key) => rows.flatMap((row) => row[key]));

const rowLimit = (chart) => (chart.limit === null ? Infinity : state.has("tall") ? MOST_ROWS : chart.limit);

/** Each layer's rows, and the labels of the axis of categories if there is one, in order of first appearance. */
function arrange(chart, rowsOf) {
  const rows = chart.layers.map((layer) => layerRows(layer, rowsOf));
  if (chart.categories === null) return { rows, labels: null };
  const all = [...new Set(chart.layers.flatMap((layer, index) => coordinates(layer, rows[index], chart.categories)))];
  const labels = all.slice(0, rowLimit(chart));
  const kept = new Set(labels);
  const isKept = (layer) => (row) => coordinates(layer, [row], chart.categories).every((label) => kept.has(label));
  return {
    rows: chart.layers.map((layer, index) => rows[index].filter(isKept(layer))),
    labels,
    omitted: all.length - labels.length,
  };
}

function sourceData(layer, rows) {
  const data = Object.fromEntries(layer.fields.map((key) => [key, rows.map((row) => row[key] ?? NaN)]));
  layer.at.forEach((key, index) => {
    data[layer.slots[index]] = rows.map((row) => (layer.element === "Polygons" ? [[row[key]]] : row[key]));
  });
  for (const key of ["colour", "marker"])
    data[key] = rows.map((row) => (devices.get(row.device) ?? payload.nobody)[key]);
  return data;
}

function padded(values, logarithmic) {
  const [forth, back] = logarithmic ? [Math.log, Math.exp] : [Number, Number];
  const scaled = values.map(forth).filter(Number.isFinite);
  if (!scaled.length) return [1, 10];
  const [low, high] = [Math.min, Math.max].map((pick) => scaled.reduce((a, b) => pick(a, b)));
  const margin = (high - low) * PADDING || (logarithmic ? 0.5 : Math.abs(high) / 10 || 1);
  return [!logarithmic && low === 0 ? 0 : back(low - margin), back(high + margin)];
}

function extent(chart, rows, axis) {
  const along = (axis) =>
    chart.layers.flatMap((layer, index) => (layer.frames ? coordinates(layer, rows[index], axis) : []));
  return padded([...(chart.square ? [0, 1] : [axis]).flatMap(along), ...chart.includes[axis]], chart.log[axis]);
}

async function draw(chart, figure, { rows, labels }, xlabel) {
  figure.model ??= Bokeh.embed.embed_item(figure.template, figure.element).then((views) => [...views][0].model);
  const plot = await figure.model;
  chart.layers.forEach((layer, index) => {
    plot.document.get_model_by_name(`layer-${index}`).data_source.data = sourceData(layer, rows[index]);
  });
  if (xlabel) plot.below[0].axis_label = xlabel;
  if (chart.categories === 1)
    plot.left[0].formatter.args = { room: Math.round((NAMES_SHARE * figure.element.clientWidth) / CHARACTER_PX) };
  [plot.x_range, plot.y_range].forEach((range, axis) => {
    if (axis === chart.categories) return range.setv({ factors: axis ? labels.toReversed() : labels });
    const [start, end] = extent(chart, rows, axis);
    range.setv({ start, end, reset_start: start, reset_end: end });
  });
}

/** All that the plot would draw of its main sheet, had it room. */
function figureRows({ layers, sheet }, rowsOf) {
  const drawn = new Set(having(layers, { sheet }).flatMap((layer) => layerRows(layer, rowsOf)));
  return rowsOf(sheet).filter((row) => drawn.has(row));
}

function legend(chart, rows) {
  const drawn = chart.layers.map((layer, index) => [layer, rows[index]]).filter(([, rows]) => rows.length);
  const ids = new Set(drawn.filter(([layer]) => layer.colour === null).flatMap(([, rows]) => distinct(rows, "device")));
  const look = (ids.size === 1 && devices.get([...ids][0])) || payload.nobody;
  const mark = ({ swatch: own, colour, label }) =>
    h("span", null, swatch({ ...own, marker: own.marker ?? look.marker, colour: colour ?? look.colour }), label);
  const marks = drawn.filter(([layer]) => layer.label).map(([layer]) => mark(layer));
  const isNamed = chart.categories === 1 || chart.one_of.includes("series"); // by its row, or by the view
  const named = isNamed ? [] : [...devices.keys()].filter((id) => ids.has(id));
  const isUnplaced = ([layer, rows]) => layer.colour === null && rows.some((row) => row.device === null);
  const unplaced = !isNamed && drawn.some(isUnplaced) && h("span", null, swatch(payload.nobody), "no device");
  return h("div", { class: "legend" }, named.map(deviceName), unplaced, marks);
}

/** A card with a plot of the rows that `rowsOf(sheet)` offers; `otherwise` stands in for no rows. */
function chartCard(name, rowsOf, { subject, about, width, otherwise, xlabel, control, leastPx = 0 } = {}) {
  const chart = payload.charts[name];
  const arranged = arrange(chart, rowsOf);
  const heading = { id: `chart-${name}`, title: present([chart.title, subject]).join(": "), width };
  if (!arranged.rows.some((rows) => rows.length)) return otherwise && card(heading, otherwise);
  if (!figures.has(name))
    figures.set(name, {
      template: payload.templates[name],
      element: h("div", { class: "plot", role: "img", "aria-label": chart.title }),
    });
  const figure = figures.get(name);
  const rowsPx = chart.categories === 1 && Math.max(leastPx, AXIS_PX + ROW_PX * arranged.labels.length);
  figure.element.style.height = rowsPx ? `${rowsPx}px` : "";
  pendingDraws.push(() => draw(chart, figure, arranged, xlabel));
  const cut =
    arranged.omitted > 0 &&
    `${arranged.labels.length} of ${whole(arranged.labels.length + arranged.omitted)} rows are drawn.`;
  const taller = cut && !state.has("tall") && h("a", { class: "quiet", ...to({ tall: "yes" }) }, "Draw more");
  const csv = csvButton(name, [{ exports: chart.exports }], () => figureRows(chart, rowsOf));
  const tools = h("div", { class: "tools" }, control, taller, csv);
  return card(
    { ...heading, about: present([chart.about, about, cut]).join(" "), tools },
    figure.element,
    legend(chart, arranged.rows),
  );
}
