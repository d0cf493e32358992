"""Attributes each kernel to the operator in which it was launched."""

from collections.abc import Iterator

import polars as pl

from calib.ingest.trace.communication import Collectives
from calib.ingest.trace.integrity import cut_overruns
from calib.ingest.trace.layers import Layers
from calib.ingest.trace.linking import link_launches
from calib.ingest.trace.nesting import best_per_point, enclosing, pieces, spread
from calib.ingest.trace.operators.calls import Claim, Describer
from calib.ingest.trace.operators.collectives import COLLECTIVE_RANGE
from calib.ingest.trace.operators.precision import TF32_KERNEL
from calib.ingest.trace.timeline import DURATION_NS, Role
from calib.ingest.trace.work import WORK_COLUMNS, Work, place

_OWNER = ("range", "label", "signature", "detail", "stated")


def kernel_work(describer: Describer) -> Iterator[Work]:
    """Every kernel, copy and memset, with its step and its owner."""
    timeline = describer.timeline
    linked = cut_overruns(link_launches(timeline), timeline)
    collectives, layers = Collectives(describer, linked), Layers(describer)
    annotations = timeline.annotations.filter(timeline.named(COLLECTIVE_RANGE))
    for ranges, kernels in pieces(timeline.spans[Role.OPERATOR].followed_by([annotations]), linked):
        rows = _with_owners(kernels, ranges, describer, collectives)
        rows = layers.split(_as_calls(collectives.explain(rows)), ranges)
        launches = rows.select("kernel", "thread", "start").drop_nulls("thread")
        placed = launches.select("kernel").hstack(place(launches, timeline))
        rows = rows.join(placed, on="kernel", how="left", maintain_order="left")
        rows = rows.with_columns(asked_at="start", launch_end="end", start="ran_at", end="ran_until")
        yield Work(rows=rows.filter("is_work").select(WORK_COLUMNS), launched=rows)


def _with_owners(
    kernels: pl.DataFrame, ranges: pl.DataFrame, describer: Describer, collectives: Collectives
) -> pl.DataFrame:
    """Adds `collective`, and the `_OWNER` columns of the event that owns each kernel."""
    timeline = describer.timeline
    kernels = kernels.with_row_index("kernel").with_columns(
        describer.kind("rule_op"),
        describer.kind("library"),
        multiplies=describer.kind("rule_op").is_in(["gemm", "attention"]),
        tf32=timeline.named(TF32_KERNEL),
        copy=timeline.label("role") == Role.COPY.value,
        carries=timeline.carries_collective(),
    )
    launches = kernels.filter(pl.col("thread").is_not_null(), ~pl.col("graph"))
    pairs = enclosing(ranges.select("thread", "start", "end", "label", "signature"), launches)
    pairs = pairs.with_columns(
        describer.kind("claim"),
        point=launches["kernel"].gather(pairs["point"]),
        # With times in whole microseconds, a launch may start just as the operator before its own ends.
        whole=launches["end"].gather(pairs["point"]) <= pl.col("end"),
    )
    kernels = kernels.with_columns(collective=collectives.find(kernels, pairs))
    communicates = kernels["collective"].gather(pairs["point"])
    compute = _compute_owners(pairs.filter(~communicates, timeline.label("role") == Role.OPERATOR.value))
    compute = compute.with_columns(detail=pl.lit(0, pl.Int8), stated=pl.lit(0, pl.UInt32))
    chosen = pl.concat(
        best.select("point", *_OWNER) for best in (compute, collectives.owners(pairs.filter(communicates)))
    )
    owners = pl.DataFrame([spread(chosen, column, len(kernels)) for column in _OWNER])
    rows = kernels.hstack(owners.rename({"label": "label_owner", "signature": "signature_owner"}))
    has_kind = pl.col("detail").fill_null(0) > 0
    # The name of a function around a batch of sends may suggest a collective, so there only the counts will do.
    counted = has_kind & timeline.carries_collective("signature_owner")
    described = pl.when("library").then(counted).otherwise(has_kind | pl.col("carries"))
    return rows.with_columns(pl.col("stated").fill_null(0), has_kind=has_kind, described=described)


def _compute_owners(pairs: pl.DataFrame) -> pl.DataFrame:
    """The innermost GEMM, else the outermost attention or convolution, else the innermost operator."""
    strength = pl.col("claim")
    in_gemm = pairs.filter(strength == Claim.GEMM.value, "whole")["point"]
    # One that is made of GEMMs has its FLOPs counted in them.
    composite = pairs.filter(strength == Claim.FUSED.value, pl.col("point").is_in(in_gemm.implode()))["range"]
    pairs = pairs.filter(~pl.col("range").is_in(composite.implode()))
    outward = pl.when(strength == Claim.FUSED.value).then(DURATION_NS).otherwise(0)
    return best_per_point(pairs, pl.col("whole"), strength, outward)


def _as_calls(rows: pl.DataFrame) -> pl.DataFrame:
    """Gives each kernel its `call` and that call's `CALLEE`, or else the `reason` that it has none."""
    collective, carries, has_range = pl.col("collective"), pl.col("carries"), pl.col("range").is_not_null()
    # A collective's kernel may carry its own description, which holds in a graph too. Copy engines take several
    # kernels for one collective, so those in the range of one make one call.
    shares_range = pl.col("has_kind") & (pl.col("library").sum().over("range") <= 1)
    batch = pl.col("batch")
    rows = rows.with_columns(
        stands_alone=(carries & ~shares_range) | batch,
        carried=pl.when(collective, shares_range).then(pl.when(carries).then("signature").min().over("range")),
        is_work=collective | ~pl.col("copy"),  # a copy or memset is no part of its operator's measured time
    )
    stands_alone = pl.col("stands_alone")
    owned = has_range & ~stands_alone
    reason = (
        pl.when(pl.col("ran_until") == 0)
        .then(pl.lit("no_time"))
        .when(owned | stands_alone)
        .then(None)
        .when("graph")
        .then(pl.lit("graph"))
        .when(pl.col("thread").is_null())
        .then(pl.lit("no_launch"))
        .otherwise(pl.lit("no_operator"))
    )
    return rows.with_columns(
        call=pl.when(~pl.col("is_work"))
        .then(None)
        .when(owned)
        .then(pl.col("range").cast(pl.Int64))
        .when(stands_alone)
        .then(-1 - pl.col("kernel").cast(pl.Int64)),
        label=pl.when(owned).then("label_owner").otherwise("label"),
        signature=pl.when(owned).then(pl.coalesce("carried", "signature_owner")).otherwise("signature"),
        stated=pl.when(batch | (owned & pl.col("carried").is_null())).then("stated").otherwise(0),
        multiplies=owned & ~collective & pl.col("multiplies").any().over("range"),
        reason=reason,
        kernel_label="label",
        owned=owned,
    )
