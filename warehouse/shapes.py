"""The one definition of the shape columns. Frames, the schema, table readers and `calib predict` all follow it.

It imports no frame library, so that `calib --help` stays quick.
"""

from dataclasses import dataclass
from typing import Literal, get_args

Family = Literal["gemm", "attention", "collective", "convolution", "memory"]


@dataclass(frozen=True, slots=True)
class ShapeColumn:
    """One dimension of an operation."""

    name: str
    meaning: str
    families: tuple[Family, ...]
    spellings: tuple[str, ...] = ()  # other headers for it in a table
    default: int | str | None = None  # what an empty cell stands for: a number, or another column
    optional: bool = False  # it may stay empty; kernels write 0 or -1 for that
    is_flag: bool = False
    since: int = 1  # the warehouse format that added it


_PRODUCTS: tuple[Family, ...] = ("gemm", "convolution")
_ATTENTION: tuple[Family, ...] = ("attention",)

# A convolution is its implicit GEMM: output positions, output channels and inputs to one output, all per group. Its
# `batch` is the groups (backward: times the gradients computed), and its `bytes` the tensors read and written.
DIMENSIONS = {
    column.name: column
    for column in (
        ShapeColumn("m", "GEMM: rows, or tokens.", _PRODUCTS),
        ShapeColumn("n", "GEMM: outputs.", _PRODUCTS),
        ShapeColumn("k", "GEMM: inputs.", _PRODUCTS),
        ShapeColumn("batch", "Products or sequences.", (*_PRODUCTS, "attention"), ("batch_size",), default=1),
        ShapeColumn("heads", "Attention: query heads.", _ATTENTION, ("num_heads", "n_heads", "q_heads")),
        ShapeColumn(
            "kv_heads",
            "Attention: key heads.",
            _ATTENTION,
            ("num_kv_heads", "n_kv_heads", "num_key_value_heads"),
            default="heads",
        ),
        ShapeColumn("seq_q", "Attention: queries in a sequence.", _ATTENTION, ("q_len", "seqlen_q")),
        ShapeColumn("seq_kv", "Attention: keys.", _ATTENTION, ("kv_len", "seqlen_k"), default="seq_q"),
        ShapeColumn("head_dim", "Attention: the size of a head.", _ATTENTION, ("head_size",)),
        ShapeColumn("causal", "Attention: its mask.", _ATTENTION, ("is_causal",), is_flag=True),
        ShapeColumn("window", "Attention: a sliding window, if any.", _ATTENTION, ("window_size",), optional=True),
        ShapeColumn(
            "bytes", "A collective's size, or bytes moved.", ("collective", "convolution", "memory"), ("n_bytes",)
        ),
        ShapeColumn(
            "ranks",
            "Collective: its ranks.",
            ("collective",),
            ("n_ranks", "num_ranks", "world_size", "n_gpus", "num_gpus"),
        ),
        ShapeColumn("nodes", "Collective: its nodes.", ("collective",), ("n_nodes", "num_nodes"), default=1),
        ShapeColumn(
            "value_dim",
            "Attention: the size of a value head, if it isn't head_dim.",
            _ATTENTION,
            ("v_head_dim", "head_dim_v"),
            optional=True,
            since=2,
        ),
    )
}

SHAPES: dict[Family, tuple[str, ...]] = {
    family: tuple(name for name, column in DIMENSIONS.items() if family in column.families)
    for family in get_args(Family)
}
# Memory-bound operators that move the same bytes take different times, so the name is part of their shape.
SHAPES["memory"] = ("operator", *SHAPES["memory"])
