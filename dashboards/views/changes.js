// "What changed, and when?": the changes found, then one series over time.

const VERDICT_TONES = { drift: "alert", local: "alert", suspect: "alert", undecided: "caution", stable: "fine" };
const verdictColumn = {
  key: "verdict",
  label: "Verdict",
  show: (row) =>
    chip(
      row.verdict,
      row.accepted ? null : row.is_change && row.direction === "faster" ? "fine" : VERDICT_TONES[row.verdict],
    ),
};
const acceptedColumn = {
  ...column.prose("accepted", "Accepted"),
  exports: ["change_id", "accepted", "note"],
  show: (row) =>
    row.accepted
      ? row.note?.trim() || "yes"
      : ["no: ", h("code", { title: `calib accept ${row.change_id}` }, row.change_id)],
};
const ratioColumn = column.interval("ratio", "Time, after ÷ before", times, hundredths);
const CHANGE_COLUMNS = [
  column.series("changes"),
  { ...column.text("after", "When"), show: (row) => link({ view: "cause", change: row.change_id }, row.after, " →") },
  verdictColumn,
  ratioColumn,
  column.prose("detail", "Where, and with what"),
  acceptedColumn,
];
const PERIOD_COLUMNS = [
  column.text("after", "Period"),
  column.text("before", "Against"),
  column.number("shapes", "Shapes", whole),
  verdictColumn,
  ratioColumn,
  column.prose("remark", "Remark"),
];
const LOST_COLUMNS = [
  column.series("changes"),
  column.prose("summary", "What happened"),
  column.text("last_week", "Last seen"),
  acceptedColumn,
];

const noHistory = (name) =>
  empty(
    name,
    "No series has been measured in two weeks or versions yet.",
    "calib ingest next-week/ --measured-at DATE",
  );

VIEWS.push({
  id: "changes",
  question: "What changed, and when?",
  filters: Object.keys(FILTERS),
  parts() {
    const periods = filtered("drift");
    const lost = tableCard({ id: "lost", title: "Measurements that stopped arriving" }, LOST_COLUMNS, filtered("lost"));
    if (!periods.length) return [lost, noHistory("drift")];
    const changes = periods.filter((row) => row.is_change);
    const series = choose("series", "Series", distinct(inFleetOrder(periods), "series"), { usual: periods[0].series });
    const own = (name) => having(sheet(name), { series });
    const unscored = empty(
      "prospective",
      "This series has not been scored on later data.",
      "calib recalibrate PATH --out report/",
    );
    const about =
      "drift: the whole series; local: some sizes or shapes; suspect: some hosts. A change's week leads to its cause.";
    return [
      chartCard("cost", own, { width: "half" }),
      chartCard("job_steps", own, { width: "half" }) ??
        chartCard("prospective", own, { width: "half", otherwise: unscored }),
      tableCard({ id: "changes", title: "Changes", about }, CHANGE_COLUMNS, changes, note("No change has been found.")),
      lost,
      tableCard(
        { id: "periods", title: `Every period of ${series}` },
        PERIOD_COLUMNS,
        ordered(own("drift"), "position", -1),
      ),
    ];
  },
});
