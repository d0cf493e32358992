"""What changed in a series of shapes: which of them, at which scale, or in which configuration."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from calib.calibrate.drift import wording
from calib.calibrate.drift.bands import Band
from calib.calibrate.drift.periods import Indices
from calib.calibrate.drift.ratios import by_scale
from calib.calibrate.drift.runs import is_step_time
from calib.calibrate.drift.verdicts import Test, Trial
from calib.warehouse.runs import RUN_OP

MINOR_SHARE = 0.1  # what adds less than this, beside what adds most, isn't named
TYPICAL_SHARE = 0.75
STANDS_OUT = 1.5  # a part whose log ratio is this many times the whole's is the change


@dataclass(frozen=True, slots=True, kw_only=True)
class Change:
    """What changed and by how much. The summary is `opening`, when and with what, then `details`."""

    affected: str
    log_ratio: float
    delta_us: float | None
    source_id: int
    opening: str
    details: str = ""
    moved_most: str | None = None


def costliest(trial: Trial, bands: Iterable[Band]) -> Band | None:
    """The band whose time changed most."""
    return max(bands, key=lambda band: abs(trial.comparison.delta_us(band.members)), default=None)


def shapes_change(trial: Trial, moved: Sequence[Test], found: Sequence[Test]) -> Change:
    """The change in a benchmark, in traced calls or in runs. `moved` has the tests of the direction to report."""
    comparison, is_whole = trial.comparison, moved[0].band.kind == "whole"
    part = costliest(trial, (test.band for test in moved[is_whole:]))
    lead = moved[0] if is_whole else next(test for test in moved if test.band is part)
    medians, movers = comparison.medians, _movers(trial, lead.band)
    names = wording.shape_names(trial.period, medians["shape"][movers])
    changes = np.expm1(comparison.log_ratios[movers])
    if is_whole:
        affected = "all runs" if trial.period.series.op == RUN_OP else lead.band.name
    elif lead.band.kind == "third":
        times_us = medians["time_us"][lead.band.members]
        ends = " to ".join(map(wording.figure, (times_us.min(), times_us.max())))
        affected = f"{lead.band.name} of the shapes ({ends} µs)"
    else:
        affected = "; ".join(names)
    change = Change(
        affected=affected,
        log_ratio=lead.log_ratio,
        delta_us=comparison.delta_us(lead.band.members),
        source_id=int(medians["source_id"][movers[0]]),
        opening=wording.change(lead.log_ratio) + ("" if is_whole else f" in {affected}"),
        moved_most="; ".join(f"{name} ({its:+.0%})" for name, its in zip(names, changes, strict=True)),
    )
    if trial.period.series.op == RUN_OP:
        return _of_runs(trial, change, moved, found)
    if trial.period.series.is_collective:
        return _of_scales(trial, change, lead, found)
    if is_whole and trial.period.series.timing != "benchmark":
        at = max(lead.band.members, key=lambda at: lead.log_ratio * comparison.delta_us(np.array([at])))
        [name] = wording.shape_names(trial.period, medians["shape"][[at]])
        each = wording.times(math.exp(comparison.before_log_us[at]), medians["time_us"][at])
        return replace(change, details=f" Costliest: {name} ({each} a call).")
    return change


def _movers(trial: Trial, band: Band) -> Indices:
    """The shapes that add most to a band's ratio."""
    parts = band.weights * trial.comparison.log_ratios[band.members] * np.sign(band.log_ratio)
    first = np.argsort(-parts, kind="stable")[: wording.NAMED]
    return band.members[first].compress(parts[first] >= min(MINOR_SHARE * parts.max(), parts.max()))


def _by_cost(trial: Trial, groups: Iterable[Indices]) -> list[Indices]:
    """Slowdowns first, and the most time first."""
    comparison = trial.comparison
    return sorted(groups, key=lambda its: (comparison.log_ratios[its].mean() <= 0, -abs(comparison.delta_us(its))))


def _moved_sizes(trial: Trial, test: Test) -> Iterable[Indices]:
    """At each of a band's scales, the sizes that moved at least half as much as the band."""
    comparison, members = trial.comparison, test.band.members
    moved = members[comparison.log_ratios[members] / test.log_ratio >= 0.5]
    return by_scale(comparison.medians["shape"], moved if len(moved) else members).values()


