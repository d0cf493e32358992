"""A decided period as a row of results, with its explanation in words."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from calib.calibrate.drift import wording
from calib.calibrate.drift.bands import LEAST_CALLS
from calib.calibrate.drift.hosts import Culprit, Screening
from calib.calibrate.drift.job_changes import job_change
from calib.calibrate.drift.periods import Period
from calib.calibrate.drift.ratios import LEAST_SHAPES, by_scale
from calib.calibrate.drift.shape_changes import Change, shapes_change
from calib.calibrate.drift.verdicts import Decision, Test, Trial
from calib.timeline.diff import PARTS
from calib.warehouse.runs import RUN_OP

NEGLIGIBLE_SHARE = 0.5  # of the week's own variance: a smaller sampling error barely narrows the interval


def period_row(period: Period, shapes: int) -> dict[str, Any]:
    """The columns that every period has, compared or not."""
    parts_us = period.profile.rows["time_us"][: len(PARTS)].tolist() if period.profile else None
    return period.series._asdict() | {
        "week": period.week,
        "version": period.version,
        "change_id": period.change_id,
        "after": period.label,
        "shapes": shapes,
        "undated": period.loads == period.undated_loads,
        "last_source": max(period.paths),
        "parts_us": parts_us,
        "traces": sorted(period.paths) if period.profile else None,
    }


def slow_from_the_start(period: Period, screening: Screening) -> dict[str, Any]:
    """The `hosts` and `summary` of a series' first period, if some hosts or jobs were slower than their peers."""
    if not screening.culprits:
        return {}
    return {"hosts": ",".join(sorted(screening.slow)) or None, "summary": _of_culprits(period, screening.culprits)}


def finding(trial: Trial, decision: Decision, margin: float) -> dict[str, Any]:
    """The row of a compared period. `margin` is a fraction."""
    period, comparison, whole = trial.period, trial.comparison, trial.tests[0] if trial.tests else None
    log_ratio = whole.log_ratio if whole else comparison.log_ratio
    low, high = whole.interval if whole else (None, None)
    # An earlier baseline stands as much lower as its ratio is higher.
    baseline_log_cost = trial.baseline.level.log_cost + (whole.band.log_ratio - whole.log_ratio if whole else 0)
    row: dict[str, Any] = period_row(period, len(comparison.log_ratios)) | {
        "before": trial.track.label,
        "ratio": None if log_ratio is None else math.exp(log_ratio),
        "ratio_low": low,
        "ratio_high": high,
        "verdict": decision.verdict,
        "baseline_periods": trial.baseline.level.periods,
        "baseline_cost": math.exp(baseline_log_cost),
        "method": comparison.method,
        "hosts": ",".join(sorted(trial.screening.slow)) or None,
        "changed_with": "; ".join(_changed_with(trial)) or None,
    }
    if decision.verdict == "stable":
        return row | {"summary": f"Within the margin in {period.label}."}
    if decision.verdict == "undecided":
        to_settle = _to_settle(trial, margin)
        return row | {"to_settle": to_settle, "summary": f"Undecided in {period.label}. {to_settle}"}
    change, summary = _explained(trial, decision, row["changed_with"])
    return row | {
        "direction": wording.direction(change.log_ratio),
        "affected": change.affected,
        "affected_ratio": math.exp(change.log_ratio),
        "moved_most": change.moved_most,
        "summary": summary,
        "delta_us": change.delta_us,
        "path": period.paths[change.source_id],
    }


def _explained(trial: Trial, decision: Decision, changed_with: str | None) -> tuple[Change, str]:
    """The change that costs most, and a summary that begins with it."""
    period, culprits, shifted = trial.period, trial.screening.culprits, ""
    if decision.moved:
        seen, moved = _as_first_doubted(trial, decision.moved), decision.moved
        change = (
            job_change(seen, period.profile, moved) if period.profile else shapes_change(seen, moved, decision.found)
        )
        doubts = [test.doubt for test in decision.moved]
        since = doubts[0].since if all(doubts) and doubts[0] else period.label
        shifted = f"{change.opening} from {since}{f', with {changed_with}' if changed_with else ''}.{change.details}"
        if decision.verdict != "suspect":
            return change, f"{shifted} Beyond that, {_of_culprits(period, culprits)}" if culprits else shifted
    slow = Change(
        affected="; ".join(_culprit_name(period, culprit) for culprit in culprits[: wording.NAMED]),
        log_ratio=culprits[0].log_ratio,
        delta_us=culprits[0].delta_us,
        source_id=culprits[0].source_id,
        opening="",
    )
    elsewhere = f" The rest: {shifted}" if shifted and trial.kept_out.culprits else ""
    return slow, _of_culprits(period, culprits) + elsewhere


