"""Traced jobs as series: which traces are of one job, and how its step, parts, operators and kernels compare."""

import hashlib
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from calib.calibrate.drift.bands import WHOLE, Band, Comparison, Pairs
from calib.calibrate.drift.periods import (
    ABSENT,
    JOB_TIMING,
    READING,
    ROW,
    Array,
    Period,
    Profile,
    Records,
    Row,
    Series,
    joined_origins,
)
from calib.calibrate.drift.state import Baseline
from calib.timeline.breakdown import counted_steps
from calib.timeline.diff import PARTS
from calib.timeline.kernel_names import kernel_keys
from calib.warehouse.devices import UNNAMED_PREFIX

STEP, COMPUTE, EXPOSED, IDLE = PART_KEYS = range(len(PARTS))  # a hash of a name is never this small
MOST_POSITIONS = 32  # a longer trace's steps are averaged in blocks
LEAST_US = 1.0  # a part may be empty, and needs a logarithm

# Not fitted. They keep apart the different models among the public traces of HTA, Kineto and TraceLens.
SAME_CALLS, SAME_FLOPS, SIMILAR_FLOPS = 1.1, 1.02, 1.25  # ratios
SAME_KERNELS, SOME_KERNELS, SAME_OPERATORS = 0.65, 0.25, 0.9  # shares of the work that recurs

# Assumed: how much one step's time varies, until a trace's own steps outweigh it.
STEP_SD, KERNEL_SD, ASSUMED_STEPS = 0.03, 0.015, 2
# A collective's kernel includes waiting, and differs severalfold between the ranks of PARAM's public DLRM trace.
# So its log ratio is tested at this fraction, which brings its noise within what can be learnt.
COMMUNICATION_SCALE = 0.25
# A slowdown in a job's work matters if it adds this multiple of the margin to the step.
WORK_MARGINS, COMMUNICATION_MARGINS = 0.2, 0.5

_RUN_NUMBER = re.compile(r"^[\d_.]+$|[0-9a-f]*\d{4,}[0-9a-f]*")

col = pl.col


