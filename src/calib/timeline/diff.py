"""Two sets of traces compared: the step's parts, then its operators, kernels and shapes."""

from dataclasses import dataclass
from functools import cached_property

import polars as pl

from calib.timeline.breakdown import counted_steps, shape_text
from calib.timeline.differences import RUN, SAMPLE, differences
from calib.timeline.kernel_names import kernel_keys
from calib.warehouse.columns import REAL, TEXT, WHOLE, conform

PARTS = ("step", "compute", "exposed_communication", "idle")
SWITCHED = "switched kernels"
SWITCH_SHARE = 0.5  # of a difference, that kernels which ran less or more often must explain between them

COLUMNS = {
    "name": TEXT,
    **dict.fromkeys(("before_us", "after_us", "delta_us", "delta_low_us", "delta_high_us"), REAL),
    **dict.fromkeys(("before_calls", "after_calls"), REAL),
    "status": TEXT,
    "cause": TEXT,
    "rank": WHOLE,
}
PART_COLUMNS = COLUMNS | {"transfer_delta_us": REAL, "waiting_delta_us": REAL}
WORK_COLUMNS = COLUMNS | {"calls_delta_us": REAL, "operator": TEXT, "before_kernel": TEXT, "after_kernel": TEXT}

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
    switches = _switches(before, after, *by_operator).rename({"key": "operator"})
    switched = _status.is_in(["added", "removed"]) | _BY_COUNT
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
    rows = _compare(before, old, after, new, "operator").with_columns(operator="name")
    return _with_switches(rows, _switches(before, after, *launched))


def diff_shapes(before: Side, after: Side, kernels: tuple[pl.DataFrame, pl.DataFrame] | None = None) -> pl.DataFrame:
    """Each operator's shapes. `kernels` has each side's totals by shape and kernel `name`, to show switches."""
    operators = pl.concat(_keyed(before.calls, after.calls, "operator")).select("operator", "key").unique()

    def named(side: Side, calls: pl.DataFrame) -> pl.DataFrame:
        calls = side.within_steps(calls).join(operators, on="operator")
        dtype, dimensions = pl.col("dtype"), shape_text()
        # TF32 is a choice of kernel for the same call, so it is matched with fp32.
        key = (pl.col("key"), dtype.replace("tf32", "fp32"), dimensions)
        return calls.with_columns(
            key=pl.concat_str(key, separator=" ", ignore_nulls=True),
            shape=pl.concat_str("operator", dtype, dimensions, separator=" ", ignore_nulls=True),
        )

    old, new = named(before, before.calls), named(after, after.calls)
    rows = _compare(before, old, after, new, "shape").join(_costliest(old, new, "operator"), on="key", how="left")
    if kernels is None:
        return _finished(rows, pl.lit(False))
    return _with_switches(rows, _switches(before, after, named(before, kernels[0]), named(after, kernels[1])))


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


def _switches(before: Side, after: Side, old: pl.DataFrame, new: pl.DataFrame) -> pl.DataFrame:
    """The keys that launch one kernel less often and another more, with those two and the time that moved."""
    sides = []
    for label, side, frame in (("before", before, old), ("after", after, new)):
        frame = frame.filter(pl.col("kind") != "memset")
        mean = {"calls": pl.col("calls").sum() / len(side.counted), "call_us": _time_us.sum() / pl.col("calls").sum()}
        grouped = frame.group_by("key", stem=kernel_keys(frame["name"])).agg(kernel=pl.col("name").min(), **mean)
        sides.append(grouped.rename({column: f"{label}_{column}" for column in ("kernel", *mean)}))
    both = sides[0].join(sides[1], on=("key", "stem"), how="full", coalesce=True).sort("stem")
    more = pl.col("after_calls").fill_null(0) - pl.col("before_calls").fill_null(0)
    lost_us = ((-more).clip(lower_bound=0) * pl.col("before_call_us")).fill_null(0)
    gained_us = (more.clip(lower_bound=0) * pl.col("after_call_us")).fill_null(0)
    moves = both.group_by("key").agg(
        pl.col("before_kernel").get(lost_us.arg_max()),
        pl.col("after_kernel").get(gained_us.arg_max()),
        lost_us=lost_us.sum(),
        gained_us=gained_us.sum(),
        lost_calls=(-more).clip(lower_bound=0).sum(),
        gained_calls=more.clip(lower_bound=0).sum(),
    )
    # An operator that only ran more often gains many launches, and may lose a few by chance.
    calls = ("lost_calls", "gained_calls")
    return moves.filter(pl.min_horizontal(calls) * 10 > pl.max_horizontal(calls)).sort("key")


def _with_switches(rows: pl.DataFrame, switches: pl.DataFrame) -> pl.DataFrame:
    explained = (pl.col("gained_us") - pl.col("lost_us")) / _delta_us >= SWITCH_SHARE
    switched = (_status == "unchanged") | (explained & ~_BY_COUNT)
    return _finished(rows.join(switches, on="key", how="left"), switched)


def _finished(rows: pl.DataFrame, switched: pl.Expr) -> pl.DataFrame:
    """`switched` is where a switch of kernels, if there was one, is the row's cause."""
    switched &= pl.col("after_kernel").is_not_null()
    rows = conform(rows, WORK_COLUMNS).with_columns(cause=pl.when(switched).then(pl.lit(SWITCHED)).otherwise("cause"))
    return rows.select(*WORK_COLUMNS).sort(-_delta_us.abs(), "name")
