// "Where did the step go?": one traced job, by rank and step.

const STEP_COLUMNS = [
  column.number("step", "Step", known(String)),
  column.number("rank", "Rank", known(String)),
  column.number("compute_us", "Compute (µs)", whole),
  column.number("communication_us", "Communication (µs)", whole),
  column.number("exposed_communication_us", "Exposed (µs)", whole),
  column.number("waiting_us", "Waiting (µs)", whole),
  column.number("waited_for", "For rank", known(String)),
  column.number("straggler", "Straggler", known(String)),
  column.number("idle_us", "Idle (µs)", whole),
  column.text("bottleneck", "Bottleneck"),
];
const OPERATOR_COLUMNS = [
  column.prose("name", "Operator"),
  column.text("op", "Operation"),
  column.number("calls", "Calls", whole),
  column.number("time_us", "Time (µs)", whole),
  column.number("share_pct", "Share", percent),
  column.number("tflop_per_s", "TFLOP/s"),
  column.number("gb_per_s", "GB/s"),
];

const HEADROOM_COLUMNS = [
  {
    ...column.prose("operator", "Operator and shape"),
    exports: ["operator", "dtype", "shape"],
    show: (row) => [row.operator, " ", h("small", null, present([row.dtype, row.shape]).join(" "))],
  },
  column.number("calls", "Calls", whole),
  column.number("time_us", "Time (µs)", whole),
  column.number("peak_pct", "Of peak", percent),
  {
    ...column.number("attainable_us", "Attainable (µs)"),
    exports: ["attainable_us", "basis"],
    show: (row) => h("span", { title: row.basis }, whole(row.attainable_us)),
  },
  column.number("recoverable_us", "To gain (µs)", whole),
  column.prose("hint", "Hint"),
];

function headroomCard(rows) {
  const rank = rows[0]?.rank == null ? "" : ` of rank ${rows[0].rank}`;
  const about = `Totals over the whole trace${rank}, the most to gain first. Point at an attainable time for its basis.`;
  return tableCard({ id: "headroom", title: "What is left to gain", about }, HEADROOM_COLUMNS, rows);
}

VIEWS.push({
  id: "steps",
  question: "Where did the step go?",
  filters: ["device", "cluster"],
  parts() {
    const offered = filtered("steps");
    if (!offered.length) return empty("steps", "No profiler trace has been ingested.", "calib ingest traces/");
    const mostTelling = offered.find((row) => row.straggler !== null) ?? offered[0];
    const job = choose("job", "Job", distinct(ordered(offered, "job"), "job"), { usual: mostTelling.job });
    const ofJob = having(offered, { job });
    const [steps, ranks] = ["step", "rank"].map((key) => distinct(ordered(ofJob, key), key));
    const [step, rank] = [choose("step", "Step", steps, { any: "All" }), choose("rank", "Rank", ranks, { any: "All" })];
    const rows = ofJob.filter((row) => (step === null || row.step === step) && (rank === null || row.rank === rank));
    const [held] = ordered(step === null ? ofJob : rows, "straggler");
    const blame =
      held?.straggler != null &&
      (step === null
        ? `Over all steps, the straggler is rank ${held.job_straggler}, which caused ${whole(held.caused_pct)}% of the waiting.`
        : `The straggler is rank ${held.straggler}.`);
    const operators = having(sheet("operators"), { job, rank: rank ?? ranks[0] ?? null });
    return [
      blame && warning("Straggler", blame),
      payload.thinned.steps && note("Only the traces that were ingested last are here. calib steps lists them all."),
      chartCard("steps", () => rows),
      tableCard(
        { id: "steps", title: "Steps", about: "A row with no step holds the kernels that no marked step launched." },
        STEP_COLUMNS,
        rows,
      ),
      tableCard(
        {
          id: "operators",
          title: "Operators that take the time",
          about: `The largest, over the whole trace${ranks.length > 1 ? ` of rank ${rank ?? ranks[0]}` : ""}.`,
        },
        OPERATOR_COLUMNS,
        ordered(operators, "time_us", -1),
      ),
      headroomCard(
        having(sheet("headroom"), {
          job,
          source_id: ordered(having(sheet("headroom"), { job }), "rank")[0]?.source_id,
        }),
      ),
    ];
  },
});
