"""The yardstick beside each series: ordinary least squares of time on FLOPs and bytes."""

import numpy as np
import polars as pl

from calib.calibrate.models.design import family_of
from calib.calibrate.models.physics import Array
from calib.calibrate.models.shape_arrays import Shapes, sized_columns

FULL_LEVERAGE = 1 - 1e-9  # such a shape decides a coefficient alone, so nothing else can predict it


def regressors(shapes: pl.DataFrame) -> Array:
    """A constant, and each size that the shapes have, scaled to at most 1."""
    columns = sized_columns(Shapes.of(shapes), family_of(shapes), shapes["dtype"][0])
    moved = next(name for name in ("link_bytes", "memory_bytes", "bytes") if name in columns)
    sizes = np.nan_to_num(np.column_stack([columns[name] for name in ("flops", moved) if name in columns]))
    sizes = sizes[:, np.ptp(sizes, axis=0) > 0]
    return np.column_stack([np.ones(len(sizes)), sizes / sizes.max(axis=0)])


def linear_held_out_us(shapes: pl.DataFrame) -> Array:
    """Each shape's time as the regression on all the others predicts it; NaN where they can't."""
    time_us = shapes["time_us"].to_numpy()
    left, strengths, _ = np.linalg.svd(regressors(shapes), full_matrices=False)
    basis = left[:, strengths > strengths[0] * np.sqrt(np.finfo(float).eps)]  # FLOPs and bytes may be proportional
    leverage = (basis**2).sum(axis=1)
    residuals = time_us - basis @ (time_us @ basis)
    held_out_us: Array = time_us - residuals / np.where(leverage < FULL_LEVERAGE, 1 - leverage, np.nan)
    return held_out_us
