"""The report's columns, and the order of its rows. Showing a report needs nothing heavier than this."""

import polars as pl

from calib.warehouse.columns import REAL, SERIES, TEXT, WHOLE, Schema
from calib.warehouse.operations import FAMILIES, describe_shape
from calib.warehouse.traits import KERNEL_TIMED_BENCHMARKS, OPAQUE_OPS, TRACED_TIMINGS

FIGURES = (
    "mape", "mape_low", "mape_high", "median_error", "median_error_low", "median_error_high",
    "bias", "weighted_error", "p90_error", "linear_mape", "noise",
)  # fmt: skip
REPORT_COLUMNS: Schema = {
    **dict.fromkeys(SERIES, TEXT),
    **dict.fromkeys(("shapes", "calls"), WHOLE),
    **dict.fromkeys(FIGURES, REAL),
    "held_out_shapes": WHOLE,
    "measured_time_s": REAL,
    **dict.fromkeys(("version", "note"), TEXT),
    "repeat_error": REAL,
}
WORST_SHAPES = 5  # of each series
LEAST_GATED_SHAPES = 5
IS_TRACED = pl.all_horizontal(
    pl.col("timing").is_in(TRACED_TIMINGS),
    pl.col("op").is_in(list(FAMILIES)),
    ~pl.col("framework").fill_null("").is_in(KERNEL_TIMED_BENCHMARKS),
).fill_null(False)


def gated_series(report: pl.DataFrame) -> pl.DataFrame:
    """The rows that `--max-mape` judges. The error of a traced series of a few shapes is too unsure to fail a job."""
    return report.filter(~IS_TRACED | (pl.col("shapes") >= LEAST_GATED_SHAPES))


def by_time(report: pl.DataFrame) -> pl.DataFrame:
    """Whole runs, then traced series, then benchmarks, each by the time that they take.

    `time_share_pct` is a share of the traced series' time, or of the benchmarks': a sweep's seconds are no job's.
    """
    is_run, time_s = ~pl.col("op").is_in(list(FAMILIES)), pl.col("measured_time_s")
    kind = pl.when(is_run).then(0).when(IS_TRACED).then(1).otherwise(2)
    share = pl.when(~is_run).then(100 * time_s / time_s.sum().over(kind)).fill_nan(None)
    ordered = report.sort(kind, -time_s.fill_null(0), *SERIES)
    return ordered.with_columns(time_share_pct=share, opaque=pl.col("op").is_in(OPAQUE_OPS))


def worst_shapes(held_out: pl.DataFrame) -> pl.DataFrame:
    """Each series' largest held-out errors, signed and in percent, the worst of all first."""
    error = 100 * (pl.col("predicted_us") / pl.col("time_us") - 1)
    ranked = held_out.with_columns(describe_shape(), error=error).sort(-pl.col("error").abs(), maintain_order=True)
    worst = ranked.filter(pl.int_range(pl.len()).over(SERIES) < WORST_SHAPES)
    return worst.select(*SERIES, "shape", "calls", "time_us", "predicted_us", "error", "path")
