"""The work of a trace that has no kernels: the host's own operators, each counted once, and gloo's collectives."""

from collections.abc import Iterator

import polars as pl

from calib.ingest.trace.nesting import enclosing, outermost, pieces
from calib.ingest.trace.operators.calls import Claim, Describer
from calib.ingest.trace.timeline import Role, Timeline
from calib.ingest.trace.work import WORK_COLUMNS, Work, place
from calib.warehouse.columns import TEXT

# Views, allocations and wrappers. Any work is done by the operators inside them, which are measured instead.
_BOOKKEEPING = (
    r"^(?:autograd|torch|c10d|_c10d_functional|prim|profiler|inductor)::|"
    r"^aten::_?(?:(?:unsafe_)?(?:view|split|chunk).*|as_strided.*|reshape.*|t|numpy_T|m[TH]|transpose|permute|"
    r"movedim|swapaxes|(?:un)?squeeze|(?:un)?flatten|expand.*|broadcast_.*|select|slice|narrow|unbind|unfold|"
    r"diagonal|alias|detach.*|lift_fresh|set|resize.*|resolve_.*|(?:new_)?(?:empty|zeros|ones|full|rand).*|"
    r"scalar_tensor|to|type_as|contiguous|pin_memory|item|local_scalar_dense|is_.*|has_.*|size|stride|result_type|"
    r"record_stream|dropout|linear|matmul|einsum|conv[123]d|scaled_dot_product_attention.*|fused_sdp_choice|"
    r"cross_entropy_loss|nll_loss(?:_nd)?)_?$"
)
_WORKING = r"^\w+::|^(?:triton|cpp)_"  # autograd's nodes have no namespace
_EVENT = ("label", "signature")
_PLAIN = {"multiplies": pl.lit(False), "stated": pl.lit(0, pl.UInt32)}
_DEVICE_JOB = r"^[nx]ccl:|^(?:cuda|cu|hip).*Launch"
_DEVICE_CATEGORIES = r"^(?:gpu_|mtia_|xpu_|cuda_profiler_range)"


def host_work(describer: Describer) -> Iterator[Work]:
    """The outermost operators that do work, and with the first piece, all collectives."""
    timeline = describer.timeline
    distinct = timeline.distinct_operators.with_columns(collective=False, **_PLAIN)
    working = distinct.filter(timeline.named(_WORKING) & ~timeline.named(_BOOKKEEPING))
    sized = describer.callees(working).filter(pl.col("coverage") != "no_sizes")
    if len(sized):  # an operator on a list too long to record gives way to those on its members
        working = sized
    collectives = _gloo_collectives(timeline)
    for (spans,) in pieces(timeline.spans[Role.OPERATOR]):
        operators = spans.with_columns(collective=False)
        compute = _counted_once(operators.join(working, on=_EVENT, how="semi", maintain_order="left"), describer)
        yield Work(
            rows=_as_calls(pl.concat([compute, collectives]), timeline),
            overhead_ns=_length_ns(outermost(operators)) - _length_ns(compute),
        )
        collectives = collectives.clear()


def _counted_once(working: pl.DataFrame, describer: Describer) -> pl.DataFrame:
    """The outermost operators. One that holds a GEMM, attention or a convolution gives way to it."""
    is_plain = describer.kind("claim") == Claim.OWN_WORK.value
    plain, arithmetic = working.filter(is_plain), working.filter(~is_plain)
    pairs = enclosing(plain, arithmetic)
    holders = pairs.filter(pl.col("end") >= arithmetic["end"].gather(pairs["point"]))["range"]
    plain = plain.filter(~pl.int_range(pl.len(), dtype=pl.UInt32).is_in(holders.implode()))
    return outermost(pl.concat([arithmetic, plain]))


def _as_calls(rows: pl.DataFrame, timeline: Timeline) -> pl.DataFrame:
    rows = rows.hstack(place(rows, timeline)).with_columns(
        asked_at="start",
        call=pl.int_range(pl.len()),
        library=True,
        stream=0,
        kernel_label="label",
        tf32=False,
        overran=False,
        **_PLAIN,
        reason=pl.lit(None, TEXT),
    )
    return rows.select(WORK_COLUMNS)


def _length_ns(ranges: pl.DataFrame) -> int:
    return int((ranges["end"] - ranges["start"]).sum())


def drives_a_device(timeline: Timeline) -> bool:
    """Whether some event shows that the job ran on an accelerator."""
    signs = pl.col("name").str.contains(_DEVICE_JOB) | pl.col("category").str.contains(_DEVICE_CATEGORIES)
    return not timeline.labels.filter(signs).is_empty()


def _gloo_collectives(timeline: Timeline) -> pl.DataFrame:
    """gloo's ranges, on its own threads. It runs a reduce-scatter as an all-reduce, so there the caller names it."""
    ranges = timeline.annotations.filter(timeline.named("^gloo:")).sort("start")
    is_caller = timeline.named("^c10d::")
    callers = timeline.spans[Role.OPERATOR].collect(lambda spans: spans.filter(is_caller)).sort("start")
    if len(callers) == len(ranges):  # they are served in order
        callers = callers.with_columns(ranges["start"])
    callers = callers.select("start", "label", "signature", scatters=timeline.named("reduce_scatter.*(?:base|tensor)"))
    ranges = ranges.join_asof(callers, on="start", suffix="_caller")
    renamed = pl.col("scatters").fill_null(False) & timeline.named("all_reduce")
    return ranges.with_columns(
        *(
            pl.when(renamed).then(f"{column}_caller").otherwise(column).alias(column)
            for column in ("label", "signature")
        ),
        collective=True,
    ).drop("label_caller", "signature_caller", "scatters")
