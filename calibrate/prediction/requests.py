"""A caller's table of shapes, as stored names and whole numbers. A row that can't be one says why.

This works on arrays, since a simulator asks for one shape at a time and Polars has a fixed cost for each expression.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np
import polars as pl

from calib.calibrate.models.physics import Array, Flags, Indices
from calib.calibrate.prediction.selection import SeriesQuery
from calib.warehouse.columns import SHAPE_COLUMNS, TEXT, TRAIT_COLUMNS, WHOLE
from calib.warehouse.devices import Catalogue
from calib.warehouse.dtypes import canonical_dtype
from calib.warehouse.errors import InputError
from calib.warehouse.operations import FAMILIES, canonical_op
from calib.warehouse.shapes import DIMENSIONS, SHAPES
from calib.warehouse.traits import TRAIT_COUNTS, TRAITS

WHO = ("op", "dtype", "device", "cluster", "framework", "timing")
REQUIRED = ("op", "device")
FLAGS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
LARGEST_DIMENSION = 2.0**53
UNKNOWN_NODES = "the count of nodes is unknown, and it decides a collective's time"
NOT_A_NUMBER = 0.5  # which no dimension or flag may be; an empty cell is NaN


@dataclass(frozen=True, slots=True)
class ValidRows:
    """Rows that ask the same of the same series."""

    request: SeriesQuery
    rows: Indices
    shapes: pl.DataFrame


@dataclass(frozen=True, slots=True)
class InvalidRows:
    """Rows that are wrong in the same way."""

    rows: Indices
    problem: str


def read_requests(table: pl.DataFrame, catalogue: Catalogue) -> Iterator[ValidRows | InvalidRows]:
    """Every row of the table, once."""
    for name in REQUIRED:
        if name not in table.columns:
            raise InputError(f"The table has no {name!r} column. It needs op, device, dtype and the shape's columns.")
    groups: dict[tuple[str | None, ...], list[int]] = {}
    for row, who in enumerate(zip(*(stored_names(table, name, catalogue) for name in WHO), strict=True)):
        groups.setdefault(who, []).append(row)
    numbers = cache(lambda name: _numbers(table, name))
    details = [pl.Series("operator", stored_names(table, "operator", catalogue), TEXT)]
    details += [_trait(table, name, catalogue) for name in table.columns if name in TRAITS]
    for (op, dtype, device, cluster, framework, timing), members in groups.items():
        rows = np.array(members)
        if op is None or device is None:
            yield InvalidRows(rows, f"{'device' if op else 'op'} is missing")
        elif op not in FAMILIES:
            yield InvalidRows(rows, f"{op!r} is not an operation that calib knows")
        else:
            shape = {name: numbers(name)[rows] for name in SHAPES[FAMILIES[op]] if name != "operator"}
            request = SeriesQuery(op, dtype, device, cluster, framework, timing)
            # In a traced row, an empty count of nodes is one that the trace doesn't show.
            unknown = ("nodes",) if request.is_from_a_job and "nodes" in table.columns else ()
            yield from _checked(request, rows, shape, unknown, details)


def _trait(table: pl.DataFrame, name: str, catalogue: Catalogue) -> pl.Series:
    """A table may use a trait's name for something else, so a cell that can't be that trait counts as empty."""
    if table.get_column(name).dtype.is_nested():
        return pl.Series(name, dtype=TRAIT_COLUMNS[name]).clear(len(table))
    if name not in TRAIT_COUNTS:
        return pl.Series(name, stored_names(table, name, catalogue), TEXT)
    values = _numbers(table, name)
    return pl.Series(name, np.where(_is_count(values), values, np.nan), nan_to_null=True).cast(WHOLE)


def _is_count(values: Array) -> Flags:
    is_count: Flags = (values >= 1) & (values <= LARGEST_DIMENSION) & (values == np.floor(values))
    return is_count


def stored_names(table: pl.DataFrame, name: str, catalogue: Catalogue) -> list[str | None]:
    """A column of text as the warehouse spells it. An absent column or an empty cell is None."""
    if name not in table.columns:
        return [None] * len(table)
    spellers: dict[str, Callable[[str], str | None]] = {
        "op": canonical_op,
        "dtype": canonical_dtype,
        "timing": str.lower,
        "device": lambda spelling: catalogue.resolve(spelling).id,
    }
    cells, respell = _cells(table, name), spellers.get(name, str)
    texts = {cell: "" if cell is None else str(cell).strip() for cell in set(cells)}
    stored = {cell: (respell(text) or text) if text else None for cell, text in texts.items()}
    return [stored[cell] for cell in cells]


def _cells(table: pl.DataFrame, name: str) -> list[object]:
    column = table.get_column(name)
    if column.dtype.is_nested() or column.dtype == pl.Object:
        raise InputError(f"Column {name!r} holds {column.dtype} values. Give one plain value in each cell.")
    return column.to_list()


def _number(cell: object) -> float:
    text = "" if cell is None else str(cell).strip().lower()
    try:
        return FLAGS[text] if text in FLAGS else float(text or "nan")
    except ValueError:
        return NOT_A_NUMBER


def _numbers(table: pl.DataFrame, name: str) -> Array:
    if name not in table.columns:
        return np.full(len(table), np.nan)
    if table.get_column(name).dtype.is_numeric():
        return np.asarray(table.get_column(name).to_numpy(), dtype=float)
    cells = _cells(table, name)
    parsed = {cell: _number(cell) for cell in set(cells)}
    return np.array([parsed[cell] for cell in cells])


def _faults(op: str, shape: dict[str, Array]) -> Iterator[tuple[Flags, str]]:
    for name, values in shape.items():
        empty = np.isnan(values)
        if not DIMENSIONS[name].optional:
            yield empty, UNKNOWN_NODES if name == "nodes" else f"{op} needs {name}"
        if DIMENSIONS[name].is_flag:
            yield (values != 0) & (values != 1) & ~empty, f"{name} must be true or false"
        else:
            yield ~(_is_count(values) | empty), f"{name} must be a whole number from 1 to 2^53"
    if "ranks" in shape:
        yield shape["ranks"] < np.maximum(2, shape["nodes"]), "ranks must be at least 2, and no fewer than nodes"


def _checked(
    request: SeriesQuery, rows: Indices, shape: dict[str, Array], unknown: tuple[str, ...], details: list[pl.Series]
) -> Iterator[ValidRows | InvalidRows]:
    for name, values in shape.items():
        if (default := DIMENSIONS[name].default) is not None and name not in unknown:
            shape[name] = np.where(np.isnan(values), shape[default] if isinstance(default, str) else default, values)
        elif DIMENSIONS[name].optional:
            shape[name] = np.where(values <= 0, np.nan, values)
    sound = np.ones(len(rows), dtype=bool)
    for is_faulty, problem in _faults(request.op, shape):
        if (is_faulty & sound).any():
            yield InvalidRows(rows[is_faulty & sound], problem)
            sound &= ~is_faulty
    if sound.any():
        kept = rows[sound]
        columns = [
            pl.Series(name, values[sound], nan_to_null=True).cast(SHAPE_COLUMNS[name]) for name, values in shape.items()
        ]
        columns += [column if len(kept) == len(column) else column.gather(kept) for column in details]
        yield ValidRows(request, kept, pl.DataFrame([pl.Series("op", [request.op] * len(kept), TEXT), *columns]))
