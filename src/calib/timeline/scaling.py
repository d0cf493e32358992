"""New times for a trace's work: multiplied by the user's factors, or taken from another device's models."""

import fnmatch
import re
from collections.abc import Mapping
from contextlib import suppress

import polars as pl

from calib.warehouse.operations import canonical_op

_REGULAR_EXPRESSION = re.compile(r"\.[*+]|[|^$\\]")


def factors(scale: Mapping[str, float], work: pl.DataFrame) -> dict[str, pl.Expr]:
    """For each name that stands for some of the work, each row's factor."""
    chosen = {name: _selector(name, work) for name in scale}
    return {name: pl.when(rows).then(scale[name]).otherwise(1.0) for name, rows in chosen.items() if rows is not None}


def _selector(name: str, work: pl.DataFrame) -> pl.Expr | None:
    """The work that a name stands for: an op's, else an operator's, else the kernels that it matches as a pattern."""
    for column, value in (("op", canonical_op(name)), ("operator", name)):
        if value is not None and (work[column] == value).any():
            return pl.col(column).eq_missing(value)
    matches = _pattern(name).search
    names = [each for each in work["name"].unique() if name in each or matches(each)]
    return pl.col("name").is_in(names) if names else None


def _pattern(text: str) -> re.Pattern[str]:
    """A regular expression if the text looks like one, else a shell's wildcards. Either may match part of a name."""
    if _REGULAR_EXPRESSION.search(text):
        with suppress(re.error):
            return re.compile(text, re.IGNORECASE)
    return re.compile("^" + fnmatch.translate(f"*{text}*"), re.IGNORECASE)


def with_call_times(work: pl.DataFrame, times: pl.DataFrame) -> pl.DataFrame:
    """Give calls the `time_us` that `times` has for their `call_id`. A call's kernels keep their proportions."""
    columns = times.select("call_id", "time_us", "sized_us")
    rows = work.join(columns, on="call_id", how="left", maintain_order="left")
    work_ns = pl.col("work_ns")
    # A call's traced time is less than its kernels' sum if they overlap, and more if it includes waiting.
    traced_ns = pl.min_horizontal(work_ns.sum().over("call_id"), 1000 * pl.col("sized_us"))
    new_ns = (work_ns * 1000 * pl.col("time_us") / traced_ns).fill_nan(None)
    return rows.with_columns(work_ns=pl.coalesce(new_ns, work_ns)).drop("time_us", "sized_us")
