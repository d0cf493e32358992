"""Sheets about generations of hardware."""

import polars as pl

from calib.dashboards.contents import Contents
from calib.warehouse.columns import SERIES

_OPERATION = pl.concat_str("op", "dtype", separator=" ", ignore_nulls=True).alias("operation")
_UNUSUAL_TIMING = pl.when(pl.col("timing") != "benchmark", pl.col("timing").n_unique().over("op", "dtype") > 1).then(
    "timing"
)


def _place(prefix: str = "") -> pl.Expr:
    return pl.concat_str(f"{prefix}device", f"{prefix}cluster", separator=" at ", ignore_nulls=True)


def _labelled(name: pl.Expr, *remarks: pl.Expr) -> pl.Expr:
    return pl.concat_str(name, *remarks, separator=" · ", ignore_nulls=True).alias("row")


def by_generation(contents: Contents, rows: pl.DataFrame, *columns: str) -> pl.DataFrame:
    """The rows in the order of the devices in some columns, the oldest first."""
    order = contents["devices"]["device"].to_list()
    keys = [pl.col(name).replace_strict(order, range(len(order)), default=len(order)) for name in columns]
    return rows.sort(keys, maintain_order=True) if len(rows) else rows


def speedups(contents: Contents) -> pl.DataFrame:
    """The comparisons, generations in order."""
    differ = pl.col("caveat").is_not_null()
    pair = pl.format("{} → {}", _place("baseline_"), _place())
    both = pl.format("{} → {} *", *(pl.col(name).fill_null("unnamed") for name in ("baseline_framework", "framework")))
    rows = contents["speedups"].with_columns(
        _OPERATION,
        _labelled(pair, _UNUSUAL_TIMING, pl.when(differ).then(pl.lit("*")).otherwise("framework")).str.replace(
            r" · \*$", " *"
        ),
        software=pl.when(differ).then(both).otherwise("framework"),
        parity=1.0,
    )
    return by_generation(contents, rows, "baseline_device", "device")


def peaks(contents: Contents) -> pl.DataFrame:
    """Each series' leading rate as a share of its datasheet's peak, generations in order."""
    rates = contents["parameters"].drop_nulls("share_of_peak").unique(SERIES, keep="first", maintain_order=True)
    which = pl.when(pl.col("parameter").n_unique().over("op", "dtype") > 1).then(pl.col("unit"))
    label = _labelled(_place(), pl.col("framework"), _UNUSUAL_TIMING, which)
    figure = pl.format("  {}%", pl.col("share_of_peak").round().cast(pl.Int64))
    return by_generation(contents, rates.with_columns(_OPERATION, label, zero=0.0, figure=figure), "device")


def transfers(contents: Contents) -> pl.DataFrame:
    """How well each generation's model predicts the next."""
    label = _labelled(pl.format("{} → {}", "baseline_device", "device"), pl.col("framework"), _UNUSUAL_TIMING)
    rows = contents["transfers"].with_columns(_OPERATION, label, mape_from="mape_low")
    return by_generation(contents, rows, "baseline_device", "device")
