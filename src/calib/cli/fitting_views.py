"""How reports, parameters, predictions and scores look in a terminal of 100 columns."""

import sys

import polars as pl

from calib.calibrate.fitting.report import IS_TRACED
from calib.cli.messages import say
from calib.cli.options import Format
from calib.cli.output import DEFAULT_ROWS, cell, emit, print_note, with_interval
from calib.warehouse.columns import SERIES, SHAPE_COLUMNS, SHAPE_KEY

LEGEND = {
    "weighted": "Errors are in percent, on held-out shapes, with 95% intervals. weighted: each shape by its time.",
    "repeat": "repeat: the weighted error of a measured shape's later calls, as when a job is run again.",
    "linear": "linear: the MAPE of a plain regression on FLOPs and bytes.",
    "noise": "noise: the percentage by which repeats of one shape differ.",
}
OPAQUE_ROWS = 5
LONGEST_NAME = 18
WHOLE_PERCENTS_FROM = 20  # an interval that reaches this far has no use for decimals


def _error(name: str, heading: str) -> pl.Expr:
    columns = (name, f"{name}_low", f"{name}_high")
    coarse = pl.coalesce(columns[-1], name) >= WHOLE_PERCENTS_FROM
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


def print_report(report: pl.DataFrame, *, everything: bool) -> None:
    """Traced calls, opaque operators and the rest are tables of their own, each with its costliest series first."""
    named, opaque = report.with_columns(_operation(), place=_place()), IS_TRACED & pl.col("opaque")
    sections = (
        ("Traced calls", named.filter(IS_TRACED & ~opaque), _traced_view, DEFAULT_ROWS),
        ("Opaque operators, whose shapes don't show their work", named.filter(opaque), _traced_view, OPAQUE_ROWS),
        ("Whole runs and benchmarks", named.filter(~IS_TRACED), _benchmark_view, DEFAULT_ROWS),
    )
    present, headings = [section for section in sections if len(section[1])], set[str]()
    for number, (title, rows, view, most) in enumerate(present):
        limit = None if everything else most
        if len(present) > 1 or view is _traced_view:
            share = (
                f": {rows['time_share_pct'].sum():.0f}% of the traced time that is fitted"
                if view is _traced_view
                else ""
            )
            sys.stdout.write("\n" * bool(number) + f"{title}{share}\n")
        shown = _without_empty_columns(view(rows), limit)
        emit(shown, Format.TABLE, limit=limit)
        headings.update(shown.columns)
    for heading, line in LEGEND.items():
        if heading in headings:
            say(line)


def _traced_view(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.select(
        "operation",
        pl.col("place").alias("device"),
        _rounded("time_share_pct", "time %"),
        "shapes",
        MAPE,
        _rounded("weighted_error", "weighted"),
        _rounded("repeat_error", "repeat"),
    )


def _benchmark_view(rows: pl.DataFrame) -> pl.DataFrame:
    """A series with too few shapes has only its noise to show."""
    return rows.select(
        "operation",
        pl.col("place").alias("device"),
        "shapes",
        MAPE.fill_null("too few shapes"),
        _rounded("median_error", "median"),
        _rounded("weighted_error", "weighted"),
        _rounded("linear_mape", "linear"),
        _rounded("noise", "noise"),
    )


def worst_view(worst: pl.DataFrame) -> pl.DataFrame:
    """The shapes, without their files."""
    return worst.select(_operation(), _place(), "shape", "time_us", "predicted_us", _rounded("error", "error %"))


def generations_view(errors: pl.DataFrame) -> pl.DataFrame:
    """One pair of devices a row."""
    return errors.select(
        _operation(), "framework", "from_device", "to_device", "shapes", MAPE, _rounded("bias", "bias %")
    )


def parameters_view(parameters: pl.DataFrame) -> pl.DataFrame:
    """One series a row. Collectives have one for each scale."""
    figure = pl.col("value").round_sig_figs(3).map_elements(cell, pl.String) + pl.format(
        " ({}%)", pl.col("share_of_peak").round().cast(pl.Int64, strict=False)
    ).fill_null("")
    across = pl.when(pl.col("parameter").str.starts_with("network_")).then(pl.lit(", network")).otherwise(pl.lit(""))
    nodes = pl.when(pl.col("nodes") > 1).then(pl.format(" on {} nodes", "nodes")).otherwise(pl.lit(""))
    headings = {"us": "overhead us", "TFLOP/s": "TFLOP/s (of peak)", "GB/s": "GB/s (of peak)"}
    return _without_empty_columns(
        parameters.with_columns(figure=figure, across=across)
        .sort(*SERIES, "across", "ranks", "nodes")
        .group_by(*SERIES, "across", "ranks", "nodes", maintain_order=True)
        .agg(pl.col("figure").filter(pl.col("unit") == unit).first().alias(name) for unit, name in headings.items())
        .select(_operation() + pl.col("across"), _place(), pl.col("ranks").cast(pl.String) + nodes, *headings.values())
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
