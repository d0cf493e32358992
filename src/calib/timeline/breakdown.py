"""Where traced steps' time goes: to which operators, at what rates, and in waiting for which rank."""

from collections.abc import Callable

import polars as pl

from calib.warehouse.columns import REAL, SHAPE_KEY

Predictor = Callable[[pl.DataFrame], pl.DataFrame]

_REQUEST = ("op", "dtype", "device", "cluster", "framework", *SHAPE_KEY)
_time_us = pl.col("time_us")


def with_predictions(calls: pl.DataFrame, predict: Predictor) -> pl.DataFrame:
    """Add `predicted_us`: the time of all of a row's `calls`, if a model covers its shape."""
    shapes = calls.filter(pl.col("sized_us").is_not_null()).select(_REQUEST).unique()
    if shapes.is_empty():
        return calls
    shapes = shapes.with_columns(predict(shapes)["predicted_us"])
    joined = calls.join(shapes, on=_REQUEST, how="left", nulls_equal=True)
    return joined.with_columns(pl.col("predicted_us") * pl.col("calls"))


def rank_operators(calls: pl.DataFrame) -> pl.DataFrame:
    """One row per source and name, the costliest first. Rates are over the time whose work is known."""
    if "predicted_us" not in calls.columns:
        calls = calls.with_columns(predicted_us=pl.lit(None, REAL))
    op, sized_us, predicted = pl.col("op").drop_nulls(), pl.col("sized_us").sum(), pl.col("predicted_us")

    def rate(amount: str, per_us: float) -> pl.Expr:
        return pl.when(pl.col(amount).sum() > 0, sized_us > 0).then(pl.col(amount).sum() / sized_us / per_us)

    has_prediction = (predicted.count() > 0) & (_time_us.sum() > 0)
    named = calls.group_by("source_id", "path", "rank", "device", "name").agg(
        op=pl.when(op.n_unique() == 1).then(op.first()),
        calls=pl.col("calls").sum(),
        time_us=_time_us.sum(),
        tflop_per_s=rate("flops", 1e6),
        gb_per_s=rate("memory_bytes", 1e3),
        predicted_us=pl.when(has_prediction).then(predicted.sum()),
        predicted_pct=pl.when(has_prediction).then(
            100 * _time_us.filter(predicted.is_not_null()).sum() / _time_us.sum()
        ),
    )
    share = (100 * _time_us / _time_us.sum().over("source_id")).fill_nan(None).alias("share_pct")
    named = named.insert_column(named.get_column_index("time_us") + 1, share)
    return named.sort("source_id", "time_us", "name", descending=(False, True, False))


def stragglers(waits: pl.DataFrame) -> pl.DataFrame:
    """Per job: its `straggler`, the time that the others waited for it, and that time's share of all waiting."""
    caused_us = pl.col("caused_us")
    totals = waits.filter(pl.col("waiting_us") > 0).group_by("job", straggler="waited_for")
    return (
        totals.agg(caused_us=pl.col("waiting_us").sum())
        .with_columns(caused_pct=100 * caused_us / caused_us.sum().over("job"))
        .sort(-caused_us, "straggler")
        .unique("job", keep="first", maintain_order=True)
    )
