"""The pooled model as it is stored, and each traced series' view of it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import msgspec
import numpy as np
import polars as pl

from calib.calibrate.models.design import Rates, datasheet_rates
from calib.calibrate.models.model import LOG_HALF_WIDTH_PER_OCTAVE_OUTSIDE, NORMAL_REACH, Prediction
from calib.calibrate.models.physics import Array, Columns, Flags, Indices
from calib.calibrate.models.ranges import MeasuredRanges
from calib.calibrate.models.roofline import BaseValue
from calib.calibrate.models.shape_arrays import SHAPE_SCHEMA, Key, Shapes, ShapeTable, key_names
from calib.calibrate.models.traced.design import PARTS, CallDesign, design_calls, group_of
from calib.calibrate.models.traced.regression import CallCorrection, evaluate, jitter_variance
from calib.warehouse.columns import REAL, SHAPE_KEY, TEXT, TRAIT_COLUMNS, WHOLE, conform
from calib.warehouse.devices import Device, Positive
from calib.warehouse.operations import FAMILIES
from calib.warehouse.shapes import Family
from calib.warehouse.traits import OPAQUE_OPS, TRAITS

# One row for each distinct call of each job, at its median time. `place` is a position in `TraceModel.places`.
CALL_COLUMNS = {
    **dict.fromkeys(("place", "job", "calls"), WHOLE),
    "dtype": TEXT,
    **SHAPE_SCHEMA,
    **TRAIT_COLUMNS,
    **dict.fromkeys(("time_us", "log_sd"), REAL),
}
# How far the logs of a device's floor and rates may lie from where they start.
DATASHEET_LOG_SD, NO_DATASHEET_LOG_SD = 0.25, 1.0
RERUN_LOG_SD = 0.05  # an assumption: by how much a call's median moves when its job is run again
SINGLE_CALL_LOG_SD = 0.1  # an assumption: the scatter of a call that was seen once

Weights = dict[str, float]


class Place(msgspec.Struct, frozen=True, kw_only=True):
    """Where some jobs ran, with the weights that are its own."""

    device: str
    cluster: str | None
    framework: str | None
    weights: Weights = {}


class TracedDevice(msgspec.Struct, frozen=True, kw_only=True):
    """A device's datasheet as it was in the fit, and its own weights."""

    datasheet: Device
    weights: Weights
    part_variances: dict[str, tuple[Positive, Positive, Positive, Positive]]  # by `group_of` an operation


def rate_log_sd(device: Device) -> float:
    """How far a device's rates may lie from where they start."""
    return DATASHEET_LOG_SD if device.memory_gb_per_s and device.peak_tflops else NO_DATASHEET_LOG_SD


class TraceModel(msgspec.Struct, frozen=True, kw_only=True, dict=True):
    """A trait's weight is the sum of those shared by all, the device's own and the place's own."""

    timing: Literal["kernel", "host"]
    weights: Weights
    devices: dict[str, TracedDevice]
    places: list[Place]
    reach: Positive  # the standard deviations in half a 90% interval
    opaque_reach: Positive
    calls: dict[str, list[int | float | bool | str | None]]  # the CALL_COLUMNS that hold anything

    @cached_property
    def frame(self) -> pl.DataFrame:
        """The calls that it was fitted to."""
        return conform(pl.DataFrame(self.calls, {name: CALL_COLUMNS[name] for name in self.calls}), CALL_COLUMNS)

    @cached_property
    def series(self) -> dict[tuple[int, str, str | None], "TracedSeries"]:
        """Each measured series, by place, operation and dtype."""
        groups = self.frame.with_row_index().group_by("place", "op", "dtype", maintain_order=True)
        found = groups.agg("index", pl.struct(SHAPE_KEY).n_unique().alias("shapes")).iter_rows()
        return {
            (at, op, dtype): TracedSeries(self, at, op, dtype, np.array(rows), n) for at, op, dtype, rows, n in found
        }

    def correction(self, device: str, op: str) -> CallCorrection:
        """What the base leaves of an operation's calls on a device."""
        if (device, op) not in self._corrections:
            measured = [each for each in self.series.values() if (each.device, each.op) == (device, op)]
            arrays = [(each.design.features, each.design.kinds, each.residuals, each.log_us) for each in measured]
            self._corrections[device, op] = CallCorrection(*map(np.concatenate, zip(*arrays, strict=True)))
        return self._corrections[device, op]

    @cached_property
    def _corrections(self) -> dict[tuple[str, str], CallCorrection]:
        return {}


