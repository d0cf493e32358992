"""The ranges of dimensions and sizes that a series has measured, and how far other shapes lie beyond them."""

import numpy as np

from calib.calibrate.models.design import PHYSICS, numeric_columns
from calib.calibrate.models.physics import Array, Columns
from calib.warehouse.shapes import DIMENSIONS, Family

_FLAGS = {name for name, column in DIMENSIONS.items() if column.is_flag}


class MeasuredRanges:
    """For each operator or collective, the least and the greatest of each dimension and size, in octaves."""

    def __init__(self, columns: Columns, family: Family) -> None:
        self._family, self._names, self._category = family, numeric_columns(family), PHYSICS[family].category
        self._is_flag = np.array([[name in _FLAGS] for name in self._names])
        octaves, names = self._octaves(columns), columns[self._category] if self._category else ()
        self._anywhere = _range(octaves)
        self._by_name = {name: _range(octaves[:, names == name]) for name in set(names)}

    def octaves_outside(self, columns: Columns) -> Array:
        """How far shapes lie beyond the ranges. An unmeasured name or mask counts as one octave."""
        octaves = self._octaves(columns)
        if not self._category:
            return _beyond(octaves, *self._anywhere)
        names = columns[self._category]
        outside = np.empty(len(names))
        for name in set(names):
            rows = names == name
            beyond = _beyond(octaves[:, rows], *self._by_name.get(name, self._anywhere))
            outside[rows] = np.maximum(beyond, name not in self._by_name and name != "")
        return outside

    def _octaves(self, columns: Columns) -> Array:
        """By dimension or size, then by shape."""
        if self._family == "attention":  # no window is a window of all the keys
            columns = {
                **columns,
                "window": np.fmin(columns["window"], columns["seq_kv"]),
                "value_dim": np.where(np.isnan(columns["value_dim"]), columns["head_dim"], columns["value_dim"]),
            }
        # An empty dimension counts as 1, as do the link bytes of one rank. A flag that is set is one octave.
        octaves: Array = np.log2(np.fmax(np.array([columns[name] for name in self._names]) + self._is_flag, 1))
        return octaves


def _range(octaves: Array) -> tuple[Array, Array]:
    return octaves.min(axis=1, keepdims=True), octaves.max(axis=1, keepdims=True)


def _beyond(octaves: Array, low: Array, high: Array) -> Array:
    beyond: Array = np.maximum(low - octaves, octaves - high).max(axis=0, initial=0)
    return beyond
