"""A fitted cost model: plain numbers and arrays, and the predictions that follow from them."""

from dataclasses import dataclass, replace
from functools import cached_property

import msgspec
import numpy as np
import polars as pl

from calib.calibrate.models.design import PHYSICS, Design, Rates, design_of
from calib.calibrate.models.gp_covariance import Kernel
from calib.calibrate.models.physics import Array, Columns, Flags, Indices
from calib.calibrate.models.ranges import MeasuredRanges
from calib.calibrate.models.regression import FittedParameters, Regression, length_names
from calib.calibrate.models.roofline import BaseValue
from calib.calibrate.models.shape_arrays import SHAPE_SCHEMA, Key, Shapes, ShapeTable, key_names, sized_columns
from calib.warehouse.devices import Count, Positive
from calib.warehouse.shapes import Family

INTERVAL_SIDES = {"predicted_us": 0, "low_us": -1, "high_us": 1}
NORMAL_REACH = 1.645  # standard deviations in half a 90% interval
# The correction's variance levels off far from the data, and the real error doesn't. This is an assumption,
# which `benchmarks/accuracy.py --only by_sample` tests on the largest fifth of AIConfigurator's shapes.
LOG_HALF_WIDTH_PER_OCTAVE_OUTSIDE = 0.02
UNMEASURED_LINK_LOG_HALF_WIDTH = np.log(3)  # an assumption: a link may be three times as fast or as slow as guessed
TRUSTED_CALLS = 3  # a median of this many is no accident, however odd it looks


@dataclass(frozen=True, slots=True)
class Prediction:
    """Natural logs of times, with the half-widths of their 90% intervals."""

    log_us: Array
    log_half_width: Array
    octaves_outside: Array  # how far beyond the measured ranges
    measured: Flags

    @property
    def extrapolated(self) -> Flags:
        """Whether each shape lies outside a measured range."""
        return self.octaves_outside > 0

    def as_unmeasured(self, log_half_width: float) -> "Prediction":
        """The same times, as a stand-in for something that was never measured."""
        outside = np.maximum(self.octaves_outside, 1)
        return replace(self, log_half_width=np.hypot(self.log_half_width, log_half_width), octaves_outside=outside)


