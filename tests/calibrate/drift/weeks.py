"""Synthetic weekly measurements whose truth is known, and drift detection on them that needs no warehouse."""

from datetime import date, datetime, timedelta
from itertools import groupby

import numpy as np
import polars as pl

from calib.calibrate.drift.detector import DriftDetector
from calib.calibrate.drift.periods import split_periods
from calib.calibrate.drift.state import training_frame
from calib.warehouse.columns import MOMENT, REAL, SERIES, SHAPE_COLUMNS, TEXT, WHOLE, conform
from calib.warehouse.devices import built_in_catalogue

FIRST_MONDAY = date(2026, 1, 5)  # of 2026-W02
OBSERVED = {**dict.fromkeys((*SERIES, "version", "operator", "hosts", "driver"), TEXT), **SHAPE_COLUMNS, "log_sd": REAL}


def monday(week):
    return FIRST_MONDAY + timedelta(weeks=week)


def gemms(count, seed=0):
    """Distinct shapes, timed by a roofline with ripples that no physical term explains."""
    grid = np.random.default_rng(seed).permutation(400 * 8 * 8)[:count]
    m, n, k = 16 * (1 + grid // 64), 512 * (1 + grid // 8 % 8), 512 * (1 + grid % 8)
    time_us = (4 + m * n * k / 3e8 + (m + n) * k / 1.2e6) * np.exp(0.05 * np.sin(np.log(m) * 3 + n))
    shapes = pl.DataFrame({"m": m, "n": n, "k": k, "time_us": time_us})
    return shapes.with_columns(op=pl.lit("gemm"), dtype=pl.lit("bf16"), device=pl.lit("h100_sxm"), batch=1)


def all_reduces(nodes=2):
    size = 2 ** np.arange(10, 34)
    shapes = pl.DataFrame({"bytes": size, "time_us": 20 + size / 1e5})
    labels = {"op": pl.lit("all_reduce"), "dtype": pl.lit("fp32"), "device": pl.lit("h100_sxm")}
    return shapes.with_columns(**labels, ranks=8 * nodes, nodes=nodes)


def measured(shapes, week, rng, factor=1.0, *, calls=None, call_sd=0.03, week_sd=0.01, **labels):
    """The shapes in one week. With `calls`, each row stands for the median of that many."""
    noise = rng.normal(0, week_sd) + rng.normal(0, call_sd * (1.25 / np.sqrt(calls) if calls else 1), len(shapes))
    repeats = {"calls": calls, "log_sd": call_sd} if calls else {}
    labels = {"cluster": "lab", "measured_at": monday(week), **repeats, **labels}
    return shapes.with_columns(
        pl.col("time_us") * pl.Series(factor * np.exp(noise)), **{name: pl.lit(its) for name, its in labels.items()}
    )


def history(shapes, factors, seed=0, **options):
    rng = np.random.default_rng(seed)
    return [measured(shapes, week, rng, factor, **options) for week, factor in enumerate(factors)]


def upgraded(shapes, factor, **options):
    """Two weeks, the second with a new version."""
    weeks = history(shapes, [1, factor], **options)
    return [week.with_columns(version=pl.lit(version)) for week, version in zip(weeks, "12", strict=True)]


def observed(tables):
    """Tables as the warehouse would give them, each as a source of its own."""
    sources = [
        table.with_columns(source_id=index, source_order=index, path=pl.lit(f"logs/{index}.log"))
        for index, table in enumerate(tables)
    ]
    rows = conform(pl.concat(sources, how="diagonal_relaxed"), OBSERVED | {"calls": WHOLE, "loaded_at": MOMENT})
    return conform(rows, {"undated": pl.Boolean()}).with_columns(
        pl.col("calls").fill_null(1),
        pl.col("undated").fill_null(False),
        pl.col("timing").fill_null("benchmark"),
        pl.col("loaded_at").fill_null(datetime(2026, 12, 1)),
        week=pl.col("measured_at"),
        old_reader=False,
    )


class Judged:
    """`rows` has each compared period in order, and `training` what would be fitted afterwards."""

    def __init__(self, tables, margin=0.05, accepted=()):
        self.detector = DriftDetector(margin=margin, catalogue=built_in_catalogue(), accepted=frozenset(accepted))
        weeks = groupby(split_periods(observed(tables)), lambda period: period.week)
        self.outcomes = [outcome for _, parts in weeks for outcome in self.detector.week(parts)]
        self.rows = [outcome.row for outcome in self.outcomes if "before" in outcome.row]
        self.verdicts = [row["verdict"] for row in self.rows]
        self.alarms = [row for row in self.rows if row["verdict"] in ("drift", "local", "suspect")]

    @property
    def training(self):
        return training_frame(self.detector.states.values())


def saved(folder, tables, name="week"):
    """Each table as a CSV file."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{name}{index}.csv" for index in range(len(tables))]
    for path, table in zip(paths, tables, strict=True):
        table.write_csv(path)
    return paths
