"""The ranges of dimensions and sizes that a series has measured, and how far other shapes lie beyond them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from calib.calibrate.models.design import PHYSICS, numeric_columns
from calib.calibrate.models.physics import Array, Columns
from calib.warehouse.shapes import DIMENSIONS, Family

_FLAGS = {name for name, column in DIMENSIONS.items() if column.is_flag}


class MeasuredRanges:
    """For each operator or collective, the least and the greatest of each dimension and size, in octaves."""

    def __init__(self, columns: Columns, family: Family) -> None:
        self._family = family
        octaves, names = self._octaves(columns)
        self._anywhere = octaves.min(axis=0), octaves.max(axis=0)
        self._by_name = {
            name: (octaves[names == name].min(axis=0), octaves[names == name].max(axis=0)) for name in set(names)
        }

    def octaves_outside(self, columns: Columns) -> Array:
        """How far shapes lie beyond the ranges. An unmeasured name or mask counts as one octave."""
        octaves, names = self._octaves(columns)
        outside = np.empty(len(octaves))
        for name in set(names):
            rows = names == name
            low, high = self._by_name.get(name, self._anywhere)
            beyond = np.maximum(low - octaves[rows], octaves[rows] - high).max(axis=1)
            outside[rows] = np.maximum(beyond, name not in self._by_name and name != "")
        return outside

    def _octaves(self, columns: Columns) -> tuple[Array, NDArray[Any]]:
        if self._family == "attention":  # no window is a window of all the keys
            columns = {
                **columns,
                "window": np.fmin(columns["window"], columns["seq_kv"]),
                "value_dim": np.where(np.isnan(columns["value_dim"]), columns["head_dim"], columns["value_dim"]),
            }
        # An empty dimension counts as 1, as do the link bytes of one rank. A flag that is set is one octave.
        sizes = np.column_stack([columns[name] + (name in _FLAGS) for name in numeric_columns(self._family)])
        category = PHYSICS[self._family].category
        return np.log2(np.fmax(sizes, 1)), columns[category] if category else np.full(len(sizes), "")