def _of_scales(trial: Trial, change: Change, lead: Test, found: Sequence[Test]) -> Change:
    """A collective's change at its costliest scale, with the other scales that moved."""
    comparison, shapes = trial.comparison, trial.comparison.medians["shape"]
    regimes = [test for test in found if test.band.kind == "scale"]
    if not any(test.log_ratio * lead.log_ratio > 0 for test in regimes):
        regimes.append(lead)
    groups: list[Indices] = []
    for sign in (1, -1):
        moved = [sizes for test in regimes if sign * test.log_ratio > 0 for sizes in _moved_sizes(trial, test)]
        groups += by_scale(shapes, np.unique(np.concatenate(moved))).values() if moved else ()
    first, *others = groups = _by_cost(trial, groups)

    def told(sizes: Indices) -> str:
        """The bandwidth is that of the largest size, so the range ends at one that moved as the range did."""
        ratios = comparison.log_ratios[sizes]
        sizes = sizes[: np.flatnonzero(ratios * ratios.mean() >= TYPICAL_SHARE * ratios.mean() ** 2)[-1] + 1]
        before_us, after_us = np.exp(comparison.before_log_us[sizes]), comparison.medians["time_us"][sizes]
        rates = wording.bandwidths(trial.period, shapes[sizes], before_us, after_us)
        size = wording.change(ratios.mean())
        return f"{size} at {wording.scale_and_sizes(shapes[sizes])} ({rates})"

    source_id, log_ratio = int(comparison.medians["source_id"][first[-1]]), float(comparison.log_ratios[first].mean())
    log = f" See {wording.short_path(trial.period.paths[source_id])}."
    affected = wording.first_few([told(sizes) for sizes in groups])
    if lead.band.kind == "whole" and log_ratio / lead.log_ratio < STANDS_OUT:
        details = f" Costliest: {told(first)}.{log}"
        return replace(change, affected=f"{change.affected}: {affected}", source_id=source_id, details=details)
    also = f" Also {told(others[0])}{f', and {len(others) - 1} more' * (len(others) > 1)}." if others else ""
    return replace(
        change,
        affected=affected,
        log_ratio=log_ratio,
        delta_us=sum(comparison.delta_us(its) for its in groups if comparison.log_ratios[its].mean() * log_ratio > 0),
        source_id=source_id,
        opening=told(first),
        details=log + also,
    )


def _of_runs(trial: Trial, change: Change, moved: Sequence[Test], found: Sequence[Test]) -> Change:
    """The change of the costliest configuration, with the others that moved."""
    comparison, whole = trial.comparison, moved[0] if moved[0].band.kind == "whole" else None
    each = [test.band.members for test in found if test.band.kind == "configuration"]
    if whole and not any(test.band.kind == "configuration" for test in moved):
        each.append(_movers(trial, whole.band)[:1])
    indices = np.concatenate(_by_cost(trial, each))
    first, medians, log_ratio = indices[0], comparison.medians, float(comparison.log_ratios[indices[0]])
    name, *others = wording.shape_names(trial.period, medians["shape"][indices])
    is_timed = is_step_time(trial.period.operators[int(medians["shape"]["operator"][first])])
    step = f" ({wording.times(math.exp(comparison.before_log_us[first]), medians['time_us'][first])} a step)" * is_timed
    told = f"{wording.change(log_ratio)} in {name}{step}"
    rest = [
        f"{wording.change(comparison.log_ratios[at])} in {its}" for at, its in zip(indices[1:], others, strict=True)
    ]
    change = replace(change, delta_us=comparison.delta_us(indices[:1]) if is_timed else None)
    if whole and len(medians) > 1 and log_ratio / whole.log_ratio < STANDS_OUT:
        return replace(change, affected=f"all runs: {'; '.join([name, *others])}", details=f" Costliest: {told}.")
    also = f" Also {rest[0]}{f', and {len(rest) - 1} more' * (len(rest) > 1)}." if rest else ""
    return replace(change, affected="; ".join([name, *others]), log_ratio=log_ratio, opening=told, details=also)