def trace_periods(traces: pl.DataFrame, steps: pl.DataFrame, work: pl.DataFrame) -> Iterator[Period]:
    """Each trace as a period of a job that has no name yet. `work` has its kernels' totals, or a CPU's operators'."""
    count, index = pl.len().over("source_id"), pl.int_range(pl.len()).over("source_id")
    placed = counted_steps(steps).sort("source_id", "step").filter(col("step_us").sum().over("source_id") > 0)
    placed = placed.with_columns(position=index * count.clip(upper_bound=MOST_POSITIONS) // count)
    rows = _rows(placed, work).partition_by("source_id", as_dict=True)
    by_source = placed.partition_by("source_id", as_dict=True)
    for trace in traces.iter_rows(named=True):
        if (its_steps := by_source.get((trace["source_id"],))) is None:
            continue
        its_rows, device = rows[(trace["source_id"],)], trace["device"]
        if device.startswith(UNNAMED_PREFIX) and (trace["cluster"] or _is_lasting(trace["job_name"])):
            device = UNNAMED_PREFIX.rstrip("-")  # the mark that follows is of one run
        facts, steps_us = _matrix(its_rows, np.bincount(its_steps["position"]))
        flops = float(its_steps["flops"].sum()) / len(its_steps)
        yield Period(
            series=Series("", None, device, trace["cluster"], trace["framework"], JOB_TIMING),
            week=trace["week"],
            version=trace["version"],
            readings=np.empty(0, READING),
            operators=dict(its_rows.group_by("key").agg(col("name").min()).iter_rows()),
            hosts={trace["source_id"]: frozenset([trace["hosts"]])} if trace["hosts"] else {},
            drivers=frozenset(filter(None, [trace["driver"]])),
            loads=frozenset([trace["loaded_at"]]),
            undated_loads=frozenset([trace["loaded_at"]] if trace["undated"] else ()),
            paths={trace["source_id"]: trace["path"]},
            profile=Profile(trace["job_name"], trace["world_size"] or 1, flops, facts, steps_us, (trace["run"],)),
        )


def _rows(placed: pl.DataFrame, work: pl.DataFrame) -> pl.DataFrame:
    """The time of each part, kernel and operator at each position of each trace."""
    place = ("source_id", "position")
    work = work.join(placed.select(*place, "step"), on=("source_id", "step"), nulls_equal=True)
    work = work.with_columns(
        kernel_key=kernel_keys(work["name"]).hash(1),
        owner=pl.when(col("operator").is_not_null()).then(kernel_keys(work["operator"]).hash(2)).otherwise(0),
    )
    shared = (*place, "calls", "time_us", "communication")
    frames = [
        work.drop_nulls("name").select(*shared, "name", "owner", key="kernel_key", kind=Row.KERNEL.value),
        work.drop_nulls("operator").select(*shared, name="operator", key="owner", kind=Row.OPERATOR.value),
        *(
            placed.select(*place, name=pl.lit(name), key=pl.lit(key, pl.UInt64), time_us=f"{name}_us")
            for key, name in enumerate(PARTS)
        ),
    ]
    rows = pl.concat(frames, how="diagonal_relaxed")
    return rows.with_columns(col("kind").fill_null(Row.PART.value), col("calls", "owner").fill_null(0))


def _matrix(rows: pl.DataFrame, steps: np.typing.NDArray[np.intp]) -> tuple[Records, Array]:
    """One trace's ROW records, and their mean times at each position, given the steps in each."""
    rows = rows.sort("key", "position", "time_us", "owner")  # sums must not depend on the order of the rows
    totals = rows.group_by("key", maintain_order=True).agg(
        col("kind").first(),
        col("owner").get(col("time_us").arg_max()),
        col("communication").any(),
        col("calls").sum() / steps.sum(),
    )
    facts, sums_us = np.zeros(len(totals), ROW), np.zeros((len(totals), len(steps)))
    for name in totals.columns:
        facts[name] = totals[name].to_numpy()
    np.add.at(sums_us, (facts["key"].searchsorted(rows["key"]), rows["position"]), rows["time_us"].to_numpy())
    facts["time_us"] = sums_us.sum(axis=1) / steps.sum()
    return facts, sums_us / steps


def job_periods(traces: Iterable[Period], known: Mapping[Series, Profile]) -> list[Period]:
    """A week's traces as periods of the `known` jobs that they match, or of new ones."""
    profiles = dict(sorted(known.items(), key=lambda item: item[0].order))
    members: dict[tuple[Series, str | None], list[Period]] = defaultdict(list)
    for trace in sorted(traces, key=lambda trace: tuple(_profile(trace).rows["time_us"][: len(PARTS)])):
        profile = _profile(trace)
        scores = {its: _likeness(profile, other) for its, other in profiles.items() if its[1:] == trace.series[1:]}
        series = max(filter(scores.get, scores), key=scores.__getitem__, default=None) or _new_job(trace, scores)
        profiles.setdefault(series, profile)
        members[series, trace.version].append(trace)
    return [_pooled(series, its) for (series, _), its in members.items()]


def _profile(period: Period) -> Profile:
    assert period.profile is not None
    return period.profile


def _stem(name: str | None) -> str:
    """A job's name without the number or date of one run."""
    return _RUN_NUMBER.sub("", name or "").strip("-_.:/ ")


def _is_lasting(name: str | None) -> bool:
    return name is not None and not _RUN_NUMBER.search(name)


def _likeness(one: Profile, other: Profile) -> float:
    """Above zero if two profiles are of one job, and the higher the more of their kernels recur."""
    if one.world_size != other.world_size or _stem(one.name) != _stem(other.name):
        return 0.0
    if _is_lasting(one.name) and one.name == other.name:
        return 1.0
    flops = max(one.flops / other.flops, other.flops / one.flops) if one.flops and other.flops else None
    kernels, operators = _recurring(one, other, Row.KERNEL), _recurring(one, other, Row.OPERATOR)
    # A new library renames kernels under the same operators, and a CPU has only operators.
    renamed = operators >= SAME_OPERATORS and (
        kernels >= SOME_KERNELS or (flops or math.inf) <= SAME_FLOPS or Row.KERNEL not in one.rows["kind"]
    )
    return (kernels + operators) / 2 if (kernels >= SAME_KERNELS or renamed) and (flops or 1) <= SIMILAR_FLOPS else 0.0


def _recurring(one: Profile, other: Profile, kind: Row) -> float:
    """The share of the rows that have as many calls a step on both sides. Times only weigh them, as they may change."""
    ours, theirs = (its.rows[(its.rows["kind"] == kind) & ~its.rows["communication"]] for its in (one, other))
    _, here, there = np.intersect1d(ours["key"], theirs["key"], assume_unique=True, return_indices=True)
    calls = np.array([ours["calls"][here], theirs["calls"][there]])
    same = calls.max(axis=0) <= SAME_CALLS * calls.min(axis=0)
    if not same.any():
        return 0.0
    weights = [np.sqrt(rows["time_us"] + LEAST_US) for rows in (ours, theirs)]
    less, more = sorted(its[at[same]].sum() / its.sum() for its, at in zip(weights, (here, there), strict=True))
    return float(min(more, 2 * less))  # a job that has gained or lost some work is still that job


def _new_job(trace: Period, taken: Iterable[Series]) -> Series:
    """A series named after the job, or else after its size and the names of its work."""
    profile = _profile(trace)
    digest = hashlib.blake2b("\0".join(sorted(trace.operators.values())).encode(), digest_size=3).hexdigest()
    size = f"{profile.world_size}-rank{'s' * (profile.world_size > 1)}"
    name = profile.name if _is_lasting(profile.name) else f"{_stem(profile.name) or size}-{digest}"
    ops = {series.op for series in taken}
    numbered = (f"job {name}" + f"-{copy}" * (copy > 1) for copy in range(1, len(ops) + 2))
    return trace.series._replace(op=next(op for op in numbered if op not in ops))


def _pooled(series: Series, traces: Sequence[Period]) -> Period:
    """The means for one step and rank. Ranks go through a step together, so they are averaged position by position."""
    profiles = [_profile(trace) for trace in traces]
    every = np.concatenate([profile.rows for profile in profiles])
    keys, first, at = np.unique(every["key"], return_index=True, return_inverse=True)
    rows = every[first]
    for name in ("calls", "time_us"):
        rows[name] = np.bincount(at, every[name]) / len(profiles)
    [(positions, count)] = Counter(profile.steps_us.shape[1] for profile in profiles).most_common(1)
    steps_us = np.zeros((len(rows), positions))
    for profile in profiles:
        if profile.steps_us.shape[1] == positions:
            steps_us[keys.searchsorted(profile.rows["key"])] += profile.steps_us / count

    readings = np.zeros(len(rows), READING)
    readings["shape"]["key"] = readings["shape"]["operator"] = keys
    readings["shape"]["dims"], readings["calls"] = ABSENT, 1
    readings["time_us"], readings["source_id"] = np.maximum(rows["time_us"], LEAST_US), min(traces[0].paths)
    flops, runs = float(np.mean([its.flops for its in profiles])), {run for its in profiles for run in its.runs}
    profile = replace(profiles[0], flops=flops, rows=rows, steps_us=steps_us, runs=tuple(sorted(runs)))
    return replace(joined_origins(traces), series=series, readings=readings, profile=profile)


def compare_job(profile: Profile, last: Profile, medians: Records, baseline: Baseline, margin: float) -> Comparison:
    """The step, its parts, and each operator and kernel that takes enough time to matter. `margin` is a fraction."""
    pairs = Pairs.of(medians, baseline)
    at = profile.rows["key"].searchsorted(pairs.medians["shape"]["key"])
    rows, before_us = profile.rows[at], np.exp(pairs.before_log_us)
    noise = _variances(rows, profile.steps_us[at], last) * (1 + 1 / pairs.periods)
    deltas_us = pairs.medians["time_us"] - before_us
    margin_us = margin * before_us[STEP]
    least_us = min(WORK_MARGINS * margin_us, margin * before_us[COMPUTE])

    def in_step(index: int) -> float:
        """Waiting that leaves the step as long as it was costs nothing."""
        return float(np.median([0, deltas_us[index], deltas_us[STEP]]))

    def waiting(index: int) -> Band:
        """As a share of the step, since a short wait varies by many times its length."""
        band, weight = pairs.single("part", PARTS[index], index, noise), before_us[index] / before_us[STEP]
        return replace(
            band,
            log_ratio=math.log1p(max(deltas_us[index] / before_us[STEP], -0.99)),
            move=band.move * weight,
            variance=band.variance * max(weight, pairs.medians["time_us"][index] / pairs.medians["time_us"][STEP]) ** 2,
            matters=abs(in_step(index)) > margin_us / 2,
        )

    def working(index: int) -> Band:
        is_transfer = rows["communication"][index]
        delta_us = in_step(index) if is_transfer else deltas_us[index]
        band = pairs.single("part" if index == COMPUTE else "work", str(rows["key"][index]), index, noise)
        scale = COMMUNICATION_SCALE if is_transfer else 1
        return replace(
            band,
            log_ratio=scale * band.log_ratio,
            move=scale * band.move,
            variance=scale**2 * band.variance,
            pool="communication kernels" if is_transfer else "kernels",
            share=1 / math.sqrt(len(costly)),
            matters=not -margin_us < delta_us < (COMMUNICATION_MARGINS * margin_us if is_transfer else least_us),
        )

    is_costly = (rows["kind"] != Row.PART) & (np.maximum(before_us, pairs.medians["time_us"]) >= least_us)
    costly = [COMPUTE, *np.flatnonzero(is_costly).tolist()]
    whole = pairs.single("whole", WHOLE, STEP, noise)
    return pairs.compared("steps", whole, waiting(EXPOSED), waiting(IDLE), *map(working, costly))


def _variances(rows: Records, steps_us: Array, last: Profile) -> Array:
    """The variance of each row's log mean over the steps. What the last period's steps did too is no noise."""

    def relative(times_us: Array) -> Array:
        means_us = times_us.mean(axis=1, keepdims=True)
        return np.asarray((times_us - means_us) / np.maximum(means_us, LEAST_US))

    count, squares = steps_us.shape[1], np.square(relative(steps_us)).sum(axis=1)
    _, here, there = np.intersect1d(rows["key"], last.rows["key"], assume_unique=True, return_indices=True)
    if last.steps_us.shape[1] == count:
        paired = np.square(relative(steps_us[here]) - relative(last.steps_us[there])).sum(axis=1) / 2
        squares[here] = np.minimum(squares[here], paired)
    else:  # one step shows no spread, but the last period's may
        earlier = np.square(relative(last.steps_us[there])).mean(axis=1) * count
        squares[here] = np.maximum(squares[here], earlier)
    is_steady = np.where(rows["kind"] == Row.PART, rows["key"] == COMPUTE, ~rows["communication"])
    assumed = ASSUMED_STEPS * np.where(is_steady, KERNEL_SD, STEP_SD) ** 2
    return np.asarray((squares + assumed) / (count - 1 + ASSUMED_STEPS) / count)
