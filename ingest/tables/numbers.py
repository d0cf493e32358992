"""Numbers as people write them: decimal commas, grouped thousands and units."""

from collections.abc import Callable, Iterable
from typing import Literal

import polars as pl

from calib.ingest.tables.fields import Units, words
from calib.ingest.tables.sheet import CellError, without_missing

Mark = Literal["point", "comma"]

SAMPLED_ROWS = 64
EVIDENCE_ROWS = 10_000
MAX_WHOLE = 2.0**63
MAX_EXACT = 2.0**53

_CHARACTER: dict[Mark, str] = {"point": ".", "comma": ","}
_OTHER: dict[Mark, Mark] = {"point": "comma", "comma": "point"}
_WITH_UNIT = r"^(?<number>[+-]?[\d.,]+(?:[eE][+-]?\d+)?)\s*(?<unit>[\pL%][\pL%/_ ]*)?$"
_SPACED_THOUSANDS = r"^[+-]?\d{1,3}(?:[ '’_]\d{3})+(?:\D|$)"
_INFINITE = r"(?i)^[+-]?(?:inf|infinity|∞)$"
_NUMERAL = r"(?i)^[+−-]?(?:(?:\d*[.,]?\d+|\d{1,3}(?:[.,'’\s]\d{3})+(?:[.,]\d+)?)(?:e[+-]?\d{1,3})?|inf|infinity)$"
_DECIMAL_POINT = r"\.(?:\d{0,2}$|\d{4}|\d*[eE])|^[+-]?0?\.|\d{4}\."  # a point that can't group thousands
_EITHER_WAY = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"


def _pattern(mark: Mark) -> str:
    """A number with this decimal mark, whose thousands the other mark may group."""
    point, group = f"[{_CHARACTER[mark]}]", f"[{_CHARACTER[_OTHER[mark]]}]"
    grouped = rf"[1-9]\d{{0,2}}(?:{group}\d{{3}})+|[1-9]\d?(?:{group}\d\d)+{group}\d{{3}}"  # the second is Indian
    return rf"^[+-]?(?:(?:\d+|{grouped})(?:{point}\d*)?|{point}\d+)(?:[eE][+-]?\d+)?$"


def _marks_shown(numbers: pl.Series, *, whole: bool) -> set[Mark]:
    """The decimal marks without which some cell makes no sense."""
    text = pl.first()
    fits = {mark: text.str.contains(_pattern(mark)) for mark in _CHARACTER}
    if whole:  # a count can't be 4.096, so that mark groups thousands; but it can be 4.000
        fraction = text.str.contains(_EITHER_WAY) & ~text.str.ends_with("000")
        fits = {
            mark: fit & ~(fraction & text.str.contains(_CHARACTER[mark], literal=True)) for mark, fit in fits.items()
        }
    shown = numbers.to_frame().select((fits[mark] & ~fits[_OTHER[mark]]).any().alias(mark) for mark in _CHARACTER)
    return {mark for mark in _CHARACTER if shown[mark].item()}


def decimal_mark(columns: Iterable[tuple[pl.Series, bool]]) -> Mark | None:
    """The one decimal mark that some columns show. Each comes with whether it holds whole numbers."""
    shown: set[Mark] = set()
    for cells, whole in columns:
        if cells.dtype == pl.String:
            marked = cells.filter(cells.str.contains("[.,]"))
            shown |= _marks_shown(_split(marked.head(EVIDENCE_ROWS))[0], whole=whole)
    return shown.pop() if len(shown) == 1 else None


def has_ungrouped_thousands(cells: pl.Series) -> bool:
    """Whether a column has a number such as 4096, which shows that its writer doesn't group digits."""
    return cells.dtype == pl.String and cells.head(EVIDENCE_ROWS).str.contains(r"^\d{4}").any()


