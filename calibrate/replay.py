"""A trace's calls, costed with another device's models."""

from collections.abc import Callable

import polars as pl

from calib.warehouse.columns import SHAPE_KEY, TEXT
from calib.warehouse.operations import COLLECTIVES
from calib.warehouse.traits import TRAITS

Predictor = Callable[[pl.DataFrame], pl.DataFrame]

TIMES = ("predicted_us", "low_us", "high_us")
NO_SHAPE = "the trace gives no shape for it"

_SHAPE = ("op", "dtype", "timing", *SHAPE_KEY, *TRAITS)
_TRACE = ("source_id", "path", "rank", "device", "target_device")


def cost_calls(calls: pl.DataFrame, predict: Predictor, target: dict[str, str | None]) -> pl.DataFrame:
    """Each group of equal calls with its total time on the `target`: a device, cluster and framework."""
    shapes = calls.filter(pl.col("sized_us").is_not_null()).select(_SHAPE).unique()
    asked = shapes.with_columns(pl.lit(value, TEXT).alias(label) for label, value in target.items())
    answers = shapes.hstack(predict(asked).select(*TIMES, "extrapolated", "basis"))
    return calls.join(answers, on=_SHAPE, how="left", nulls_equal=True).with_columns(
        pl.col(TIMES) * pl.col("calls"), pl.col("basis").fill_null(NO_SHAPE), target_device=pl.lit(target["device"])
    )


def total_by(costed: pl.DataFrame, *columns: str) -> pl.DataFrame:
    """Totals per trace, or per trace and further columns.

    The ends of the calls' intervals are added. That takes their errors to go the same way, as one model's mostly do.
    The speed-up leaves collectives out: their traced times hold waits for other ranks, and their predictions don't.
    """
    time_us, predicted_us = pl.col("time_us"), pl.col("predicted_us")
    covered_us = time_us.filter(predicted_us.is_not_null()).sum()
    comparable = predicted_us.is_not_null() & ~pl.col("op").is_in(list(COLLECTIVES))
    speedup = time_us.filter(comparable).sum() / predicted_us.filter(comparable).sum()

    def if_covered(figure: pl.Expr) -> pl.Expr:
        return pl.when(predicted_us.count() > 0).then(figure)

    totals = costed.group_by(*_TRACE, *columns).agg(
        pl.col("calls").sum(),
        time_us.sum(),
        covered_us.alias("covered_us"),
        (100 * covered_us / time_us.sum()).fill_nan(None).alias("covered_pct"),
        *(if_covered(pl.col(name).sum()).alias(name) for name in TIMES),
        speedup.fill_nan(None).alias("speedup"),
        if_covered(100 * predicted_us.filter("extrapolated").sum() / predicted_us.sum()).alias("extrapolated_pct"),
    )
    return totals.sort("source_id", "time_us", *columns, descending=[False, True, *(False for _ in columns)])
