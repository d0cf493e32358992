"""Results, on standard output."""

import math
import shutil
import sys
from collections.abc import Callable
from datetime import datetime, time
from textwrap import fill

import msgspec
import polars as pl

from calib.cli.messages import printable, say
from calib.cli.options import Format
from calib.warehouse.spreadsheets import safe_csv

PIPED_WIDTH = 100
COLUMN_GAP = 2
MIN_COLUMN_WIDTH = 4  # with less than this for each, a table can't be read
DEFAULT_ROWS = 25

_ENCODER = msgspec.json.Encoder(decimal_format="number", enc_hook=str)


def emit(
    frame: pl.DataFrame,
    format: Format,
    *,
    view: Callable[[pl.DataFrame], pl.DataFrame] | None = None,
    limit: int | None = None,
) -> None:
    """Print a result. JSON and CSV have all of it; a table shows the first `limit` rows of its `view`."""
    if format is Format.JSON:
        sys.stdout.write(_ENCODER.encode(frame.to_dicts()).decode() + "\n")
    elif format is Format.CSV:
        sys.stdout.write(safe_csv(frame.with_columns(_flat(column) for column in frame.iter_columns())))
    elif not frame.is_empty():
        shown = view(frame) if view else frame
        print_table(shown if limit is None else shown.head(limit))
        if limit is not None and len(shown) > limit:
            say(f"... and {len(shown) - limit:,} more rows (--all shows them).")
    sys.stdout.flush()


def _flat(column: pl.Series) -> pl.Series:
    """CSV has no way to write lists, structs, bytes or durations, so they become JSON text."""
    if not (column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Duration)):
        return column
    cells = [None if value is None else _ENCODER.encode(value).decode() for value in column.to_list()]
    return pl.Series(column.name, cells, pl.String)


def cell(value: object) -> str:
    """A value as a person would write it."""
    match value:
        case None:
            return "-"
        case bool():
            return "yes" if value else "no"
        case float() if math.isfinite(value) and 1000 <= abs(value) < 1e12:
            return f"{value:,.0f}"
        case float():
            return f"{value:.4g}"
        case datetime():
            return f"{value:%Y-%m-%d}" if value.time() == time() else f"{value:%Y-%m-%d %H:%M}"
        case _:
            return printable(str(value))


def with_interval(value: str, low: str, high: str, decimals: int = 1) -> pl.Expr:
    """Three columns as one of text, `3.1 [2.8, 3.5]`, for a table's view."""

    def describe(row: dict[str, float | None]) -> str | None:
        middle, *ends = (None if row[name] is None else f"{row[name]:,.{decimals}f}" for name in (value, low, high))
        return middle if None in (middle, *ends) else f"{middle} [{ends[0]}, {ends[1]}]"

    return pl.struct(value, low, high).map_elements(describe, return_dtype=pl.String).alias(value)


def print_note(note: str) -> None:
    """A footnote is part of a table, so it goes to standard output."""
    sys.stdout.write(fill(printable(note), table_width(), subsequent_indent="    ") + "\n")
    sys.stdout.flush()


def table_width() -> int:
    """The characters that a table's line may take."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else PIPED_WIDTH


def print_table(frame: pl.DataFrame) -> None:
    """Print every row of a frame, wrapping long text to fit the terminal; with too many columns, as records."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    names, rows = list(map(printable, frame.columns)), [list(map(cell, row)) for row in frame.iter_rows()]
    if len(names) * (MIN_COLUMN_WIDTH + COLUMN_GAP) > table_width():
        _print_records(names, rows)
        return
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for name, dtype in zip(names, frame.dtypes, strict=True):
        table.add_column(Text(name), justify="right" if dtype.is_numeric() else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    Console(width=table_width(), highlight=False).print(table)


def _print_records(names: list[str], rows: list[list[str]]) -> None:
    names = [name.replace("\n", " ") for name in names]
    width = max(map(len, names))
    records = ("".join(f"{name:{width}}  {text}\n" for name, text in zip(names, row, strict=True)) for row in rows)
    sys.stdout.write("\n".join(records))
