"""A reading made ready to store: devices resolved, labels settled, FLOPs and bytes derived."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

import polars as pl
import xxhash

from calib.ingest.content import Content
from calib.ingest.labels import Labels, date_in_path
from calib.ingest.rates import exclude_impossible_rates
from calib.ingest.reading import Reading
from calib.ingest.spool import Table, batches_of, table_of
from calib.warehouse import operations
from calib.warehouse.columns import LABEL_COLUMNS, MEASUREMENT_COLUMNS, TEXT, conform
from calib.warehouse.devices import UNNAMED_PREFIX, Catalogue, names_a_part
from calib.warehouse.plausible import PLAUSIBLE_TIME_US
from calib.warehouse.shapes import DIMENSIONS

_SIZES = [name for name, column in DIMENSIONS.items() if not (column.is_flag or column.optional)]
MAX_WORK_PER_US = 1e14  # FLOPs or bytes: thousands of times any device's peak


@dataclass(frozen=True, kw_only=True)
class Source:
    """One row of `sources`, and its rows for the other tables. None of them has a `source_id` yet."""

    row: Mapping[str, Any]
    tables: Mapping[str, Table]

    def __reduce__(self) -> tuple[Any, ...]:
        """Frames leave a worker compressed. They shrink sixfold, and each byte through a pipe is copied many times."""
        packed = {
            name: table if isinstance(table, Path) else table.write_ipc_stream(None, compression="lz4").getvalue()
            for name, table in self.tables.items()
        }
        return _unpacked, (self.row, packed)


def _unpacked(row: Mapping[str, Any], packed: Mapping[str, bytes | Path]) -> Source:
    tables = {name: table if isinstance(table, Path) else pl.read_ipc_stream(table) for name, table in packed.items()}
    return Source(row=row, tables=tables)


@dataclass(frozen=True, kw_only=True)
class SourceContext:
    """What is known about a file from outside it."""

    labels: Labels
    device: str | None
    catalogue: Catalogue
    ingested_at: datetime


def settle(reading: Reading, content: Content, known: SourceContext) -> Source:
    """Combine what a file says with what the user and its path say."""
    digest, content_bytes = content.identity()
    name, spelt_in = ("runs", "gpu") if reading.kind == "run_table" else ("measurements", "device")
    table = reading.tables[name]
    first = next(_batches(table, name))  # all of it, unless it is a long trace's, whose rows agree in their labels
    device = reading.device_name if names_a_part(reading.device_name) else known.device
    if name == "measurements":
        device = device or UNNAMED_PREFIX + xxhash.xxh32_hexdigest((reading.job or digest).encode())

    path_date = date_in_path(content.path)
    dates = {
        "option": known.labels.measured_at,
        "content": reading.measured_at or first["measured_at"].max(),
        "path": path_date,
        "ingestion": known.ingested_at,
    }
    dated_by = next(origin for origin, date in dates.items() if date)
    defaults = {
        "version": reading.version,
        "measured_at": reading.measured_at or path_date or known.ingested_at,
    }

    def labelled(batch: pl.DataFrame, position: int = 0) -> pl.DataFrame:
        batch = (_with_work(batch) if name == "measurements" else batch).with_columns(
            *_label_columns(known.labels, defaults),
            *([pl.col("hosts").fill_null(reading.hosts)] if name == "measurements" and reading.hosts else ()),
            device=_device_ids(batch[spelt_in], device, known.catalogue),
            position=pl.int_range(position, position + pl.len(), dtype=pl.Int32),
        )
        return exclude_impossible_rates(batch, known.catalogue) if reading.kind == "pytorch_trace" else batch

    rows = labelled(first)
    row = {
        "digest": digest,
        "content_bytes": content_bytes,
        "kind": reading.kind,
        # A trace's rows may hold a name that its reader made up for an unnamed device.
        "device_name": reading.device_name or (_only(first[spelt_in]) if reading.kind != "pytorch_trace" else None),
        "device": _only(rows["device"]) if len(rows) else device and known.catalogue.resolve(device).id,
        **{column: getattr(reading, column) for column in ("rank", "world_size", "hosts", "job", "driver")},
        "cluster": _only(rows["cluster"]),
        "framework": _only(rows["framework"]),
        "version": reading.version or _only(rows["version"]),
        "measured_at": dates[dated_by],
        "dated_by": dated_by,
        "ingested_at": known.ingested_at,
        "message": " ".join(reading.warnings) or None,
    }
    stored = _rewritten(table, name, labelled) if isinstance(table, Path) else rows
    return Source(row=row | known.labels.given(), tables={**reading.tables, name: stored})


def _batches(table: Table, name: str) -> Iterator[pl.DataFrame]:
    """The one table of a source whose rows have a device and labels, with all the columns that it needs."""
    columns = {**LABEL_COLUMNS, "gpu": TEXT} if name == "runs" else MEASUREMENT_COLUMNS
    return (conform(batch, columns) for batch in batches_of(table))


def _rewritten(path: Path, name: str, labelled: Callable[[pl.DataFrame, int], pl.DataFrame]) -> Table:
    """A table too long for memory, labelled a batch at a time."""

    def batches() -> Iterator[pl.DataFrame]:
        position = 0
        for batch in _batches(path, name):
            yield labelled(batch, position)
            position += len(batch)
        shutil.rmtree(path)

    return table_of(batches(), path.parent)


def _device_ids(spellings: pl.Series, fallback: str | None, catalogue: Catalogue) -> pl.Expr:
    ids = {spelling: catalogue.resolve(spelling).id for spelling in spellings.unique() if names_a_part(spelling)}
    default = pl.lit(fallback and catalogue.resolve(fallback).id, TEXT)
    return pl.col(spellings.name).replace_strict(ids, default=default, return_dtype=TEXT) if ids else default


def _label_columns(labels: Labels, defaults: Mapping[str, Any]) -> list[pl.Expr]:
    given = labels.given()
    return [
        pl.lit(given[column], dtype).alias(column)
        if column in given
        else pl.col(column).fill_null(pl.lit(defaults[column], dtype))
        for column, dtype in LABEL_COLUMNS.items()
        if column in given or defaults.get(column) is not None
    ]


def _with_work(rows: pl.DataFrame) -> pl.DataFrame:
    """Adds `flops` and `memory_bytes`, and excludes the rows that can't be fitted."""
    work, checks = _work_and_checks()
    return rows.with_columns(work).with_columns(checks)


