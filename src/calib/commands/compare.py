"""Speed-ups across generations and clusters."""

import polars as pl

from calib.calibrate.generations import compare as speedups
from calib.commands.context import Context
from calib.commands.history import History
from calib.warehouse.dtypes import DTYPES, canonical_dtype
from calib.warehouse.errors import CalibError
from calib.warehouse.operations import FAMILIES, canonical_op


def compare(
    context: Context,
    *,
    op: str | None = None,
    device: str | None = None,
    dtype: str | None = None,
    baseline: str | None = None,
    seed: int | None = None,
) -> pl.DataFrame:
    """The speed-up on shared shapes between devices, and between clusters of one device, by operation and size."""
    shapes = measured_shapes(History(context.database, context.settings))
    device, baseline = (name and _measured_device(context, name, shapes) for name in (device, baseline))
    if op:
        shapes = shapes.filter(pl.col("op") == _known_op(op))
    if dtype:
        shapes = shapes.filter(pl.col("dtype") == _known_dtype(dtype, shapes))
    rows = speedups(shapes, context.catalogue, baseline=baseline, seed=context.settings.seed if seed is None else seed)
    return rows.filter((pl.col("device") == device) | (pl.col("baseline_device") == device)) if device else rows


def measured_shapes(history: History) -> pl.DataFrame:
    """Each series' shapes that were measured since its last change."""
    return history.shapes.filter(~pl.col("rescaled"))


def _measured_device(context: Context, spelling: str, shapes: pl.DataFrame) -> str:
    device = context.catalogue.resolve(spelling).id
    measured = shapes["device"].unique().sort().to_list()
    if device not in measured:
        raise CalibError(f"No operation was measured on {spelling!r}. Devices: {', '.join(measured) or 'none'}.")
    return device


def _known_op(spelling: str) -> str:
    op = canonical_op(spelling)
    if op is None:
        raise CalibError(f"{spelling!r} is not an operation. Operations: {', '.join(FAMILIES)}.")
    return op


def _known_dtype(spelling: str, shapes: pl.DataFrame) -> str:
    dtype, measured = canonical_dtype(spelling), shapes["dtype"].drop_nulls().unique().sort().to_list()
    if dtype not in (*measured, *DTYPES):
        raise CalibError(f"{spelling!r} is not a dtype. Measured dtypes: {', '.join(measured) or 'none'}.")
    return dtype
