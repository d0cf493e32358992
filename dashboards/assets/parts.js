// The parts that views are made of. Text only ever enters the page as text nodes and attribute values.

function h(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value !== null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  for (const child of present(children)) element.append(child);
  return element;
}

const present = (children) => children.flat(Infinity).filter((child) => child != null && child !== false);
const known = (format) => (value) => (value == null ? "–" : format(value));
const fixed = (decimals) => {
  const format = new Intl.NumberFormat("en", { minimumFractionDigits: decimals, maximumFractionDigits: decimals });
  return known((value) => format.format(value).replace("-", "−"));
};
const [whole, tenths, hundredths] = [0, 1, 2].map(fixed);
const amount = known((value) =>
  Math.abs(value) >= 1000 ? whole(value) : `${Number(value.toPrecision(4))}`.replace("-", "−"),
);
const percent = known((value) => `${tenths(value)}%`);
const signedPercent = known((value) => `${value > 0 ? "+" : ""}${percent(value)}`);
const times = known((value) => `${hundredths(value)}×`);
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const span = (low, high, format) => (low == null || high == null ? "" : `[${format(low)}, ${format(high)}]`);

const MARKER_PATHS = {
  circle: "M1 6a5 5 0 1 0 10 0a5 5 0 1 0-10 0",
  square: "M1.5 1.5h9v9h-9z",
  triangle: "M6 1l5.5 10h-11z",
  diamond: "M6 0l4.5 6L6 12 1.5 6z",
  inverted_triangle: "M6 11L.5 1h11z",
  hex: "M3.25 1.2h5.5L11.5 6l-2.75 4.8h-5.5L.5 6z",
  plus: "M4 1h4v3h3v4H8v3H4V8H1V4h3z",
  line: "M0 5h12v2H0z",
  dashed: "M0 5h5v2H0zM7 5h5v2H7z",
  band: "M0 1h12v10H0z",
};

function swatch({ marker, colour, hollow = false, opacity = 1 }) {
  const [svg, path] = ["svg", "path"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  const attributes = {
    d: MARKER_PATHS[marker],
    fill: hollow ? "none" : colour,
    stroke: hollow ? colour : "none",
    opacity,
  };
  for (const [name, value] of Object.entries(attributes)) path.setAttribute(name, value);
  svg.setAttribute("viewBox", "0 0 12 12");
  svg.setAttribute("class", "swatch");
  svg.append(path);
  return svg;
}

function deviceName(id) {
  const device = devices.get(id);
  return device ? h("span", { class: "device", title: device.name }, swatch(device), id) : (id ?? "–");
}

const chip = (text, tone) => h("span", { class: `chip ${tone ?? ""}` }, text);
/** The attributes of a link. A table's search or order may enter the address after the link was made. */
const to = (changes) => ({ href: address(changes), click: (event) => (event.currentTarget.href = address(changes)) });
const link = (changes, ...children) => h("a", to(changes), children);
const warning = (label, ...text) => h("p", { role: "alert", class: "warning" }, chip(label, "caution"), " ", text);
const note = (text) => h("p", { class: "note" }, text);

function card({ id, title, about, width, tools }, ...body) {
  const heading = h("div", null, h("h2", null, title), about && note(about));
  return h("section", { id, class: `card ${width ?? ""}` }, h("header", null, heading, tools), body);
}

/** Figures as [label, value, remark]. */
function tiles(figures) {
  const tile = ([label, value, remark]) =>
    h("div", null, h("dt", null, label), h("dd", null, value, h("small", null, remark)));
  return h("dl", { class: "tiles" }, figures.filter(Boolean).map(tile));
}

function notice(...lines) {
  const paragraphs = present(lines).map((line) => h("p", null, line));
  return h("div", { class: "empty" }, paragraphs);
}

/** What stands in for a sheet with nothing to show: the filters' fault, or else the command that would fill it. */
const empty = (name, reason, command) =>
  sheet(name).length && !filtered(name).length
    ? notice("Nothing here passes the filters.", link(noFilters(), "Clear the filters"))
    : notice(reason, command && h("code", null, command));

const noFilters = () => Object.fromEntries(Object.keys(FILTERS).map((key) => [key, null]));

let isPicking = false; // whether the address was last changed by a drop-down list, and not by a link
const controls = []; // the view's drop-down lists, which stand above it

/** A drop-down list tied to a part of the address. With `any`, its first entry chooses nothing. */
function picker(key, label, choices, { any = null, disabled = false, name = String } = {}) {
  const chosen = state.get(key);
  const option = (value, text) => h("option", { value, selected: value === (chosen ?? "") }, text);
  const change = (event) => {
    isPicking = true;
    location.hash = address({ [key]: event.target.value });
  };
  const options = [any !== null && option("", any), choices.map((choice) => option(`${choice}`, name(choice)))];
  const select = h("select", { id: `pick-${key}`, class: chosen ? "set" : null, disabled, change }, options);
  return h("label", null, label, select);
}

class NotFound extends Error {}

/**
 * Offer some choices, and return the address's. If it names none, `usual` is taken and written into it.
 * A link to what isn't on offer ends the view, so that nothing else is taken for it.
 */
function choose(key, label, choices, { any = null, usual = any ? null : choices[0], name } = {}) {
  const asked = state.get(key);
  const found = choices.find((value) => `${value}` === asked);
  if (found === undefined && asked && !isPicking) {
    controls.push(picker(key, label, choices, { any: any ?? "Choose…", name }));
    throw new NotFound(`This view has no ${key} ${asked}.`);
  }
  const chosen = found ?? usual;
  if (chosen === null) state.delete(key);
  else state.set(key, chosen);
  if (choices.length > 1 || (choices.length && !any)) controls.push(picker(key, label, choices, { any, name }));
  return chosen;
}
