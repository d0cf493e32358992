"""What did the new hardware buy? One operation across the generations."""

from dataclasses import replace

import polars as pl

from calib.dashboards.charts import (
    AS_TEXT,
    AS_WHOLE,
    Chart,
    Layer,
    X,
    Y,
    beside,
    errors_by_row,
    interval,
)
from calib.dashboards.contents import Contents
from calib.dashboards.rows import OPERATION, by_generation
from calib.dashboards.theme import INK
from calib.warehouse.columns import SERIES

_UNUSUAL_TIMING = pl.when(pl.col("timing") != "benchmark", pl.col("timing").n_unique().over("op", "dtype") > 1).then(
    "timing"
)


def _place(prefix: str = "") -> pl.Expr:
    return pl.concat_str(f"{prefix}device", f"{prefix}cluster", separator=" at ", ignore_nulls=True)


def _labelled(name: pl.Expr, *remarks: pl.Expr) -> pl.Expr:
    return pl.concat_str(name, *remarks, separator=" · ", ignore_nulls=True).alias("row")


def speedups(contents: Contents) -> pl.DataFrame:
    """The comparisons, generations in order."""
    differ = pl.col("caveat").is_not_null()
    pair = pl.format("{} → {}", _place("baseline_"), _place())
    both = pl.format("{} → {} *", *(pl.col(name).fill_null("unnamed") for name in ("baseline_framework", "framework")))
    rows = contents["speedups"].with_columns(
        OPERATION,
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
    figure = pl.format("  {}%", pl.col("share_of_peak").round().cast(pl.Int64, strict=False))
    return by_generation(contents, rates.with_columns(OPERATION, label, zero=0.0, figure=figure), "device")


def transfers(contents: Contents) -> pl.DataFrame:
    """How well each generation's model predicts later ones."""
    label = _labelled(pl.format("{} → {}", "baseline_device", "device"), pl.col("framework"), _UNUSUAL_TIMING)
    rows = contents["transfers"].with_columns(OPERATION, label, mape_from="mape_low")
    return by_generation(contents, rows, "baseline_device", "device")


SHEETS = {"speedups": speedups, "peaks": peaks, "transfers": transfers}

_SPEEDUP_HOVER = {
    "": ("row", AS_TEXT),
    "Speed-up": ("speedup", "0.00"),
    "Datasheet": ("datasheet_speedup", "0.00"),
    "Shapes": ("shapes", AS_WHOLE),
}

CHARTS = {
    "speedup": Chart(
        title="Speed-up on shared shapes",
        about="The geometric mean over the shapes that both sides measured.",
        labels=("Speed-up (× the baseline)", ""),
        layers=(
            Layer(
                sheet="speedups",
                element="Segments",
                at=("parity", "row", "speedup", "row"),
                style={"line_width": 13, "line_alpha": 0.25},
            ),
            *interval("speedups", "speedup", _SPEEDUP_HOVER, "measured, with its 95% interval"),
            beside("speedups", "datasheet_speedup", "promised by the datasheets"),
        ),
        units=("×", ""),
        log=(2, 0),
        includes=((1, 2), ()),
        rule=(X, 1),
        categories=Y,
        limit=24,
        one_of=("operation", "size"),
    ),
    "share_of_peak": Chart(
        title="Share of peak",
        about="The TFLOP/s or GB/s that the largest shapes achieve.",
        labels=("Share of the datasheet's peak (%)", ""),
        layers=(
            Layer(
                sheet="peaks",
                element="Segments",
                at=("zero", "row", "share_of_peak", "row"),
                style={"line_width": 13},
                hover={"": ("row", AS_TEXT), "Achieved": ("value", AS_WHOLE), "Unit": ("unit", AS_TEXT)},
            ),
            Layer(
                sheet="peaks",
                element="Labels",
                at=("share_of_peak", "row"),
                colour=INK,
                text="figure",
                style={"text_align": "left"},
            ),
        ),
        units=("%", ""),
        includes=((0, 113), ()),
        categories=Y,
        limit=24,
        one_of=("operation",),
    ),
    "next_generation": replace(
        errors_by_row("transfers", "Predicting later generations", "The older model, given the newer datasheet."),
        log=(0, 0),
        includes=((0, 10), ()),
        one_of=("operation",),
    ),
}
