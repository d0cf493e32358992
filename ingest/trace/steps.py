"""Where each step's time went, as far as one trace can tell."""

from collections.abc import Iterator

import polars as pl

from calib.ingest.spool import Spool, slices
from calib.ingest.trace.timeline import BOUNDS, NS_PER_US, Role, Timeline
from calib.ingest.trace.work import Work

_start, _end = pl.col("start"), pl.col("end")


def _newly_covered_ns(start: pl.Expr, end: pl.Expr) -> pl.Expr:
    """What each interval adds to the union of those that start before it."""
    return (end - pl.max_horizontal(start, end.cum_max().shift())).clip(lower_bound=0)


def _union_ns(which: pl.Expr) -> pl.Expr:
    return _newly_covered_ns(_start.filter(which), _end.filter(which)).sum()


def busy_intervals(work: Work) -> pl.DataFrame:
    """What `step_figures` needs of a piece of work."""
    return work.rows.filter(_end != 0).select("step", "start", "end", "collective")


def step_figures(intervals: Spool, timeline: Timeline) -> pl.DataFrame:
    """Per step: the time covered by compute and by collectives, the device's idle time, and its marker's length."""
    spans = _spans(intervals)
    # A copy keeps the device busy, but is neither compute nor a collective.
    as_interval = (pl.lit(None, pl.Int64).alias("step"), _start, _end, pl.lit(None, pl.Boolean).alias("collective"))
    copies = (batch.filter(_end != 0).select(as_interval) for batch in timeline.spans[Role.COPY])
    covered, idle, collective = [], spans["last"] - spans["since"], pl.col("collective")
    for rows in _stretches(intervals.followed_by(copies)):
        by_step = rows.filter(collective.is_not_null()).group_by("step")
        covered.append(
            by_step.agg(
                compute=_union_ns(~collective),
                communication=_union_ns(collective),
                either=_newly_covered_ns(_start, _end).sum(),
            )
        )
        if len(rows):
            idle -= _busy_ns(rows, spans["since"], spans["last"])
    if len(timeline.markers):  # kernels outside the markers lie on both sides of the steps, so have no span
        idle = idle.set(spans["step"].is_null(), None)

    totals = pl.concat(covered).group_by("step").sum()
    steps = spans.with_columns(idle=idle).join(totals, on="step", nulls_equal=True)
    markers = timeline.markers.with_columns(timeline.label("step")).sort("start")
    marked = markers.group_by("step").agg(marker=pl.when(_end.max() != 0).then(_union_ns(_end != 0)))
    steps = steps.join(marked, on="step", how="full", coalesce=True).sort("step")
    return steps.select(
        "step",
        compute_us=pl.col("compute").fill_null(0) / NS_PER_US,
        communication_us=pl.col("communication").fill_null(0) / NS_PER_US,
        exposed_communication_us=(pl.col("either") - pl.col("compute")).fill_null(0) / NS_PER_US,
        idle_us=pl.col("idle") / NS_PER_US,
        step_time_us=pl.col("marker") / NS_PER_US,
    )


def _spans(intervals: Spool) -> pl.DataFrame:
    """A step lasts `since` the end of the step before, or else its own first kernel, until its `last` kernel ends."""
    steps = intervals.collect(lambda rows: rows.group_by("step").agg(BOUNDS)).group_by("step").agg(BOUNDS)
    before = pl.when(pl.col("step").is_not_null()).then(_end).cum_max().shift().over(order_by="step")
    return steps.select("step", last=_end, since=pl.min_horizontal(pl.coalesce(before, _start), _end))


def _stretches(intervals: Spool) -> Iterator[pl.DataFrame]:
    """The intervals in order, a stretch of time at once. One that crosses into the next stretch is cut in two."""
    rests: list[pl.DataFrame] = []
    for edge, fresh in slices("start", intervals):
        rows = pl.concat([*rests, *fresh]).sort("start")
        rests = [rows.filter(_end > edge).with_columns(_start.clip(lower_bound=edge))]
        yield rows.with_columns(_end.clip(upper_bound=edge))


def _busy_ns(rows: pl.DataFrame, since: pl.Series, until: pl.Series) -> pl.Series:
    """The time that some sorted intervals cover between each two moments."""
    busy = rows.select("start", reached=_end.cum_max(), total=_newly_covered_ns(_start, _end).cum_sum())

    def busy_until(moments: pl.Series) -> pl.Series:
        moments = moments.clip(lower_bound=busy["start"][0])
        latest = busy[busy["start"].search_sorted(moments, side="right") - 1]
        return latest["total"] - (latest["reached"] - moments).clip(lower_bound=0)

    return busy_until(until) - busy_until(since)
