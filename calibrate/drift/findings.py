"""A decided period as a row of results, with its explanation in words."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from calib.calibrate.drift.hosts import Screening
from calib.calibrate.drift.periods import RUN_OP, Indices, Period, shape_names
from calib.calibrate.drift.ratios import BUSIEST, CONFIGURATION, LEAST_CALLS, LEAST_SHAPES, Band
from calib.calibrate.drift.verdicts import INTERVAL_DEVIATIONS, Decision, Trial

NAMED_SHAPES = 3
NAMED_HOSTS = 6
NEGLIGIBLE_SHARE = 0.5  # of the week's own variance: a smaller sampling error barely narrows the interval
MINOR_SHARE = 0.1  # a shape that adds less than this, beside the one that adds most, isn't named


def period_row(period: Period, shapes: int) -> dict[str, Any]:
    """The columns that every period has, compared or not."""
    return period.series._asdict() | {
        "week": period.week,
        "version": period.version,
        "change_id": period.change_id,
        "after": period.label,
        "shapes": shapes,
        "undated": period.loads == period.undated_loads,
    }


def slow_from_the_start(period: Period, screening: Screening) -> dict[str, Any]:
    """The `hosts` and `summary` of a series' first period, if some hosts were slower than their peers."""
    if not screening.slow:
        return {}
    summary = _on_hosts(math.exp(screening.log_ratio), _listed("host", screening.slow), period.label)
    return {"hosts": ",".join(sorted(screening.slow)), "summary": summary}


def _on_hosts(ratio: float, hosts: str, when: str) -> str:
    return f"{ratio - 1:.1%} slower on {hosts} than elsewhere in {when}."


def finding(trial: Trial, decision: Decision, margin: float) -> dict[str, Any]:
    """The row of a compared period. `margin` is a fraction."""
    comparison, log_ratio = trial.comparison, trial.comparison.log_ratio
    low, high = trial.tests[0].interval if trial.tests else (None, None)
    affected, affected_log_ratio = _affected(trial, decision)
    row = period_row(trial.period, len(comparison.log_ratios)) | {
        "before": trial.track.label,
        "ratio": None if log_ratio is None else math.exp(log_ratio),
        "ratio_low": low,
        "ratio_high": high,
        "verdict": decision.verdict,
        "direction": None if affected_log_ratio is None else _direction(affected_log_ratio),
        "baseline_periods": trial.baseline.level.periods,
        "baseline_cost": math.exp(trial.baseline.level.log_cost),
        "method": comparison.method,
        "affected": affected,
        "affected_ratio": None if affected_log_ratio is None else math.exp(affected_log_ratio),
        "hosts": ",".join(sorted(trial.screening.slow)) or None,
        "changed_with": "; ".join(_changed_with(trial)) or None,
        "moved_most": _moved_most(trial, decision.moved.band) if decision.moved else None,
        "to_settle": _to_settle(trial, margin) if decision.verdict == "undecided" else None,
    }
    return row | {"summary": _summary(row, trial)}


def _affected(trial: Trial, decision: Decision) -> tuple[str | None, float | None]:
    """What changed, and its log ratio."""
    if decision.verdict == "suspect":
        return _listed("host", trial.screening.slow), trial.screening.log_ratio
    if decision.moved is None:
        return None, None
    band = decision.moved.band
    if band.name in (BUSIEST, CONFIGURATION):
        names = shape_names(trial.period, trial.comparison.medians["shape"][_movers(trial, band)])
        return "; ".join(names), band.log_ratio
    if decision.verdict == "drift":
        return "all runs" if trial.period.series.op == RUN_OP else band.name, band.log_ratio
    times_us = trial.comparison.medians["time_us"][band.members]
    return f"{band.name} of the shapes ({_micros(times_us.min())} to {_micros(times_us.max())} µs)", band.log_ratio


def _micros(time_us: float) -> str:
    return f"{time_us:,.0f}" if time_us >= 100 else f"{time_us:.3g}"


