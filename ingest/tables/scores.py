"""Tables of measured and predicted times."""

from collections.abc import Sequence

import polars as pl

from calib.ingest.reading import ReadOptions
from calib.ingest.tables import operations, runs
from calib.ingest.tables.fields import MICROSECONDS, SECONDS, Field, Vocabulary
from calib.ingest.tables.sheet import Sheet
from calib.ingest.tables.table import Table, renamed
from calib.warehouse.dtypes import canonical_dtype
from calib.warehouse.operations import canonical_op


def _predicted(stems: Sequence[str]) -> tuple[str, ...]:
    return tuple(f"{word}_{stem}" for word in ("predicted", "pred") for stem in stems)


_STEPS = Vocabulary(
    *runs.FIELDS, Field("predicted_step_time_s", "real", stems=_predicted(runs.STEP_TIME_STEMS), units=SECONDS)
)
_CALLS = Vocabulary(
    *operations.VOCABULARY.fields.values(),
    Field(
        "predicted_us",
        "real",
        stems=("predicted", "prediction", *_predicted(operations.TIME_STEMS)),
        units=MICROSECONDS,
    ),
)
VOCABULARIES = (_STEPS, _CALLS)


def scores_of(sheet: Sheet, options: ReadOptions) -> tuple[Table, pl.DataFrame]:
    """The table, and its fields: `time_us` and `predicted_us`, or `step_time_s` and `predicted_step_time_s`."""
    names = [renamed(header, options.renames) for header in sheet.headers]
    about_steps = _STEPS.named_in(names) & {"step_time_s", "predicted_step_time_s"}
    if (
        len(about_steps) > len(_CALLS.named_in(names) & {"time_us", "predicted_us"})
        or "predicted_step_time_s" in about_steps
    ):
        table = Table(sheet, _STEPS, options)
        table.require(["predicted_step_time_s"], "a table of predicted step times")
        rows = runs.runs_of(table)
        if not rows["step_time_s"].count():
            table.require(["step_time_s"], "a table of predicted step times")
        return table, rows.select(name for name in rows.columns if name in table or name == "step_time_s")
    table = Table(sheet, _CALLS, options)
    table.require(["time_us", "predicted_us"], "a table of predicted times")
    rows = table.known()
    spellers = {"op": lambda op: canonical_op(op) or op, "dtype": canonical_dtype}
    return table, rows.with_columns(
        operations.respelt(rows[name], spell) for name, spell in spellers.items() if name in table
    )
