"""Finding a table's header and separator under whatever title lies above it."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from calib.ingest.tables.fields import BYTES, MICROSECONDS, words
from calib.ingest.tables.sheet import MAX_COLUMNS
from calib.warehouse.errors import InputError

SEPARATORS = ",;\t|"
MAX_TITLE_LINES = 50
MAX_HEADER_LINES = 20
SAMPLED_LINES = 20
LONGEST_NAME_WORDS = 4

_FENCE = "```"
_UNIT_WORDS = {*MICROSECONDS, *BYTES, "pct", "tokens", "tokens_per_s", "sequences", "gb", "mb"}


@dataclass(frozen=True, slots=True)
class HeaderRow:
    """A table's headers, and where its rows begin."""

    cells: tuple[str, ...]
    separator: str
    end: int  # the offset in the text
    next_line: int


def find_header(text: str, count_known: Callable[[Sequence[str]], int]) -> HeaderRow | None:
    """The line near the top that names most known columns; with none, the first line if it has several cells."""
    lines = text.split("\n", MAX_TITLE_LINES + SAMPLED_LINES)[: MAX_TITLE_LINES + SAMPLED_LINES]
    best, best_score = None, (0, 1)
    for index, row in _candidates(lines):
        score = (count_known(row.cells), len(row.cells) if index == 0 and _may_be_names(row) else 0)
        if score > best_score and _heads_rows(row, lines[row.next_line - 1 :], first=index == 0):
            best, best_score = row, score
        if best and best_score[0] > 1 and index > best.next_line:
            break  # data has followed a convincing header
    if best is None:
        return None
    if len(best.cells) > MAX_COLUMNS:
        raise InputError(f"has more than the limit of {MAX_COLUMNS:,} columns. Export fewer.")
    return _with_units_row(best, lines)


def _may_be_names(row: HeaderRow) -> bool:
    return all(len(cell.split()) <= LONGEST_NAME_WORDS for cell in row.cells)  # longer ones are prose


def _cells(line: str, separator: str) -> tuple[str, ...]:
    try:
        record = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return ()
    return tuple(" ".join(cell.split()) for cell in record)


def _unwrapped(lines: list[str]) -> str:
    """The first line, with those that follow if a spreadsheet has wrapped a header inside its quotes."""
    joined = accumulate(lines, lambda above, line: f"{above}\n{line}")
    return next((text for text in joined if text.count('"') % 2 == 0), lines[0])


def _candidates(lines: list[str]) -> Iterator[tuple[int, HeaderRow]]:
    start = 0
    for index, own in enumerate(lines[:MAX_TITLE_LINES]):
        line = _unwrapped(lines[index : index + MAX_HEADER_LINES])
        end, next_line = start + len(line) + 1, index + line.count("\n") + 2
        start += len(own) + 1
        if line.startswith(_FENCE) and index:
            return  # what follows is an example in a document
        if line.lstrip().startswith("|") and line.rstrip().endswith("|"):
            continue  # a Markdown table
        for separator in [each for each in SEPARATORS if each in line] or ([","] if index == 0 else []):
            if cells := _cells(line, separator):
                yield index, HeaderRow(cells, separator, end, next_line)
                if line.startswith("#"):  # NumPy comments its header out, but `# GPUs` is a name
                    yield index, HeaderRow((cells[0].lstrip("# "), *cells[1:]), separator, end, next_line)


def _heads_rows(row: HeaderRow, following: list[str], *, first: bool) -> bool:
    """Whether rows follow, rather than prose or code that happens to name some columns."""
    filled = [line for line in following[:SAMPLED_LINES] if line.strip() and not line.startswith("#")]
    if len(row.cells) == 1:
        return all(re.fullmatch(r"\W*\d.{0,30}", line) for line in filled)
    if not filled:
        return first or not any(" " in cell for cell in row.cells)
    rows = sum(2 * (line.count(row.separator) + 1) >= len(row.cells) and row.separator in line for line in filled)
    return rows >= (1 if first else len(filled) / 2)


def _with_units_row(header: HeaderRow, lines: list[str]) -> HeaderRow:
    """Join a row of units under the header to it."""
    if header.next_line > len(lines):
        return header
    line = lines[header.next_line - 1]
    units = _cells(line, header.separator)
    stated = [words(unit) for unit in units if words(unit)]
    if len(units) > len(header.cells) or not _UNIT_WORDS.intersection(stated) or re.search(r"\d", line):
        return header
    padded = (*(unit.strip("()[]") for unit in units), *[""] * (len(header.cells) - len(units)))
    cells = tuple(
        f"{name} ({unit})" if words(unit) and not words(name).endswith(f"_{words(unit)}") else name
        for name, unit in zip(header.cells, padded, strict=True)
    )
    return replace(header, cells=cells, end=header.end + len(line) + 1, next_line=header.next_line + 1)
