"""A caller's table of shapes, as stored names and whole numbers. A row that can't be one says why."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from calib.calibrate.models.physics import Array, Flags, Indices
from calib.calibrate.models.shape_arrays import Shapes
from calib.calibrate.prediction.selection import SeriesQuery
from calib.warehouse.columns import SERIES
from calib.warehouse.devices import Catalogue
from calib.warehouse.dtypes import canonical_dtype
from calib.warehouse.errors import InputError
from calib.warehouse.operations import FAMILIES, canonical_op
from calib.warehouse.shapes import DIMENSIONS, SHAPES, Family
from calib.warehouse.traits import TRAIT_COUNTS, TRAITS

REQUIRED = ("op", "device")
FLAGS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
LARGEST_DIMENSION = 2.0**53
UNKNOWN_NODES = "the count of nodes is unknown, and it decides a collective's time"
NOT_A_NUMBER = 0.5  # which no dimension or flag may be; an empty cell is NaN

Cells = pl.Series | Sequence[object]


@dataclass(frozen=True, slots=True)
class ValidRows:
    """Rows that ask the same of the same series."""

    request: SeriesQuery
    rows: Indices
    shapes: Shapes


@dataclass(frozen=True, slots=True)
class InvalidRows:
    """Rows that are wrong in the same way."""

    rows: Indices
    problem: str


def read_requests(table: Mapping[str, Cells], catalogue: Catalogue) -> Iterator[ValidRows | InvalidRows]:
    """Every row of a table that is given by its columns, once."""
    for name in REQUIRED:
        if name not in table:
            raise InputError(f"The table has no {name!r} column. It needs op, device, dtype and the shape's columns.")
    count = len(table["op"])
    names = (stored_names(table[name], name, catalogue) if name in table else [None] * count for name in SERIES)
    groups: dict[tuple[str | None, ...], list[int]] = {}
    for row, who in enumerate(zip(*names, strict=True)):
        groups.setdefault(who, []).append(row)
    families = {FAMILIES[op] for op, _, device, *_ in groups if device and op in FAMILIES}
    given = Shapes(dict(_shape_columns(table, families, catalogue)), count)
    for (op, dtype, device, cluster, framework, timing), members in groups.items():
        rows = np.array(members)
        if op is None or device is None:
            yield InvalidRows(rows, f"{'device' if op else 'op'} is missing")
        elif op not in FAMILIES:
            yield InvalidRows(rows, f"{op!r} is not an operation that calib knows")
        else:
            yield from _checked(SeriesQuery(op, dtype, device, cluster, framework, timing), rows, given.take(rows))


def _shape_columns(
    table: Mapping[str, Cells], families: set[Family], catalogue: Catalogue
) -> Iterator[tuple[str, NDArray[Any]]]:
    """A table may use a trait's name for something else, so a cell that can't be that trait counts as empty."""
    for name, cells in table.items():
        is_trait = name in TRAITS and not (isinstance(cells, pl.Series) and cells.dtype.is_nested())
        if is_trait and name in TRAIT_COUNTS:
            values = _numbers(cells)
            yield name, np.where(_is_count(values), values, np.nan)
        elif is_trait or name == "operator":
            yield name, np.array(stored_names(cells, name, catalogue), dtype=object)
        elif name in DIMENSIONS and not families.isdisjoint(DIMENSIONS[name].families):
            yield name, _numbers(cells)


def _is_count(values: Array) -> Flags:
    is_count: Flags = (values >= 1) & (values <= LARGEST_DIMENSION) & (values == np.floor(values))
    return is_count


def stored_names(column: Cells, name: str, catalogue: Catalogue) -> list[str | None]:
    """A column of text as the warehouse spells it. An empty cell is None."""
    spellers: dict[str, Callable[[str], str | None]] = {
        "op": canonical_op,
        "dtype": canonical_dtype,
        "timing": str.lower,
        "device": lambda spelling: catalogue.resolve(spelling).id,
    }
    cells, respell = _plain(column), spellers.get(name, str)
    texts = {cell: "" if cell is None else str(cell).strip() for cell in set(cells)}
    stored = {cell: (respell(text) or text) if text else None for cell, text in texts.items()}
    return [stored[cell] for cell in cells]


def _plain(column: Cells) -> Sequence[object]:
    if not isinstance(column, pl.Series):
        return column
    if column.dtype.is_nested() or column.dtype == pl.Object:
        raise InputError(f"Column {column.name!r} holds {column.dtype} values. Give one plain value in each cell.")
    return column.to_list()


def _number(cell: object) -> float:
    if isinstance(cell, np.floating):  # a narrow one prints fewer digits than it holds
        return float(cell)
    text = "" if cell is None else str(cell).strip().lower()
    try:
        return FLAGS[text] if text in FLAGS else float(text or "nan")
    except ValueError:
        return NOT_A_NUMBER


def _numbers(column: Cells) -> Array:
    if isinstance(column, pl.Series) and column.dtype.is_numeric():
        return np.asarray(column.to_numpy(), dtype=float)
    cells = _plain(column)
    parsed = {cell: _number(cell) for cell in set(cells)}
    return np.array([parsed[cell] for cell in cells])


def _faults(op: str, shape: dict[str, Array]) -> Iterator[tuple[Flags, str]]:
    all_counts = np.asarray(_is_count(np.array(list(shape.values()))).all(axis=1))
    for (name, values), are_counts in zip(shape.items(), all_counts.tolist(), strict=True):
        if are_counts and not DIMENSIONS[name].is_flag:
            continue
        empty = np.isnan(values)
        if not DIMENSIONS[name].optional:
            yield empty, UNKNOWN_NODES if name == "nodes" else f"{op} needs {name}"
        if DIMENSIONS[name].is_flag:
            yield (values != 0) & (values != 1) & ~empty, f"{name} must be true or false"
        else:
            yield ~(_is_count(values) | empty), f"{name} must be a whole number from 1 to 2^53"
    if "ranks" in shape:
        yield shape["ranks"] < np.maximum(2, shape["nodes"]), "ranks must be at least 2, and no fewer than nodes"


def _dimension(name: str, request: SeriesQuery, given: Shapes) -> Array:
    if DIMENSIONS[name].optional:
        return np.where(given[name] <= 0, np.nan, given[name])
    # In a traced row, an empty count of nodes is one that the trace doesn't show.
    is_unknown = name == "nodes" and request.is_from_a_job and name in given.columns
    return given[name] if is_unknown else given.with_default(name)


def _checked(request: SeriesQuery, rows: Indices, given: Shapes) -> Iterator[ValidRows | InvalidRows]:
    shape = {name: _dimension(name, request, given) for name in SHAPES[FAMILIES[request.op]] if name != "operator"}
    sound = np.ones(len(rows), dtype=bool)
    for is_faulty, problem in _faults(request.op, shape):
        if np.count_nonzero(found := is_faulty & sound):
            yield InvalidRows(rows[found], problem)
            sound &= ~found
    if len(kept := sound.nonzero()[0]):
        details = {name: values for name, values in given.columns.items() if name not in DIMENSIONS}
        shapes = Shapes({"op": np.full(len(rows), request.op, dtype=object), **shape, **details}, len(rows))
        yield ValidRows(request, rows[kept], shapes.take(kept))
