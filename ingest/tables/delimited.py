"""Delimited text to a sheet: its rows, told from the other lines that people put among them."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice

import polars as pl

from calib.ingest.tables.header_row import HeaderRow
from calib.ingest.tables.sheet import Sheet, quoted
from calib.warehouse.errors import InputError

MAX_LINE_CHARACTERS = 1 << 20
BATCH_ROWS = 50_000
NEIGHBOURS = 3
FAR = 4  # a number that loses a digit falls tenfold

_RULE = re.compile(r"[-=_*+:|\s]*")
_SUMMARY_WORDS = ("total", "totals", "grand total", "subtotal", "sum", "average", "avg", "mean", "median", "summe")


def read_delimited(text: str, header: HeaderRow) -> Sheet:
    """The rows under a header."""
    _check_lines(text)
    body, warnings = text[header.end :], list[str]()
    cells = _regular_rows(body, header)
    if cells is None:
        cells = _irregular_rows(body, header, warnings)
    cells = _without_other_rows(cells, header, warnings)
    *columns, lines = cells.get_columns()
    if len(lines) and not text.endswith("\n") and lines[-1] == text.count("\n") + 1 and _ends_out_of_line(columns[-1]):
        warnings.append(
            f"line {lines[-1]}: the file has no last line end, and {quoted(columns[-1][-1])} is far out of line with "
            "the rows above. If it was cut short, forget this source and save the file again."
        )
    return Sheet(
        headers=header.cells, columns=tuple(columns), lines=lines, separator=header.separator, warnings=warnings
    )


def _ends_out_of_line(cells: pl.Series) -> bool:
    """Whether the last number lies far outside the rest, or has lost its decimals and is far below its neighbours."""
    texts = cells.str.strip_chars().str.replace(",", ".", literal=True)
    numbers = texts.cast(pl.Float64, strict=False).abs()
    last, rest = numbers[-1], numbers[:-1].drop_nulls().to_list()
    if last is None or len(rest) < NEIGHBOURS:
        return False
    neighbours = rest[-NEIGHBOURS:]
    lost_decimals = texts[:-1].str.contains(".", literal=True).sum() > len(rest) / 2
    looks_cut = texts[-1].rstrip(".").isdigit() and (lost_decimals or neighbours == sorted(set(neighbours)))
    return bool(last * FAR < min(neighbours if looks_cut else rest) or last > FAR**2 * max(rest) > 0)


def _check_lines(text: str) -> None:
    def line_at(position: int) -> int:
        return text.count("\n", 0, position) + 1

    if (position := text.find("\0")) >= 0:
        raise InputError(f"line {line_at(position)}: holds zero bytes, so the file is damaged. Save it again.")
    start = 0
    while len(text) - start > MAX_LINE_CHARACTERS:
        if (end := text.rfind("\n", start, start + MAX_LINE_CHARACTERS + 1)) < 0:
            raise InputError(
                f"line {line_at(start)}: is longer than the limit of {MAX_LINE_CHARACTERS:,} characters. "
                "Leave out the column that holds so much."
            )
        start = end + 1


def _schema(header: HeaderRow) -> dict[str, pl.DataType]:
    return {str(index): pl.String() for index in range(len(header.cells))}


def _regular_rows(body: str, header: HeaderRow) -> pl.DataFrame | None:
    """The quick way, for when each line is one full row. Polars pads short rows silently, so separators are counted."""
    separator, data = header.separator, body.rstrip("\n").encode()
    has_quotes = '"' in body
    if not data or (has_quotes and (f'{separator} "' in body or '\n "' in body)) or len(header.cells) == 1:
        return None
    try:
        cells = pl.read_csv(data + b"\n", has_header=False, separator=separator, schema=_schema(header))
    except pl.exceptions.PolarsError:
        return None
    separators = len(cells) * (cells.width - 1)
    if has_quotes:
        separators += cells.select(pl.sum_horizontal(pl.all().str.count_matches(separator, literal=True).sum())).item()
    if len(cells) != data.count(b"\n") + 1 or separators != body.count(separator):
        return None
    return cells.with_columns(line=pl.int_range(pl.len()) + header.next_line)


def _irregular_rows(body: str, header: HeaderRow, warnings: list[str]) -> pl.DataFrame:
    schema = _schema(header) | {"line": pl.Int64()}
    rows = _full_rows(body, header, warnings)
    frames = [pl.DataFrame(schema=schema)]
    while batch := list(islice(rows, BATCH_ROWS)):
        frames.append(pl.DataFrame(batch, schema, orient="row"))
    return pl.concat(frames, rechunk=True)


def _records(body: str, header: HeaderRow) -> Iterator[tuple[int, list[str]]]:
    """Each record with the line that it starts on. Comments go first, as a stray quote in one would swallow rows."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    starts: list[int] = []

    def lines() -> Iterator[str]:
        for number, line in enumerate(io.StringIO(body), header.next_line):
            if starts or not line.startswith("#") or line.count(header.separator) >= max(1, len(header.cells) - 1):
                starts.append(number)
                yield line
        if starts:
            raise csv.Error

    try:
        for record in csv.reader(lines(), delimiter=header.separator, skipinitialspace=True):
            yield starts[0], record
            starts.clear()
    except csv.Error:
        raise InputError(f"line {starts[0]}: a quote is never closed. Close it, or save the file again.") from None


