// "What is in here?": the sources, and everything that was left out, with its reason.

const SOURCE_COLUMNS = [
  column.number("source_id", "Id", String),
  column.path("File"),
  column.text("kind", "Kind"),
  column.device(),
  column.text("cluster", "Cluster"),
  column.prose("version", "Version"),
  column.text("measured_at", "Measured"),
  column.number("rows", "Rows", whole),
];
const COVERAGE_COLUMNS = [
  column.path("Trace"),
  column.number("covered_pct", "Covered", percent),
  column.prose("advice", "What is missing"),
];
const EXCLUSION_COLUMNS = [
  column.prose("reason", "Reason"),
  column.text("op", "Operation"),
  column.text("dtype", "Dtype"),
  column.device(),
  column.number("rows", "Rows", whole),
  column.path("For example"),
];
const REFUSAL_COLUMNS = [
  column.path("File"),
  { key: "status", label: "Status", show: (row) => chip(row.status, row.status === "refused" ? "alert" : null) },
  column.prose("message", "Reason"),
];

VIEWS.push({
  id: "inventory",
  question: "What is in here?",
  filters: Object.keys(FILTERS),
  parts() {
    const coverage = "The share of each trace's time that became measurements, the least first.";
    const under = payload.folder && ` Paths are under ${payload.folder}.`;
    return [
      tiles(payload.totals.map(([label, count]) => [label, whole(count)])),
      tableCard(
        { id: "sources", title: "Sources", about: `A file has a row for each device and cluster in it.${under}` },
        SOURCE_COLUMNS,
        filtered("sources"),
        empty("sources", "Nothing has been ingested.", "calib ingest traces/"),
      ),
      tableCard(
        { id: "warnings", title: "Warnings", about: "What was lost or repaired when a file was read." },
        [column.path("File"), column.prose("message", "Warning")],
        [...new Map(filtered("sources").map((row) => [row.source_id, row])).values()].filter((row) => row.message),
      ),
      tableCard({ id: "coverage", title: "Coverage", about: coverage }, COVERAGE_COLUMNS, filtered("coverage")),
      tableCard(
        { id: "exclusions", title: "Exclusions", about: "Measurements that are kept, but not fitted." },
        EXCLUSION_COLUMNS,
        filtered("exclusions"),
        note("No measurement is excluded."),
      ),
      tableCard(
        { id: "refusals", title: "Files not read" },
        REFUSAL_COLUMNS,
        sheet("refusals"),
        note("Every file was read."),
      ),
    ];
  },
});
