"""Two sets of traces compared: the step's parts, then its operators, kernels and shapes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import polars as pl

from calib.timeline.breakdown import counted_steps, shape_text
from calib.timeline.differences import RUN, SAMPLE, differences
from calib.timeline.kernel_names import kernel_keys
from calib.warehouse.columns import REAL, SHAPE_KEY, TEXT, WHOLE, conform
from calib.warehouse.operations import in_family

PARTS = ("step", "compute", "exposed_communication", "idle")
SWITCHED, RESHAPED = "switched kernels", "other shapes"
SWITCH_SHARE = 0.5  # of a difference, that kernels or shapes which ran less or more often must explain between them

COLUMNS = {
    "name": TEXT,
    **dict.fromkeys(("before_us", "after_us", "delta_us", "delta_low_us", "delta_high_us"), REAL),
    **dict.fromkeys(("before_calls", "after_calls"), REAL),
    "status": TEXT,
    "cause": TEXT,
    "rank": WHOLE,
}
PART_COLUMNS = COLUMNS | {"transfer_delta_us": REAL, "waiting_delta_us": REAL}
WORK_COLUMNS = COLUMNS | {"calls_delta_us": REAL}
WORK_COLUMNS |= dict.fromkeys(("operator", "before_kernel", "after_kernel", "before_shape", "after_shape"), TEXT)

_time_us, _delta_us, _status = pl.col("time_us"), pl.col("delta_us"), pl.col("status")
_BY_COUNT = pl.col("cause").is_in(["more calls", "fewer calls"])


@dataclass(frozen=True)
class Side:
    """The traces on one side of a comparison."""

    steps: pl.DataFrame  # rows of the `steps` view
    kernels: pl.DataFrame  # rows of `kernel_totals`; none if some trace has no stored kernels
    calls: pl.DataFrame  # `calls` and `time_us` by `source_id`, `step`, `operator` and `op`; for shapes, by those too

    @cached_property
    def counted(self) -> pl.DataFrame:
        """The steps that the means are taken over."""
        return counted_steps(self.steps)

    @property
    def runs(self) -> int:
        """The number of jobs, and of traces that belong to none."""
        return self.counted.select(RUN).n_unique()

    @property
    def has_shapes(self) -> bool:
        """Whether the profiler recorded operators' shapes. Collectives have their sizes without that."""
        return self.calls.select((pl.col("op").is_not_null() & ~in_family("collective")).any()).item() is True

    def within_steps(self, totals: pl.DataFrame) -> pl.DataFrame:
        """The totals of those steps."""
        return totals.join(self.counted, on=SAMPLE, how="semi", nulls_equal=True)


def diff_parts(before: Side, after: Side) -> pl.DataFrame:
    """The step and its three parts. Several ranks on each side also tell transfer from waiting."""
    has_waits = all(side.counted["waiting_us"].count() for side in (before, after))
    names = (*PARTS, "transfer", "waiting") if has_waits else PARTS

    def totals(side: Side) -> pl.DataFrame:
        times = side.counted.unpivot([f"{name}_us" for name in names], index=list(SAMPLE))
        key = pl.col("variable").str.strip_suffix("_us")
        return times.select(*SAMPLE, key=key, time_us=pl.col("value").fill_null(0), calls=1)

    rows = differences(before.counted, totals(before), after.counted, totals(after)).rename({"key": "name"})
    if has_waits:
        deltas = dict(rows.select("name", "delta_us").iter_rows())
        exposed, sign = pl.col("name") == "exposed_communication", -1 if deltas["exposed_communication"] < 0 else 1
        cause = max(("transfer", "waiting"), key=lambda name: sign * deltas[name])
        # Communication also comes out from behind compute with no change of its own.
        if sign * deltas[cause] < abs(deltas["exposed_communication"]) / 4:
            cause = "less overlap" if sign > 0 else "more overlap"
        rows = rows.filter(pl.col("name").is_in(PARTS)).with_columns(
            transfer_delta_us=pl.when(exposed).then(deltas["transfer"]),
            waiting_delta_us=pl.when(exposed).then(deltas["waiting"]),
            cause=pl.when(exposed, _status == "changed").then(pl.lit(cause)),
        )
    rows = conform(rows, PART_COLUMNS).select(*PART_COLUMNS)
    return rows.sort(-_delta_us.abs().round(3), pl.col("name").cast(pl.Enum(PARTS)))


