"""What each series is fitted to."""

import polars as pl

from calib.calibrate.drift.state import training_frame
from calib.commands.context import Context
from calib.commands.history import History
from calib.warehouse.columns import SERIES, SHAPE_KEY
from calib.warehouse.store.observations import source_paths


def current_shapes(context: Context) -> pl.DataFrame:
    """`training_shapes` in no order, and with a `source_id` in place of the path, which is quicker."""
    return training_frame(History(context.database, context.settings).states())


def training_shapes(context: Context) -> pl.DataFrame:
    """One row per series and shape, as things stand since the series' last change.

    The columns are SERIES, SHAPE_KEY, `time_us`, `calls`, the `log_sd` between repeats, `version`, a source's `path`,
    and `rescaled`: the shape was last measured before the change, and its time has been moved by as much as the rest.
    """
    shapes, paths = current_shapes(context), context.read(source_paths)
    return shapes.join(paths, on="source_id", how="left").drop("source_id").sort(*SERIES, *SHAPE_KEY)