class CostModel(msgspec.Struct, frozen=True, kw_only=True, dict=True):
    """Time = base × exp(correction), for one series or for a device's collectives together."""

    family: Family
    dtype: str | None
    rates: Rates
    coefficients: dict[str, Positive]
    sharpness: Positive
    covariance: list[list[float]]
    lengths: dict[str, Positive]
    signal: Positive
    noise: Positive
    reach: Positive
    shapes: dict[str, list[int | bool | str | None]]
    time_us: list[Positive]
    calls: list[Count]
    # Format 1 answered a traced call as it did any other shape, and its models go on doing so.
    tells_traces_apart: bool = True

    @property
    def shape_count(self) -> int:
        """The shapes that it was fitted to."""
        return len(self.time_us)

    def predict_us(self, shapes: ShapeTable) -> Array:
        """The times of shapes: a frame of `op` and the family's shape columns."""
        return np.exp(self.predict(shapes).log_us) if len(shapes) else np.empty(0)

    def predict(self, shapes: ShapeTable, rates: Rates | None = None) -> Prediction:
        """Times with intervals. With `rates`, those of another device that is as efficient as this one."""
        shapes, used = Shapes.of(shapes), rates or self.rates
        columns = self._columns_of(shapes)
        log_us, log_sd = self._regression.at(design_of(columns, self.family, used.sms), used)
        octaves = self._ranges.octaves_outside(columns)
        log_half_width = np.hypot(self.reach * log_sd, LOG_HALF_WIDTH_PER_OCTAVE_OUTSIDE * octaves)
        if self.family == "collective":
            log_half_width = np.hypot(log_half_width, UNMEASURED_LINK_LOG_HALF_WIDTH * self.on_unmeasured_link(shapes))
        trust, own_log_us = self._own_measurements(shapes) if rates is None else (np.zeros(len(shapes)), log_us)
        return Prediction(log_us + trust * (own_log_us - log_us), log_half_width, octaves, trust > 0)

    def covers(self, shapes: ShapeTable) -> Flags:
        """Whether each shape lies inside the measured range of every dimension and size."""
        return self.octaves_outside(shapes) <= 0

    def has_measured(self, shapes: ShapeTable) -> Flags:
        """Whether each shape was measured."""
        return self._measured_rows(Shapes.of(shapes)) >= 0

    def octaves_outside(self, shapes: ShapeTable) -> Array:
        """How far each shape lies beyond the measured range of some dimension or size."""
        return self._ranges.octaves_outside(self._columns_of(shapes))

    def on_unmeasured_link(self, shapes: ShapeTable) -> Flags:
        """Whether each shape crosses nodes though no measured one did, or stays inside one though none did."""
        if self.family != "collective":
            return np.zeros(len(shapes), dtype=bool)
        inside, across = self._links_measured
        return np.where(Shapes.of(shapes).cross_nodes, not across, not inside)

    def explain(self, shapes: ShapeTable) -> tuple[Columns, BaseValue]:
        """The shapes' dimensions and sizes, and what the physical base alone makes of them."""
        columns = self._columns_of(shapes)
        return columns, design_of(columns, self.family, self.rates.sms).base(self.rates, self._learned.parameters)

    @cached_property
    def measured(self) -> pl.DataFrame:
        """The shapes that the model was fitted to, with `time_us` and `calls`."""
        stored = pl.DataFrame(self.shapes, {name: SHAPE_SCHEMA[name] for name in self.shapes})
        return stored.with_columns(time_us=pl.Series(self.time_us, dtype=pl.Float64), calls=pl.Series(self.calls))

    def _columns_of(self, shapes: ShapeTable) -> Columns:
        return sized_columns(Shapes.of(shapes), self.family, self.dtype)

    @cached_property
    def _columns(self) -> Columns:
        return self._columns_of(self.measured)

    @cached_property
    def _design(self) -> Design:
        return design_of(self._columns, self.family, self.rates.sms)

    @cached_property
    def _learned(self) -> FittedParameters:
        coefficients = [self.coefficients[name] for name in PHYSICS[self.family].terms]
        lengths = np.array([self.lengths[name] for name in length_names(self.family)])
        parameters = np.log([*coefficients, self.sharpness - 1])
        return FittedParameters(
            self.rates, parameters, np.array(self.covariance), Kernel(lengths, self.signal, self.noise)
        )

    @cached_property
    def _regression(self) -> Regression:
        return Regression(self._learned, self._design, self._log_us)

    @cached_property
    def _ranges(self) -> MeasuredRanges:
        return MeasuredRanges(self._columns, self.family)

    @cached_property
    def _links_measured(self) -> Flags:
        """Whether any collective stayed inside a node, and whether any crossed nodes."""
        return np.isin([False, True], self._columns["nodes"] > 1)

    @cached_property
    def _rows(self) -> dict[Key, int]:
        keys = zip(*(self.shapes[name] for name in key_names(self.family)), strict=True)
        return {key: row for row, key in enumerate(keys)}

    def _measured_rows(self, shapes: Shapes) -> Indices:
        """Each shape's position among the measured ones, or -1."""
        return np.array([self._rows.get(key, -1) for key in shapes.rows(key_names(self.family))], dtype=np.intp)

    @cached_property
    def _trust(self) -> Array:
        """How far to move from the fit to a shape's own median. The fit counts as one more call."""
        calls = np.array(self.calls)
        trust: Array = calls / (calls + 1)
        outliers = self._regression.correction.outliers
        trust[outliers] *= calls[outliers] >= TRUSTED_CALLS
        return trust

    @cached_property
    def _log_us(self) -> Array:
        return np.log(self.time_us)

    def _own_measurements(self, shapes: Shapes) -> tuple[Array, Array]:
        rows = self._measured_rows(shapes)
        return self._trust[rows] * (rows >= 0), self._log_us[rows]
