"""Summaries of training runs."""

import logging
from collections.abc import Sequence

import polars as pl

from calib.calibrate.runs import STATISTICS, UNFINISHED, default_grouping, default_metrics, find_column, summarise_runs
from calib.commands.context import Context
from calib.warehouse.errors import CalibError
from calib.warehouse.store.runs import read_runs

log = logging.getLogger("calib")


def runs(
    context: Context,
    by: str | Sequence[str] | None = None,
    metrics: str | Sequence[str] | None = None,
    *,
    seed: int | None = None,
) -> pl.DataFrame:
    """The quartiles of each metric in each group of runs, and a 95% bootstrap interval of its median."""
    runs = context.read(read_runs)
    if runs.is_empty():
        log.info("There are no runs in %s. Ingest a run table first.", context.path)
        return pl.DataFrame(schema=STATISTICS)
    groups = default_grouping(runs) if by is None else _names(by, runs)
    measured = _names(metrics or (), runs) or default_metrics(runs)
    if not measured:
        raise CalibError("The runs have no column of numbers. Ingest their table with --map THEIRS=tokens_per_s.")
    summary = summarise_runs(runs, groups, measured, seed=context.settings.seed if seed is None else seed)
    if "status" not in (find_column(runs, name) for name in groups):
        _warn_of_unfinished(runs, summary["metric"].unique().to_list())
    return summary


def _names(given: str | Sequence[str], runs: pl.DataFrame) -> list[str]:
    texts = [given] if isinstance(given, str) else given
    names = [name for text in texts for name in ([text] if text in runs.columns else text.split(","))]
    return [name.strip() for name in names if name.strip()]


def _warn_of_unfinished(runs: pl.DataFrame, metrics: list[str]) -> None:
    counted = pl.any_horizontal(pl.lit(runs[name]).is_not_null() for name in metrics)
    if unfinished := len(runs.filter(counted, UNFINISHED)):
        log.warning(
            "%d of the runs counted failed or are still running. Add `status` to --by to see them apart.", unfinished
        )
