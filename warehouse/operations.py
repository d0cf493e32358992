"""The operations, with their FLOPs and bytes."""

import re

import polars as pl

from calib.warehouse.dtypes import ASSUMED_DTYPE, CACHE_SEPARATOR, DTYPES
from calib.warehouse.shapes import DIMENSIONS, Family

COLLECTIVES = (
    "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "reduce", "gather", "scatter", "send_recv",
)  # fmt: skip
MEMORY_BOUND = (
    "norm", "softmax", "elementwise", "reduction", "embedding", "optimizer", "copy", "indexing", "pooling", "loss",
    "triton", "custom",
)  # fmt: skip
FAMILIES: dict[str, Family] = {
    "gemm": "gemm",
    "attention": "attention",
    "attention_backward": "attention",
    "convolution": "convolution",
    "convolution_backward": "convolution",
    **dict.fromkeys(COLLECTIVES, "collective"),
    **dict.fromkeys(MEMORY_BOUND, "memory"),
}

# FlashAttention's backward pass has five matrix products to the forward pass's two, and touches each tensor twice.
ATTENTION_BACKWARD_FLOPS = 2.5
ATTENTION_BACKWARD_BYTES = 2.0

_SPELLINGS = {op.replace("_", ""): op for op in FAMILIES} | {
    "matmul": "gemm",
    "all2all": "all_to_all",
    "alltoallv": "all_to_all",
    "bcast": "broadcast",
    "conv": "convolution",
}


def canonical_op(spelling: str) -> str | None:
    """The stored name of an operation, given `AllReduce`, `all-reduce` and the like; None if there is none."""
    return _SPELLINGS.get(re.sub(r"[\s_-]", "", spelling.lower()))


def in_family(family: Family) -> pl.Expr:
    """Whether a row's `op` belongs to a family."""
    return pl.col("op").is_in([op for op, its_family in FAMILIES.items() if its_family == family])


def _real(column: str) -> pl.Expr:
    return pl.col(column).cast(pl.Float64)  # products of dimensions overflow 64-bit integers


def element_bytes() -> pl.Expr:
    """The size of one element of a row's `dtype`."""
    sizes = {name: float(dtype.element_bytes) for name, dtype in DTYPES.items()}
    name = pl.col("dtype").str.split(CACHE_SEPARATOR).list.first()
    return name.replace_strict(sizes, default=float(ASSUMED_DTYPE.element_bytes), return_dtype=pl.Float64)


def attended_pairs() -> pl.Expr:
    """The query-key pairs that one head scores. Causal queries are the last of the sequence, as in decoding."""
    queries, keys = _real("seq_q"), _real("seq_kv")
    reach = pl.min_horizontal(_real("window"), keys)

    def pairs_up_to(position: pl.Expr) -> pl.Expr:
        ramp = pl.min_horizontal(position, reach)
        return ramp * (ramp + 1) / 2 + (position - ramp) * reach

    causal = pairs_up_to(pl.max_horizontal(keys, queries)) - pairs_up_to((keys - queries).clip(lower_bound=0))
    return pl.when("causal").then(causal).otherwise(queries * reach)


def _mean_head_dim() -> pl.Expr:
    """Queries meet keys at `head_dim`, and scores meet values at `value_dim`."""
    return (_real("head_dim") + pl.coalesce(_real("value_dim"), _real("head_dim"))) / 2


def flops() -> pl.Expr:
    """A row's floating-point operations; null for collectives and memory-bound work."""
    passes = pl.when(pl.col("op") == "attention_backward").then(ATTENTION_BACKWARD_FLOPS).otherwise(1.0)
    return (
        pl.when(in_family("gemm") | in_family("convolution"))
        .then(2 * _real("m") * _real("n") * _real("k") * _real("batch"))
        .when(in_family("attention"))
        .then(passes * 4 * _real("batch") * _real("heads") * _mean_head_dim() * attended_pairs())
        .alias("flops")
    )


def memory_bytes() -> pl.Expr:
    """The bytes that a row reads and writes, each tensor counted once."""
    m, n, k = _real("m"), _real("n"), _real("k")
    passes = pl.when(pl.col("op") == "attention_backward").then(ATTENTION_BACKWARD_BYTES).otherwise(1.0)
    vectors = 2 * (_real("heads") * _real("seq_q") + _real("kv_heads") * _real("seq_kv"))
    # Narrow types still write their products in 16 bits.
    output_bytes = element_bytes().clip(lower_bound=2)
    return (
        pl.when(in_family("gemm"))
        .then(_real("batch") * (element_bytes() * (m + n) * k + output_bytes * m * n))
        .when(in_family("attention"))
        .then(passes * element_bytes() * _real("batch") * _mean_head_dim() * vectors)
        .otherwise(_real("bytes"))
        .alias("memory_bytes")
    )


def link_bytes() -> pl.Expr:
    """The bytes that one rank's link carries in a collective: nccl-tests' bus bandwidth times the time."""
    share = (_real("ranks") - 1) / _real("ranks")
    factor = (
        pl.when(pl.col("op") == "all_reduce")
        .then(2 * share)
        .when(pl.col("op").is_in(["broadcast", "reduce", "send_recv"]))
        .then(1.0)
        .when(in_family("collective"))
        .then(share)
    )
    return (factor * _real("bytes")).alias("link_bytes")


def work() -> pl.Expr:
    """A row's size on one scale: its FLOPs, else its link bytes, else its bytes."""
    return pl.coalesce(flops(), link_bytes(), _real("bytes")).alias("work")


def describe_shape() -> pl.Expr:
    """A row's shape as text, such as `m=512 n=4096 k=4096`."""
    parts = [pl.format(f"{name}={{}}", name) for name, column in DIMENSIONS.items() if not column.is_flag]
    name, causal = pl.when(in_family("memory")).then("operator"), pl.when("causal").then(pl.lit("causal"))
    return pl.concat_str(name, *parts, causal, separator=" ", ignore_nulls=True).alias("shape")
