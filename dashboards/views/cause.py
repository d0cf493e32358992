"""Why did it change? A job's step before and after, or a collective's bandwidth."""

from dataclasses import replace

import polars as pl

from calib.dashboards.charts import AS_NUMBER, AS_TEXT, DOT, LINE, OUTLINE, UNSEEN, Chart, Layer, X, Y, ringed
from calib.dashboards.contents import Contents, series_name
from calib.dashboards.theme import ALERT, FAINT, INK
from calib.dashboards.views.steps import STEP_PARTS, US_PER_MS

MOST_PERIODS = 26  # of a job
NEGLIGIBLE_SHARE = 0.002  # of the step, for what its parts leave unexplained

_PARTS = {"compute": "compute", "exposed_communication": "exposed", "idle": "idle"}  # diff's names, and their looks
_MOVES = {"step": "#3d5673", "slower": "#e0702c", "faster": "#3f97d3", "within the noise": FAINT}


def job_steps(contents: Contents) -> pl.DataFrame:
    """Each job's latest periods, with the step's parts stacked."""
    rows = contents["job_steps"].with_columns(series_name())
    times = [pl.col(f"{part}_us") / US_PER_MS for part in _PARTS]
    edges = {}
    for index, part in enumerate(_PARTS):
        edges[f"{part}_ms"] = times[index]
        edges[f"{part}_from"], edges[f"{part}_to"] = (pl.sum_horizontal(0.0, *times[: index + end]) for end in (0, 1))
    return (
        rows.filter(pl.int_range(pl.len(), 0, -1).over("series") <= MOST_PERIODS)
        .join(contents["drift"].select("change_id", "verdict"), on="change_id", how="left", maintain_order="left")
        .with_columns(**edges, step_ms=pl.col("step_us") / US_PER_MS)
    )


def waterfall(contents: Contents) -> pl.DataFrame:
    """From the step before, through the change in each of its parts, to the step after."""
    bars: list[tuple[str, str, str, float, float]] = []
    for (change_id,), rows in contents["diffs"].filter(by="part").partition_by("change_id", as_dict=True).items():
        parts = {row["name"]: row for row in rows.iter_rows(named=True)}
        level, after_us = parts["step"]["before_us"], parts["step"]["after_us"]
        bars.append((change_id, "step before", "step", 0, level))
        for name in _PARTS:
            delta_us = parts[name]["delta_us"]
            move = "within the noise" if parts[name]["status"] == "unchanged" else ("faster", "slower")[delta_us > 0]
            bars.append((change_id, name.replace("_", " "), move, level, level + delta_us))
            level += delta_us
        if abs(after_us - level) > NEGLIGIBLE_SHARE * after_us:  # kernels may outlast their step's marker
            bars.append((change_id, "beyond the step's marker", "within the noise", level, after_us))
        bars.append((change_id, "step after", "step", 0, after_us))
    schema = dict.fromkeys(("change_id", "row", "move"), pl.String) | dict.fromkeys(("from_ms", "to_ms"), pl.Float64)
    start, end = pl.col("from_ms"), pl.col("to_ms")
    figure = pl.when(move="step").then(pl.lit("  ")).when(end >= start).then(pl.lit("  +")).otherwise(pl.lit("  −"))
    return (
        pl.DataFrame(bars, schema, orient="row")
        .with_columns(start / US_PER_MS, end / US_PER_MS)
        .with_columns(
            time_ms=end - start,
            right=pl.max_horizontal(start, end),
            room=1.25 * end,
            figure=figure + (end - start).abs().round(2).cast(pl.String),
        )
    )


def bandwidths(contents: Contents) -> pl.DataFrame:
    """Each scale's sizes in order. `moved` orders scales by the time at stake."""
    line, before, after = ("change_id", "scale"), pl.col("before_gb_per_s"), pl.col("after_gb_per_s")
    nodes = pl.when(nodes=1).then(pl.lit("1 node")).otherwise(pl.format("{} nodes", "nodes"))
    scale = pl.concat_str(pl.format("{} ranks", "ranks"), nodes, separator=" on ", ignore_nulls=True)
    moved = (pl.col("bytes") * (1 / pl.coalesce("slowest_gb_per_s", after) - 1 / before)).sum().abs().over(line)
    return (
        contents["bandwidths"]
        .drop_nulls("after_gb_per_s")
        .with_columns(scale=scale)
        .sort("change_id", "ranks", "nodes", "bytes")
        .with_columns(
            pl.col("bytes", "before_gb_per_s", "after_gb_per_s").shift().over(line).name.prefix("previous_"),
            moved=moved,
            ratio=before / pl.coalesce("slowest_gb_per_s", after),
            is_largest=pl.col("bytes")
            == pl.coalesce(pl.col("bytes").filter(before > 0).max(), pl.max("bytes")).over(line),
        )
    )