@cache  # they take longer to build than to apply to a log
def _work_and_checks() -> tuple[list[pl.Expr], list[pl.Expr]]:
    time_us = pl.col("time_us")
    unfit = (
        pl.when(~(time_us.is_finite() & (time_us > 0)).fill_null(False))
        .then(pl.lit("no positive time"))
        .when(~time_us.is_between(*PLAUSIBLE_TIME_US))
        .then(pl.lit("an implausible time"))
        .when(pl.min_horizontal(_SIZES) <= 0)
        .then(pl.lit("no work: a dimension is 0"))
        .when(pl.col("ranks") == 1)
        .then(pl.lit("one rank: nothing is sent"))
        .when(pl.col("nodes") > pl.col("ranks"))
        .then(pl.lit("more nodes than ranks"))
        .when(pl.max_horizontal("flops", "memory_bytes") > MAX_WORK_PER_US * time_us)
        .then(pl.lit("an implausible rate"))
    )
    mask_unknown = operations.in_family("attention") & pl.col("causal").is_null()
    checks = [pl.when(~mask_unknown).then("flops"), pl.col("excluded").fill_null(unfit)]
    return [operations.flops(), operations.memory_bytes()], checks


def _only(values: pl.Series) -> Any:
    """The value that all rows share, if they do."""
    return values[0] if values.n_unique() == 1 else None
