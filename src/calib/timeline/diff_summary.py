"""A comparison of two sets of traces, in sentences."""

from typing import Any

import polars as pl

from calib.timeline.breakdown import duration, host_runs_ahead, outside_share
from calib.timeline.diff import RESHAPED, SWITCHED, Side, diff_kernels, diff_operators, diff_parts
from calib.timeline.differences import ONE_STEP_NOISE, RUN
from calib.timeline.kernel_names import kernel_keys, short_names
from calib.warehouse.operations import in_family

ALL_SHARE, MOST_SHARE = 0.9, 0.5
NOTABLE_SHARE = 0.01  # of the step, for a change to be named when the step's own is within the noise
MORE_LAUNCHES = 0.1
MIXED_RATIO = 1.5  # between the steps of one side's runs, beyond which they are hardly repeats of one job
SAME_JOB_SHARE = 0.25  # a new PyTorch may rename operators that hold half of the time
NAME_WIDTH = 64

Row = dict[str, Any]

_PARTS = {"compute": "compute", "exposed_communication": "exposed communication", "idle": "idle time"}


def _signed(time_us: float) -> str:
    return f"{'-' if time_us < 0 else '+'}{duration(time_us)}"


def summarise(before: Side, after: Side) -> str:
    """How the step changed, in which part, and through which kernel or operator."""
    parts = {row["name"]: row for row in diff_parts(before, after).iter_rows(named=True)}
    step = parts.pop("step")
    work = _Work(before, after)
    if step["status"] == "unchanged":
        notable_us = NOTABLE_SHARE * step["before_us"]
        moved = [part for part in parts.values() if part["status"] == "changed" and abs(part["delta_us"]) >= notable_us]
        if not moved:
            own = work.largest(pl.col("delta_us").abs() >= notable_us)
            return f"{_within_noise(step)} {_largest_change(own)}".rstrip()
        change = f"But {_PARTS[moved[0]['name']]} did change, by {_signed(moved[0]['delta_us'])}."
        return f"{_within_noise(step)} {change} {_reason(moved[0], work)}".rstrip()

    delta_us = step["delta_us"]
    ranked = sorted(parts.values(), key=lambda part: -part["delta_us"] / delta_us)
    percent = f" ({100 * abs(delta_us) / step['before_us']:.1f}%)" if step["before_us"] else ""
    opening = f"The step is {duration(delta_us)}{percent} {'longer' if delta_us > 0 else 'shorter'}"
    return f"{opening}, {_place(ranked, delta_us)}. {_reason(ranked[0], work)}".rstrip()


def caveats(before: Side, after: Side) -> list[str]:
    """What the two sides are, and what may mislead in comparing them."""
    sides = {"before": before, "after": after}
    notes = [f"Compared: {_extent(before)} before, and {_extent(after)} after."]
    if all(side.counted.n_unique("step") == 1 and side.runs == 1 for side in sides.values()):
        if all(len(side.counted) == 1 for side in sides.values()):
            notes.append(f"One step shows no spread, so any difference over {ONE_STEP_NOISE:.0%} counts as a change.")
        else:
            notes.append(f"With one step, the noise is the spread between ranks, and at least {ONE_STEP_NOISE:.0%}.")
    if (shared := min(_shared(before, after), _shared(after, before))) < SAME_JOB_SHARE:
        notes.append(f"Only {shared:.0%} of one side's time is in operators that both have: is it the same job?")
    busy_us = pl.col("compute_us") + pl.col("exposed_communication_us")
    for label, side in sides.items():
        runs_us = side.counted.group_by(RUN).agg(pl.col("step_us").mean())["step_us"].to_list()
        if max(runs_us) > MIXED_RATIO * min(runs_us):
            notes.append(
                f"The runs {label} have steps from {duration(min(runs_us))} to {duration(max(runs_us))}, "
                "which hides any change: name one job, not a folder of several."
            )
        if outside := outside_share(side.steps):
            notes.append(f"{outside:.0%} of the kernel time {label} is outside the steps, and left out.")
        if host_runs_ahead(side.counted):
            notes.append(
                f"The kernels {label} outlast their markers, so the step times only the host: "
                "`calib replay --by step` times both."
            )
        if 0 < len(empty := side.counted.filter(busy_us == 0)) < len(side.counted):
            notes.append(f"The means {label} include {_counted(empty.n_unique('step'), 'step')} with no kernels.")
    if any(side.counted["step_time_us"].null_count() for side in sides.values()):
        notes.append("Without a marker, a step is the span of its kernels, less the time in copies.")
    if any(side.kernels.is_empty() and (side.counted["timing"] == "kernel").any() for side in sides.values()):
        notes.append("Copies and switches of kernel don't show until `calib ingest --reread` stores the kernels.")
    if before.has_shapes != after.has_shapes:
        notes.append("Only one side has shapes, so none are compared.")
    return notes


