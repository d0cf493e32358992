"""From an event's name and arguments to the description of its call."""

from enum import IntEnum
from functools import lru_cache

import polars as pl

from calib.ingest.trace.kineto.envelope import Envelope
from calib.ingest.trace.kineto.schema import Args
from calib.ingest.trace.operators import compute_ops
from calib.ingest.trace.operators.collectives import describe_collective
from calib.ingest.trace.operators.inputs import Call, Inputs
from calib.ingest.trace.operators.memory_ops import describe_traffic
from calib.ingest.trace.operators.traits import Traits, traits_of
from calib.ingest.trace.timeline import Timeline
from calib.warehouse.columns import FLAG, SHAPE_COLUMNS, TEXT, TRAIT_COLUMNS, WHOLE

CALLEE = ("label", "signature", "collective")  # calls that agree in these have one description
MAX_SIZE = 2**50  # a petabyte; more is damage, and would overflow


class Claim(IntEnum):
    """An operator's claim to the work of the operators inside it."""

    OWN_WORK = 1
    FUSED = 2  # attention or a convolution, with the copies that prepare it
    GEMM = 3


_DESCRIBERS = {
    **dict.fromkeys(compute_ops.GEMMS, compute_ops.describe_gemm),
    **dict.fromkeys(compute_ops.ATTENTION, compute_ops.describe_attention),
    **dict.fromkeys(compute_ops.CONVOLUTIONS, compute_ops.describe_convolution),
}
_CLAIMS = {name: int(Claim.GEMM if name in compute_ops.GEMMS else Claim.FUSED) for name in _DESCRIBERS}
_FIELDS = dict.fromkeys(("op", "dtype", "excluded", "operator", "group"), TEXT) | {"sequence": WHOLE, "per_rank": FLAG}


def claim(timeline: Timeline) -> pl.Expr:
    """The claim of each row's operator."""
    claims = [_CLAIMS.get(name, int(Claim.OWN_WORK)) for name in timeline.labels["name"].to_list()]
    return pl.lit(pl.Series(claims, dtype=pl.Int8)).gather(pl.col("label")).alias("claim")


def describe_callees(rows: pl.DataFrame, timeline: Timeline, envelope: Envelope) -> pl.DataFrame:
    """The distinct `CALLEE`s among some rows, with the fields of their `Call`. Those with no shapes are left out."""
    names = timeline.labels["name"].to_list()
    arguments = lru_cache(maxsize=None)(timeline.args)
    described = []
    for label, signature, collective in rows.select(CALLEE).unique().iter_rows():
        name, args = names[label], arguments(signature)
        call = _describe_communication(name, args, envelope) if collective else _describe_compute(name, args)
        if call is not None:
            call = _in_range(call)
            traits = Traits() if collective else traits_of(name, call, Inputs(args), args.strides)
            fields = (*(getattr(call, field) for field in _FIELDS), *map(call.shape.get, SHAPE_COLUMNS))
            described.append((label, signature, collective, call.sized, name, *fields, *traits))
    schema = {
        **{column: rows.schema[column] for column in CALLEE},
        "sized": FLAG,
        "name": TEXT,
        **_FIELDS,
        **SHAPE_COLUMNS,
        **TRAIT_COLUMNS,
    }
    frame = pl.DataFrame(described, schema, orient="row")
    return frame.with_columns(operator=pl.coalesce("operator", "name")).drop("name")


def _describe_compute(name: str, args: Args) -> Call | None:
    if not (args.dims or args.early_dims):
        return None
    inputs = Inputs(args)
    try:
        return _DESCRIBERS.get(name, describe_traffic)(name, inputs)
    except (IndexError, ValueError):  # such as attention over packed sequences, whose lengths are data
        return describe_traffic(name, inputs)


def _describe_communication(name: str, args: Args, envelope: Envelope) -> Call | None:
    if call := describe_collective(name, args, envelope):
        return call
    if (args.collective or name).endswith("barrier"):
        return Call("custom", shape={"bytes": 0}, excluded="a barrier moves no data")
    return Call("custom", excluded="a collective of no known kind") if args.dims or args.collective else None


def _in_range(call: Call) -> Call:
    if any(type(value) is int and abs(value) > MAX_SIZE for value in (*call.shape.values(), call.sequence)):
        return Call(call.op, call.dtype, excluded="impossibly large tensors")
    return call
