"""Fitted models with the labels of the series that they serve."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

import msgspec
import polars as pl

from calib.calibrate.models import CostModel
from calib.calibrate.models.physics import Array
from calib.calibrate.models.traced import TracedSeries, TraceModel
from calib.warehouse.dtypes import describe_dtype
from calib.warehouse.traits import KERNEL_TIMED_BENCHMARKS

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
    """One operation of a model. A device's collectives share theirs, and all traced compute calls share one."""

    op: str
    dtype: str | None
    device: str
    cluster: str | None
    framework: str | None
    timing: str
    shapes: int
    model: CostModel | TracedSeries

    def predict_us(self, shapes: pl.DataFrame) -> Array:
        """The times of shapes. Without an `op` column, they are of this operation."""
        return self.model.predict_us(shapes if "op" in shapes.columns else shapes.with_columns(op=pl.lit(self.op)))

    @cached_property
    def _node_counts(self) -> set[int]:
        if self.model.family != "collective":
            return set()
        return set(self.model.measured.filter(op=self.op)["nodes"])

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
    def is_pooled(self) -> bool:
        """Whether its model is the one of all traced calls."""
        return isinstance(self.model, TracedSeries)

    @property
    def is_from_jobs(self) -> bool:
        """Whether it timed the calls of real jobs, and so is the first to answer for such a call."""
        if isinstance(self.model, TracedSeries):
            return True
        return self.timing == "kernel" and not self._ran_alone and self.model.tells_traces_apart

    @property
    def needs_spread(self) -> bool:
        """Whether its intervals must be widened for the calls of real jobs."""
        return isinstance(self.model, CostModel) and self._ran_alone and self.model.tells_traces_apart

    @property
    def is_benchmark(self) -> bool:
        """Whether its model has seen no trace. A table of compute calls is one, whatever timed it."""
        is_table = self.is_from_jobs and not self.is_pooled and self.model.family != "collective"
        return (self._ran_alone and not self.is_pooled) or is_table

    @property
    def _ran_alone(self) -> bool:
        return self.timing == "benchmark" or self.framework in KERNEL_TIMED_BENCHMARKS

    def serving(self, op: str, dtype: str | None) -> "FittedSeries":
        """The pooled model's series of another operation or dtype in this place. Any other model has only itself."""
        if isinstance(self.model, CostModel):
            return self
        sibling = self.model.sibling(op, dtype)
        return replace(self, op=op, dtype=dtype, shapes=sibling.shape_count, model=sibling)

    def as_wide_as(self, dtype: str | None) -> "FittedSeries":
        """The pooled model charges for elements as well as bytes, so it can't stand in for a type of another width."""
        differs = dtype is not None and describe_dtype(dtype).element_bytes != describe_dtype(self.dtype).element_bytes
        return self.serving(self.op, dtype) if differs else self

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


def traced_series_of(pool: TraceModel) -> list[FittedSeries]:
    """The series that the pooled model serves."""
    return [
        FittedSeries(its.op, its.dtype, at.device, at.cluster, at.framework, pool.timing, its.shape_count, its)
        for its in pool.series.values()
        for at in [pool.places[its.place]]
    ]
