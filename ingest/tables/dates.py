"""Dates and times in their common spellings, as naive UTC."""

import re
from datetime import datetime
from typing import Literal

import polars as pl

from calib.ingest.tables.sheet import CellError, without_missing
from calib.warehouse.columns import MOMENT
from calib.warehouse.errors import InputError

DateOrder = Literal["dmy", "mdy"]

EARLIEST, LATEST = datetime(1990, 1, 1), datetime(2200, 1, 1)
CENTURY = 2000  # of a year given in two digits
SPREADSHEET_DAYS_AT_UNIX_EPOCH = 25_569
DAY_US = 86_400_000_000

_MONTH_NAMES = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTHS = {name: number for number, name in enumerate(_MONTH_NAMES, 1)}
_MONTH_NAME = rf"(?:{'|'.join(_MONTHS)})[a-z]*"
_WEEKDAY = r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*[.,]* +"
_YEAR_AFTER_CLOCK = r"^([a-z]{3} +\d\d?) (\d\d:.*) (\d{4})$"  # as `date` prints it
_YEAR = r"(?<year>\d{4}|\d\d)"
_CLOCK = (
    r"(?:(?:t|_|,? +(?:at +)?)(?<hour>\d\d?):?(?<minute>\d\d)(?::?(?<second>\d\d)(?:[.,](?<fraction>\d+))?)?"
    r" *(?:(?<half>[ap])\.?m\.?)?)? *(?:z|utc|gmt)? *(?:(?<sign>[+-])(?<zone_hour>\d\d?):?(?<zone_minute>\d\d)?)?"
    r"(?: utc)?$"
)
_DATES = (
    r"(?<year>\d{4})[-/.](?<month>\d\d?)[-/.](?<day>\d\d?)",
    r"(?<year>\d{4})(?<month>\d\d)(?<day>\d\d)",
    rf"(?<day>\d\d?)(?:st|nd|rd|th)?[-/. ]*(?<month>{_MONTH_NAME})[-/., ]*{_YEAR}",
    rf"(?<month>{_MONTH_NAME})[-/. ]*(?<day>\d\d?)(?:st|nd|rd|th)?[-/, ]+{_YEAR}",
    rf"(?<year>\d{{4}})[-/. ](?<month>{_MONTH_NAME})[-/. ](?<day>\d\d?)",
)
_EITHER_ORDER = rf"(?<day>\d\d?)(?<mark>[-/.]) ?(?<month>\d\d?)[-/.] ?{_YEAR}"
_ISO_FORMS = {
    rf"\d{{4}}-\d\d-\d\d{joint}[\d:.]+{zone}": f"%F{joint}%T%.f{zone_form}"
    for joint in "T "
    for zone, zone_form in (("", ""), ("Z", "Z"), (r"[+-]\d\d:\d\d", "%:z"))
}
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
    cells = cells.set(~cells.str.contains(r"^\d{4}-").fill_null(True), None)  # the parser takes 01-02-26 for year 1
    first = cells.drop_nulls().first() or ""
    form = next((form for pattern, form in _ISO_FORMS.items() if re.fullmatch(pattern, str(first))), "%F")
    return cells.str.to_datetime(form, time_unit="us", strict=False).cast(MOMENT)


def _tidy(cells: pl.Series) -> pl.Series:
    text = cells.str.normalize("NFKC").str.to_lowercase().str.replace(_WEEKDAY, "")
    return text.str.replace(_YEAR_AFTER_CLOCK, "$1 $3 $2").rename("text")


def _from_text(cells: pl.Series, distinct: pl.Series, date_order: DateOrder | None) -> pl.Series:
    text = _tidy(distinct)
    moments = pl.repeat(None, len(text), dtype=MOMENT, eager=True)
    for date in _DATES:
        if not moments.has_nulls():
            return moments
        moments = moments.fill_null(_assembled(_parts(text, date)))
    either = _parts(text, _EITHER_ORDER)
    if either["day"].count():
        if _order(cells, date_order) == "mdy":
            either = either.rename({"day": "month", "month": "day"})
        moments = moments.fill_null(_assembled(either))
    return moments.fill_null(_counted(text))


def _parts(text: pl.Series, date: str) -> pl.DataFrame:
    return text.str.extract_groups(f"^{date}{_CLOCK}").struct.unnest()


def _order(cells: pl.Series, date_order: DateOrder | None) -> DateOrder:
    """The order of day and month that the column shows, else the user's. Dates with dots put the day first."""
    parts = _parts(_tidy(cells), _EITHER_ORDER)
    first, second = (parts[name].cast(pl.Int32, strict=False) for name in ("day", "month"))
    if (first > len(_MONTHS)).any():
        return "dmy"
    if (second > len(_MONTHS)).any():
        return "mdy"
    if date_order is None and (open_cells := (first != second) & (parts["mark"] != ".")).any():
        raise CellError(cells, open_cells, "may have its day or its month first. Pass --date-order dmy or mdy.")
    return date_order or "dmy"


def _assembled(parts: pl.DataFrame) -> pl.Series:
    def number(name: str) -> pl.Expr:
        return pl.col(name).cast(pl.Int64, strict=False)

    year = pl.when(pl.col("year").str.len_chars() == 2).then(number("year") + CENTURY).otherwise(number("year"))
    named_month = pl.col("month").str.head(3).replace_strict(_MONTHS, default=None, return_dtype=pl.Int64)
    on_dial = number("hour") % 12 + 12 * (pl.col("half") == "p")
    clock = (each.fill_null(0) for each in (pl.coalesce(on_dial, number("hour")), number("minute"), number("second")))
    spelt = pl.format("{}-{}-{} {}:{}:{}", year, pl.coalesce(number("month"), named_month), number("day"), *clock)
    fraction_us = pl.col("fraction").str.pad_end(6, "0").str.head(6).cast(pl.Int64, strict=False).fill_null(0)
    ahead_minutes = 60 * number("zone_hour").fill_null(0) + number("zone_minute").fill_null(0)
    to_utc = pl.when(pl.col("sign") == "-").then(ahead_minutes).otherwise(-ahead_minutes)
    local = spelt.str.to_datetime("%Y-%m-%d %H:%M:%S", time_unit="us", strict=False)
    return parts.select(local + pl.duration(minutes=to_utc, microseconds=fraction_us, time_unit="us")).to_series()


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