def diff_kernels(before: Side, after: Side) -> pl.DataFrame:
    """Each kernel, copy and memset, with the operator that launches most of it."""
    old, new = _keyed(before.within_steps(before.kernels), after.within_steps(after.kernels), "name")
    rows = _compare(before, old, after, new, "name").join(_costliest(old, new, "operator"), on="key")
    by_operator = (frame.drop_nulls("operator").with_columns(key="operator") for frame in (old, new))
    switches = _kernel_switches(before, after, *by_operator).rename({"key": "operator"})
    switched = (_status.is_in(["added", "removed"]) | _BY_COUNT) & pl.col("kernel_moved_us").is_not_null()
    rows = rows.join(switches, on="operator", how="left")
    return _finished(rows.with_columns(pl.when(switched).then(pl.col("before_kernel", "after_kernel"))), switched)


def diff_operators(before: Side, after: Side) -> pl.DataFrame:
    """Each operator, with the copies that it asks for. A kernel with no operator stands under its own name."""
    kernels = [side.within_steps(side.kernels) for side in (before, after)]
    if any(frame.is_empty() for frame in kernels):
        kernels = [frame.clear() for frame in kernels]
    owner = pl.coalesce("operator", "name").alias("operator")
    work = []
    for side, frame in zip((before, after), kernels, strict=True):
        # A memset is part of a call that is counted already.
        calls = pl.when(pl.col("kind") == "memset", pl.col("operator").is_not_null()).then(0).otherwise("calls")
        copies = frame.filter(pl.col("kind") != "kernel").with_columns(owner, calls=calls)
        work.append(pl.concat([side.within_steps(side.calls), copies], how="diagonal_relaxed"))
    old, new = _keyed(work[0], work[1], "operator")
    keys = pl.concat([old, new]).select("operator", "key").unique()
    launched = (frame.with_columns(owner).join(keys, on="operator") for frame in kernels)
    shaped = (_with_shapes(frame).filter(pl.col("stem") != "") for frame in (old, new))
    rows = (
        _compare(before, old, after, new, "operator")
        .join(_kernel_switches(before, after, *launched), on="key", how="left")
        .join(_switches(before, after, *shaped, what="shape"), on="key", how="left")
    )
    reshaped = _explains("shape") & (_status == "changed")
    rows = rows.with_columns(
        pl.when(reshaped).then(pl.col("before_shape", "after_shape")),
        operator="name",
        cause=pl.when(reshaped).then(pl.lit(RESHAPED)).otherwise("cause"),
    )
    return _finished(rows, _explains("kernel"))


def diff_shapes(before: Side, after: Side, kernels: Sequence[pl.DataFrame] | None = None) -> pl.DataFrame:
    """Each operator's shapes. `kernels` has each side's totals by shape and kernel `name`, to show switches."""
    operators = pl.concat(_keyed(before.calls, after.calls, "operator")).select("operator", "key").unique()

    def named(side: Side, calls: pl.DataFrame) -> pl.DataFrame:
        if not (before.has_shapes and after.has_shapes):  # else every operator would be both added and removed
            calls = calls.with_columns(pl.lit(None, TEXT).alias(column) for column in ("op", "dtype"))
        calls = _with_shapes(side.within_steps(calls)).join(operators, on="operator")
        shape = pl.format("{} {}", "operator", "shape").str.strip_chars_end()
        return calls.with_columns(key=pl.format("{} {}", "key", "stem"), shape=shape)

    old, new = named(before, before.calls), named(after, after.calls)
    rows = _compare(before, old, after, new, "shape").join(_costliest(old, new, "operator"), on="key", how="left")
    if kernels is None:
        return _finished(rows, pl.lit(False))
    switches = _kernel_switches(before, after, named(before, kernels[0]), named(after, kernels[1]))
    return _finished(rows.join(switches, on="key", how="left"), _explains("kernel"))


def _with_shapes(calls: pl.DataFrame) -> pl.DataFrame:
    """Add each row's `shape` in words, and the `stem` that matches it. TF32 is a choice of kernel for an fp32 call."""
    rows = calls.with_columns(shape_id=pl.struct("op", "dtype", *SHAPE_KEY).hash())
    shape = pl.concat_str("dtype", shape_text(), separator=" ", ignore_nulls=True)
    words = rows.unique("shape_id").select("shape_id", shape=shape, stem=shape.str.replace("^tf32", "fp32"))
    return rows.join(words, on="shape_id")


