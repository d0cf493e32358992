"""Dates and times in their common spellings, as naive UTC."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from typing import Literal

import polars as pl

from calib.ingest.tables.sheet import CellError, without_missing
from calib.warehouse.columns import MOMENT
from calib.warehouse.errors import InputError

DateOrder = Literal["dmy", "mdy"]

EARLIEST, LATEST = datetime(1990, 1, 1), datetime(2200, 1, 1)
MONTHS = 12
SPREADSHEET_DAYS_AT_UNIX_EPOCH = 25_569
DAY_US = 86_400_000_000

# What dateutil refuses or misreads, and what it is given instead.
_RESPELLINGS = {
    r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*[.,]* +": "",
    r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*": "$1",
    r"_| *(?:utc|gmt|z\b)": " ",  # it takes GMT+1 for an hour behind
    r"^([\d./-]{8,10}) *([+-]\d\d:\d\d)$": "$1 00:00$2",
    r" (\d)(\d\d)$": " $1:$2",
}
_DEFAULTS = datetime(2000, 1, 1), datetime(2004, 3, 3)
_EITHER_ORDER = r"^(?<first>\d\d?)(?<mark>[-/. ]) ?(?<second>\d\d?)[-/. ] ?\d\d"
# dateutil would guess at `010203`, `1.2.3` and `14:30 01/02/2026`.
_TOO_LOOSE = re.compile(r"\d{6}\b|\d\d?\D\d\d?\D\d\b|\d\d?:")
_ADVICE = "Write it as 2026-01-31 or 2026-01-31T14:30:00+01:00."


def parse_moment(text: str, date_order: DateOrder | None = None) -> datetime:
    """One date, with or without a time, in UTC."""
    moment: datetime | None = parse_moments(pl.Series([text], dtype=pl.String), date_order).item()
    if moment is None:
        raise InputError(f"{text!r} is not a date. {_ADVICE}")
    return moment


def parse_moments(cells: pl.Series, date_order: DateOrder | None) -> pl.Series:
    """A column of dates. A time with no zone is taken as UTC."""
    if isinstance(cells.dtype, pl.Datetime | pl.Date):
        moments = cells.cast(MOMENT)
    else:
        cells = without_missing(cells.cast(pl.String))
        moments = _uniform_iso(cells)
        if moments.null_count() > cells.null_count():
            distinct = cells.drop_nulls().unique()
            moments = cells.replace_strict(distinct, _from_text(cells, distinct, date_order))
    if (faulty := cells.is_not_null() & ~moments.is_between(EARLIEST, LATEST).fill_null(False)).any():
        raise CellError(cells.cast(pl.String), faulty, f"is not a date. {_ADVICE}")
    return moments


def _uniform_iso(cells: pl.Series) -> pl.Series:
    """The quick way, for a column that a program wrote. It follows the first cell's form."""
    iso = cells.set(~cells.str.contains(r"^\d{4}-\d\d-").fill_null(True), None)  # Polars guesses at day and month
    with suppress(pl.exceptions.ComputeError):
        return iso.str.to_datetime(time_unit="us", time_zone="UTC", strict=False).cast(MOMENT)
    return pl.repeat(None, len(cells), dtype=MOMENT, eager=True)


def _tidy(cells: pl.Series) -> pl.Series:
    text = cells.str.normalize("NFKC").str.to_lowercase()
    for pattern, spelling in _RESPELLINGS.items():
        text = text.str.replace_all(pattern, spelling)
    return text.str.strip_chars().rename("text")


def _from_text(cells: pl.Series, distinct: pl.Series, date_order: DateOrder | None) -> pl.Series:
    text = _tidy(distinct)
    counted, in_doubt = _counted(text), text.str.contains(_EITHER_ORDER)
    day_first = in_doubt.any() and _order(cells, date_order) == "dmy"
    moments = (
        known or _parsed(cell, day_first=day_first and doubtful)
        for known, cell, doubtful in zip(counted, text, in_doubt, strict=True)
    )
    return pl.Series(moments, dtype=MOMENT)


def _parsed(text: str, *, day_first: bool) -> datetime | None:
    from dateutil import parser

    if _TOO_LOOSE.match(text):
        return None
    with suppress(ValueError, OverflowError):
        # dateutil completes a partial date from its default, so two defaults must give one answer.
        first, second = (parser.parse(text, default=each, dayfirst=day_first) for each in _DEFAULTS)
        if first == second:
            return first.astimezone(UTC).replace(tzinfo=None) if first.tzinfo else first
    return None


def _order(cells: pl.Series, date_order: DateOrder | None) -> DateOrder:
    """The order of day and month that the column shows, else the user's. Dates with dots put the day first."""
    parts = _tidy(cells).str.extract_groups(_EITHER_ORDER).struct.unnest()
    first, second = (parts[name].cast(pl.Int32, strict=False) for name in ("first", "second"))
    if (first > MONTHS).any():
        if (second > MONTHS).any():
            raise CellError(cells, second > MONTHS, f"is not a date, where others have the day first. {_ADVICE}")
        return "dmy"
    if (second > MONTHS).any():
        return "mdy"
    if date_order is None and (open_cells := (first != second) & (parts["mark"] != ".")).any():
        raise CellError(cells, open_cells, "may have its day or its month first. Pass --date-order dmy or mdy.")
    return date_order or "dmy"


def _counted(text: pl.Series) -> pl.Series:
    """ISO weeks, spreadsheets' day numbers and Unix times. The number of digits tells the last two apart."""
    cell = pl.col("text")
    count = cell.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    digits = cell.str.extract(r"^(\d+)(?:[.,]\d+)?$").str.len_chars()
    unix_us = count * digits.replace_strict({10: 1e6, 13: 1e3, 16: 1.0, 19: 1e-3}, default=None)
    spreadsheet_us = pl.when(digits == 5).then(((count - SPREADSHEET_DAYS_AT_UNIX_EPOCH) * DAY_US / 1e6).round() * 1e6)
    monday = (cell.str.replace(r"^(\d{4})-?w(\d\d)$", "$1 $2") + " 1").str.to_date("%G %V %u", strict=False)
    counted = pl.coalesce(unix_us, spreadsheet_us).round().cast(pl.Int64, strict=False).cast(MOMENT)
    return text.to_frame().select(pl.coalesce(counted, monday.cast(MOMENT))).to_series()
