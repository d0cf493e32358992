// Tables that sort and download. A column is {key, label, show(row), kind, exports}.

const FIRST_ROWS = 10;
const MORE_ROWS = 200;
const SERIES_COLUMNS = ["op", "dtype", "device", "cluster", "framework", "timing"];

const PATH_CHARACTERS = 48;
const tail = (path) => (path.length > PATH_CHARACTERS ? `…${path.slice(1 - PATH_CHARACTERS)}` : path);

const column = {
  text: (key, label) => ({ key, label, show: (row) => row[key] ?? "–" }),
  prose: (key, label) => ({ ...column.text(key, label), kind: "prose" }),
  number: (key, label, format = amount) => ({ key, label, kind: "number", show: (row) => format(row[key]) }),
  device: (key = "device", label = "Device") => ({ key, label, show: (row) => deviceName(row[key]) }),
  path: (label = "Source") => ({
    key: "path",
    label,
    show: (row) => h("span", { title: row.path }, tail(row.file ?? "–")),
  }),
  series: (view) => ({
    ...column.prose("series", "Series"),
    exports: SERIES_COLUMNS,
    show: (row) => link({ view, series: row.series }, row.series),
  }),
  interval: (key, label, format, ends = format) => ({
    ...column.number(key, label),
    exports: [key, `${key}_low`, `${key}_high`],
    show: (row) => [format(row[key]), " ", h("small", null, span(row[`${key}_low`], row[`${key}_high`], ends))],
  }),
};

/** A cell of CSV. Text that a spreadsheet would run as a formula gets an apostrophe, as in the commands' CSV. */
function csvCell(value) {
  if (typeof value !== "string") return value ?? "";
  const runs = /^\s*[=+\-@]|^[\t\r]/.test(value) && !/^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/i.test(value);
  return `"${runs ? "'" : ""}${value.replaceAll('"', '""')}"`;
}

const keysOf = (columns) => [...new Set(columns.flatMap(({ key, exports }) => exports ?? [key]))];

function download(name, columns, rows) {
  const keys = keysOf(columns);
  const lines = [keys, ...rows.map((row) => keys.map((key) => row[key]))].map(
    (cells) => `${cells.map(csvCell).join(",")}\r\n`,
  );
  const href = URL.createObjectURL(new Blob(["\ufeff", ...lines], { type: "text/csv" })); // the mark tells Excel it is UTF-8
  h("a", { href, download: `${name}.csv` }).click();
  setTimeout(() => URL.revokeObjectURL(href));
}

const csvButton = (name, columns, rows) =>
  h(
    "button",
    { class: "quiet csv", "aria-label": `Download ${name}.csv`, click: () => download(name, columns, rows()) },
    "CSV",
  );

/** A card with a table. Columns that are empty in every row are left out; `otherwise` stands in for no rows. */
function tableCard(heading, allColumns, rows, otherwise) {
  if (!rows.length) return otherwise && card({ ...heading, about: null }, otherwise);
  const columns = allColumns.filter(({ key }) => rows.some((row) => row[key] != null));
  const [sortKey, findKey] = [`${heading.id}.sort`, `${heading.id}.find`]; // in the address; `-key` sorts downwards
  const [body, more] = [h("tbody"), h("div", { class: "more" })];
  const header = (spec) =>
    h("th", { class: spec.kind ?? null, scope: "col" }, h("button", { click: () => sortBy(spec) }, spec.label));
  const headers = new Map(columns.map((spec) => [spec.key, header(spec)]));
  const sorting = () => ({ key: state.get(sortKey)?.replace(/^-/, ""), down: state.get(sortKey)?.startsWith("-") });
  const searched = [...columns.map(({ key }) => key), ...keysOf(columns)];

  function current() {
    const words = (state.get(findKey) ?? "").toLowerCase().split(/\s+/).filter(Boolean);
    const holds = (row, word) => searched.some((key) => `${row[key] ?? ""}`.toLowerCase().includes(word));
    const found = rows.filter((row) => words.every((word) => holds(row, word)));
    const { key, down } = sorting();
    return headers.has(key) ? ordered(found, key, down ? -1 : 1) : found;
  }

  function update(count = heading.rows ?? FIRST_ROWS) {
    const [all, { key, down }] = [current(), sorting()];
    const cell = (spec, row) => h("td", { class: spec.kind ?? null, "data-label": spec.label }, spec.show(row));
    const line = (row) => columns.map((spec) => cell(spec, row));
    body.replaceChildren(...all.slice(0, count).map((row) => h("tr", null, line(row))));
    for (const [own, cell] of headers) cell.ariaSort = own === key ? (down ? "descending" : "ascending") : null;
    const extend = () => {
      update(count + MORE_ROWS);
      (more.querySelector("button") ?? table).focus({ preventScroll: true });
    };
    const rest = [
      h("button", { class: "quiet", click: extend }, "Show more"),
      note(`${whole(count)} of ${counted(all.length, "row")}`),
    ];
    more.replaceChildren(...(all.length > count ? rest : all.length ? [] : [note("No row has all of those words.")]));
  }

  function sortBy(spec) {
    const { key, down } = sorting();
    remember({ [sortKey]: ((key === spec.key ? !down : spec.kind === "number") ? "-" : "") + spec.key });
    update();
  }

  function input(event) {
    remember({ [findKey]: event.target.value });
    update();
  }

  const search =
    (rows.length > FIRST_ROWS || state.has(findKey)) &&
    h("input", { type: "search", placeholder: "Search", "aria-label": "Search", value: state.get(findKey), input });
  const tools = h("div", { class: "tools" }, search, csvButton(heading.id, allColumns, current));
  const head = h("thead", null, h("tr", null, [...headers.values()]));
  const table = h("table", { class: "list", tabindex: -1 }, head, body);
  update();
  return card({ ...heading, tools }, h("div", { class: "scroll" }, table), more);
}
