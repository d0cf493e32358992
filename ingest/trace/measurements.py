"""Work gathered into calls, which become the measurements."""

import polars as pl

from calib.ingest.rates import MAX_BYTES_PER_US
from calib.ingest.trace.operators.calls import CALLEE
from calib.ingest.trace.operators.inputs import UNKNOWN_DTYPE
from calib.ingest.trace.operators.precision import MULTIPLYING, refine_dtypes
from calib.ingest.trace.timeline import DURATION_NS, NS_PER_US, Timeline
from calib.ingest.trace.work import Work
from calib.warehouse import operations
from calib.warehouse.columns import TEXT

# Above the peaks of the largest two-socket servers, matrix units included.
MAX_CPU_TFLOPS = {"fp64": 30, "fp32": 60}
MAX_CPU_NARROW_TFLOPS = 600

OVERRUN = "a kernel's recorded time runs far past the next kernel on its stream"


def gather_calls(work: Work, callees: pl.DataFrame, timeline: Timeline) -> pl.DataFrame:
    """One row per call whose operator has shapes, in the order of their launches."""
    untimed = pl.col("reason").is_not_null()
    calls = (
        work.rows.filter(pl.col("call").is_not_null())
        .group_by("call", *CALLEE)
        .agg(
            pl.col("asked_at", "step", "annotation", "stream", "kernel_label").min(),
            pl.col("tf32", "library", "overran").any(),
            call_id=pl.min("event"),  # which doesn't depend on where the trace is cut
            time_ns=DURATION_NS.sum(),
            span_ns=pl.max("end") - pl.min("start"),
            partly_timed=untimed.any(),
            never_timed=untimed.all(),
        )
        .filter(~pl.col("never_timed"))
        .sort("asked_at", "call", "collective")
        .join(callees, on=CALLEE, maintain_order="left")
    )
    # Experts' GEMMs and the copies to a rank's peers run side by side, on several streams.
    parallel = (pl.col("stated") > 0) | (pl.col("collective") & ~pl.col("library"))
    time_ns = pl.when(parallel).then(pl.min_horizontal("time_ns", "span_ns")).otherwise("time_ns")
    calls = refine_dtypes(calls.with_columns(time_us=time_ns / NS_PER_US), timeline)
    # Such as an operator that is handed a whole cache, and reads a few rows of it.
    skims = operations.in_family("memory") & (pl.col("bytes") > MAX_BYTES_PER_US * (pl.col("time_us") + 1))
    unfit = (
        pl.when("partly_timed")
        .then(pl.lit("one of its kernels has no time"))
        .when("overran")
        .then(pl.lit(OVERRUN))
        .when(skims)
        .then(pl.lit("it touches an unknown part of its tensors"))
        .when((pl.col("dtype") == UNKNOWN_DTYPE) & pl.col("op").is_in(MULTIPLYING))
        .then(pl.lit("the trace doesn't record dtypes"))
    )
    return calls.with_columns(
        annotation=pl.lit(timeline.labels["name"]).gather(pl.col("annotation")),
        bytes=pl.when(skims).then(None).otherwise("bytes"),
        excluded=pl.coalesce("excluded", unfit),
        collective_id=pl.lit(None, TEXT),
    )


def too_fast_for_a_cpu(calls: pl.DataFrame) -> bool:
    """Whether some call's rate shows that the host only launched it."""
    limit = pl.col("dtype").replace_strict(MAX_CPU_TFLOPS, default=MAX_CPU_NARROW_TFLOPS)
    # A time rounded down to whole microseconds may be up to one too short.
    tflops = operations.flops() / (pl.col("time_us") + 1) / 1e6
    return bool(calls.select((tflops > limit).any()).item())
