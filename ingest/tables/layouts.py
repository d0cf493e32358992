"""Telling from its headers what a table holds."""

from collections.abc import Sequence
from itertools import combinations
from typing import Literal

from calib.ingest.reading import ReadOptions
from calib.ingest.tables import aiconfigurator, operations, runs, vidur
from calib.ingest.tables.fields import words
from calib.ingest.tables.table import listed, renamed
from calib.warehouse.columns import LABEL_COLUMNS, SHAPE_COLUMNS
from calib.warehouse.errors import InputError, UnknownFormatError
from calib.warehouse.runs import RESULTS

Layout = Literal["operations", "aiconfigurator", "vidur", "runs"]

VOCABULARIES = (
    operations.VOCABULARY,
    runs.CAMPAIGN_VOCABULARY,
    runs.VOCABULARY,
    aiconfigurator.VOCABULARY,
    vidur.VOCABULARY,
)
ENOUGH_RUN_SETTINGS = 4  # to take a table with no result for a run table
STEP_HEADERS = {"step", "global_step", "trainer_per_global_step", "iteration", "iter"}

_COMMON_WORDS = {"run_id", "status", "model", "gpu", *LABEL_COLUMNS}  # which any table may have
_TRACKERS = (
    # W&B exports `Name`, and whichever other columns were on show.
    *({"name", column} for column in ("runtime", "sweep", "end_time")),
    *({"name", *columns} for columns in combinations(("state", "created", "notes", "user", "tags"), 3)),
    {"name", "state", "created"},
    {"start_time", "run_id", "status"},
)
_SERIES = {
    "a TensorBoard series": {"wall_time", "step", "value"},
    "an MLflow metric's history": {"key", "value", "step", "timestamp"},
}
# What calib's own commands print. Read back, their estimates would pass for measurements.
_OUR_RESULTS = (
    {"mape", "median_error"},
    {"change_id", "verdict"},
    {"metric", "q1", "median"},
    {"idle_us", "bottleneck"},
)
_PREDICTIONS = {"predicted_us", "predicted_step_time_s"}


def count_known(headers: Sequence[str], options: ReadOptions) -> int:
    """How many headers mean something in some layout."""
    names = {renamed(header, options.renames) for header in headers}
    known = sum(any(vocabulary.find(name) for vocabulary in VOCABULARIES) for name in names)
    return known + sum(words(name) in STEP_HEADERS | _PREDICTIONS or name.endswith("__MAX") for name in names)


def series_error(kind: str) -> InputError:
    """The refusal of a table that follows runs through their steps."""
    return InputError(
        f"this is {kind}, with a row per step, and a run table has a row per run. Export the table of runs, or reduce "
        "each run to one row: leave out the warm-up, and divide its tokens by its time."
    )


def refuse_series(headers: Sequence[str]) -> None:
    """Refuse what trackers export from a chart."""
    if any(header.upper().endswith("__MAX") for header in headers) and any(" - " in header for header in headers):
        raise series_error("a W&B chart export")
    for kind, marks in _SERIES.items():
        if marks <= set(map(words, headers)):
            raise series_error(kind)


def layout_of(headers: Sequence[str], options: ReadOptions) -> Layout:
    """The layout that a table has, or nearly has: its reader then says what is missing."""
    refuse_series(headers)
    names = [renamed(header, options.renames) for header in headers]
    keys = set(map(words, names))
    if any(key.startswith("time_stats_") for key in keys):
        return "vidur"
    op_fields = operations.VOCABULARY.named_in(names)
    if "op_name" in keys and keys & aiconfigurator.MARKS and ("latency" in keys or "time_us" not in op_fields):
        return "aiconfigurator"
    run_fields = runs.run_vocabulary(names).named_in(names)
    measured = "time_us" in op_fields or run_fields.intersection(RESULTS)
    if any(marks <= keys for marks in _OUR_RESULTS) or (keys & _PREDICTIONS and not measured):
        raise UnknownFormatError("this table holds calib's own results, not measurements.")
    op_fields |= operations.VOCABULARY.named_in(options.constants) & {"op"}
    if layout := _by_fields(op_fields, run_fields, names):
        return layout
    raise UnknownFormatError(
        f"this is not a table that calib knows: its columns are {listed(headers)}. "
        "If it holds operations or runs, name them with --map, as in --map THEIRS=time_us or THEIRS=tokens_per_s."
    )


def _by_fields(op_fields: set[str], run_fields: set[str], names: list[str]) -> Layout | None:
    shape, settings = op_fields & SHAPE_COLUMNS.keys(), run_fields - _COMMON_WORDS
    if (
        "op" in op_fields
        and (shape or {"time_us", "dtype"} <= op_fields)
        and len(settings) < ENOUGH_RUN_SETTINGS + len(shape)
    ):
        return "operations"
    vocabulary = runs.run_vocabulary(names)
    results = [meaning for name in names if (meaning := vocabulary.find(name)) and meaning.field.name in RESULTS]
    if any(meaning.scale for meaning in results) or (results and len(run_fields) > 1):
        return "runs"
    if any(marks <= set(map(words, names)) for marks in _TRACKERS):
        return "runs"
    if "time_us" in op_fields and len(shape) > 1 and len(shape) >= len(settings):
        return "operations"
    return "runs" if len(settings) >= ENOUGH_RUN_SETTINGS else None
