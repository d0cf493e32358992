"""Work (kernels, or a CPU's operators), and the step and annotation in which the host asked for it."""

from dataclasses import dataclass

import polars as pl

from calib.ingest.trace.nesting import best_per_point, enclosing, spread
from calib.ingest.trace.operators.collectives import COLLECTIVE_RANGE
from calib.ingest.trace.timeline import Timeline

# One row per kernel, or per outermost operator of a CPU. `label` and `signature` are those of the event that owns the
# work, or the kernel's own if none does. `multiplies` is whether any kernel of the call is a GEMM or attention, and
# `stated` numbers a description that took several events to work out, or is 0. Rows that agree in `call` and `CALLEE`
# make one measurement.
WORK_COLUMNS = (
    "start", "end", "asked_at", "step", "annotation", "call", "label", "signature", "multiplies", "stated",
    "collective", "library", "stream", "kernel_label", "tf32", "overran", "reason", "event",
)  # fmt: skip
_AUTOGRAD = r"^(?:autograd::engine|torch::autograd::AccumulateGrad)"


@dataclass(frozen=True, kw_only=True)
class Work:
    """What a trace's device did in one piece of the trace. No call has rows in two pieces."""

    rows: pl.DataFrame
    # Kernels, copies and memsets: those columns, and `owned`, `launch_label` and `launch_end`. None for a CPU's work.
    launched: pl.DataFrame | None = None
    overhead_ns: int = 0  # host time in operators that only keep books


def place(moments: pl.DataFrame, timeline: Timeline) -> pl.DataFrame:
    """The `step` and `annotation` (a label) of each host moment, given its `thread` and `start`."""
    return pl.DataFrame([_steps(moments, timeline), _annotations(moments, timeline)])


def _steps(moments: pl.DataFrame, timeline: Timeline) -> pl.Series:
    """A marker holds for every thread, since backward passes run on their own."""
    markers = timeline.markers.select("start", "end", timeline.label("step"), thread=0)
    pairs = enclosing(markers, moments.select("start", thread=0))
    return spread(pairs.group_by("point").agg(pl.col("step").max()), "step", len(moments))


def _annotations(moments: pl.DataFrame, timeline: Timeline) -> pl.Series:
    ranges = timeline.annotations.filter(~timeline.named(COLLECTIVE_RANGE))
    ranges = ranges.select("thread", "start", "end", annotation="label")
    if ranges.is_empty():
        return ranges["annotation"].clear(len(moments))

    # Most of a long trace's annotations lie outside one piece.
    near = ranges.filter(
        pl.col("end") >= pl.lit(moments["start"]).min(), pl.col("start") <= pl.lit(moments["start"]).max()
    )

    def innermost(points: pl.DataFrame) -> pl.Series:
        return spread(best_per_point(enclosing(near, points)), "annotation", len(points))

    # An autograd thread works for the thread that called backward(), and so falls under that one's annotations.
    autograd = timeline.labels.filter(pl.col("name").str.contains(_AUTOGRAD))["thread"].unique().to_list()
    main = timeline.markers if len(timeline.markers) else ranges
    caller = pl.when(pl.col("thread").is_in(autograd)).then(main["thread"].mode().min()).otherwise("thread")
    own = innermost(moments)
    return own.fill_null(innermost(moments.select("start", thread=caller))) if autograd else own
