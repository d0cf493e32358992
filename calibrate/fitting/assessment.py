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
from calib.calibrate.fitting.parameters import PARAMETER_COLUMNS, readable_parameters
from calib.calibrate.fitting.report import REPORT_COLUMNS
from calib.calibrate.models import fit_and_validate
from calib.calibrate.models.model import INTERVAL_SIDES
from calib.calibrate.models.validation import LEAST_SHAPES
from calib.calibrate.prediction.document import encode_model
from calib.calibrate.prediction.series import INEXACT_TIMINGS, LabelledModel
from calib.warehouse.columns import SERIES, SHAPE_KEY

HELD_OUT_COLUMNS = (*SERIES, *SHAPE_KEY, "time_us", *INTERVAL_SIDES, "calls", "path")

MEAN_DEVIATION_PER_SD = np.sqrt(2 / np.pi)  # puts the noise on the scale of a MAPE
ENOUGH_FRESH_SHAPES = 20
US_PER_S = 1e6


@dataclass(frozen=True, slots=True)
class Fitted:
    """A group's model as JSON, and its rows by the name of their table."""

    digest: str
    document: str
    tables: dict[str, pl.DataFrame]


def fit_groups(groups: Sequence[Group]) -> list[Fitted]:
    """A worker's task. One thread is quicker on matrices this small, and sums in the same order everywhere."""
    import scipy.linalg  # noqa: F401  (it brings a BLAS of its own, which must be loaded to be limited)

    with threadpool_limits(1):
        return [_fit_group(group) for group in groups]


def _fit_group(group: Group) -> Fitted:
    model, predictions = fit_and_validate(group.shapes, group.device, seed=group.seed)
    place = group.shapes.select("device", "cluster", "framework", "timing").row(0, named=True)
    accuracy, parameters, held_out = [], [], []
    for shapes in group.shapes.hstack(predictions).partition_by("op"):
        name = shapes.select(SERIES).row(0, named=True)
        tested = _tested(shapes)
        accuracy.append(name | _support(shapes) | _errors(tested, group.seed) | {"note": _note(shapes, tested)})
        parameters += [name | row for row in readable_parameters(model, shapes, group.device)]
        held_out.append(tested.select(HELD_OUT_COLUMNS))
    tables = {
        "accuracy": pl.from_dicts(accuracy, REPORT_COLUMNS),
        "parameters": pl.from_dicts(parameters, PARAMETER_COLUMNS),
        "held_out": pl.concat(held_out),
    }
    return Fitted(group.digest, encode_model(LabelledModel(**place, model=model)), tables)


def _tested(shapes: pl.DataFrame) -> pl.DataFrame:
    """The held-out shapes. Times that were carried over from before a change count only if there are few others."""
    if len(shapes) < LEAST_SHAPES:
        return shapes.clear()
    compared = shapes.with_columns(linear_us=pl.Series(linear_held_out_us(shapes), nan_to_null=True))
    held_out = compared.drop_nulls("predicted_us")
    fresh = held_out.filter(~pl.col("rescaled"))
    return fresh if len(fresh) >= ENOUGH_FRESH_SHAPES else held_out


def _support(shapes: pl.DataFrame) -> dict[str, Any]:
    return shapes.select(
        shapes=pl.len(),
        calls=pl.col("calls").sum(),
        noise=100 * MEAN_DEVIATION_PER_SD * pl.col("log_sd").mean(),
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
        INEXACT_TIMINGS.get(shapes["timing"][0]),
        f"{rescaled:,} shapes are from before a change, rescaled" if rescaled else None,
    )
    return "; ".join(filter(None, notes)) or None
