"""How well models carry over: from one generation to later ones, and from benchmarks to jobs."""

from collections.abc import Iterator
from itertools import combinations
from typing import Any

import numpy as np
import polars as pl

from calib.calibrate.accuracy import summarise
from calib.calibrate.model_set import ModelSet
from calib.calibrate.models.design import datasheet_rates
from calib.calibrate.models.model import Prediction
from calib.calibrate.models.physics import Array
from calib.calibrate.models.shape_arrays import Shapes
from calib.calibrate.models.traced import TracedSeries, refit_without
from calib.calibrate.prediction.borrowing import FEW_SHAPES, has_datasheet
from calib.calibrate.prediction.selection import SeriesQuery, assign_series, closest
from calib.calibrate.prediction.series import FittedSeries, traced_series_of
from calib.calibrate.prediction.spread import Spreads, learn_spreads
from calib.warehouse.columns import REAL, SERIES, TEXT, WHOLE, Schema
from calib.warehouse.shapes import Family

ALIKE = ("op", "dtype", "framework", "timing")
TRANSFER_COLUMNS: Schema = {
    **dict.fromkeys((*ALIKE, "from_device", "to_device"), TEXT),
    "shapes": WHOLE,
    **dict.fromkeys(("mape", "mape_low", "mape_high", "median_error", "median_error_low", "median_error_high"), REAL),
    "bias": REAL,
}
MOST_SHAPES = 500


def generation_errors(models: ModelSet) -> pl.DataFrame:
    """One row per operation, dtype and pair of generations that both have enough shapes."""
    rows, pools = [], dict[str, list[FittedSeries]]()
    for older, newer in (pair for line in _lineages(models) for pair in combinations(line, 2)):
        if isinstance(older.model, TracedSeries):  # its pool has seen the newer device's calls
            if newer.device not in pools:
                pools[newer.device] = traced_series_of(refit_without(older.model.pool, newer.device))
            older = next(series for series in pools[newer.device] if _name(series) == _name(older))
        rows.append(_score(older, newer, models))
    return pl.from_dicts(rows, TRANSFER_COLUMNS)


def spreads(models: ModelSet) -> Spreads:
    """How far the calls of real jobs lie from what their device's benchmarks predict."""
    return learn_spreads(benchmarked_calls(models))


def benchmarked_calls(models: ModelSet) -> Iterator[tuple[Family, Prediction, Array]]:
    """For the traced series that have a benchmark beside them: its predictions, and the logs of the traced times."""
    benchmarks = [series for series in models.series if series.needs_spread]
    for traced in (series for series in models.series if series.is_from_jobs and series.is_true_cost):
        alike = [series for series in benchmarks if (series.device, series.op) == (traced.device, traced.op)]
        if candidates := closest(SeriesQuery(traced.op, traced.dtype, traced.device), alike):
            calls = _sample(traced, models.seed)
            shapes, log_us = Shapes.of(calls), np.log(calls["time_us"].to_numpy())
            for series, chosen in assign_series(shapes, candidates):
                if len(rows := chosen[~series.model.on_unmeasured_link(shapes)[chosen]]):
                    yield series.model.family, series.model.predict(shapes.take(rows)), log_us[rows]


def _name(series: FittedSeries) -> tuple[str | None, ...]:
    return tuple(getattr(series, name) for name in SERIES)


def _sample(series: FittedSeries, seed: int) -> pl.DataFrame:
    measured = series.model.measured.filter(op=series.op)
    return measured[np.random.default_rng(seed).permutation(len(measured))[:MOST_SHAPES]]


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
    shapes = _sample(newer, models.seed)
    rates = datasheet_rates(models.catalogue.resolve(newer.device), newer.dtype)
    predicted_us = np.exp(older.model.predict(shapes, rates).log_us)
    pair = {name: getattr(newer, name) for name in ALIKE} | {"from_device": older.device, "to_device": newer.device}
    return pair | {"shapes": len(shapes)} | summarise(predicted_us, shapes["time_us"], seed=models.seed).as_row()
