"""Fitted models with the labels of the series that they serve."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import msgspec
import polars as pl

from calib.calibrate.models import CostModel
from calib.calibrate.models.physics import Array

# These times include something besides the operation: the wait for other ranks, or the work of the host.
INEXACT_TIMINGS = {"upper_bound": "an upper bound, seen from one rank", "host": "timed on the host"}


class LabelledModel(msgspec.Struct, frozen=True, kw_only=True):
    """A model and where its measurements were taken."""

    device: str
    cluster: str | None
    framework: str | None
    timing: str
    model: CostModel


@dataclass(frozen=True, eq=False)
class FittedSeries:
    """One operation of a model. A device's collectives share theirs."""

    op: str
    dtype: str | None
    device: str
    cluster: str | None
    framework: str | None
    timing: str
    shapes: int
    model: CostModel

    def predict_us(self, shapes: pl.DataFrame) -> Array:
        """The times of shapes. Without an `op` column, they are of this operation."""
        return self.model.predict_us(shapes if "op" in shapes.columns else shapes.with_columns(op=pl.lit(self.op)))

    @cached_property
    def _node_counts(self) -> set[int]:
        stored = self.model.shapes
        return {
            int(nodes or 1) for op, nodes in zip(stored["op"], stored.get("nodes", ()), strict=False) if op == self.op
        }

    @property
    def min_nodes(self) -> int:
        """The fewest nodes that a measured collective spanned."""
        return min(self._node_counts, default=1)

    @property
    def max_nodes(self) -> int:
        """The most nodes that a measured collective spanned."""
        return max(self._node_counts, default=1)

    @property
    def is_true_cost(self) -> bool:
        """Whether the times are those of the operation alone."""
        return self.timing not in INEXACT_TIMINGS

    @property
    def is_benchmark(self) -> bool:
        """Whether its model has seen no trace."""
        return self.timing == "benchmark"

    @property
    def label(self) -> str:
        """The series in words."""
        places = (
            f"{name} {value}" for name, value in (("cluster", self.cluster), ("framework", self.framework)) if value
        )
        details = ", ".join([*places, self.timing, f"{self.shapes:,} shape{'s' * (self.shapes != 1)}"])
        return f"{' '.join(filter(None, (self.op, self.dtype)))} on {self.device} ({details})"


def series_of(labelled: LabelledModel) -> list[FittedSeries]:
    """The series that a model serves."""
    model, place = labelled.model, (labelled.device, labelled.cluster, labelled.framework, labelled.timing)
    return [FittedSeries(str(op), model.dtype, *place, n, model) for op, n in Counter(model.shapes["op"]).items()]