def _shared(side: Side, other: Side) -> float:
    """The share of a side's time that is in operators which the other has too."""
    known = kernel_keys(side.calls["operator"]).is_in(kernel_keys(other.calls["operator"]).unique().implode())
    total_us = float(side.calls["time_us"].sum())
    return float(side.calls.filter(known)["time_us"].sum()) / total_us if total_us else 1.0


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _extent(side: Side) -> str:
    ranks, devices = side.counted["rank"].n_unique(), side.counted["device"].drop_nulls().unique().sort()
    words = [_counted(side.counted.select(RUN, "step").n_unique(), "step")]
    words += [f"of {ranks:,} ranks"] * (ranks > 1) + [f"from {side.runs:,} runs"] * (side.runs > 1)
    return " ".join(words + [f"on {' and '.join(devices)}"] * (len(devices) > 0))


def _within_noise(step: Row) -> str:
    if step["delta_low_us"] is None:
        noise = f"under the {ONE_STEP_NOISE:.0%} that one step on each side can show"
    else:
        noise = f"within the noise ({_signed(step['delta_low_us'])} to {_signed(step['delta_high_us'])})"
    times = f"{duration(step['after_us'])} against {duration(step['before_us'])}"
    return f"The step takes {times}: the difference of {_signed(step['delta_us'])} is {noise}."


def _place(ranked: list[Row], delta_us: float) -> str:
    share = ranked[0]["delta_us"] / delta_us
    if MOST_SHARE <= share <= 2 - ALL_SHARE:
        return f"{'all' if share >= ALL_SHARE else 'most'} of it in {_PARTS[ranked[0]['name']]}"
    other = ranked[1] if share < 1 else ranked[-1]  # which adds to the first, or takes some of it back
    return "with " + " and ".join(
        f"{_signed(part['delta_us'])} in {_PARTS[part['name']]}" for part in (ranked[0], other)
    )


def _reason(part: Row, work: "_Work") -> str:
    """What is behind the part that moved most."""
    share = pl.col("delta_us") / part["delta_us"]
    if part["name"] == "compute":
        return _largest_change(work.largest(share > 0, kind="compute"))
    if part["name"] == "idle":
        if copy := work.largest(share >= MOST_SHARE, kind="copy"):
            return f"That is copying: {copy}"
        sides = (work.before, work.after)
        if all((side.counted["timing"] == "host").all() for side in sides):
            return "That is time outside the operators, such as in Python."
        if max(map(_outside_us, sides)) >= MOST_SHARE * abs(part["delta_us"]):
            return "The device may not be idle then, but running kernels that were launched outside the steps."
        old, new = work.launches()
        waits = f"The device waits {'longer' if part['delta_us'] > 0 else 'less'} for the host"
        if old and new and (new / old - 1) * (1 if part["delta_us"] > 0 else -1) >= MORE_LAUNCHES:
            return f"{waits}, and runs {new:,.0f} kernels a step against {old:,.0f}."
        return f"{waits}."
    if part["waiting_delta_us"] is None:
        unknown = "Telling transfer from waiting takes the traces of two or more ranks on each side."
        return f"{_largest_change(work.largest(share > 0, kind='communication'))} {unknown}".lstrip()
    split = f"transfer {_signed(part['transfer_delta_us'])}, waiting {_signed(part['waiting_delta_us'])}"
    if part["cause"] == "waiting":
        rank = _waited_for(work.after if part["delta_us"] > 0 else work.before)
        own = work.largest((share > 0) & (pl.col("rank") == rank), kind="compute")
        return f"That is waiting, mostly for rank {rank} ({split}). {_largest_change(own)}"
    if part["cause"] == "transfer":
        return f"That is transfer ({split}). {_largest_change(work.largest(share > 0, kind='communication'))}"
    return f"{'That is ' + part['cause'] + ' with compute' if part['cause'] else 'In the collectives'}: {split}."


