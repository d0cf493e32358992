"""How well each generation's model, given only the next one's datasheet, predicts that generation."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl

from calib.calibrate.accuracy import summarise
from calib.calibrate.model_set import ModelSet
from calib.calibrate.models.design import datasheet_rates
from calib.calibrate.prediction.borrowing import FEW_SHAPES, has_datasheet
from calib.calibrate.prediction.series import FittedSeries
from calib.warehouse.columns import REAL, TEXT, WHOLE, Schema

ALIKE = ("op", "dtype", "framework", "timing")
TRANSFER_COLUMNS: Schema = {
    **dict.fromkeys((*ALIKE, "from_device", "to_device"), TEXT),
    "shapes": WHOLE,
    **dict.fromkeys(("mape", "mape_low", "mape_high", "median_error", "median_error_low", "median_error_high"), REAL),
    "bias": REAL,
}
MOST_SHAPES = 500


def generation_errors(models: ModelSet) -> pl.DataFrame:
    """One row per operation, dtype and pair of successive generations that both have enough shapes."""
    rows = [_score(older, newer, models) for line in _lineages(models) for older, newer in pairwise(line)]
    return pl.from_dicts(rows, TRANSFER_COLUMNS)


def _lineages(models: ModelSet) -> Iterator[list[FittedSeries]]:
    """Of series that were measured alike, the best-supported one of each generation, the oldest first."""
    best: dict[tuple[str | None, ...], dict[tuple[int, str | None], FittedSeries]] = {}
    for series in sorted(models.series, key=lambda series: -series.shapes):
        device = models.catalogue.resolve(series.device)
        well_measured = series.is_true_cost and series.shapes >= FEW_SHAPES
        if well_measured and device.year and has_datasheet(device, series.op, series.dtype):
            alike = tuple(getattr(series, name) for name in ALIKE)
            best.setdefault(alike, {}).setdefault((device.year, device.generation), series)
    for generations in best.values():
        yield [generations[key] for key in sorted(generations, key=str)]


def _score(older: FittedSeries, newer: FittedSeries, models: ModelSet) -> dict[str, Any]:
    measured = newer.model.measured.filter(op=newer.op)
    shapes = measured[np.random.default_rng(models.seed).permutation(len(measured))[:MOST_SHAPES]]
    rates = datasheet_rates(models.catalogue.resolve(newer.device), newer.dtype)
    predicted_us = np.exp(older.model.predict(shapes, rates).log_us)
    pair = {name: getattr(newer, name) for name in ALIKE} | {"from_device": older.device, "to_device": newer.device}
    return pair | {"shapes": len(shapes)} | summarise(predicted_us, shapes["time_us"], seed=models.seed).as_row()
