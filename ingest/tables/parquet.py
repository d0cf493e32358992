"""A Parquet file as a sheet."""

from collections.abc import Callable, Sequence

import msgspec
import polars as pl

from calib.ingest.tables.sheet import MAX_COLUMNS, Sheet
from calib.warehouse.errors import InputError

MAGIC = b"PAR1"
MAX_CELLS = 500_000_000
MAX_DECOMPRESSED_BYTES = 4 << 30


def read_parquet(data: bytes, vet: Callable[[Sequence[str]], object]) -> Sheet:
    """Numbers, booleans and dates keep their types; all else becomes text."""
    import pyarrow as pa
    from pyarrow import parquet

    # Arrow's reader reports a damaged file, where Polars' may abort the process.
    try:
        file = parquet.ParquetFile(pa.BufferReader(data))
        headers = tuple(" ".join(name.split()) for name in file.schema_arrow.names)
        vet(headers)
        size = file.metadata
        decompressed = sum(size.row_group(index).total_byte_size for index in range(size.num_row_groups))
        _check_size(size.num_rows, size.num_columns, decompressed)
        table = file.read(use_threads=False)
        table.validate(full=True)
        columns = tuple(_simplified(pl.Series("cells", column)) for column in table.columns)
    except (pa.ArrowException, OSError, ValueError, pl.exceptions.PolarsError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"the Parquet file is damaged or cut short ({cause}). Copy or save it again.") from None
    return Sheet(headers=headers, columns=columns, lines=pl.int_range(1, table.num_rows + 1, eager=True))


def _check_size(rows: int, columns: int, decompressed_bytes: int) -> None:
    if columns > MAX_COLUMNS or rows * columns > MAX_CELLS or decompressed_bytes > MAX_DECOMPRESSED_BYTES:
        limits = f"{MAX_COLUMNS:,} columns, {MAX_CELLS:,} cells and {MAX_DECOMPRESSED_BYTES >> 30} GiB decompressed"
        raise InputError(f"has {rows:,} rows of {columns:,} columns, and the limits are {limits}. Split it.")


def _simplified(column: pl.Series) -> pl.Series:
    dtype = column.dtype
    if dtype.is_numeric() or isinstance(dtype, pl.Boolean | pl.Date | pl.Datetime):
        return column
    if isinstance(dtype, pl.Duration):
        return column.dt.total_nanoseconds().cast(pl.String) + " ns"
    if dtype.is_nested():
        spelt = [
            None if cell is None else msgspec.json.encode(cell, enc_hook=str).decode() for cell in column.to_list()
        ]
        return pl.Series(column.name, spelt, pl.String)
    return column.cast(pl.String, strict=False)
