"""Tables for the warehouse, and for the commands that take one."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import polars as pl

from calib.ingest.content import Content
from calib.ingest.reading import Reading, ReadOptions
from calib.ingest.tables import aiconfigurator, operations, runs, vidur
from calib.ingest.tables.fields import words
from calib.ingest.tables.layouts import STEP_HEADERS, layout_of, refuse_series, series_error
from calib.ingest.tables.opening import open_sheet
from calib.ingest.tables.scores import scores_of
from calib.ingest.tables.sheet import Sheet
from calib.ingest.tables.table import Table, renamed
from calib.warehouse.errors import InputError

SHORTEST_SERIES = 3

log = logging.getLogger("calib")


def read(content: Content, options: ReadOptions, scratch: Path) -> Reading:
    """An operation table or a run table, in any layout that calib knows."""
    sheet = open_sheet(content, options, partial(layout_of, options=options))
    match layout_of(sheet.headers, options):
        case "operations":
            return operations.read_operations(Table(sheet, operations.VOCABULARY, options))
        case "aiconfigurator":
            return aiconfigurator.read_aiconfigurator(Table(sheet, aiconfigurator.VOCABULARY, options), content.path)
        case "vidur":
            return vidur.read_vidur(Table(sheet, vidur.VOCABULARY, options), content.path)
        case "runs":
            return runs.read_run_table(_run_table(sheet, options))


def read_shapes(path: Path, options: ReadOptions) -> pl.DataFrame:
    """An operation table, times optional: its rows and columns in order, then the shape columns that it lacks."""
    with _opened(path, options) as sheet:
        table = Table(sheet, operations.VOCABULARY, options)
        shapes = operations.shapes_of(table)
        return table.in_order(shapes.with_columns(pl.col("device").fill_null(pl.lit(options.device, pl.String))))


def read_runs(path: Path, options: ReadOptions) -> pl.DataFrame:
    """A run table, with or without results: its rows and columns in order, then the run columns that it lacks."""
    with _opened(path, options) as sheet:
        table = _run_table(sheet, options)
        rows = runs.runs_of(table)
        return table.in_order(rows.with_columns(pl.col("gpu").fill_null(pl.lit(options.device, pl.String))))


def read_scores(path: Path, options: ReadOptions) -> pl.DataFrame:
    """A table with `time_us` and `predicted_us`, or `step_time_s` and `predicted_step_time_s`, among any others."""
    with _opened(path, options) as sheet:
        table, rows = scores_of(sheet, options)
        return table.in_order(rows)


@contextmanager
def _opened(path: Path, options: ReadOptions) -> Iterator[Sheet]:
    """A file's sheet, with the file named in every error and warning about it."""
    try:
        sheet = open_sheet(Content(Path(path)), options, refuse_series)
        yield sheet
    except OSError as error:
        raise InputError(f"{path}: can't read it: {error.strerror or error}.") from None
    except InputError as error:
        raise type(error)(f"{path}: {error}") from None
    for warning in sheet.warnings:
        log.warning("%s: %s", path, warning)


def _run_table(sheet: Sheet, options: ReadOptions) -> Table:
    table = Table(sheet, runs.run_vocabulary([renamed(header, options.renames) for header in sheet.headers]), options)
    if _follows_steps(table):
        raise series_error("a training log")
    return table


def _follows_steps(table: Table) -> bool:
    """Whether the rows are the steps of runs. A tracker lists each run's last step, so look at the ids too."""
    counters = [column.cells for column in table.columns if words(column.name) in STEP_HEADERS]
    if not counters or len(table) < SHORTEST_SERIES:
        return False
    ids = table.values("run_id") if "run_id" in table else None
    steps = pl.DataFrame({"step": counters[0].cast(pl.Float64, strict=False)}).with_columns(run=ids)
    rises = (pl.col("step").diff().over("run") > 0).fill_null(False)
    count = int(steps.select(rises.sum()).item())
    return count == len(table) - steps["run"].n_unique() and count > len(table) / 2
