"""Attributes each kernel to the operator in which it was launched."""

from collections.abc import Iterator

import polars as pl

from calib.ingest.trace.kineto.envelope import Envelope
from calib.ingest.trace.linking import link_launches
from calib.ingest.trace.nesting import best_per_point, enclosing, pieces, spread
from calib.ingest.trace.operators.calls import Claim, claim
from calib.ingest.trace.operators.collectives import (
    COLLECTIVE_KERNEL,
    COLLECTIVE_RANGE,
    FUSED_KERNEL,
    LIBRARY_KERNEL,
    describe_collective,
    detail,
)
from calib.ingest.trace.operators.precision import TF32_KERNEL
from calib.ingest.trace.timeline import DURATION_NS, Role, Timeline
from calib.ingest.trace.work import WORK_COLUMNS, Work, place


def kernel_work(timeline: Timeline, envelope: Envelope) -> Iterator[Work]:
    """Every kernel, copy and memset, with its step and its owner."""
    collectives = timeline.annotations.filter(timeline.named(COLLECTIVE_RANGE))
    for ranges, kernels in pieces(timeline.spans[Role.OPERATOR].followed_by([collectives]), link_launches(timeline)):
        yield _owned(kernels, ranges, timeline, envelope)


def _owned(kernels: pl.DataFrame, ranges: pl.DataFrame, timeline: Timeline, envelope: Envelope) -> Work:
    kernels = kernels.with_row_index("kernel").with_columns(
        collective=timeline.named(COLLECTIVE_KERNEL) & ~timeline.named(FUSED_KERNEL),
        library=timeline.named(LIBRARY_KERNEL),
        tf32=timeline.named(TF32_KERNEL),
    )
    launches = kernels.filter(pl.col("thread").is_not_null())
    owners = _owners(launches.filter(~pl.col("graph")), ranges, timeline, envelope)
    placed = launches.select("kernel").hstack(place(launches, timeline))
    rows = kernels.join(placed, on="kernel", how="left").join(owners, on="kernel", how="left", suffix="_owner")
    rows = rows.with_columns(asked_at="start", launch_end="end", start="ran_at", end="ran_until")

    # A collective's kernel may carry its own description, which holds in a graph too.
    stands_alone = pl.col("collective") & (pl.col("signature") > 0)
    owned = pl.col("range").is_not_null() & ~stands_alone
    reason = (
        pl.when(pl.col("end") == 0)
        .then(pl.lit("no_time"))
        .when(owned | stands_alone)
        .then(None)
        .when("graph")
        .then(pl.lit("graph"))
        .when(pl.col("thread").is_null())
        .then(pl.lit("no_launch"))
        .otherwise(pl.lit("no_operator"))
    )
    rows = rows.with_columns(
        call=pl.when(owned)
        .then(pl.col("range").cast(pl.Int64))
        .when(stands_alone)
        .then(-1 - pl.col("kernel").cast(pl.Int64)),
        label=pl.when(owned).then("label_owner").otherwise("label"),
        signature=pl.when(owned).then("signature_owner").otherwise("signature"),
        reason=reason,
        kernel_label="label",
        owned=owned,
        copy=timeline.label("role") == Role.COPY.value,
    )
    # A copy or memset is no part of its operator's measured time.
    rows = rows.with_columns(call=pl.when(~pl.col("copy")).then("call"))
    return Work(rows=rows.filter(~pl.col("copy")).select(WORK_COLUMNS), launched=rows)


def _owners(launches: pl.DataFrame, ranges: pl.DataFrame, timeline: Timeline, envelope: Envelope) -> pl.DataFrame:
    """The `range`, `label` and `signature` of the event that owns each launch's kernel."""
    pairs = enclosing(ranges, launches)
    pairs = pairs.with_columns(
        claim(timeline),
        collective=launches["collective"].gather(pairs["point"]),
        # With times in whole microseconds, a launch may start just as the operator before its own ends.
        whole=launches["end"].gather(pairs["point"]) <= pl.col("end"),
    )
    compute = pairs.filter(~pl.col("collective"), timeline.label("role") == Role.OPERATOR.value)
    chosen = pl.concat(
        best.select("point", "range", "label", "signature")
        for best in (_compute_owners(compute), _collective_owners(pairs.filter("collective"), timeline, envelope))
    )
    return pl.DataFrame([launches["kernel"], *(spread(chosen, column, len(launches)) for column in chosen.columns[1:])])


def _compute_owners(pairs: pl.DataFrame) -> pl.DataFrame:
    """The innermost GEMM, else the outermost attention or convolution, else the innermost operator."""
    strength = pl.col("claim")
    in_gemm = pairs.filter(strength == Claim.GEMM.value, "whole")["point"]
    # One that is made of GEMMs has its FLOPs counted in them.
    composite = pairs.filter(strength == Claim.FUSED.value, pl.col("point").is_in(in_gemm.implode()))["range"]
    pairs = pairs.filter(~pl.col("range").is_in(composite.implode()))
    outward = pl.when(strength == Claim.FUSED.value).then(DURATION_NS).otherwise(0)
    return best_per_point(pairs, pl.col("whole"), strength, outward)


def _collective_owners(pairs: pl.DataFrame, timeline: Timeline, envelope: Envelope) -> pl.DataFrame:
    names = timeline.labels["name"]
    events = pairs.select("label", "signature").unique()
    details = [
        detail(describe_collective(names[label], timeline.args(signature), envelope))
        for label, signature in events.iter_rows()
    ]
    pairs = pairs.join(events.with_columns(detail=pl.Series(details, dtype=pl.Int8)), on=("label", "signature"))
    return best_per_point(pairs, pl.col("whole"), pl.col("detail"))
