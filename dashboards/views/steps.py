"""Where did the step go? One traced job, by rank and step."""

import polars as pl

from calib.dashboards.charts import AS_TEXT, Chart, Layer, Y
from calib.dashboards.contents import Contents
from calib.dashboards.rows import file_name

OPERATORS_PER_TRACE = 15
MOST_STEPS = 20_000  # years of weekly traces must not swell the page
US_PER_MS = 1e3


def _latest(contents: Contents) -> pl.DataFrame:
    """The steps of the traces that were ingested last."""
    return contents["steps"].sort("source_id", descending=True, maintain_order=True).head(MOST_STEPS)


def _jobs(contents: Contents) -> pl.DataFrame:
    """A name for each source's job: its file, or the folder and count of its ranks' files."""
    job = pl.coalesce("job", "path")
    files = _latest(contents).select("source_id", "rank", file_name(contents), job=job).unique(maintain_order=True)
    first, count = pl.col("file").min().over("job"), pl.len().over("job")
    several = pl.format("{} and {} more", first, count - 1)
    return files.select("source_id", job=pl.when(count > 1).then(several).otherwise(first), ranks=count)


def steps(contents: Contents) -> pl.DataFrame:
    """Each step of each rank as stacked parts. Jobs of many ranks come first."""
    exposed = pl.col("exposed_communication_us").fill_null(0)
    waiting = exposed * (pl.col("waiting_us") / pl.col("communication_us")).fill_nan(0).fill_null(0).clip(0, 1)
    parts = {
        "compute": pl.col("compute_us"),
        "exposed": exposed - waiting,
        "waiting": waiting,
        "idle": pl.col("idle_us"),
    }
    edges: dict[str, pl.Expr] = {}
    start = pl.lit(0.0)
    for part, time_us in parts.items():
        time_ms = time_us.fill_null(0) / US_PER_MS
        end = start + time_ms
        edges |= {f"{part}_ms": time_ms, f"{part}_from": start}
        # Every row keeps its first part, which gives it its place on the axis.
        edges[f"{part}_to"] = end if part == "compute" else pl.when(time_ms > 0).then(end)
        start = end
    step = pl.format("step {}", "step").fill_null("outside steps")
    rank = pl.when(pl.col("ranks") > 1).then(pl.format("rank {}", "rank"))
    return (
        _latest(contents)
        .join(
            contents["stragglers"].rename({"straggler": "job_straggler"}), on="job", how="left", maintain_order="left"
        )
        .drop("job", "path")
        .join(_jobs(contents), on="source_id")
        .with_columns(**edges, row=pl.concat_str(step, rank, separator=" · ", ignore_nulls=True))
        .sort("ranks", "job", "step", "rank", descending=[True, False, False, False], nulls_last=True)
    )


def operators(contents: Contents) -> pl.DataFrame:
    """The operators that take most of each trace's time."""
    largest = pl.col("time_us").rank("ordinal", descending=True).over("source_id") <= OPERATORS_PER_TRACE
    return contents["operators"].filter(largest).join(_jobs(contents), on="source_id")


def headroom(contents: Contents) -> pl.DataFrame:
    """The shapes with most time to recover, in the traces for which that was worked out."""
    return contents["headroom"].join(_jobs(contents), on="source_id", how="left", maintain_order="left")


SHEETS = {"steps": steps, "operators": operators, "headroom": headroom}

_BAR = {"line_width": 17}
# A step's parts, in the order in which they are stacked. Neighbours differ in lightness as well as in hue.
STEP_PARTS = {
    "compute": ("compute", "#3d5673"),
    "exposed": ("exposed communication: transfer", "#8fb3d6"),
    "waiting": ("exposed communication: waiting", "#c98a1b"),
    "idle": ("idle", "#d9dee5"),
}


CHARTS = {
    "steps": Chart(
        title="Device time by step and rank",
        about="Communication that compute hides is left out. The rest is split as the rank's transfer and waiting are.",
        labels=("Time (ms)", ""),
        layers=tuple(
            Layer(
                sheet="steps",
                element="Segments",
                at=(f"{part}_from", "row", f"{part}_to", "row"),
                colour=colour,
                style=_BAR,
                label=label,
                hover={"": ("row", AS_TEXT), f"{label}, ms": (f"{part}_ms", "0,0.[000]")},
            )
            for part, (label, colour) in STEP_PARTS.items()
        ),
        includes=((0,), ()),
        categories=Y,
        limit=32,
        one_of=("job",),
    ),
}
