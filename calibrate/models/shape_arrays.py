"""Shapes as arrays. A simulator asks for one shape at a time, and a frame costs more to build than to predict."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from calib.calibrate.models.physics import Array, Columns, Flags, Indices
from calib.warehouse.columns import SHAPE_COLUMNS, TEXT, TRAIT_COLUMNS
from calib.warehouse.dtypes import describe_dtype
from calib.warehouse.operations import SizeFormulas
from calib.warehouse.shapes import DIMENSIONS, SHAPES, Family

SHAPE_SCHEMA = {"op": TEXT, "operator": TEXT, **SHAPE_COLUMNS}
_SCHEMA = {**SHAPE_SCHEMA, **TRAIT_COLUMNS}
_TEXTS = {name for name, kind in _SCHEMA.items() if kind == TEXT}

Key = tuple[object, ...]


def key_names(family: Family) -> tuple[str, ...]:
    """The columns that tell a model's shapes apart."""
    return ("op", *SHAPES[family])


@dataclass(frozen=True, slots=True)
class Shapes:
    """`op`, shape columns and traits. Numbers and flags are floats, NaN where empty; text is objects, or None."""

    columns: Columns
    count: int

    @classmethod
    def of(cls, table: "ShapeTable") -> "Shapes":
        """A frame's shapes, with the defaults of their dimensions. An empty flag is false."""
        if isinstance(table, Shapes):
            return table
        given = cls({column.name: _array(column) for column in table if column.name in _SCHEMA}, len(table))
        filled = {name: given.with_default(name) for name, column in DIMENSIONS.items() if column.default}
        flags = {name: np.fmax(given[name], 0) for name, column in DIMENSIONS.items() if column.is_flag}
        return cls({**given.columns, **filled, **flags}, len(table))

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, name: str) -> NDArray[Any]:
        """A column. One that wasn't given is empty."""
        if name in self.columns:
            return self.columns[name]
        return np.full(self.count, None if name in _TEXTS else np.nan)

    def take(self, rows: Indices) -> "Shapes":
        """Some of the shapes, given in rising order."""
        if len(rows) == self.count:
            return self
        return Shapes({name: values[rows] for name, values in self.columns.items()}, len(rows))

    def with_default(self, name: str) -> Array:
        """A dimension, with what its empty cells stand for."""
        if (default := DIMENSIONS[name].default) is None:
            return self[name]
        usual = self[default] if isinstance(default, str) else np.full(self.count, float(default))
        return np.where(np.isnan(self[name]), usual, self[name]) if name in self.columns else usual

    def rows(self, names: Sequence[str]) -> Iterator[Key]:
        """Each shape's cells, equal to those of a frame's row."""
        return zip(*(self._cells(name) for name in names), strict=True)

    def _cells(self, name: str) -> list[object]:
        if name not in self.columns:
            return [None] * self.count
        return [cell if cell == cell else None for cell in self.columns[name].tolist()]

    def keys(self, family: Family) -> pl.DataFrame:
        """The `key_names` as a frame."""
        return pl.DataFrame([_series(name, self[name]) for name in key_names(family)])

    @property
    def cross_nodes(self) -> Flags:
        """Whether each is a collective of several nodes."""
        return np.asarray(self["nodes"] > 1)


ShapeTable = Shapes | pl.DataFrame


def _array(column: pl.Series) -> NDArray[Any]:
    return column.cast(TEXT).to_numpy() if column.name in _TEXTS else column.cast(pl.Float64).to_numpy()


def _series(name: str, values: NDArray[Any]) -> pl.Series:
    if name in _TEXTS:
        return pl.Series(name, values.tolist(), TEXT)
    return pl.Series(name, values, nan_to_null=True).cast(_SCHEMA[name])


class _ArraySizes(SizeFormulas[Array]):
    where, least, most = staticmethod(np.where), np.fmin, np.fmax

    def __init__(self, shapes: Shapes, dtype: str | None) -> None:
        self._shapes, self.element_bytes = shapes, np.full(len(shapes), float(describe_dtype(dtype).element_bytes))

    def __getitem__(self, name: str) -> Array:
        return self._shapes[name]

    def filled(self, values: Array, others: Array) -> Array:
        return np.where(np.isnan(values), others, values)


def sized_columns(shapes: Shapes, family: Family, dtype: str | None) -> Columns:
    """What a family's physics reads: its dimensions, the sizes that follow from them, and `op` or `operator`."""
    columns = {name: shapes[name] for name in SHAPES[family]}
    if family == "memory":
        return columns | {"operator": np.array([name or "" for name in columns["operator"].tolist()], dtype=object)}
    sizes = _ArraySizes(shapes, dtype)
    if family == "collective":
        return columns | {"op": shapes["op"], "link_bytes": sizes.link_bytes()}
    work = {"flops": sizes.flops(family), "memory_bytes": sizes.memory_bytes(family)}
    return columns | work | {"element_bytes": sizes.element_bytes}
