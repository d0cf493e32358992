// "How did the runs go?": whole training runs, by group, by scale, and against their forecasts.

const RUN_ACCURACY_COLUMNS = [
  column.device(),
  column.text("cluster", "Cluster"),
  column.text("framework", "Framework"),
  column.number("shapes", "Setups", whole),
  column.number("calls", "Runs", whole),
  column.interval("mape", "MAPE", percent, tenths),
  column.interval("median_error", "Median error", percent, tenths),
  column.number("bias", "Bias", signedPercent),
];

const runCount = (rows) => total(rows, "runs");

/** The first grouping that fits the plot and leaves few runs out. */
function readableGrouping(groups) {
  const MOST_LEFT_OUT = 0.2;
  const byGrouping = [...Map.groupBy(having(groups, { metric: groups[0].metric }), (row) => row.by).values()];
  const fits = (rows) =>
    rows.length <= payload.charts.run_groups.limit && runCount(rows) >= (1 - MOST_LEFT_OUT) * runCount(byGrouping[0]);
  return (byGrouping.find(fits) ?? groups)[0].by;
}

function groupParts(groups) {
  const by = choose("by", "Group by", distinct(groups, "by"), { usual: readableGrouping(groups) });
  const metric = choose("metric", "Metric", distinct(having(groups, { by }), "metric"));
  const rows = having(groups, { by, metric });
  const ungrouped = runCount(having(groups, { by: groups[0].by, metric })) - runCount(rows);
  const leftOut = ungrouped > 0 ? ` Left out for lack of ${by}: ${counted(ungrouped, "run")}.` : "";
  const unfinished = total(rows, "unfinished");
  const apart = by !== "status" && having(groups, { by: "status", metric }).length > 0;
  const failures =
    unfinished > 0 &&
    warning(
      "Unfinished runs",
      `${whole(unfinished)} of the ${whole(runCount(rows))} runs counted failed or are still running. `,
      apart && link({ by: "status" }, "See them apart"),
    );
  const withoutHeading = ({ group }) => (group?.startsWith(`${by}=`) ? group.slice(by.length + 1) : (group ?? "–"));
  const columns = [
    column.device(),
    column.text("cluster", "Cluster"),
    { ...column.text("group", by), show: withoutHeading, exports: ["by", "group", "metric"] },
    column.number("runs", "Runs", whole),
    column.number("unfinished", "Failed or running", whole),
    column.number("q1", "First quartile"),
    column.interval("median", "Median", amount),
    column.number("q3", "Third quartile"),
  ];
  return [
    failures,
    chartCard("run_groups", () => rows, {
      about: `${metric}, by ${by}. Devices and clusters are never pooled.${leftOut}`,
      xlabel: rows[0].axis,
    }),
    tableCard({ id: "run-groups", title: `${metric} by ${by}` }, columns, rows),
  ];
}

VIEWS.push({
  id: "runs",
  question: "How did the runs go?",
  filters: ["device", "cluster"],
  parts() {
    const groups = filtered("run_groups");
    if (!groups.length)
      return empty("run_groups", "No training run with a result has been ingested.", "calib ingest runs.csv");
    const [failures, chart, table] = groupParts(groups);
    const thinned = (name) =>
      payload.thinned[name] && `${whole(sheet(name).length)} of ${counted(payload.thinned[name], "run")} are drawn.`;
    const unscaled = empty(
      "runs",
      "These runs lack a count of GPUs or a throughput.",
      "calib ingest runs.csv --set n_gpus=8",
    );
    const unforecast = empty(
      "forecasts",
      "No run has been forecast. That needs its model and layout, and a fit.",
      "calib fit",
    );
    const scored = having(sheet("accuracy"), { op: "training_step" }).filter(
      (row) => having(groups, { device: row.device, cluster: row.cluster }).length,
    );
    const models = distinct(ordered(filtered("runs"), "model"), "model");
    const model = choose("model", "Model", models, { any: "All" });
    const ofModel = (name) => having(filtered(name), model === null ? {} : { model });
    const control = models.length > 1 && controls.pop();
    return [
      failures,
      chart,
      chartCard("scaling", ofModel, { width: "half", about: thinned("runs"), otherwise: unscaled, control }),
      chartCard("forecasts", filtered, { width: "half", about: thinned("forecasts"), otherwise: unforecast }),
      table,
      tableCard(
        {
          id: "forecast-errors",
          title: "Held-out error of the forecasts",
          about: "A setup's repeated runs count once.",
        },
        RUN_ACCURACY_COLUMNS,
        scored,
      ),
    ];
  },
});
