"""Sheets: the contents arranged for drawing, with labels and coordinates. They hold no new statistic."""

from collections.abc import Callable, Mapping
from functools import partial

import polars as pl

from calib.dashboards.contents import Contents
from calib.dashboards.sheets import hardware, history, inventory, models, runs, steps

SHEETS: Mapping[str, Callable[[Contents], pl.DataFrame]] = {
    "accuracy": models.accuracy,
    "parameters": models.parameters,
    "shapes": models.shapes,
    "bands": models.bands,
    "roofs": models.roofs,
    "drift": history.drift,
    "lost": history.lost,
    "cost": history.cost,
    "cost_lines": partial(history.lines, "cost", "cost"),
    "margins": history.margins,
    "prospective": history.prospective,
    "prospective_lines": partial(history.lines, "prospective", "mape"),
    "speedups": hardware.speedups,
    "peaks": hardware.peaks,
    "transfers": hardware.transfers,
    "run_groups": runs.groups,
    "runs": partial(runs.points, "runs"),
    "forecasts": partial(runs.points, "forecasts"),
    "scaling_lines": runs.scaling_lines,
    "steps": steps.steps,
    "operators": steps.operators,
    **{name: partial(inventory.listing, name) for name in ("sources", "coverage", "exclusions", "refusals")},
}
