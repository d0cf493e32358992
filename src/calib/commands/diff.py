"""Two traces, or two jobs, compared."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

import polars as pl

from calib.commands.context import Context
from calib.options import PathLike
from calib.timeline.diff import Side, diff_kernels, diff_operators, diff_parts, diff_shapes
from calib.timeline.diff_summary import caveats, summarise
from calib.warehouse.errors import CalibError
from calib.warehouse.store import breakdown, traces
from calib.warehouse.store.database import Connection
from calib.warehouse.store.traces import Selection

Traces = int | PathLike | Iterable[int | PathLike]


def diff(
    context: Context, before: Traces, after: Traces, by: Literal["part", "operator", "kernel", "shape"] = "part"
) -> pl.DataFrame:
    """What takes longer in a step, or less long, and whether that is beyond the noise."""
    if by not in ("part", "operator", "kernel", "shape"):
        raise CalibError(f"Can't compare by {by!r}. Choose part, operator, kernel or shape.")
    with context.database.reading() as connection:
        files = breakdown.trace_files(connection)
        ids = [find_traces(files, side) for side in (before, after)]
        old, new = (_read_side(connection, side) for side in ids)
        if by == "kernel":
            traces.require_kernels(connection, ids[0] + ids[1], totals=True)
        kernels = None
        if by == "shape" and not traces.without_kernels(connection, ids[0] + ids[1]):
            kernels = [breakdown.kernels_by_shape(connection, Selection(side), by_step=True) for side in ids]
    compare = {"part": diff_parts, "operator": diff_operators, "kernel": diff_kernels}.get(by)
    rows = compare(old, new) if compare else diff_shapes(old, new, kernels)
    texts = {"summary": summarise(old, new), "basis": " ".join(caveats(old, new))}
    first = pl.col("name") == "step" if by == "part" else pl.int_range(pl.len()) == 0
    return rows.with_columns(pl.when(first).then(pl.lit(text)).alias(column) for column, text in texts.items())


def load_side(context: Context, source_ids: Sequence[int]) -> Side:
    """These traces' steps, kernels and calls."""
    return context.read(_read_side, source_ids)


def _read_side(connection: Connection, source_ids: Sequence[int]) -> Side:
    selection = Selection(source_ids)
    steps, kernels = traces.step_rows(connection, selection), breakdown.kernel_totals(connection, selection)
    if steps.is_empty():
        raise CalibError(f"Source {source_ids[0]} has no timed work to compare. `calib sources` says what it holds.")
    lacking = traces.without_kernels(connection, source_ids, totals=True)
    return Side(steps, kernels.clear() if lacking else kernels, breakdown.calls(connection, selection, by_step=True))


def find_traces(files: pl.DataFrame, side: Traces) -> list[int]:
    """The source ids that ids, jobs, files or folders stand for, among the rows of `trace_files`."""
    names = [side] if isinstance(side, int | str | os.PathLike) else list(side)
    if not names:
        raise CalibError("A side of the comparison is empty. Give a source id, a job, a file or a folder.")
    return sorted({source_id for name in names for source_id in _named(files, name)})


def _named(files: pl.DataFrame, name: int | PathLike) -> list[int]:
    """The traces that a source id, a job, a file or a folder stands for. A file need no longer exist."""
    text, path = str(name), pl.col("path")
    matches = []
    if isinstance(name, int | str):  # write ./7 for a folder with a source's number
        matches.append((pl.col("source_id").cast(pl.String) == text) | (pl.col("job") == text))
    if text and not isinstance(name, int):
        place = Path(text).expanduser()
        places = {os.path.normpath(place.absolute()), str(place.resolve())}
        matches.append(path.is_in(places) | pl.any_horizontal(path.str.starts_with(at + os.sep) for at in places))
    for match in matches:
        if found := files.filter(match)["source_id"].to_list():
            return found
    if re.fullmatch(r"-?\d+", text):
        raise CalibError(f"No trace has the source id {text}. `calib sources` lists them.")
    if re.fullmatch(r"job-\d+", text):
        raise CalibError(f"There is no {text}. `calib steps --format csv` lists each trace's job.")
    raise CalibError(f"No stored trace is at or under {text}. Run `calib ingest` on it first, or give a source id.")