SHEETS = {
    "job_steps": job_steps,
    "waterfall": waterfall,
    "diffs": lambda contents: contents["diffs"],
    "bandwidths": bandwidths,
}

_BAR = {"line_width": 26}
_RATES = {
    "Scale": ("scale", AS_TEXT),
    "Bytes": ("bytes", "0,0"),
    "Before, GB/s": ("before_gb_per_s", AS_NUMBER),
    "After, GB/s": ("after_gb_per_s", AS_NUMBER),
}
_SIDES = (
    Layer(
        sheet="bandwidths",
        element="Points",
        at=("bytes", "after_gb_per_s"),
        colour=ALERT,
        style=DOT,
        hover=_RATES,
        label="after",
    ),
    Layer(
        sheet="bandwidths", element="Points", at=("bytes", "before_gb_per_s"), colour=INK, style=OUTLINE, label="before"
    ),
    Layer(
        sheet="bandwidths",
        element="Points",
        at=("bytes", "slowest_gb_per_s"),
        colour=ALERT,
        style=OUTLINE | {"marker": "inverted_triangle"},
        label="after, in the slowest file",
    ),
)
_LINE = Layer(sheet="bandwidths", element="Segments", at=(), style=LINE)
_FIGURE = Layer(
    sheet="waterfall", element="Labels", at=("right", "row"), colour=INK, text="figure", style={"text_align": "left"}
)

CHARTS = {
    "job_steps": Chart(
        title="Step time by week",
        about="The mean over the traced steps and ranks.",
        labels=("Week and version", "Time (ms)"),
        layers=(
            *(
                Layer(
                    sheet="job_steps",
                    element="Segments",
                    at=("period", f"{part}_from", "period", f"{part}_to"),
                    colour=STEP_PARTS[look][1],
                    style=_BAR,
                    label=part.replace("_", " "),
                    hover={
                        "": ("period", AS_TEXT),
                        "Step, ms": ("step_ms", AS_NUMBER),
                        "This part, ms": (f"{part}_ms", AS_NUMBER),
                    },
                )
                for part, look in _PARTS.items()
            ),
            ringed("job_steps", "period", "step_ms"),
        ),
        categories=X,
        one_of=("series",),
    ),
    "waterfall": Chart(
        title="Where the time went",
        about="For one step and rank, against the baseline's last four periods.",
        labels=("Time (ms)", ""),
        layers=(
            # It is drawn as nothing, and puts the rows in order and leaves room for their figures.
            Layer(
                sheet="waterfall",
                element="Segments",
                at=("from_ms", "row", "room", "row"),
                colour=FAINT,
                style=UNSEEN,
            ),
            *(
                Layer(
                    sheet="waterfall",
                    element="Segments",
                    at=("from_ms", "row", "to_ms", "row"),
                    only=("move", (move,)),
                    colour=colour,
                    style=_BAR,
                    label=None if move == "step" else move,
                    hover={"": ("row", AS_TEXT), "ms": ("time_ms", "0,0.[000]")},
                )
                for move, colour in _MOVES.items()
            ),
            _FIGURE,
        ),
        categories=Y,
        one_of=("change_id",),
    ),
    "bandwidth_by_size": Chart(
        title="Bandwidth against size",
        about="Before is the median over the baseline's files.",
        labels=("Message size (bytes)", "Bus bandwidth (GB/s)"),
        layers=(
            *_SIDES,
            *(
                replace(_LINE, at=("previous_bytes", f"previous_{side.at[Y]}", *side.at), colour=side.colour)
                for side in _SIDES[:2]
            ),
        ),
        log=(10, 0),
        includes=((), (0,)),
        one_of=("change_id", "scale"),
    ),
    "ratio_by_size": Chart(
        title="Change against size",
        about="Above 1, these messages take longer than before.",
        labels=("Message size (bytes)", "Time, after ÷ before"),
        layers=(replace(_SIDES[0], at=("bytes", "ratio"), label=None),),
        log=(10, 0),
        units=("", "×"),
        includes=((), (0.95, 1.05)),
        rule=(Y, 1),
        one_of=("change_id", "scale"),
    ),
    "bandwidth_by_scale": Chart(
        title="Bandwidth against scale",
        about="At each scale's largest message.",
        labels=("Bus bandwidth (GB/s)", ""),
        layers=tuple(replace(side, at=(side.at[Y], "scale"), only=("is_largest", (True,))) for side in _SIDES),
        includes=((0,), ()),
        categories=Y,
        one_of=("change_id",),
    ),
}
