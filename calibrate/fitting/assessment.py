"""Fitting a group, and judging each of its series on held-out shapes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from threadpoolctl import threadpool_limits

from calib.calibrate.accuracy import CROSS_VALIDATION_WIDENING, summarise
from calib.calibrate.fitting.baseline import linear_held_out_us
from calib.calibrate.fitting.groups import Group
from calib.calibrate.fitting.inputs import SHAPE
from calib.calibrate.fitting.parameters import PARAMETER_COLUMNS, readable_parameters
from calib.calibrate.fitting.report import REPORT_COLUMNS
from calib.calibrate.models import fit_and_validate, predict_each_from_the_rest
from calib.calibrate.models.model import INTERVAL_SIDES
from calib.calibrate.models.traced import fit_and_validate_traces
from calib.calibrate.models.validation import LEAST_SHAPES
from calib.calibrate.prediction.document import StoredModel, encode_model
from calib.calibrate.prediction.series import INEXACT_TIMINGS, FittedSeries, LabelledModel, series_of, traced_series_of
from calib.warehouse.columns import SERIES
from calib.warehouse.traits import OPAQUE_OPS

HELD_OUT_COLUMNS = (*SHAPE, "time_us", *INTERVAL_SIDES, "calls", "path")

MEAN_DEVIATION_PER_SD = np.sqrt(2 / np.pi)  # puts the noise on the scale of a MAPE
ENOUGH_FRESH_SHAPES = 20
US_PER_S = 1e6
OPAQUE_NOTE = "opaque: its shapes don't show its work"


@dataclass(frozen=True, slots=True)
class FittedGroup:
    """A group's model as JSON, and its rows by the name of their table."""

    digest: str
    document: str
    tables: dict[str, pl.DataFrame]


def fit_groups(groups: Sequence[Group]) -> list[FittedGroup]:
    """A worker's task. One thread is quicker on matrices this small, and sums in the same order everywhere."""
    import scipy.linalg  # noqa: F401  (it brings a BLAS of its own, which must be loaded to be limited)

    with threadpool_limits(1):
        return [_fit_group(group) for group in groups]


def _fit_group(group: Group) -> FittedGroup:
    stored, fitted, validated = (
        _fit_series(group) if group.traced_calls is None else _fit_pool(group, group.traced_calls)
    )
    models = {tuple(getattr(series, name) for name in SERIES): series.model for series in fitted}
    accuracy, parameters, held_out = [], [], []
    for key, shapes in validated.partition_by(SERIES, as_dict=True).items():
        name, tested = dict(zip(SERIES, key, strict=True)), _tested(shapes)
        accuracy.append(name | _support(shapes) | _errors(tested, group.seed) | {"note": _note(shapes, tested)})
        parameters += [name | row for row in readable_parameters(models[key], shapes, group.devices[name["device"]])]
        held_out.append(tested.select(HELD_OUT_COLUMNS))
    tables = {
        "accuracy": pl.from_dicts(accuracy, REPORT_COLUMNS),
        "parameters": pl.from_dicts(parameters, PARAMETER_COLUMNS),
        "held_out": pl.concat(held_out),
    }
    return FittedGroup(group.digest, encode_model(stored), tables)


def _fit_series(group: Group) -> tuple[StoredModel, list[FittedSeries], pl.DataFrame]:
    """The model, the series that it serves, and their shapes with held-out predictions."""
    [device] = group.devices.values()
    model, predictions = fit_and_validate(group.shapes, device, seed=group.seed)
    if len(group.shapes) < LEAST_SHAPES and group.shapes["traced"].any():
        predictions = predict_each_from_the_rest(group.shapes, device, seed=group.seed)
    place = group.shapes.select("device", "cluster", "framework", "timing").row(0, named=True)
    labelled = LabelledModel(**place, model=model)
    return labelled, series_of(labelled), group.shapes.hstack(predictions)


def _fit_pool(group: Group, calls: pl.DataFrame) -> tuple[StoredModel, list[FittedSeries], pl.DataFrame]:
    """As `_fit_series`. A shape's times are the means of its calls', over jobs and traits."""
    pool, predictions = fit_and_validate_traces(calls, group.devices, seed=group.seed)
    means = (pl.col(name).dot("calls") / pl.col("calls").sum() for name in ("time_us", *INTERVAL_SIDES))
    by_shape = calls.hstack(predictions).group_by(SHAPE).agg(means)
    shapes = group.shapes.drop("time_us").join(by_shape, on=SHAPE, nulls_equal=True, maintain_order="left")
    return pool, traced_series_of(pool), shapes


def _tested(shapes: pl.DataFrame) -> pl.DataFrame:
    """The held-out shapes. Times that were carried over from before a change count only if there are few others."""
    few = len(shapes) < LEAST_SHAPES
    if few and not shapes["traced"][0]:
        return shapes.clear()
    linear_us = np.full(len(shapes), np.nan) if few else linear_held_out_us(shapes)
    held_out = shapes.with_columns(linear_us=pl.Series(linear_us, nan_to_null=True)).drop_nulls("predicted_us")
    fresh = held_out.filter(~pl.col("rescaled"))
    return fresh if len(fresh) >= ENOUGH_FRESH_SHAPES else held_out


def _support(shapes: pl.DataFrame) -> dict[str, Any]:
    return shapes.select(
        shapes=pl.len(),
        calls=pl.col("calls").sum(),
        noise=100 * MEAN_DEVIATION_PER_SD * pl.col("log_sd").mean(),
        repeat_error=(100 * pl.col("later_miss_us").sum() / pl.col("later_us").sum()).fill_nan(None),
        measured_time_s=(pl.col("time_us") * pl.col("calls")).sum() / US_PER_S,
        version=pl.col("version")
        .filter(~pl.col("rescaled"))
        .drop_nulls()
        .unique()
        .sort()
        .str.join(", ")
        .replace("", None),
    ).row(0, named=True)


def _errors(tested: pl.DataFrame, seed: int) -> dict[str, Any]:
    if tested.is_empty():
        return {"held_out_shapes": 0}
    predicted_us, time_us, calls = (tested[name].to_numpy() for name in ("predicted_us", "time_us", "calls"))
    accuracy = summarise(predicted_us, time_us, seed=seed, calls=calls, widening=CROSS_VALIDATION_WIDENING)
    linear_mape = (100 * (tested["linear_us"] / tested["time_us"] - 1).abs()).mean()
    return accuracy.as_row() | {"linear_mape": linear_mape, "held_out_shapes": len(tested)}


def _note(shapes: pl.DataFrame, tested: pl.DataFrame) -> str | None:
    rescaled = shapes["rescaled"].sum()
    notes = (
        f"too few shapes to hold out ({LEAST_SHAPES} are needed)" if tested.is_empty() else None,
        OPAQUE_NOTE if shapes["op"][0] in OPAQUE_OPS else None,
        INEXACT_TIMINGS.get(shapes["timing"][0]),
        f"{rescaled:,} shapes are from before a change, rescaled" if rescaled else None,
    )
    return "; ".join(filter(None, notes)) or None
