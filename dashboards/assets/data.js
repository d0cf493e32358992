// The page's data, and its address, which holds all of its state. The scripts are joined into one module.

async function unpack(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

const payload = await unpack(document.getElementById("payload").textContent);
const devices = new Map(payload.devices.map((device, age) => [device.id, { ...device, age }])); // oldest first
const decoded = new Map();
const VIEWS = []; // each view's script adds its own

/** A sheet's rows. They are made on first use, so that the first view doesn't wait for the scatter plots' points. */
function sheet(name) {
  if (!decoded.has(name)) {
    const { length, columns } = payload.sheets[name];
    const rows = Array.from({ length }, () => ({}));
    for (const [column, { words, cells }] of Object.entries(columns)) {
      cells.forEach((cell, index) => (rows[index][column] = words && cell !== null ? words[cell] : cell));
    }
    decoded.set(name, rows);
  }
  return decoded.get(name);
}

const FILTERS = { op: "Operation", device: "Device", dtype: "Dtype", cluster: "Cluster" };
let state = new URLSearchParams();

/** The address after some changes; null removes a part. Another view keeps only the filters. */
function address(changes) {
  const leaving = "view" in changes && changes.view !== state.get("view");
  const next = new URLSearchParams([...state].filter(([key]) => !leaving || Object.hasOwn(FILTERS, key)));
  for (const [key, value] of Object.entries(changes)) {
    if (value === null || value === "") next.delete(key);
    else next.set(key, value);
  }
  return `#${next}`;
}

/** Write the state into the address, with no new entry in the history and no new drawing. */
function remember(changes = {}) {
  history.replaceState(null, "", address(changes));
  state = new URLSearchParams(location.hash.slice(1));
  if ("shown" in document.body.dataset) document.body.dataset.shown = location.hash;
}

/** The rows that pass every filter that their sheet has a column for. A comparison passes by either side. */
function filtered(name) {
  const { columns } = payload.sheets[name];
  const active = Object.keys(FILTERS)
    .filter((key) => state.has(key) && key in columns)
    .map((key) => [key, state.get(key)]);
  return sheet(name).filter((row) =>
    active.every(([key, value]) => row[key] === value || row[`baseline_${key}`] === value),
  );
}

const distinct = (rows, column) => [...new Set(rows.map((row) => row[column]))].filter((value) => value !== null);
const having = (rows, wanted) => rows.filter((row) => Object.keys(wanted).every((key) => row[key] === wanted[key]));

/** Rows in the order of a column, devices by generation, with unknown values last in either direction. */
function ordered(rows, column, direction = 1) {
  const collator = new Intl.Collator("en", { numeric: true });
  const key = column.endsWith("device") ? (id) => devices.get(id)?.age ?? Infinity : (value) => value;
  return rows.toSorted(({ [column]: a }, { [column]: b }) => {
    if (a === null || b === null) return (a === null) - (b === null);
    return direction * (typeof key(a) === "string" ? collator.compare(a, b) : key(a) - key(b));
  });
}

/** Rows by operation and dtype, then by generation. */
const inFleetOrder = (rows) =>
  ordered(ordered(rows, "device"), "dtype").sort(
    (a, b) => payload.choices.op.indexOf(a.op) - payload.choices.op.indexOf(b.op),
  );

const isRun = (row) => row.op === "training_step";
const total = (rows, column) => rows.reduce((sum, row) => sum + (row[column] ?? 0), 0);
