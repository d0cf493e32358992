"""Forecasts as tables for people."""

from collections.abc import Iterable

import polars as pl

from calib.cli.messages import say
from calib.cli.options import Format
from calib.cli.output import DEFAULT_ROWS, cell, emit, print_note
from calib.forecast.step.schedule import BOTTLENECKS

FRONT_ROWS = 10
LONGEST_IN_A_CELL = 80  # a longer basis becomes a footnote
SUFFIXES = {1e9: "G", 1e6: "M", 1e3: "k"}
DIGITS = 3

col = pl.col


def _short(value: float) -> str:
    """An estimate to three digits, as `2.66M`."""
    rounded = float(f"{value:.{DIGITS}g}")
    return next((f"{rounded / unit:g}{suffix}" for unit, suffix in SUFFIXES.items() if rounded >= unit), cell(rounded))


def _ranged(value: str, low: str, high: str) -> pl.Expr:
    """A figure with its interval. Figures range from milliseconds to yottaFLOPs, so they keep digits, not decimals."""

    def describe(row: dict[str, float]) -> str:
        if row[low] is None:
            return cell(row[value])
        return f"{_short(row[value])} [{_short(row[low])}, {_short(row[high])}]"

    return pl.struct(value, low, high).map_elements(describe, return_dtype=pl.String).alias(value)


def _marks(bases: Iterable[str]) -> dict[str, str]:
    return {basis: f"[{number}]" for number, basis in enumerate(dict.fromkeys(bases), 1)}


def _print_footnotes(marks: dict[str, str], format: Format) -> None:
    for basis, mark in marks.items() if format is Format.TABLE else ():
        print_note(f"{mark} {basis}")


def show_figures(rows: pl.DataFrame, format: Format) -> None:
    """A scenario's figures. Their names carry their units."""
    marks = _marks(basis for basis in rows["basis"] if len(basis) > LONGEST_IN_A_CELL)
    name = pl.concat_str("island", "figure", separator=": ", ignore_nulls=True).alias("figure")
    value = _ranged("value", "low", "high").alias("value [90%]")
    emit(rows, format, view=lambda figures: figures.select(name, value, "evidence", col("basis").replace(marks)))
    _print_footnotes(marks, format)


def show_runs(rows: pl.DataFrame, format: Format, *, everything: bool) -> None:
    """Forecasts of a run table."""
    limit = None if everything else DEFAULT_ROWS
    marks = _marks(rows["basis"][:limit])
    columns = (
        pl.coalesce("run_id", (pl.int_range(pl.len()) + 1).cast(pl.String)).alias("run"),
        col("gpu", "n_gpus"),
        _ranged("predicted_step_time_s", "low_s", "high_s").alias("step, s [90%]"),
        col("bottleneck"),
        col("basis").replace(marks),
    )
    emit(rows, format, view=lambda runs: runs.select(columns), limit=limit)
    _print_footnotes(marks, format)


def show_sweep(rows: pl.DataFrame, format: Format) -> None:
    """The step at each batch size, with its critical path in percent."""
    columns = (
        col("global_batch").alias("batch"),
        col("micro_batch").alias("micro"),
        col("step_time_s").alias("step, s"),
        col("tokens_per_s").alias("tokens/s"),
        col("mfu").round(DIGITS),
        *((100 * col(f"{kind}_s") / col("step_time_s")).round(1).alias(f"{kind[:4]} %") for kind in BOTTLENECKS),
        col("bottleneck", "fits"),
    )
    emit(rows, format, view=lambda sweep: sweep.select(columns))
    changes = rows.filter(col("bottleneck") == "compute", col("bottleneck").shift() != "compute")
    if not changes.is_empty():
        say(f"Compute sets the pace from a batch of {changes['global_batch'][-1]:,} sequences.")


def show_front(rows: pl.DataFrame, format: Format, *, everything: bool) -> None:
    """The front from its fastest plan, at least as far as the chosen one. The marked plans are spelt out below."""
    limit = None if everything else max(FRONT_ROWS, int(rows["choice"].is_not_null().arg_true()[-1]) + 1)
    marks = _marks(rows["plan"] if everything else rows.filter(col("choice").is_not_null())["plan"])
    pools = {index: name.removesuffix("_nodes") for index, name in enumerate(rows.columns) if name.endswith("_nodes")}
    columns = (
        col("choice").fill_null(""),
        _ranged("tokens_per_s", "tokens_per_s_low", "tokens_per_s_high").alias("tokens/s [90%]"),
        _ranged("cost_usd", "cost_usd_low", "cost_usd_high").alias("USD [90%]"),
        col("wall_clock_h").alias("hours"),
        col("islands"),
        pl.concat_str(pl.nth(list(pools)), separator=" + ").alias("nodes"),
        col("plan").replace_strict(marks, default=""),
    )
    emit(rows, format, view=lambda front: front.select(columns), limit=limit)
    _print_footnotes({" + ".join(pools.values()): "nodes:", **marks}, format)