def _as_first_doubted(trial: Trial, tests: Sequence[Test]) -> Trial:
    """The trial with the baseline from before a late finding began, which has since been drawn towards it."""
    offsets = np.zeros(len(trial.comparison.log_ratios))
    for test in tests:
        offsets[test.band.members] = test.log_ratio - test.band.log_ratio if test.doubt else offsets[test.band.members]
    old = trial.comparison
    return replace(
        trial, comparison=replace(old, before_log_us=old.before_log_us - offsets, log_ratios=old.log_ratios + offsets)
    )


def _culprit_name(period: Period, culprit: Culprit) -> str:
    if culprit.is_job:
        return f"the job of {wording.short_path(period.paths[culprit.source_id])}"
    return wording.listed("host", culprit.hosts)


def _of_culprits(period: Period, culprits: Sequence[Culprit]) -> str:
    """Each slow host or job with its own factor, and for the costliest where that shows."""
    first, *others = culprits
    text = f"{wording.change(first.log_ratio)} on {_culprit_name(period, first)} than elsewhere in {period.label}"
    if period.series.is_collective:
        shapes = first.readings["shape"]
        scales = by_scale(shapes, np.arange(len(shapes))).values()
        sizes = max(scales, key=lambda its: (first.readings["time_us"][its] - first.expected_us[its]).sum())
        rates = wording.bandwidths(period, shapes[sizes], first.expected_us[sizes], first.readings["time_us"][sizes])
        text += f", at {wording.scale_and_sizes(shapes[sizes])} ({rates})"
    log = "" if first.is_job else f" See {wording.short_path(period.paths[first.source_id])}."
    rest = [f"{wording.change(its.log_ratio)} on {_culprit_name(period, its)}" for its in others]
    return f"{text}.{log}" + (f" Also {wording.first_few(rest)}." if rest else "")


def _changed_with(trial: Trial) -> Iterable[str]:
    period, track = trial.period, trial.track
    if period.version != track.version:
        yield f"version {track.version or 'unknown'} → {period.version or 'unknown'}"
    if period.drivers and track.drivers and period.drivers != track.drivers:
        yield f"driver {', '.join(sorted(track.drivers))} → {', '.join(sorted(period.drivers))}"
    hosts = frozenset().union(*period.hosts.values())
    if track.hosts and hosts - track.hosts:
        yield wording.listed("new host", hosts - track.hosts)
    elif hosts and track.hosts - hosts:
        yield wording.listed("absent host", track.hosts - hosts)


def _to_settle(trial: Trial, margin: float) -> str:
    is_runs, shapes = trial.period.series.op == RUN_OP, len(trial.comparison.log_ratios)
    if not trial.tests:
        if is_runs:
            return "Repeat a configuration that was run before."
        again = f"{LEAST_SHAPES} of the earlier shapes again ({shapes} recur)"
        return f"Measure {again}, or the costliest of them {LEAST_CALLS} times a week."
    test = trial.tests[0]
    change = math.expm1(test.log_ratio)
    if abs(change) > margin:
        return "Measure another week: the change is beyond the margin, but could still be chance."
    # The sampling variance that would bring the interval inside the margin, or else level with the week's own.
    shared = test.weekly_sd**2 * test.band.exposure
    deviations = (math.log(test.interval[1]) - test.log_ratio) / math.sqrt(test.band.variance + shared)
    wanted = max((math.log1p(margin - abs(change)) / deviations) ** 2 - shared, shared * NEGLIGIBLE_SHARE)
    if test.band.variance <= wanted:
        weekly = f"{test.weekly_sd:.1%}"
        return f"Measure more weeks, or widen the margin: it is within chance of this, as weeks may vary by {weekly}."
    method = trial.comparison.method
    unit = method if method in ("runs", "calls", "steps") else "matching shapes"
    return f"Measure about {math.ceil(test.band.variance / wanted)} times as many {unit}."