@dataclass(frozen=True, eq=False)
class TracedSeries:
    """One operation and dtype in one place, measured or not. It answers as a series' own `CostModel` does."""

    pool: TraceModel
    place: int
    op: str
    dtype: str | None
    rows: Indices = field(default_factory=lambda: np.arange(0))  # of the pool's calls
    shape_count: int = 0  # distinct shapes, whatever their traits

    @property
    def device(self) -> str:
        """The device's id."""
        return self.pool.places[self.place].device

    @property
    def family(self) -> Family:
        """The operation's family."""
        return FAMILIES[self.op]

    @cached_property
    def rates(self) -> Rates:
        """The datasheet's figures."""
        return datasheet_rates(self.pool.devices[self.device].datasheet, self.dtype)

    @cached_property
    def measured(self) -> pl.DataFrame:
        """The calls that were traced, with their traits, `time_us` and `calls`."""
        rows = self.pool.frame[self.rows]
        return Shapes.of(rows).keys(self.family).hstack(rows.select(*TRAITS, "time_us", "calls", "log_sd"))

    def sibling(self, op: str, dtype: str | None) -> "TracedSeries":
        """Another operation or dtype in the same place."""
        return self.pool.series.get((self.place, op, dtype)) or TracedSeries(self.pool, self.place, op, dtype)

    def predict_us(self, shapes: ShapeTable) -> Array:
        """The times of shapes: a frame of `op`, the family's shape columns and any traits."""
        return np.exp(self.predict(shapes).log_us) if len(shapes) else np.empty(0)

    def predict(self, shapes: ShapeTable, rates: Rates | None = None) -> Prediction:
        """Times with intervals. With `rates`, those of another device that is as efficient as this one."""
        shapes = Shapes.of(shapes)
        design = self._design_of(shapes, rates or self.rates)
        base, device = self._base(design), self.pool.devices[self.device]
        unmeasured = np.full(len(PARTS), rate_log_sd(device.datasheet) ** 2)
        part_variances = np.array(device.part_variances.get(group_of(self.op), unmeasured))
        log_us, log_sd = self._correction(design).at(design.features, np.array(design.kinds), base, part_variances)
        octaves = self._octaves_outside(design.columns)
        reach = self.pool.opaque_reach if self.op in OPAQUE_OPS else self.pool.reach
        log_half_width = np.hypot(reach * log_sd, LOG_HALF_WIDTH_PER_OCTAVE_OUTSIDE * octaves)

        own_log_us, own_log_sd, own_residuals = self._own_repeats(shapes)
        traced = ~np.isnan(own_log_us)
        if rates is not None:
            moved = np.where(traced, base.log_us + own_residuals, log_us)
            return Prediction(moved, log_half_width, octaves, np.zeros(len(shapes), dtype=bool))
        log_us[traced], log_half_width[traced] = own_log_us[traced], NORMAL_REACH * own_log_sd[traced]
        return Prediction(log_us, log_half_width, octaves, traced)

    def has_measured(self, shapes: ShapeTable) -> Flags:
        """Whether each call was traced."""
        return np.array([bool(rows) for rows in self._matching_rows(shapes)], dtype=bool)

    def octaves_outside(self, shapes: ShapeTable) -> Array:
        """How far each shape lies beyond the traced ranges."""
        return self._octaves_outside(self._design_of(shapes, self.rates).columns)

    def covers(self, shapes: ShapeTable) -> Flags:
        """Whether each shape lies inside them."""
        return self.octaves_outside(shapes) <= 0

    def on_unmeasured_link(self, shapes: ShapeTable) -> Flags:
        """Compute calls use no link."""
        return np.zeros(len(shapes), dtype=bool)

    def explain(self, shapes: ShapeTable) -> tuple[Columns, BaseValue]:
        """The shapes' dimensions and sizes, and what the base alone makes of them."""
        design = self._design_of(shapes, self.rates)
        return design.columns, self._base(design)

    @cached_property
    def design(self) -> CallDesign:
        """That of the traced calls."""
        return self._design_of(self.measured, self.rates)

    @cached_property
    def log_us(self) -> Array:
        """The logs of the traced calls' times."""
        log_us: Array = np.log(self.measured["time_us"].to_numpy())
        return log_us

    @cached_property
    def residuals(self) -> Array:
        """What the base leaves of them."""
        return self.log_us - self._base(self.design).log_us

    def _design_of(self, shapes: ShapeTable, rates: Rates) -> CallDesign:
        return design_calls(Shapes.of(shapes), self.op, self.dtype, rates, self.pool.timing)

    def _base(self, design: CallDesign) -> BaseValue:
        shared, own, local = (
            self.pool.weights,
            self.pool.devices[self.device].weights,
            self.pool.places[self.place].weights,
        )
        weights = np.zeros((len(design.traits), len(PARTS)))
        for at, name in enumerate(design.traits):
            weights[at, PARTS.index(name[0])] = shared.get(name, 0) + own.get(name, 0) + local.get(name, 0)
        return evaluate(design.start_us, np.array(list(design.traits.values())).T @ weights)

    def _correction(self, design: CallDesign) -> CallCorrection:
        if len(self.rows) or any(
            (each.device, each.op) == (self.device, self.op) for each in self.pool.series.values()
        ):
            return self.pool.correction(self.device, self.op)
        return CallCorrection(design.features[:0], *np.empty((3, 0)))

    def _octaves_outside(self, columns: Columns) -> Array:
        return self._ranges.octaves_outside(columns) if len(self.rows) else np.ones(len(columns["plain"]))

    @cached_property
    def _ranges(self) -> MeasuredRanges:
        return MeasuredRanges(self.design.columns, self.family)

    def _keys(self, shapes: ShapeTable) -> Iterator[tuple[Key, Key]]:
        """Each call's shape, and its traits."""
        shapes = Shapes.of(shapes)
        return zip(shapes.rows(key_names(self.family)), shapes.rows(TRAITS), strict=True)

    @cached_property
    def _rows_by_shape(self) -> dict[Key, dict[Key, list[int]]]:
        rows: dict[Key, dict[Key, list[int]]] = {}
        for row, (shape, traits) in enumerate(self._keys(self.measured)):
            rows.setdefault(shape, defaultdict(list))[traits].append(row)
        return rows

    def _matching_rows(self, shapes: ShapeTable) -> list[list[int]]:
        """For each call, the traced ones of its shape whose traits don't contradict its own."""
        found = []
        for shape, traits in self._keys(shapes):
            variants = self._rows_by_shape.get(shape, {})
            agreeing = (rows for known, rows in variants.items() if _agree(traits, known))
            exact = variants.get(traits) if any(traits) else None
            found.append(exact or [row for rows in agreeing for row in rows])
        return found

    def _own_repeats(self, shapes: ShapeTable) -> Array:
        """For each call: the log time of its repeats, their deviation and their residual; NaN if it has none."""
        found, seen = np.full((len(shapes), 3), np.nan), dict[tuple[int, ...], tuple[float, float, float]]()
        for at, rows in enumerate(map(tuple, self._matching_rows(shapes))):
            if rows:
                found[at] = seen[rows] = seen.get(rows) or self._mean_of(list(rows))
        return found.T

    def _mean_of(self, rows: list[int]) -> tuple[float, float, float]:
        """Jobs count by their calls, so that the time of all the calls adds up."""
        calls, variances = (column[rows] for column in self._repeats)
        shares, log_us = calls / calls.sum(), self.log_us[rows]
        mean = float(np.log(shares @ np.exp(log_us)))
        variance = shares @ (variances + (log_us - mean) ** 2) + RERUN_LOG_SD**2
        return mean, float(np.sqrt(variance)), float(shares @ self.residuals[rows])

    @cached_property
    def _repeats(self) -> tuple[Array, Array]:
        """Each traced call's count, and the variance of the log time of one more."""
        calls = self.measured["calls"].to_numpy().astype(float)
        scatter = np.nan_to_num(self.measured["log_sd"].to_numpy()) ** 2
        return calls, scatter + SINGLE_CALL_LOG_SD**2 / calls + jitter_variance(self.log_us)


def _agree(asked: Key, known: Key) -> bool:
    return all(ours is None or theirs is None or ours == theirs for ours, theirs in zip(asked, known, strict=True))
