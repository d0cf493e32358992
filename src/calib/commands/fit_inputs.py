"""What each series is fitted to."""

import polars as pl

from calib.calibrate.fitting import inputs
from calib.commands.context import Context
from calib.commands.history import History
from calib.warehouse.plausible import PLAUSIBLE_TIME_US
from calib.warehouse.store.observations import source_paths
from calib.warehouse.store.repeats import distinct_calls


def training_shapes(context: Context, judged: History | None = None) -> pl.DataFrame:
    """One row per series and shape, in order, as things stand since the series' last change.

    The columns are SERIES, SHAPE_KEY, `time_us`, `calls`, the `log_sd` between repeats, `version`, a `source_id` with
    its `path`, and `rescaled`: the shape was last measured before the change, and has been moved as far as the rest.
    A `judged` history spares reading the states again, unless the warehouse has changed since.
    """
    history = History(context.database, context.settings)
    if judged and judged.fingerprints == history.fingerprints:
        history = judged
    return inputs.in_order(history.shapes.join(context.read(source_paths), on="source_id", how="left"))


def fit_inputs(context: Context, judged: History | None = None) -> tuple[pl.DataFrame, pl.DataFrame, list[str]]:
    """The shapes that can be fitted, each job's calls of them, and warnings of what was left out."""
    shapes, warnings = inputs.usable_shapes(training_shapes(context, judged))
    read = context.read(distinct_calls, inputs.sources_with_repeats(shapes), PLAUSIBLE_TIME_US)
    calls = inputs.current_calls(read, shapes)
    return inputs.with_repeats(shapes, calls), inputs.calls_by_job(calls.filter("is_trace")), warnings