def _split(cells: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Each cell's number, and the unit that follows it."""
    text = pl.first().str.normalize("NFKC").str.replace("−", "-", literal=True).str.strip_chars()
    joined = text.str.replace_all(r"[ '’_](\d{3})", "$1")
    tidy = pl.when(text.str.contains(_SPACED_THOUSANDS)).then(joined).otherwise(text)
    parts = cells.to_frame().select(tidy.alias("tidy")).select(pl.col("tidy").str.extract_groups(_WITH_UNIT))
    number, unit = parts.to_series().struct.unnest()
    return number, unit


def has_units(cells: pl.Series) -> bool:
    """Whether cells state their own unit, as in `12 ms`."""
    return cells.dtype == pl.String and _split(cells.drop_nulls().head(SAMPLED_ROWS))[1].is_not_null().any()


def look_like_numbers(text: pl.Series) -> bool:
    """Whether all of a column is numbers without units. Leading zeros mark a code, such as `007`."""
    numerals = text.cast(pl.Float64, strict=False).null_count() == text.null_count() or all(
        sample.str.normalize("NFKC").str.contains(_NUMERAL).all() for sample in (text.head(SAMPLED_ROWS), text)
    )
    return numerals and not text.str.contains(r"^0\d").any()


def narrowed(text: pl.Series, values: pl.Series) -> pl.Series:
    """Values as integers if all are whole. Long integers come from their text, as a float would lose digits."""
    integers = text.cast(pl.Int64, strict=False)
    if integers.null_count() == text.null_count():
        return integers
    if (values.abs() >= MAX_EXACT).any():
        return text if text.str.contains(r"^\d+$").all() else values
    return values.cast(pl.Int64) if (values == values.round()).all() else values


def parse_numbers(
    cells: pl.Series, *, whole: bool, scale: float | None, units: Units, settle: Callable[[Mark], Mark | None]
) -> pl.Series:
    """Cells as numbers in the field's own unit. What isn't finite is null.

    `scale` converts from the header's unit. `settle` gives the decimal mark of a column that could be read either way,
    given the mark that the column holds.
    """
    counted = whole and scale == 1
    if counted and (cells.dtype == pl.String or cells.dtype.is_integer()):
        integers = cells.cast(pl.Int64, strict=False)
        if integers.null_count() == cells.null_count():
            return integers
    values = _plain(cells, lambda: not counted and settle("point") == "point")
    if values is not None and scale is not None:
        values = _scaled(values, scale)
    else:
        cells = without_missing(cells.cast(pl.String))
        cells = cells.set(cells.str.contains(_INFINITE).fill_null(False), None)
        numbers, cell_units = _split(cells)
        values = _spelt(cells, numbers, whole=counted and not cell_units.count(), settle=settle)
        # A count may have a multiple in its cell, as in `7B`, under a header that has none.
        values = _in_units(cells, values, cell_units, units, scale=scale, may_differ=counted)
    if not (finite := values.is_finite()).all():
        values = values.set(~finite.fill_null(True), None)
    return _as_whole(cells, values, rounded=not counted) if whole else values


def _plain(cells: pl.Series, point_is_decimal: Callable[[], bool]) -> pl.Series | None:
    """The quick way, for typed columns and for numbers whose points can only be decimal."""
    if cells.dtype.is_numeric() or cells.dtype == pl.Null:
        return cells.cast(pl.Float64)
    if cells.dtype != pl.String:
        return None
    values = cells.cast(pl.Float64, strict=False)
    if values.null_count() > cells.null_count():
        return None
    for sample in (cells.head(SAMPLED_ROWS), cells):
        if sample.str.contains(_DECIMAL_POINT).any():
            return values
    return values if not cells.str.contains(_EITHER_WAY).any() or point_is_decimal() else None


def _spelt(cells: pl.Series, numbers: pl.Series, *, whole: bool, settle: Callable[[Mark], Mark | None]) -> pl.Series:
    fits = {mark: numbers.str.contains(_pattern(mark)).fill_null(False) for mark in _CHARACTER}
    if (faulty := cells.is_not_null() & ~fits["point"] & ~fits["comma"]).any():
        raise CellError(cells, faulty, "is not a number. Correct it, or leave the cell empty.")
    shown = _marks_shown(numbers, whole=whole)
    mark: Mark | None = next(iter(shown)) if len(shown) == 1 else "point"
    if len(shown) > 1:
        commoner = max(_CHARACTER, key=lambda each: (fits[each].sum(), each))
        faulty = cells.is_not_null() & ~fits[commoner]
        faulty = faulty if faulty.any() else numbers.str.contains(_EITHER_WAY)
        raise CellError(cells, faulty, "is in a column that mixes decimal points and commas. Use one of them.")
    if not shown and (open_cells := numbers.str.contains(_EITHER_WAY)).any():
        held: Mark = "comma" if "," in numbers.filter(open_cells)[0] else "point"
        if (mark := settle(held)) is None:
            advice = f"Pass --decimal {held} for a fraction, or --decimal {_OTHER[held]} for thousands."
            raise CellError(cells, open_cells, f"may be a fraction or have its thousands grouped. {advice}")
    assert mark is not None
    ungrouped = numbers.str.replace_all(_CHARACTER[_OTHER[mark]], "", literal=True)
    return ungrouped.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)


def _in_units(
    cells: pl.Series, values: pl.Series, spelt: pl.Series, units: Units, *, scale: float | None, may_differ: bool
) -> pl.Series:
    """Apply the unit of each cell that has one, and the header's to the rest."""
    if scale is not None and not spelt.count():
        return _scaled(values, scale)
    sizes = {unit: units.get(words(unit)) for unit in spelt.drop_nulls().unique()}
    scales = spelt.replace_strict(sizes, default=None, return_dtype=pl.Float64).cast(pl.Float64)
    if (faulty := spelt.is_not_null() & scales.is_null()).any():
        advice = f"The units here are {', '.join(one_of_each(units))}." if units else "Leave the unit out."
        raise CellError(cells, faulty, f"is not a number in a known unit. {advice}")
    if scale is None:
        if (faulty := values.is_not_null() & spelt.is_null()).any():
            raise CellError(cells, faulty, "has no unit, unlike other cells of its column. Add it.")
    elif not may_differ and (faulty := scales != scale).any():
        raise CellError(cells, faulty, "is not in the unit that its header gives. Correct one of them.")
    converted = _scaled(values, scale or 1.0)
    for size in scales.drop_nulls().unique():
        converted = _scaled(values, size).zip_with((scales == size).fill_null(False), converted)
    return converted


def one_of_each(units: Units) -> list[str]:
    """The first spelling of each unit, from the smallest."""
    first = {size: unit for unit, size in reversed(list(units.items()))}
    return [first[size] for size in sorted(first)]


def _scaled(values: pl.Series, scale: float) -> pl.Series:
    # 1,000 is exact as a float and 0.001 is not, so dividing gives the digits that a person expects.
    return values * float(scale) if scale >= 1 else pl.Series(values.to_numpy() / round(1 / scale), nan_to_null=True)


def _as_whole(cells: pl.Series, values: pl.Series, *, rounded: bool) -> pl.Series:
    if (faulty := values.abs() >= MAX_WHOLE).any():
        raise CellError(cells, faulty, "is too large. Correct it.")
    nearest = values.round()
    if not rounded and (faulty := (values - nearest).abs() > 1e-12 * nearest.abs()).any():
        raise CellError(cells, faulty, "is not a whole number. Correct it.")
    return nearest.cast(pl.Int64)
