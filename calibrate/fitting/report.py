"""The report's columns, and the order of its rows. Showing a report needs nothing heavier than this."""

import polars as pl

from calib.warehouse.columns import REAL, SERIES, TEXT, WHOLE, Schema
from calib.warehouse.operations import FAMILIES, describe_shape, in_family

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
}
WORST_SHAPES = 5  # of each series
LEAST_GATED_SHAPES = 5


def gated_series(report: pl.DataFrame) -> pl.DataFrame:
    """The rows that `--max-mape` judges. The error of a traced series of a few shapes is too unsure to fail a job."""
    traced = pl.col("timing").is_in(["kernel", "host", "upper_bound"]) & pl.col("op").is_in(list(FAMILIES))
    return report.filter(~(traced & (pl.col("shapes") < LEAST_GATED_SHAPES)).fill_null(False))


def by_importance(report: pl.DataFrame) -> pl.DataFrame:
    """Whole runs, then traced series by their time and benchmarks by their shapes, in turns.

    Each operation and device has a turn before any has a second. In a turn, GEMM, attention and collectives lead.
    Mere upper bounds come last.
    """
    benchmarked = pl.col("timing") == "benchmark"
    weight = pl.when(benchmarked).then("shapes").otherwise("measured_time_s").fill_null(0)
    ranked = report.sort(SERIES).with_columns(rank=weight.rank("ordinal", descending=True).over(benchmarked))
    turn = pl.col("rank").rank("ordinal").over("op", "device")
    minor = in_family("memory") | in_family("convolution")
    order = (pl.col("timing") == "upper_bound", pl.col("op") != "training_step", turn, minor, "rank")
    return ranked.sort(order, maintain_order=True).drop("rank")


def worst_shapes(held_out: pl.DataFrame) -> pl.DataFrame:
    """Each series' largest held-out errors, signed and in percent, the worst of all first."""
    error = 100 * (pl.col("predicted_us") / pl.col("time_us") - 1)
    ranked = held_out.with_columns(describe_shape(), error=error).sort(-pl.col("error").abs(), maintain_order=True)
    worst = ranked.filter(pl.int_range(pl.len()).over(SERIES) < WORST_SHAPES)
    return worst.select(*SERIES, "shape", "calls", "time_us", "predicted_us", "error", "path")