def _keyed(before: pl.DataFrame, after: pl.DataFrame, column: str) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Add the `key` that matches names across builds. Names that differ only by number stay apart if none changed."""
    old, new = (frame[column].drop_nulls().unique() for frame in (before, after))
    names = pl.concat([old, new]).unique().to_frame()
    name, stem = pl.col(column), kernel_keys(names[column]).alias("stem")
    on_both = name.is_in(old.implode()) & name.is_in(new.implode())
    keys = names.with_columns(stem).select(column, key=pl.when(on_both.all().over("stem")).then(name).otherwise("stem"))
    return before.join(keys, on=column), after.join(keys, on=column)


def _costliest(before: pl.DataFrame, after: pl.DataFrame, column: str) -> pl.DataFrame:
    """For each key, the value of `column` with most time: afterwards, if the key is still there."""
    sums = (frame.group_by("key", column).agg(_time_us.sum()).sort(-_time_us, column) for frame in (after, before))
    return pl.concat(sums).unique("key", keep="first").drop("time_us")


def _compare(before: Side, old: pl.DataFrame, after: Side, new: pl.DataFrame, name: str) -> pl.DataFrame:
    """The differences by key, each told into what the number of calls explains and what their length does."""
    columns = (*SAMPLE, "key", "calls", "time_us")
    rows = differences(before.counted, old.select(columns), after.counted, new.select(columns))
    before_calls, after_calls = pl.col("before_calls"), pl.col("after_calls")
    counted = (after_calls - before_calls) * pl.col("before_us") / before_calls
    from_calls = pl.when(before_calls > 0).then(counted).when(_status == "added").then(_delta_us).otherwise(0.0)
    by_count, grew = from_calls / _delta_us >= 1 / 2, _delta_us > 0
    cause = (
        pl.when(by_count)
        .then(pl.when(grew).then(pl.lit("more calls")).otherwise(pl.lit("fewer calls")))
        .otherwise(pl.when(grew).then(pl.lit("slower calls")).otherwise(pl.lit("faster calls")))
    )
    rows = rows.with_columns(calls_delta_us=from_calls, cause=pl.when(_status == "changed").then(cause))
    return rows.join(_costliest(old, new, name).rename({name: "name"}), on="key")


def _kernel_switches(before: Side, after: Side, old: pl.DataFrame, new: pl.DataFrame) -> pl.DataFrame:
    launched = (frame.filter(pl.col("kind") != "memset") for frame in (old, new))
    stemmed = (frame.with_columns(kernel="name", stem=kernel_keys(frame["name"])) for frame in launched)
    return _switches(before, after, *stemmed, what="kernel")


def _switches(before: Side, after: Side, *totals: pl.DataFrame, what: Literal["kernel", "shape"]) -> pl.DataFrame:
    """The keys with fewer calls of one `stem` and more of another: the two names, and the time that the move added."""
    sides = []
    for label, side, frame in zip(("before", "after"), (before, after), totals, strict=True):
        calls = pl.col("calls").sum()
        means = {what: pl.col(what).min(), "calls": calls / len(side.counted), "call_us": _time_us.sum() / calls}
        sides.append(frame.group_by("key", "stem").agg(mean.alias(f"{label}_{name}") for name, mean in means.items()))
    both = sides[0].join(sides[1], on=("key", "stem"), how="full", coalesce=True).sort("stem")
    more = pl.col("after_calls").fill_null(0) - pl.col("before_calls").fill_null(0)
    lost, gained = (-more).clip(lower_bound=0), more.clip(lower_bound=0)
    lost_us, gained_us = (lost * pl.col("before_call_us")).fill_null(0), (gained * pl.col("after_call_us")).fill_null(0)
    moves = both.group_by("key").agg(
        pl.col(f"before_{what}").get(lost_us.arg_max()),
        pl.col(f"after_{what}").get(gained_us.arg_max()),
        (gained_us - lost_us).sum().alias(f"{what}_moved_us"),
        # An operator that only ran more often gains many calls, and may lose a few by chance.
        balanced=(10 * lost.sum() > gained.sum()) & (10 * gained.sum() > lost.sum()),
    )
    return moves.filter("balanced").drop("balanced")


def _explains(what: str) -> pl.Expr:
    """Whether a switch of kernels or shapes is a row's cause, and not something that happened beside it."""
    moved_us = pl.col(f"{what}_moved_us")
    return moved_us.is_not_null() & ((_status == "unchanged") | ((moved_us / _delta_us >= SWITCH_SHARE) & ~_BY_COUNT))


def _finished(rows: pl.DataFrame, switched: pl.Expr) -> pl.DataFrame:
    cause = pl.when(switched).then(pl.lit(SWITCHED)).otherwise("cause")
    return conform(rows, WORK_COLUMNS).with_columns(cause=cause).select(*WORK_COLUMNS).sort(-_delta_us.abs(), "name")
