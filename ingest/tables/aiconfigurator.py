"""The measured tables of NVIDIA's AIConfigurator. Their times are in milliseconds."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from calib.ingest.reading import Reading
from calib.ingest.tables.fields import Field, Vocabulary
from calib.ingest.tables.operations import measurements_reading, only_value, respelt
from calib.ingest.tables.table import Table
from calib.warehouse.columns import TEXT, WHOLE, conform
from calib.warehouse.dtypes import CACHE_SEPARATOR, canonical_dtype
from calib.warehouse.errors import UnknownFormatError
from calib.warehouse.operations import canonical_op, element_bytes

US_PER_MS = 1e3
MARKS = {"kernel_source", "gemm_dtype", "attn_dtype", "nccl_dtype"}

_TEXTS = ("framework", "version", "device", "op_name", "kv_cache_dtype", *sorted(MARKS))
_ATTENTION_SIZES = ("batch_size", "isl", "num_heads", "num_key_value_heads", "head_dim")
VOCABULARY = Vocabulary(
    *(Field(name, "text") for name in _TEXTS),
    *(Field(name, "whole") for name in (*"mnk", *_ATTENTION_SIZES, "window_size", "step", "num_gpus", "message_size")),
    Field("latency", "real"),
    Field("cluster", "text"),
    Field("measured_at", "moment"),
)
_VERSION_FOLDER = re.compile(r"v?\d+\.\d[\w.+-]*")
_KIND_FOLDERS = ("gemm", "attention", "comm")
_LIBRARIES = ("nccl", "rccl", "oneccl")


def _gemm(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.with_columns(op=pl.lit("gemm"), dtype=respelt(rows["gemm_dtype"], canonical_dtype), batch=1)


def _attention(rows: pl.DataFrame) -> pl.DataFrame:
    compute, cache = (pl.lit(respelt(rows[name], canonical_dtype)) for name in ("attn_dtype", "kv_cache_dtype"))
    return rows.with_columns(
        op=pl.lit("attention"),
        dtype=pl.when(compute != cache).then(compute + CACHE_SEPARATOR + cache).otherwise(compute),
        batch="batch_size",
        heads="num_heads",
        kv_heads="num_key_value_heads",
        seq_q="isl",
        seq_kv=pl.col("isl") + pl.col("step").fill_null(0),  # `step` counts the tokens that are already cached
        causal=True,
        window=pl.when(pl.col("window_size") > 0).then("window_size"),
    )


def _collective(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.with_columns(
        op=respelt(rows["op_name"], lambda name: canonical_op(name) or name),
        dtype=respelt(rows["nccl_dtype"], canonical_dtype),
    ).with_columns(
        bytes=(pl.col("message_size") * element_bytes()).cast(WHOLE, strict=False),  # `message_size` counts elements
        ranks="num_gpus",
        nodes=1,
        in_place=False,
        # The rows name the collector's framework, but the library's version.
        framework=pl.when(pl.col("library").is_in(_LIBRARIES)).then("library").otherwise(pl.lit("nccl")),
    )


@dataclass(frozen=True, slots=True)
class _Kind:
    op_names: set[str]
    columns: tuple[str, ...]
    shaped: Callable[[pl.DataFrame], pl.DataFrame]


_KINDS = (
    _Kind({"gemm"}, ("gemm_dtype", *"mnk"), _gemm),
    _Kind({"context_attention"}, ("attn_dtype", "kv_cache_dtype", *_ATTENTION_SIZES), _attention),
    _Kind(
        {"all_reduce", "all_gather", "reduce_scatter", "alltoall"},
        ("nccl_dtype", "num_gpus", "message_size"),
        _collective,
    ),
)


def read_aiconfigurator(table: Table, path: Path) -> Reading:
    """A GEMM, context attention or NCCL table. Its other tables are of no known format."""
    names = set(table.values("op_name").drop_nulls().str.to_lowercase().unique())
    kind = next((kind for kind in _KINDS if names & kind.op_names and all(c in table for c in kind.columns)), None)
    if kind is None:
        raise UnknownFormatError(
            "this is an AIConfigurator table that calib doesn't model; it reads GEMMs, context attention and NCCL."
        )
    table.require(("latency",), "an AIConfigurator table")
    rows = conform(table.known(), {**dict.fromkeys(_TEXTS, TEXT), "window_size": WHOLE, "step": WHOLE})
    stated_version = only_value(rows["version"])
    device, framework, version = _labels_in(path, only_value(rows["framework"]))
    if version and stated_version and version != stated_version:
        table.warnings.append(
            f"the folder says version {version} and the rows say {stated_version}. The measurements carry the "
            "folder's version, and the source the rows'."
        )
    rows = rows.with_columns(
        operator="kernel_source",
        library=pl.lit(framework, TEXT),
        time_us=pl.col("latency") * US_PER_MS,
        timing=pl.lit("benchmark"),
        framework=pl.col("framework").str.to_lowercase().fill_null(pl.lit(framework, TEXT)),
        version=pl.coalesce(pl.lit(version, TEXT), "version"),
        device=pl.col("device").fill_null(pl.lit(table.options.device or device, TEXT)),
    )
    modelled = pl.col("op_name").str.to_lowercase().is_in(list(kind.op_names))
    rows = kind.shaped(rows).drop("step").with_columns(op=pl.when(modelled).then("op").otherwise("op_name"))
    reading = measurements_reading(table, rows)
    return replace(reading, version=stated_version or version)


def _labels_in(path: Path, stated_framework: str | None) -> tuple[str | None, str | None, str | None]:
    """The device, framework and version in `<device>/[<kind>/]<framework>/<version>/<table>`."""
    version, framework, kind, device, *_ = [*reversed(path.absolute().parent.parts), "", "", "", ""]
    frameworks = (*_LIBRARIES, (stated_framework or framework).lower())
    if not _VERSION_FOLDER.fullmatch(version) or framework.lower() not in frameworks:
        return None, None, None
    return (device if kind in _KIND_FOLDERS else kind) or None, framework.lower(), version
