"""From a frame of measured shapes to a cost model."""

import numpy as np
import polars as pl

from calib.calibrate.models.design import (
    datasheet_rates,
    design_of,
    family_of,
    missing_rates,
    usual_rates,
)
from calib.calibrate.models.model import INTERVAL_SIDES, UNMEASURED_LINK_LOG_HALF_WIDTH, CostModel
from calib.calibrate.models.physics import Array, Indices
from calib.calibrate.models.regression import FittedParameters, length_names
from calib.calibrate.models.roofline import starting_parameters
from calib.calibrate.models.shape_arrays import Shapes, sized_columns
from calib.calibrate.models.validation import UNTESTED_REACH, cross_validate, interval_reach, learn_series
from calib.warehouse.columns import WHOLE, conform
from calib.warehouse.devices import Device


class _Problem:
    """A series' shapes in a fixed order, so that a fit doesn't depend on the order that they came in."""

    def __init__(self, shapes: pl.DataFrame, device: Device) -> None:
        self.family, self.dtype = family_of(shapes), shapes["dtype"][0]
        keys = Shapes.of(shapes).keys(self.family)
        self.order = keys.select(pl.arg_sort_by(*keys.columns, shapes["time_us"])).to_series().to_numpy()
        self.keys, self.rows = keys[self.order], conform(shapes, {"calls": WHOLE})[self.order]
        self.datasheet = datasheet_rates(device, self.dtype)
        self.design = design_of(
            sized_columns(Shapes.of(self.keys), self.family, self.dtype), self.family, self.datasheet.sms
        )
        self.log_us = np.log(self.rows["time_us"].to_numpy())

    def model(self, learned: FittedParameters, reach: float) -> CostModel:
        *coefficients, excess_sharpness = np.exp(learned.parameters).tolist()
        return CostModel(
            family=self.family,
            dtype=self.dtype,
            rates=learned.rates,
            coefficients=dict(zip(self.design.physics.terms, coefficients, strict=True)),
            sharpness=1 + excess_sharpness,
            covariance=learned.covariance.tolist(),
            lengths=dict(zip(length_names(self.family), learned.kernel.lengths.tolist(), strict=True)),
            signal=learned.kernel.signal,
            noise=learned.kernel.noise,
            reach=reach,
            shapes=self.keys.to_dict(as_series=False),
            time_us=self.rows["time_us"].cast(pl.Float64).to_list(),
            calls=self.rows["calls"].fill_null(1).to_list(),
        )

    def in_given_order(self, rows: Indices, values: Array) -> Array:
        spread = np.full(len(self.order), np.nan)
        spread[self.order[rows]] = values
        return spread


def fit_model(shapes: pl.DataFrame, device: Device, *, seed: int = 0) -> CostModel:
    """Fit one series (`op`, `dtype`, shape columns, `time_us`) without testing it, so its intervals are cautious."""
    problem = _Problem(shapes, device)
    return problem.model(learn_series(problem.design, problem.log_us, problem.datasheet, seed), UNTESTED_REACH)


def fit_and_validate(shapes: pl.DataFrame, device: Device, *, seed: int = 0) -> tuple[CostModel, pl.DataFrame]:
    """A model with tested intervals, and each shape's `predicted_us`, `low_us` and `high_us` if it was held out."""
    problem = _Problem(shapes, device)
    learned = learn_series(problem.design, problem.log_us, problem.datasheet, seed)
    held_out = cross_validate(problem.design, problem.log_us, problem.datasheet, seed, learned)
    reach = interval_reach(held_out, problem.log_us)
    times_us = {
        name: problem.in_given_order(held_out.rows, np.exp(held_out.log_us + side * reach * held_out.log_sd))
        for name, side in INTERVAL_SIDES.items()
    }
    return problem.model(learned, reach), pl.DataFrame(times_us).fill_nan(None)


def predict_each_from_the_rest(shapes: pl.DataFrame, device: Device, *, seed: int = 0) -> pl.DataFrame:
    """Held-out times with intervals, of too few shapes for folds. The starting base predicts a lone one."""
    if len(shapes) == 1:
        problem = _Problem(shapes, device)
        rates = usual_rates(problem.datasheet, problem.family)
        log_us = problem.design.base(rates, starting_parameters(problem.design.physics)).log_us
        log_half_width = np.array([UNMEASURED_LINK_LOG_HALF_WIDTH])
    else:
        others = (shapes.filter(pl.int_range(pl.len()) != row) for row in range(len(shapes)))
        found = [fit_model(rest, device, seed=seed).predict(shapes[row]) for row, rest in enumerate(others)]
        log_us, log_half_width = np.hstack([(each.log_us, each.log_half_width) for each in found])
    return pl.DataFrame({name: np.exp(log_us + side * log_half_width) for name, side in INTERVAL_SIDES.items()})


def held_out_log_errors(shapes: pl.DataFrame, device: Device, *, seed: int = 0) -> Array:
    """log(measured / predicted) of the shapes that cross-validation holds out: none of a tiny series."""
    problem = _Problem(shapes, device)
    held_out = cross_validate(problem.design, problem.log_us, problem.datasheet, seed)
    errors = problem.in_given_order(held_out.rows, problem.log_us[held_out.rows] - held_out.log_us)
    return errors[~np.isnan(errors)]


def datasheet_us(shapes: pl.DataFrame, device: Device) -> Array:
    """The base with its starting coefficients, for any mix of `op` and `dtype`. NaN where the datasheet is silent."""
    times_us = np.full(len(shapes), np.nan)
    for part in shapes.with_row_index("_row").partition_by("op", "dtype"):
        family, dtype = family_of(part), part["dtype"][0]
        rates = datasheet_rates(device, dtype)
        if not missing_rates(family, rates):
            design = design_of(sized_columns(Shapes.of(part), family, dtype), family, rates.sms)
            times_us[part["_row"].to_numpy()] = np.exp(design.base(rates, starting_parameters(design.physics)).log_us)
    return times_us
