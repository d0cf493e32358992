"""The profiles of Microsoft's Vidur. Their data is float16, and their times are in milliseconds."""

from itertools import pairwise
from pathlib import Path

import polars as pl

from calib.ingest.reading import Reading
from calib.ingest.tables.aiconfigurator import US_PER_MS
from calib.ingest.tables.fields import Field, Vocabulary
from calib.ingest.tables.operations import measurements_reading
from calib.ingest.tables.table import Table
from calib.warehouse.columns import TEXT
from calib.warehouse.dtypes import DTYPES
from calib.warehouse.errors import UnknownFormatError

DTYPE = "fp16"

_tokens, _width, _workers = pl.col("num_tokens"), pl.col("n_embd"), pl.col("num_tensor_parallel_workers")
_head = _width // pl.col("n_head")
_inner = pl.col("n_expanded_embd") // _workers
_up = _inner * (1 + pl.col("use_gated_mlp").cast(pl.Int64))

# n and k; m is the tokens.
_GEMMS = {
    "attn_pre_proj": ((pl.col("n_head") + 2 * pl.col("n_kv_head")) * _head // _workers, _width),
    "attn_post_proj": (_width, _width // _workers),
    "mlp_up_proj": (_up, _width),
    "mlp_down_proj": (_width, _inner),
}
# The operation, and the elements that it reads and writes for each token.
_MEMORY_BOUND = {
    "emb": ("embedding", 2 * _width),
    "input_layernorm": ("norm", 2 * _width),
    "post_attention_layernorm": ("norm", 2 * _width),
    "attn_rope": ("elementwise", 2 * (pl.col("n_head") + pl.col("n_kv_head")) * _head // _workers),
    "mlp_act": ("elementwise", _up + _inner),
    "add": ("elementwise", 3 * _width),
}
_COLLECTIVES = ("all_reduce", "send_recv")
_MODEL_SIZES = ("num_tokens", "n_embd", "n_expanded_embd", "n_head", "n_kv_head", "num_tensor_parallel_workers")
_NETWORK_SIZES = ("size", "num_workers", "devices_per_node")
_LABELS = (*(Field(name, "text") for name in ("device", "cluster", "version")), Field("measured_at", "moment"))


def _median(operation: str) -> str:
    return f"time_stats_{operation}_median"


VOCABULARY = Vocabulary(
    *(Field(_median(name), "real") for name in (*_GEMMS, *_MEMORY_BOUND, *_COLLECTIVES)),
    *(Field(name, "whole") for name in (*_MODEL_SIZES, *_NETWORK_SIZES)),
    Field("use_gated_mlp", "flag"),
    *_LABELS,
)


def read_vidur(table: Table, path: Path) -> Reading:
    """A table of a layer's operations, or of one collective."""
    if collectives := [name for name in _COLLECTIVES if _median(name) in table]:
        table.require(_NETWORK_SIZES, "a Vidur network table")
        shapes, device = {name: _collective(name) for name in collectives}, _folder_under("network", path)
    elif any(_median(name) in table for name in _GEMMS):
        table.require((*_MODEL_SIZES, "use_gated_mlp"), "a Vidur compute table")
        shapes = {name: _layer_part(name) for name in (*_GEMMS, *_MEMORY_BOUND) if _median(name) in table}
        device = _folder_under("compute", path)
    else:
        raise UnknownFormatError(
            "this is a Vidur table that calib doesn't model; it reads mlp.csv and the network tables."
        )
    wide = table.known()
    labels = [each.name for each in _LABELS if each.name in table]
    parts = (
        wide.select(*labels, **shape, operator=pl.lit(name), time_us=pl.col(_median(name)) * US_PER_MS)
        for name, shape in shapes.items()
    )
    rows = pl.concat(parts, how="diagonal").with_columns(
        dtype=pl.lit(DTYPE), framework=pl.lit("vidur"), timing=pl.lit("kernel")
    )
    if "device" not in table:
        rows = rows.with_columns(device=pl.lit(table.options.device or device, TEXT))
    return measurements_reading(table, rows)


def _layer_part(name: str) -> dict[str, pl.Expr]:
    if name in _GEMMS:
        n, k = _GEMMS[name]
        return {"op": pl.lit("gemm"), "m": _tokens, "n": n, "k": k, "batch": pl.lit(1)}
    op, elements = _MEMORY_BOUND[name]
    return {"op": pl.lit(op), "bytes": _tokens * elements * int(DTYPES[DTYPE].element_bytes)}


def _collective(name: str) -> dict[str, pl.Expr]:
    ranks = pl.col("num_workers")
    nodes = -(-ranks // pl.col("devices_per_node"))
    return {"op": pl.lit(name), "bytes": pl.col("size"), "ranks": ranks, "nodes": nodes}


def _folder_under(kind: str, path: Path) -> str | None:
    """The device, which only the path names: `compute/<device>/<org>/<model>/` or `network/<node>/`."""
    folders = path.absolute().parent.parts[-4:]
    return next((child for parent, child in pairwise(folders) if parent == kind), None)