def _outside_us(side: Side) -> float:
    """The kernel time that is outside the steps, if it is notable, for one step and rank."""
    busy_us = sum(float(side.steps[part].sum()) for part in ("compute_us", "exposed_communication_us"))
    return outside_share(side.steps) * busy_us / len(side.counted)


def _largest_change(change: str | None) -> str:
    return f"The largest change: {change}" if change else ""


def _waited_for(side: Side) -> int | None:
    waits = side.counted.drop_nulls("waited_for").group_by("waited_for").agg(pl.col("waiting_us").sum())
    return next(iter(waits.sort(-pl.col("waiting_us"), "waited_for")["waited_for"]), None)


class _Work:
    """The kernels and operators that changed, each with its kind: compute, communication or copy."""

    def __init__(self, before: Side, after: Side) -> None:
        self.before, self.after = before, after
        has_kernels = len(before.kernels) and len(after.kernels)
        kernels = pl.concat([before.kernels, after.kernels])
        collectives = pl.concat([before.calls, after.calls]).filter(in_family("collective"))["operator"]
        name = pl.col("name")
        kind = (
            pl.when(name.is_in(pl.concat([collectives, kernels.filter("communication")["name"]]).implode()))
            .then(pl.lit("communication"))
            .when(name.is_in(kernels.filter(pl.col("kind") != "kernel")["name"].implode()))
            .then(pl.lit("copy"))
            .otherwise(pl.lit("compute"))
        )
        operators = diff_operators(before, after)
        self.operators, self.kernels = (
            rows.filter(pl.col("status") != "unchanged").with_columns(kind=kind)
            for rows in (operators, diff_kernels(before, after) if has_kernels else operators.clear())
        )

    def launches(self) -> list[float]:
        """The kernels in a step, before and after."""
        sides = (self.before, self.after)
        return [float(side.within_steps(side.kernels)["calls"].sum()) / len(side.counted) for side in sides]

    def largest(self, where: pl.Expr, kind: str | None = None) -> str | None:
        """The largest such change as a sentence: of a kernel, or of an operator if no one kernel explains it."""
        where &= pl.col("kind") == kind if kind else pl.lit(True)
        kernels = self.kernels.filter(where, pl.col("cause").ne_missing(SWITCHED) | (pl.col("kind") == "copy"))
        kernel, operator = (next(rows.iter_rows(named=True), None) for rows in (kernels, self.operators.filter(where)))
        whole = operator and kernel and operator["after_shape"] and operator["name"] == kernel["operator"]
        if kernel and not whole and (not operator or abs(kernel["delta_us"]) >= MOST_SHARE * abs(operator["delta_us"])):
            return describe_change(kernel)
        return describe_change(operator) if operator else None


def describe_change(row: Row) -> str:
    """A row of operators, kernels or shapes as a sentence."""
    names = [row[column] for column in ("name", "operator", "before_kernel", "after_kernel")]
    short = short_names(filter(None, names), NAME_WIDTH)
    name, operator, old, new = (short.get(whole) for whole in names)
    subject = name if operator in (None, name) else f"{name} (in {operator})"
    place = "" if row["rank"] is None else f" (a mean over ranks: the change is on rank {row['rank']})"
    amount = duration(row["delta_us"])
    if row["status"] == "added":
        return f"{subject} is new, and takes {amount} a step{place}."
    if row["status"] == "removed":
        return f"{subject} is gone, and took {amount} a step{place}."
    shapes = f"{row['before_shape']} gave way to {row['after_shape']}"
    if row["cause"] == SWITCHED:
        how = f"having switched from {old} to {new}" + (f" as {shapes}" if row["after_shape"] else "")
    elif row["cause"] == RESHAPED:
        how = f"as {shapes}"
    elif row["cause"] in ("more calls", "fewer calls") or not (row["before_calls"] and row["after_calls"]):
        how = f"in {row['after_calls']:,.4g} calls against {row['before_calls']:,.4g}"
    else:
        each = [duration(row[f"{side}_us"] / row[f"{side}_calls"]) for side in ("after", "before")]
        how = f"at {each[0]} a call against {each[1]}"
    sentence = f"{subject} takes {amount} {'more' if row['delta_us'] > 0 else 'less'} a step{place}, {how}"
    return sentence if sentence.endswith("…") else f"{sentence}."
