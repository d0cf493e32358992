"""Collectives: their kind and size, and an id that is the same on every rank that took part."""

import re
from collections import Counter
from functools import lru_cache

import polars as pl
import xxhash

from calib.ingest.trace.kineto.envelope import Envelope
from calib.ingest.trace.kineto.schema import Args, loaded, whole_number
from calib.ingest.trace.operators.groups import nodes_of_group, nodes_of_pair
from calib.ingest.trace.operators.inputs import UNKNOWN_DTYPE, UNKNOWN_ELEMENT_BYTES, Call, Inputs, size_in_bytes
from calib.warehouse.dtypes import canonical_dtype

COLLECTIVE_RANGE = "^(?:nccl|xccl|gloo):"

# In names stripped of punctuation. Longer kinds come before those that they contain.
_KINDS = {
    "reducescatter": "reduce_scatter",
    "allreduce": "all_reduce",
    "customar": "all_reduce",
    "allgather": "all_gather",
    "alltoall": "all_to_all",
    "broadcast": "broadcast",
    "reduce": "reduce",
    "gather": "gather",
    "scatter": "scatter",
    "send": "send_recv",
    "recv": "send_recv",
}
_SHARDED = ("all_gather", "reduce_scatter")
_PAIR = 2


@lru_cache(maxsize=1024)
def _kind(name: str) -> str | None:
    bare = re.sub("[^a-z]", "", name.lower())
    return None if name.startswith("aten::") else next((op for word, op in _KINDS.items() if word in bare), None)


def describe_collective(name: str, args: Args, envelope: Envelope, op: str | None = None) -> Call | None:
    """What an operator, an annotation or a kernel says about its collective. `op` is for names that don't tell it."""
    op = op or _kind(args.collective or name)
    if op is None:
        return None
    call = _from_counts(op, args, envelope) if args.collective else _from_tensors(op, name, Inputs(args))
    return call._replace(shape={**call.shape, "ranks": _PAIR}, group=None) if op == "send_recv" else call


def describe_batch(queued: list[Args], envelope: Envelope) -> Call | None:
    """Calls that one kernel served. Links carry both ways at once, so sends and receives count as the larger."""
    calls = [(args.collective, call) for args in queued if (call := describe_collective("", args, envelope))]
    calls = [(name, call) for name, call in calls if call.sized and call.shape["ranks"] != 1]
    calls = [(name, call) for name, call in calls if call.op == "send_recv"] or calls
    if len({(call.op, call.group) for _, call in calls}) != 1:
        return None
    totals = Counter[str]()
    for name, call in calls:
        totals[name] += call.shape["bytes"] or 0
    nodes = [call.shape["nodes"] or 0 for _, call in calls]
    largest = max((call for _, call in calls), key=lambda call: call.shape["bytes"] or 0)
    shape = {**largest.shape, "bytes": max(totals.values()), "nodes": max(nodes) if all(nodes) else None}
    return largest._replace(shape=shape, operator=f"{envelope.library}:coalesced")


