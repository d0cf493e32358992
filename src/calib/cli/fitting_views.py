"""How reports, parameters, predictions and scores look in a terminal of 100 columns."""

import polars as pl

from calib.cli.messages import say
from calib.cli.options import Format
from calib.cli.output import DEFAULT_ROWS, cell, emit, print_note, with_interval
from calib.warehouse.columns import SERIES, SHAPE_COLUMNS, SHAPE_KEY

LEGEND = {
    "mape": "Errors are in percent, on held-out shapes, with 95% intervals.",
    "linear_mape": "linear: the MAPE of a plain regression on FLOPs and bytes.",
    "noise": "noise: the percentage by which repeats of one shape differ.",
}
LONGEST_NAME = 18
WHOLE_PERCENTS_FROM = 20  # an interval that reaches this far has no use for decimals


def _error(name: str, heading: str) -> pl.Expr:
    columns = (name, f"{name}_low", f"{name}_high")
    coarse = pl.col(columns[-1]) >= WHOLE_PERCENTS_FROM
    return pl.when(coarse).then(with_interval(*columns, 0)).otherwise(with_interval(*columns)).alias(heading)


MAPE, MEDIAN = _error("mape", "MAPE %"), _error("median_error", "median %")


def _shortened(text: pl.Expr) -> pl.Expr:
    """Long names tend to differ at their ends."""
    half = LONGEST_NAME // 2
    cut = pl.format("{}…{}", text.str.head(half), text.str.tail(LONGEST_NAME - half - 1))
    return pl.when(text.str.len_chars() > LONGEST_NAME).then(cut).otherwise(text)


def _operation() -> pl.Expr:
    return pl.concat_str(
        pl.col("op").str.replace("_backward$", "_bwd"), "dtype", separator=" ", ignore_nulls=True
    ).alias("operation")


def _place() -> pl.Expr:
    """The device, and whatever else tells its series apart."""
    ambiguous = (pl.col("timing").n_unique().over(SERIES[:-1]) > 1) & (pl.col("timing") != "benchmark")
    timing = pl.when(ambiguous | pl.col("timing").is_in(["host", "upper_bound"])).then("timing")
    names = (_shortened(pl.col(name)) for name in ("device", "cluster", "framework"))
    return pl.concat_str(*names, timing, separator=" ", ignore_nulls=True).alias("device")


def _rounded(name: str, heading: str) -> pl.Expr:
    return pl.col(name).map_elements(lambda value: f"{value:,.{int(abs(value) < 100)}f}", pl.String).alias(heading)


def _without_empty_columns(shown: pl.DataFrame, rows: int | None = None) -> pl.DataFrame:
    return shown.select(column.name for column in shown[:rows] if column.null_count() < len(column))


def report_view(report: pl.DataFrame, rows: int | None) -> pl.DataFrame:
    """The first `rows` series, by name. One with too few shapes has only its noise to show."""
    shown = report.select(
        _operation(),
        _place(),
        "shapes",
        MAPE.fill_null("too few shapes"),
        MEDIAN,
        _rounded("linear_mape", "linear"),
        _rounded("noise", "noise"),
    )
    chosen = shown[:rows].sort("operation", "device", maintain_order=True)
    return _without_empty_columns(chosen.vstack(shown[len(chosen) :]), rows)


def report_legend(shown: pl.DataFrame) -> list[str]:
    """What the columns that are shown mean."""
    return [line for name, line in LEGEND.items() if shown[name].is_not_null().any()]


def worst_view(worst: pl.DataFrame) -> pl.DataFrame:
    """The shapes, without their files."""
    return worst.select(_operation(), _place(), "shape", "time_us", "predicted_us", _rounded("error", "error %"))


def generations_view(errors: pl.DataFrame) -> pl.DataFrame:
    """One pair of devices a row."""
    return errors.select(
        _operation(), "framework", "from_device", "to_device", "shapes", MAPE, _rounded("bias", "bias %")
    )


def parameters_view(parameters: pl.DataFrame) -> pl.DataFrame:
    """One series a row. Collectives across nodes have a row of their own."""
    figure = pl.col("value").round_sig_figs(3).map_elements(cell, pl.String) + pl.format(
        " ({}%)", pl.col("share_of_peak").round().cast(pl.Int64, strict=False)
    ).fill_null("")
    across = pl.when(pl.col("parameter").str.starts_with("network_")).then(pl.lit(", network")).otherwise(pl.lit(""))
    headings = {"us": "overhead us", "TFLOP/s": "TFLOP/s (of peak)", "GB/s": "GB/s (of peak)"}
    return (
        parameters.with_columns(figure=figure, across=across)
        .group_by(*SERIES, "across", maintain_order=True)
        .agg(pl.col("figure").filter(pl.col("unit") == unit).first().alias(name) for unit, name in headings.items())
        .select(_operation() + pl.col("across"), _place(), *headings.values())
    )


def score_view(scores: pl.DataFrame) -> pl.DataFrame:
    """The groups in one column, however many columns they have."""
    groups = scores.columns[: scores.columns.index("shapes")]
    name = pl.concat_str(*(pl.col(f) for f in groups), separator=" ", ignore_nulls=True) if groups else pl.lit("all")
    percentages = (_rounded("bias", "bias"), _rounded("weighted_error", "weighted"), _rounded("p90_error", "p90"))
    return scores.select(name.alias("group"), "shapes", MAPE, MEDIAN, *percentages)


def show_predictions(predictions: pl.DataFrame, format: Format, *, everything: bool) -> None:
    """A table numbers each basis, and spells it out once below."""
    limit = None if everything else DEFAULT_ROWS
    bases = predictions["basis"][:limit].unique(maintain_order=True).to_list()
    emit(predictions, format, view=lambda rows: _predictions_view(rows, bases), limit=limit)
    if format is Format.TABLE:
        for number, basis in enumerate(bases, 1):
            print_note(f"[{number}] {basis}")
    if uncovered := predictions["predicted_us"].null_count():
        say(f"warning: no prediction for {uncovered:,} of {len(predictions):,} rows; their basis says why.")


def _predictions_view(predictions: pl.DataFrame, bases: list[str]) -> pl.DataFrame:
    present = predictions.columns
    words = (pl.col(name).cast(pl.String) for name in ("op", "dtype", "device") if name in present)
    dimensions = (
        pl.format(f"{name}={{}}", name) if name in SHAPE_COLUMNS else pl.col(name)
        for name in SHAPE_KEY
        if name in present
    )
    numbers = {basis: f"[{number}]" for number, basis in enumerate(bases, 1)}
    return predictions.select(
        pl.concat_str(*words, *dimensions, separator=" ", ignore_nulls=True).alias("shape"),
        "predicted_us",
        "low_us",
        "high_us",
        "extrapolated",
        pl.col("basis").replace_strict(numbers, default=None, return_dtype=pl.String),
    )
