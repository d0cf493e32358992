"""Cells to typed values, with the rest of the file as evidence where a column leaves doubt."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import polars as pl

from calib.ingest.reading import ReadOptions
from calib.ingest.tables import numbers
from calib.ingest.tables.dates import parse_moments
from calib.ingest.tables.fields import Field, Meaning, words
from calib.ingest.tables.sheet import CellError, Sheet, quoted, without_missing
from calib.warehouse.errors import InputError
from calib.warehouse.plausible import PLAUSIBLE_RESULTS
from calib.warehouse.runs import RESULTS

FLAGS = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1", "1.0", "1,0", "wahr", "vrai", "verdadero"), True),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0", "0.0", "0,0", "falsch", "faux", "falso"), False),
}
_FAILURE = r"(?i)^\s*(?:(?:cuda )?(?:oom|out of memory)|fail(?:ed|ure)?|error|crash(?:ed)?|time ?out|killed|dnf)\s*$"
_BOOLEANS = ("true", "false")
_NAMES_A_VERSION = re.compile(r"(^|_)(version|commit|sha|hash)($|_)")
_NAMES_A_MOMENT = re.compile(r"(^|_)(date|time|timestamp|created|updated|started|at)($|_)")


@dataclass(frozen=True, slots=True, eq=False)
class Column:
    """A column of the file, or one added by --set."""

    header: str
    name: str  # after --map
    cells: pl.Series
    is_constant: bool = False


class CellReader:
    """Types the columns of one sheet. `meanings` has each of the file's own columns."""

    def __init__(self, sheet: Sheet, options: ReadOptions, meanings: Mapping[Column, Meaning | None]) -> None:
        self.sheet, self.options, self._meanings = sheet, options, meanings

    def values(self, column: Column, meaning: Meaning) -> pl.Series:
        """A field's column in its own type and unit."""
        try:
            values = self._typed(column, meaning.field, meaning.scale)
        except CellError as error:
            place = "--set" if column.is_constant else f"{self.sheet.place(error.row)}, column"
            way_out = ""
            if words(column.name) != meaning.field.name and column.name == column.header and not column.is_constant:
                way_out = f" If the column is not {meaning.field.name}, give it another name with --map."
            raise InputError(f"{place} {quoted(column.header)}: {error}{way_out}") from None
        return self._plausible(column, values) if meaning.field.name in RESULTS else values

    def _plausible(self, column: Column, results: pl.Series) -> pl.Series:
        """A run's results, without those that would overflow whatever is worked out from them."""
        absurd = ((results != 0) & ~results.abs().is_between(*PLAUSIBLE_RESULTS)).fill_null(False)
        if not absurd.any():
            return results
        row = absurd.arg_true()[0]
        warning = (
            f"{self.sheet.place(row)}, column {quoted(column.header)}: {quoted(column.cells[row])} is no possible "
            f"result, and such cells ({absurd.sum():,}) are taken as empty."
        )
        if warning not in self.sheet.warnings:
            self.sheet.warnings.append(warning)
        return results.set(absurd, None)

    def _typed(self, column: Column, field: Field, scale: float | None = 1.0) -> pl.Series:
        cells = column.cells
        match field.kind:
            case "whole" | "real":
                return numbers.parse_numbers(
                    _without_failures(cells) if field.is_result else cells,
                    whole=field.kind == "whole",
                    scale=scale,
                    units=field.units,
                    settle=lambda held: self._settle(column, held),
                )
            case "moment":
                return parse_moments(cells, self.options.date_order)
            case "flag":
                return _flags(cells)
            case "word":
                return without_missing(cells.cast(pl.String), kept=("none",)).str.to_lowercase()
            case "text":
                return without_missing(cells.cast(pl.String))

    def _settle(self, column: Column, held: numbers.Mark) -> numbers.Mark | None:
        """The decimal mark of a column such as `10,500`: the user's, else the one that the file shows elsewhere."""
        if self.options.decimal:
            return self.options.decimal
        if held == "point" and column.is_constant:
            return held
        if self._mark_elsewhere or held == "comma":
            return self._mark_elsewhere
        # Places that group digits with points separate cells with semicolons, and their spreadsheets also with tabs.
        separator = self.sheet.separator
        ungrouped = (numbers.has_ungrouped_thousands(cells) for cells, _ in self._numeric_columns())
        return held if separator in (",", None) or (separator != ";" and any(ungrouped)) else None

    def _numeric_columns(self) -> list[tuple[pl.Series, bool]]:
        """The columns that are known to hold numbers, each with whether they are whole."""
        return [
            (column.cells, meaning.field.kind == "whole" and meaning.scale == 1)
            for column, meaning in self._meanings.items()
            if meaning and meaning.field.kind in ("whole", "real")
        ]

    @cached_property
    def _mark_elsewhere(self) -> numbers.Mark | None:
        # An unknown column's 12.4 may be a version, whose point says nothing; a version never has a comma.
        unknown = [(column.cells, False) for column, meaning in self._meanings.items() if meaning is None]
        known = numbers.decimal_mark(self._numeric_columns())
        return known or ("comma" if numbers.decimal_mark(unknown) == "comma" else None)

    def inferred(self, column: Column) -> pl.Series:
        """An unknown column as numbers, booleans or dates if all of it reads so and nothing is lost; else as text."""
        if column.cells.dtype != pl.String:
            return column.cells.fill_nan(None) if column.cells.dtype.is_float() else column.cells
        text, name = without_missing(column.cells), words(column.name)
        if not text.count():
            return without_missing(column.cells, kept=("none",))
        first = str(text.drop_nulls()[0])
        if first.lower() in _BOOLEANS and text.str.to_lowercase().is_in(_BOOLEANS).all():
            return _flags(text)
        if not _NAMES_A_VERSION.search(name) and numbers.look_like_numbers(text):
            try:
                return numbers.narrowed(text, self._typed(replace(column, cells=text), Field(name, "real")))
            except CellError as error:
                self.sheet.warnings.append(f"the column {quoted(column.header)} is kept as text: {error}")
        elif _NAMES_A_MOMENT.search(name):
            with suppress(CellError):
                moments = parse_moments(text, self.options.date_order)
                return moments.dt.date() if (moments == moments.dt.truncate("1d")).all() else moments
        return without_missing(column.cells, kept=("none",))


def _without_failures(cells: pl.Series) -> pl.Series:
    if cells.dtype != pl.String or not (failed := cells.str.contains(_FAILURE)).any():
        return cells
    return cells.set(failed.fill_null(False), None)


def _flags(cells: pl.Series) -> pl.Series:
    text = without_missing(cells.cast(pl.String))
    flags = text.str.to_lowercase().replace_strict(FLAGS, default=None, return_dtype=pl.Boolean)
    if (faulty := text.is_not_null() & flags.is_null()).any():
        raise CellError(text, faulty, "is neither true nor false. Correct it, or leave the cell empty.")
    return flags