def retyped(call: Call, dtype: str) -> Call:
    """A collective of untyped lists, once their type is known."""
    size = call.shape.get("bytes")
    return call._replace(
        dtype=dtype, shape={**call.shape, "bytes": size and size_in_bytes(size // UNKNOWN_ELEMENT_BYTES, dtype)}
    )


def detail(call: Call | None) -> int:
    """How much a description tells. Of the events around a collective's launch, the most telling describes it."""
    if call is None:
        return 0
    known = (call.sized, call.operator is not None, call.shape.get("ranks") is not None, call.dtype != UNKNOWN_DTYPE)
    return 1 + sum(flag << place for place, flag in enumerate(reversed(known)))


def _from_counts(op: str, args: Args, envelope: Envelope) -> Call:
    counts = [whole_number(loaded(count)) for count in (args.elements_in, args.elements_out)]
    elements = max((count for count in counts if count is not None), default=None)
    spelling, name, listed = loaded(args.dtype), loaded(args.group_name), loaded(args.group_ranks)
    dtype = canonical_dtype(spelling) if isinstance(spelling, str) else UNKNOWN_DTYPE
    return Call(
        op,
        dtype,
        {
            "bytes": None if elements is None else size_in_bytes(elements, dtype),
            "ranks": whole_number(loaded(args.group_size)) or None,
            "nodes": (nodes_of_pair if op == "send_recv" else nodes_of_group)(args, envelope),
        },
        operator=f"{envelope.library}:{args.collective}",
        group=None if name is None else xxhash.xxh32_hexdigest(f"{name}{listed}".encode()),
        sequence=whole_number(loaded(args.sequence)),
    )


def _from_tensors(op: str, name: str, inputs: Inputs) -> Call:
    slots = [slot for slot in inputs.slots if slot]
    if not slots:
        return Call(op)
    sizes, dtype = [sum(tensor.bytes for tensor in slot) for slot in slots], slots[0][0].dtype
    # A library's range lists only inputs, several if they were coalesced. An operator may list its output too.
    sizes = [sum(sizes)] if re.match(COLLECTIVE_RANGE, name) else sizes[:2]
    if op in _SHARDED and len(sizes) == _PAIR and 0 < min(sizes) < max(sizes) and max(sizes) % min(sizes) == 0:
        return Call(op, dtype, {"bytes": max(sizes), "ranks": max(sizes) // min(sizes)})
    if name.startswith("c10d::") and op != "all_reduce":  # its first slot is the output, so the annotation knows better
        return Call(op)
    return Call(op, dtype, {"bytes": sizes[0]}, per_rank=op in ("all_gather", "gather"))


def settle_collectives(calls: pl.DataFrame, envelope: Envelope) -> pl.DataFrame:
    """Fill in the `ranks`, `nodes`, `bytes`, `collective_id` and `excluded` of collective calls, in launch order."""
    calls = calls.sort("asked_at", "op", _size_on_every_rank(), maintain_order=True)  # every rank breaks ties alike
    ranks, is_pair = pl.col("ranks"), pl.col("op") == "send_recv"
    # NCCL gives each group its own stream, so one collective of known size tells the size of the others there.
    library_stream = pl.when("library").then("stream")
    sibling = pl.when(~is_pair & pl.col("library")).then(ranks)
    shared = pl.when(sibling.min() == sibling.max()).then(sibling.max()).over(library_stream)
    streams = calls.filter("library", ~is_pair)["stream"].n_unique()
    usual = pl.when(pl.col("coverage") != "unknown_work").then(pl.lit(_usual_size(envelope, streams), pl.Int64))
    calls = calls.with_columns(ranks=pl.coalesce(ranks, shared, usual))

    everyone = ranks == pl.lit(envelope.world_size, pl.Int64)
    calls = calls.with_columns(
        bytes=pl.when("per_rank").then(pl.col("bytes") * ranks).otherwise("bytes"),
        nodes=pl.coalesce("nodes", _nodes_of_job(everyone, envelope)),
        group=pl.when(~is_pair).then(pl.coalesce("group", pl.when(everyone).then(pl.lit("all")))),
    )
    unfit = (
        pl.when(pl.col("bytes").is_null() & ~pl.col("per_rank"))
        .then(pl.lit("the trace doesn't record the collective's size"))
        .when(pl.col("dtype") == UNKNOWN_DTYPE)
        .then(pl.lit("the trace doesn't record the type of the collective's elements"))
        .when(ranks.is_null())
        .then(pl.lit("the trace doesn't record the size of the group"))
        .when(ranks == 1)
        .then(pl.lit("a group of one rank moves no data"))
        .when(~pl.col("library"))
        .then(pl.lit("a custom collective kernel, whose cost isn't NCCL's"))
    )
    return calls.with_columns(
        collective_id=pl.when(ranks > 1).then(_collective_id()),
        excluded=pl.coalesce("excluded", unfit),
        timing=pl.lit("upper_bound"),
    )


def _size_on_every_rank() -> pl.Expr:
    """Only all-to-alls may differ in size from rank to rank."""
    return pl.when(pl.col("op") != "all_to_all").then("bytes").fill_null(0)


def _collective_id() -> pl.Expr:
    """The k-th of n, so that ranks whose recordings hold different numbers of collectives aren't matched wrongly."""
    peers = ("group", "step", "op")
    place = pl.format(
        "{}:{}/{}", pl.col("step").fill_null(-1), pl.int_range(pl.len()).over(peers), pl.len().over(peers)
    )
    order = pl.coalesce(pl.format("#{}:{}", "sequence", pl.int_range(pl.len()).over("group", "sequence")), place)
    return pl.format("{}:{}:{}:{}", "group", order, "op", _size_on_every_rank())


def _usual_size(envelope: Envelope, streams: int) -> int | None:
    """The size of a group that the trace doesn't describe, if only one is possible."""
    if len(envelope.group_sizes) == 1:
        return min(envelope.group_sizes)
    return envelope.world_size if streams <= 1 and not envelope.group_sizes else None


def _nodes_of_job(everyone: pl.Expr, envelope: Envelope) -> pl.Expr:
    gpus = len(envelope.devices)
    if gpus < _PAIR or envelope.world_size is None:
        return pl.lit(None, pl.Int64)
    nodes = -(-envelope.world_size // gpus)
    return pl.when(everyone | pl.lit(nodes == 1)).then(pl.lit(nodes, pl.Int64))
