"""The yardstick beside each series: ordinary least squares of time on FLOPs and bytes."""

import numpy as np
import polars as pl

from calib.calibrate.models.physics import Array
from calib.warehouse.operations import flops, link_bytes, memory_bytes

FULL_LEVERAGE = 1 - 1e-9  # such a shape decides a coefficient alone, so nothing else can predict it


def regressors(shapes: pl.DataFrame) -> Array:
    """A constant, and each size that the shapes have, scaled to at most 1."""
    sizes = shapes.select(flops(), pl.coalesce(link_bytes(), memory_bytes())).fill_null(0).to_numpy()
    sizes = sizes[:, np.ptp(sizes, axis=0) > 0]
    return np.column_stack([np.ones(len(sizes)), sizes / sizes.max(axis=0)])


def linear_held_out_us(shapes: pl.DataFrame) -> Array:
    """Each shape's time as the regression on all the others predicts it; NaN where they can't."""
    from statsmodels.regression.linear_model import OLS

    time_us = shapes["time_us"].to_numpy()
    left, strengths, _ = np.linalg.svd(regressors(shapes), full_matrices=False)
    basis = left[:, strengths > strengths[0] * np.sqrt(np.finfo(float).eps)]  # FLOPs and bytes may be proportional
    leverage = (basis**2).sum(axis=1)
    residuals = OLS(time_us, basis, hasconst=True).fit().resid
    held_out_us: Array = time_us - residuals / np.where(leverage < FULL_LEVERAGE, 1 - leverage, np.nan)
    return held_out_us
