// "Why did it change?": one change, and what lies behind it.

const BESIDE_PX = 310; // the height of the plot beside it
const signed = known((value) => `${value > 0 ? "+" : ""}${amount(value)}`);
const DIFF_TONES = { added: "caution", removed: "caution", changed: "alert" };
const diffColumns = (label) => [
  { ...column.prose("name", label), show: (row) => h("span", { title: row.name }, row.short_name) },
  column.number("before_us", "Before (µs)"),
  column.number("after_us", "After (µs)"),
  {
    ...column.number("delta_us", "Change (µs)"),
    exports: ["delta_us", "delta_low_us", "delta_high_us"],
    show: (row) => [signed(row.delta_us), " ", h("small", null, span(row.delta_low_us, row.delta_high_us, amount))],
  },
  {
    ...column.number("after_calls", "Calls"),
    exports: ["before_calls", "after_calls"],
    show: (row) => [...new Set([row.before_calls, row.after_calls].map(amount))].join(" → "),
  },
  {
    key: "status",
    label: "Why",
    exports: ["status", "cause", "rank"],
    show: (row) => [
      chip(row.cause ?? row.status, row.status === "changed" && row.delta_us < 0 ? "fine" : DIFF_TONES[row.status]),
      row.rank !== null && ` on rank ${row.rank}`,
    ],
  },
];

function verdictCard(row) {
  const kin = having(sheet("drift"), { is_change: true }).filter(
    (other) => other !== row && row.cause_id !== null && other.cause_id === row.cause_id,
  );
  const line = (label, ...text) => h("li", null, h("span", { class: "note" }, label), h("span", null, text));
  const lines = [
    h("li", null, verdictColumn.show(row), h("span", null, row.summary ?? `No change in ${row.after}.`)),
    row.is_change && row.remark && line("Moved most", row.remark.replace("Moved most: ", "")),
    row.path && line("File", row.path.replace(payload.folder, "")),
    kin.length > 0 &&
      line(
        "Same cause",
        kin.map((other, index) => [
          index > 0 && ", ",
          link({ ...noFilters(), change: other.change_id, scale: null }, other.series),
        ]),
      ),
    row.accepted && line("Accepted", acceptedColumn.show(row)),
    row.gate && line("If it is expected", h("code", null, `calib accept ${row.change_id} --note TEXT`)),
    line("History", link({ view: "changes", series: row.series }, "Every period of this series →")),
  ];
  return h("section", { id: "verdict", class: "card" }, h("ul", { class: "findings" }, lines));
}

function jobParts(own, ofSeries) {
  const diffCard = (by, title, label) =>
    tableCard(
      {
        id: `${by}-diff`,
        title,
        about: "Means for one step and rank, with 95% intervals, the largest change first.",
        rows: 6,
      },
      diffColumns(label),
      having(own("diffs"), { by }),
    );
  const older = notice("Only the most urgent changes are compared here.", h("code", null, "calib diff BEFORE AFTER"));
  return [
    chartCard("job_steps", ofSeries, { width: "half" }),
    chartCard("waterfall", own, { width: "half", otherwise: older, leastPx: BESIDE_PX }),
    diffCard("operator", "Operators, before and after", "Operator"),
    diffCard("kernel", "Kernels, before and after", "Kernel"),
    headroomCard(own("headroom")),
  ];
}

function collectiveParts(rows, summary) {
  const named = summary?.match(/\d+ ranks on \d+ nodes?/)?.[0];
  const usual = (having(rows, { scale: named })[0] ?? ordered(rows, "moved", -1)[0]).scale;
  const scale = choose("scale", "Scale", distinct(rows, "scale"), { usual });
  return [
    chartCard("bandwidth_by_size", () => having(rows, { scale }), { width: "half", subject: scale }),
    chartCard("ratio_by_size", () => having(rows, { scale }), { width: "half", subject: scale }),
    chartCard("bandwidth_by_scale", () => rows, { width: "half", leastPx: BESIDE_PX }),
  ];
}

VIEWS.push({
  id: "cause",
  question: "Why did it change?",
  filters: Object.keys(FILTERS),
  parts() {
    const compared = new Set(distinct(sheet("diffs"), "change_id"));
    const offered = new Map(
      filtered("drift")
        .filter((row) => row.is_change || compared.has(row.change_id) || row.change_id === state.get("change"))
        .map((row) => [row.change_id, row]),
    );
    if (!offered.size && !state.has("change"))
      return filtered("drift").length ? notice("No change has been found.") : noHistory("drift");
    const name = (id) => `${offered.get(id).series}, ${offered.get(id).after}: ${offered.get(id).verdict}`;
    const row = offered.get(choose("change", "Change", [...offered.keys()], { name }));
    if (!row) return notice("No change passes the filters.", link(noFilters(), "Clear the filters"));
    const own = (name) => having(sheet(name), { change_id: row.change_id });
    const ofSeries = (name) => having(sheet(name), { series: row.series });
    if (ofSeries("job_steps").length) return [verdictCard(row), jobParts(own, ofSeries)];
    return [
      verdictCard(row),
      own("bandwidths").length > 0 && collectiveParts(own("bandwidths"), row.summary),
      chartCard("cost", ofSeries, { width: own("bandwidths").length ? "half" : null }),
    ];
  },
});
