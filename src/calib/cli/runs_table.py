"""A summary of runs, laid out for a terminal. Each layout comes with a line that says how to read it."""

import math

import polars as pl

from calib.calibrate.runs import STATISTICS
from calib.cli.output import COLUMN_GAP, PIPED_WIDTH, cell

DIGITS = 4
MILLION = 1e6
TITLES = {
    "tokens_per_s": "tokens/s",
    "tokens_per_s_per_gpu": "per GPU",
    "step_time_s": "step s",
    "mfu_pct": "MFU %",
    "validationSeconds": "valid. s",
    "sessionSeconds": "session s",
    "peakGiB": "GiB",
}


def _number(value: float | None) -> str:
    """Four significant digits, with the zeros that keep a column's points in line."""
    if value is None or not 1e-3 <= abs(value) < 1e3:
        return cell(value)
    return f"{value:.{DIGITS - 1 - math.floor(math.log10(abs(value)))}f}"


def _texts(values: pl.Series, unit: float = 1.0) -> list[str]:
    texts = [_number(None if value is None else value / unit) for value in values]
    width = max(map(len, texts))
    return [text.rjust(width) for text in texts]


def _ranges(rows: pl.DataFrame, low: str, high: str, unit: float = 1.0) -> list[str | None]:
    ends = rows.select(pl.when(pl.col("runs") > 1).then(low), high).iter_rows()
    return [None if start is None else f"{_number(start / unit)}–{_number(end / unit)}" for start, end in ends]


def _groups(summary: pl.DataFrame) -> list[pl.Series]:
    return summary.get_columns()[: -len(STATISTICS)]


def metric_per_row(summary: pl.DataFrame) -> tuple[pl.DataFrame, str]:
    """Every figure of the metrics that were asked for."""
    figures = {
        "median": _texts(summary["median"]),
        "q1–q3": _ranges(summary, "q1", "q3"),
        "95% interval": _ranges(summary, "median_low", "median_high"),
    }
    columns = [*_groups(summary), summary["metric"], summary["runs"], *pl.DataFrame(figures)]
    return pl.DataFrame(columns), "The interval is of the median, and needs three runs."


def metrics_side_by_side(summary: pl.DataFrame) -> tuple[pl.DataFrame, str]:
    """A row for each group: the medians of as many metrics as fit, and the first one's quartiles."""
    labels = _groups(summary)
    group = pl.DataFrame(labels).to_struct().rle_id() if labels else pl.repeat(0, len(summary), eager=True)
    figures = summary[:, len(labels) :].with_columns(group=group)
    counts = figures.group_by("group", maintain_order=True).agg(pl.col("runs").max())
    columns = [*(label.filter(group.is_first_distinct()) for label in labels), counts["runs"]]
    first, hidden, scaled = len(columns), [], False
    for metric in figures["metric"].unique(maintain_order=True):
        rows = counts.select("group").join(figures.filter(metric=metric), on="group", how="left", maintain_order="left")
        in_millions = rows["median"].count() > 0 and (rows["median"].abs() >= MILLION).all()
        title = TITLES.get(metric, metric)
        unit, name = (MILLION, f"{title} M") if in_millions else (1.0, title)
        added = [pl.Series(f"{name} " if name in summary.columns else name, _texts(rows["median"], unit))]
        if len(columns) == first:
            added.append(pl.Series("q1–q3", _ranges(rows, "q1", "q3", unit), pl.String))
        elif _width([*columns, *added]) > PIPED_WIDTH:
            hidden.append(metric)
            continue
        columns += added
        scaled |= in_millions
    legend = "Figures are medians" + (", and M is millions." if scaled else ".")
    return pl.DataFrame(columns), legend + (f" No room for {', '.join(hidden)}." if hidden else "")


def _width(columns: list[pl.Series]) -> int:
    widths = [max(len(text) for text in (column.name, *map(cell, column))) for column in columns]
    return sum(widths) + COLUMN_GAP * (len(columns) - 1)
