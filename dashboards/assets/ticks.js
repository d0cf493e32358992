// The body of Bokeh's tick formatter, which supplies `tick`, `unit` and `room`. Its result is drawn as plain text.
const cut = (text, length) =>
  text.length > length ? `${text.slice(0, Math.ceil(length / 2) - 1)}…${text.slice(-Math.floor(length / 2))}` : text;

if (typeof tick === "string") {
  // A period has its version below it, and a long row is broken at the space nearest to its middle.
  if (tick.length <= room) return tick;
  const spaces = [...tick.matchAll(/ /g)].map(({ index }) => index);
  const offCentre = (index) => Math.abs(index - tick.length / 2);
  const [at] = room ? spaces.sort((a, b) => offCentre(a) - offCentre(b)) : spaces;
  return (at ? [tick.slice(0, at), tick.slice(at + 1)] : [tick]).map((line) => cut(line, room || 16)).join("\n");
}
if (unit === "weeks") {
  // Counted from Monday 5 January 1970. An ISO week belongs to the year of its Thursday.
  const WEEK_MS = 7 * 864e5;
  const thursday = new Date((tick + 1) * WEEK_MS);
  const week = 1 + Math.floor((thursday - Date.UTC(thursday.getUTCFullYear())) / WEEK_MS);
  return `${thursday.getUTCFullYear()}-W${`${week}`.padStart(2, "0")}`;
}
const isPlain = unit || (Math.abs(tick) < 1e5 && tick % 100 !== 0); // 1024, and not 1.024k
const prefixes = isPlain ? [""] : ["", "k", "M", "G", "T", "P", "E"];
const power = Math.min(prefixes.length - 1, Math.max(0, Math.floor(Math.log10(Math.abs(tick) || 1) / 3 + 1e-9)));
return `${Number((tick / 1000 ** power).toPrecision(6))}${prefixes[power]}${unit}`.replace("-", "−");
