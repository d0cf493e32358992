"""The operations, with their FLOPs and bytes."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Generic, TypeVar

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


def element_bytes() -> pl.Expr:
    """The size of one element of a row's `dtype`."""
    sizes = {name: float(dtype.element_bytes) for name, dtype in DTYPES.items()}
    name = pl.col("dtype").str.split(CACHE_SEPARATOR).list.first()
    return name.replace_strict(sizes, default=float(ASSUMED_DTYPE.element_bytes), return_dtype=pl.Float64)


Column = TypeVar("Column", bound=Any)


class SizeFormulas(ABC, Generic[Column]):
    """FLOPs and bytes, written once for a frame's expressions and for a model's arrays."""

    element_bytes: Column
    where: ClassVar[Callable[..., Any]]
    least: ClassVar[Callable[..., Any]]  # these two pass over an empty cell
    most: ClassVar[Callable[..., Any]]

    @abstractmethod
    def __getitem__(self, name: str) -> Column:
        """`op`, or a shape column as floats: products of dimensions overflow 64-bit integers."""

    @abstractmethod
    def filled(self, values: Column, others: Column) -> Column:
        """The values, with the others in their empty cells."""

    def attended_pairs(self) -> Column:
        """The query-key pairs that one head scores. Causal queries are the last of the sequence, as in decoding."""
        queries, keys = self["seq_q"], self["seq_kv"]
        reach = self.least(self["window"], keys)

        def pairs_up_to(position: Column) -> Any:
            ramp = self.least(position, reach)
            return ramp * (ramp + 1) / 2 + (position - ramp) * reach

        causal = pairs_up_to(self.most(keys, queries)) - pairs_up_to((keys - queries).clip(0))
        pairs: Column = self.where(self["causal"] == 1, causal, queries * reach)
        return pairs

    def flops(self, family: Family) -> Column:
        """The floating-point operations of attention or of a product."""
        if family == "attention":
            passes = self.where(self["op"] == "attention_backward", ATTENTION_BACKWARD_FLOPS, 1.0)
            flops: Column = passes * 4 * self["batch"] * self["heads"] * self._mean_head_dim() * self.attended_pairs()
        else:
            flops = self["m"] * self["n"] * self["k"] * self["batch"] * 2
        return flops

    def memory_bytes(self, family: Family) -> Column:
        """The bytes that are read and written, each tensor counted once."""
        if family == "gemm":
            m, n, k = self["m"], self["n"], self["k"]
            output_bytes = self.element_bytes.clip(2)  # narrow types still write their products in 16 bits
            moved: Column = self["batch"] * (self.element_bytes * (m + n) * k + output_bytes * m * n)
        elif family == "attention":
            passes = self.where(self["op"] == "attention_backward", ATTENTION_BACKWARD_BYTES, 1.0)
            vectors = 2 * (self["heads"] * self["seq_q"] + self["kv_heads"] * self["seq_kv"])
            moved = passes * self.element_bytes * self["batch"] * self._mean_head_dim() * vectors
        else:
            moved = self["bytes"]
        return moved

    def link_bytes(self) -> Column:
        """The bytes that one rank's link carries in a collective: nccl-tests' bus bandwidth times the time."""
        op, share = self["op"], (self["ranks"] - 1) / self["ranks"]
        undivided = (op == "broadcast") | (op == "reduce") | (op == "send_recv")
        carried: Column = self.where(op == "all_reduce", 2 * share, self.where(undivided, 1.0, share)) * self["bytes"]
        return carried

    def _mean_head_dim(self) -> Any:
        """Queries meet keys at `head_dim`, and scores meet values at `value_dim`."""
        return (self["head_dim"] + self.filled(self["value_dim"], self["head_dim"])) / 2


class _ExpressionSizes(SizeFormulas[pl.Expr]):
    where = staticmethod(lambda condition, yes, no: pl.when(condition).then(yes).otherwise(no))
    least, most = staticmethod(pl.min_horizontal), staticmethod(pl.max_horizontal)

    def __init__(self) -> None:
        self.element_bytes = element_bytes()

    def __getitem__(self, name: str) -> pl.Expr:
        return pl.col(name) if name == "op" else pl.col(name).cast(pl.Float64)

    def filled(self, values: pl.Expr, others: pl.Expr) -> pl.Expr:
        return pl.coalesce(values, others)


def flops() -> pl.Expr:
    """A row's floating-point operations; null for collectives and memory-bound work."""
    sizes = _ExpressionSizes()
    products = pl.when(in_family("gemm") | in_family("convolution")).then(sizes.flops("gemm"))
    return products.when(in_family("attention")).then(sizes.flops("attention")).alias("flops")


def memory_bytes() -> pl.Expr:
    """The bytes that a row reads and writes."""
    sizes = _ExpressionSizes()
    return (
        pl.when(in_family("gemm"))
        .then(sizes.memory_bytes("gemm"))
        .when(in_family("attention"))
        .then(sizes.memory_bytes("attention"))
        .otherwise(sizes.memory_bytes("memory"))
        .alias("memory_bytes")
    )


def link_bytes() -> pl.Expr:
    """The bytes that one rank's link carries; null for all but collectives."""
    return pl.when(in_family("collective")).then(_ExpressionSizes().link_bytes()).alias("link_bytes")


def work() -> pl.Expr:
    """A row's size on one scale: its FLOPs, else its link bytes, else its bytes."""
    return pl.coalesce(flops(), link_bytes(), pl.col("bytes").cast(pl.Float64)).alias("work")


def describe_shape() -> pl.Expr:
    """A row's shape as text, such as `m=512 n=4096 k=4096`."""
    parts = [pl.format(f"{name}={{}}", name) for name, column in DIMENSIONS.items() if not column.is_flag]
    name, causal = pl.when(in_family("memory")).then("operator"), pl.when("causal").then(pl.lit("causal"))
    return pl.concat_str(name, *parts, causal, separator=" ", ignore_nulls=True).alias("shape")
