"""An account of all of a trace's time: what was measured, and why the rest wasn't."""

import polars as pl

from calib.ingest.trace.operators.calls import CALLEE
from calib.ingest.trace.timeline import DURATION_NS, NS_PER_US, Timeline
from calib.ingest.trace.work import Work

_DETAILS = ("label", "annotation", "step")


def _by_reason(rows: pl.DataFrame, **totals: pl.Expr) -> pl.DataFrame:
    """What isn't measured also keeps its operator, annotation and step."""
    detailed = ~pl.col("reason").is_in(["measured", "launch_times"])
    return rows.group_by("reason", *(pl.when(detailed).then(column) for column in _DETAILS)).agg(**totals)


def time_by_reason(work: Work, callees: pl.DataFrame, timeline: Timeline) -> pl.DataFrame:
    """One piece's part of the account."""
    rows = work.rows.join(callees.select(*CALLEE, "coverage"), on=CALLEE, how="left")
    call = pl.struct("call", "stated").filter(pl.col("call").is_not_null())
    undescribed = "no_arguments" if timeline.has_shapes else "no_shapes"
    return _by_reason(
        rows.with_columns(reason=pl.coalesce("reason", "coverage", pl.lit(undescribed))),
        calls=call.n_unique() + pl.col("call").null_count(),
        time_ns=DURATION_NS.sum(),
    )


def coverage(parts: pl.DataFrame, timeline: Timeline, *, overhead_ns: int, launch_times: bool) -> pl.DataFrame:
    """The coverage table, from every piece's part."""
    if launch_times:
        parts = parts.with_columns(reason=pl.lit("launch_times"))
    names = pl.lit(timeline.labels["name"])
    rows = _by_reason(parts, calls=pl.sum("calls"), time_us=pl.sum("time_ns") / NS_PER_US).select(
        "reason",
        "step",
        "calls",
        "time_us",
        operator=names.gather(pl.col("label")),
        annotation=names.gather(pl.col("annotation")),
    )
    if overhead_ns > 0 and not launch_times:
        overhead = pl.DataFrame({"reason": ["overhead"], "time_us": [overhead_ns / NS_PER_US]})
        rows = pl.concat([rows, overhead], how="diagonal")
    return rows.sort("reason", "step", "operator", "annotation", "time_us", "calls")