def _full_rows(body: str, header: HeaderRow, warnings: list[str]) -> Iterator[list[str | int | None]]:
    width, line = len(header.cells), 0
    short: list[int] = []
    notes: list[int] = []
    for line, record in _records(body, header):
        if len(record) != width:
            if _RULE.fullmatch("".join(record)):
                continue
            if len(record) == 1:
                notes.append(line)
                continue
            if "".join(record[width:]).strip():
                advice = f"Put quotes around cells that hold {header.separator!r}."
                raise InputError(f"line {line}: has {len(record)} cells, but the header has {width}. {advice}")
            if any(header.cells[len(record) :]):
                short.append(line)
        yield [*(cell or None for cell in record[:width]), *[None] * (width - len(record)), line]
    if short == [line] and not body.endswith("\n"):
        raise InputError(f"line {line}: the last row is cut short. Save the file again, or remove that line.")
    if short:
        warnings.append(f"{_some_lines(short)}: fewer cells than the header has; the last ones are taken as empty.")
    if notes:
        warnings.append(f"{_some_lines(notes)}: a single cell, taken as a note and left out.")


def _some_lines(lines: list[int]) -> str:
    return f"line {lines[0]}" + (f" and {len(lines) - 1:,} more" if len(lines) > 1 else "")


def _without_other_rows(cells: pl.DataFrame, header: HeaderRow, warnings: list[str]) -> pl.DataFrame:
    """Leave out blank rows, rules, the header again (as in joined files) and a spreadsheet's totals."""
    first = pl.first().str.strip_chars().str.strip_chars_end(":").str.to_lowercase()
    suspect = first.is_null() | first.is_in([*_SUMMARY_WORDS, header.cells[0].lower()]) | first.str.contains(r"^\W*$")
    suspects = cells.filter(suspect)
    if suspects.is_empty():
        return cells
    texts = [pl.col(name).str.strip_chars().fill_null("") for name in _schema(header)]
    blank = pl.concat_str(texts).str.contains(f"^{_RULE.pattern}$")
    repeated = pl.concat_str(texts, separator="\n").str.to_lowercase() == "\n".join(header.cells).lower()
    # A run may be called "mean". A row of totals differs in leaving text cells empty, or in coming last.
    has_text = pl.concat_str(texts[1:] or [pl.lit("")], separator=" ").str.contains(r"\pL{2}")
    is_total = first.is_in(_SUMMARY_WORDS).fill_null(False) & ~has_text & (pl.col("line") > _last_row(cells, suspect))
    totals = suspects.filter(is_total, ~repeated)
    if not totals.is_empty():
        warnings.append(f"{_some_lines(totals['line'].to_list())}: the {quoted(totals[0, 0])} row is left out.")
    return cells.filter(~pl.col("line").is_in(suspects.filter(blank | repeated | is_total)["line"].implode()))


def _last_row(cells: pl.DataFrame, suspect: pl.Expr) -> int:
    return int(cells.select(pl.col("line").filter(~suspect).max()).item() or 0)