def _direction(log_ratio: float) -> str:
    return "slower" if log_ratio > 0 else "faster"


def _listed(noun: str, names: Iterable[str]) -> str:
    ordered = sorted(names)
    more = f" and {len(ordered) - NAMED_HOSTS} more" if len(ordered) > NAMED_HOSTS else ""
    return f"{noun}{'s' * (len(ordered) > 1)} {', '.join(ordered[:NAMED_HOSTS])}{more}"


def _changed_with(trial: Trial) -> Iterable[str]:
    period, track = trial.period, trial.track
    if period.version != track.version:
        yield f"version {track.version or 'unknown'} → {period.version or 'unknown'}"
    if period.drivers and track.drivers and period.drivers != track.drivers:
        yield f"driver {', '.join(sorted(track.drivers))} → {', '.join(sorted(period.drivers))}"
    hosts = frozenset().union(*period.hosts.values())
    if track.hosts and hosts - track.hosts:
        yield _listed("new host", hosts - track.hosts)
    elif hosts and track.hosts - hosts:
        yield _listed("absent host", track.hosts - hosts)


def _movers(trial: Trial, band: Band) -> Indices:
    """The shapes that add most to a band's ratio."""
    parts = band.weights * trial.comparison.log_ratios[band.members] * np.sign(band.log_ratio)
    first = np.argsort(-parts, kind="stable")[:NAMED_SHAPES]
    return band.members[first].compress(parts[first] >= MINOR_SHARE * parts.max())


def _moved_most(trial: Trial, band: Band) -> str:
    movers = _movers(trial, band)
    names = shape_names(trial.period, trial.comparison.medians["shape"][movers])
    changes = np.expm1(trial.comparison.log_ratios[movers])
    return "; ".join(f"{name} ({change:+.0%})" for name, change in zip(names, changes, strict=True))


def _to_settle(trial: Trial, margin: float) -> str:
    is_runs, shapes = trial.period.series.op == RUN_OP, len(trial.comparison.log_ratios)
    if not trial.tests:
        if is_runs:
            return "Repeat a configuration that was run before."
        again = f"{LEAST_SHAPES} of the earlier shapes again ({shapes} recur)"
        return f"Measure {again}, or the costliest of them {LEAST_CALLS} times a week."
    test = trial.tests[0]
    change = math.expm1(test.band.log_ratio)
    if abs(change) > margin:
        return "Measure another week: the change is beyond the margin, but could still be chance."
    # The sampling variance that would bring the interval inside the margin, or else level with the week's own.
    room = math.log1p(margin - abs(change))
    wanted = max((room / INTERVAL_DEVIATIONS) ** 2 - test.shared_variance, test.shared_variance * NEGLIGIBLE_SHARE)
    if test.band.variance <= wanted:
        weekly = f"{test.weekly_sd:.1%}"
        return f"Measure more weeks, or widen the margin: it is within chance of this, as whole weeks vary by {weekly}."
    unit = {"runs": "runs", "calls": "calls"}.get(trial.comparison.method, "matching shapes")
    return f"Measure about {math.ceil(test.band.variance / wanted)} times as many {unit}."


def _summary(row: dict[str, Any], trial: Trial) -> str:
    when, beside = row["after"], f", with {row['changed_with']}" if row["changed_with"] else ""
    if row["verdict"] == "stable":
        return f"Within the margin in {when}."
    if row["verdict"] == "undecided":
        return f"Undecided in {when}. {row['to_settle']}"
    size = f"{abs(row['affected_ratio'] - 1):.1%} {row['direction']}"
    if row["verdict"] == "suspect":
        return _on_hosts(row["affected_ratio"], row["affected"], when)
    place = f" in {row['affected']}" if row["verdict"] == "local" else ""
    hosts = f" Slower still on {_listed('host', trial.screening.slow)}." if trial.screening.slow else ""
    return f"{size}{place} from {when}{beside}.{hosts}"
