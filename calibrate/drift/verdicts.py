"""Significance tests of a period's ratios, and its verdict."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from calib.calibrate.drift.bands import Band, Comparison
from calib.calibrate.drift.hosts import Screening
from calib.calibrate.drift.periods import Array, Period, Records
from calib.calibrate.drift.state import Baseline, Doubt, Track

Verdict = Literal["drift", "local", "suspect", "stable", "undecided"]

CHANGES: tuple[Verdict, ...] = ("drift", "local", "suspect")
# Chosen on the simulations of benchmarks/drift_rates.py. A new version makes a real change likelier.
FALSE_DISCOVERY_RATE, UPGRADE_DISCOVERY_RATE = 0.015, 0.05
WHOLE_SHARE = 2 / 3  # of a period's allowance for error; its other bands divide the rest
DOUBT_PENALTY = 4  # on the p-value of periods that are pooled because they looked alike
CONFIDENCE = 0.95


@dataclass(frozen=True)
class Test:
    """A band's ratio against all that could move it by chance. Whole periods vary by one of `sds`, with `chances`.

    With a `doubt`, the ratio is that of all the periods since it arose, to the baseline of that time.
    """

    band: Band
    sds: Array
    chances: Array
    doubt: Doubt | None = None

    @property
    def log_ratio(self) -> float:
        """What is tested."""
        return self.doubt.log_ratio if self.doubt else self.band.log_ratio

    @property
    def weekly_sd(self) -> float:
        """The expected standard deviation of a whole period."""
        return math.sqrt(self.chances @ self.sds**2)

    def _beyond(self, reach: float) -> float:
        from scipy.special import erfc

        exposure = self.doubt.exposure if self.doubt else self.band.exposure
        variances = (self.band.variance / self.band.exposure + self.sds**2) * exposure
        return float(self.chances @ erfc(reach / np.sqrt(2 * variances)))

    @cached_property
    def p_value(self) -> float:
        """Two-sided, against no change."""
        return self._beyond(abs(self.log_ratio)) * (DOUBT_PENALTY if self.doubt else 1)

    @cached_property
    def interval(self) -> tuple[float, float]:
        """The ratio's 95% interval."""
        from scipy.optimize import brentq

        widest = 3 * math.sqrt(2 * (self.band.variance + self.sds.max() ** 2))
        reach = brentq(lambda reach: self._beyond(reach) - (1 - CONFIDENCE), 0, widest)
        return math.exp(self.log_ratio - reach), math.exp(self.log_ratio + reach)

    def is_beyond(self, margin: float) -> bool:
        """Whether the estimate, not the interval's end, is large enough to matter. `margin` is a fraction."""
        return self.band.matters and abs(math.expm1(self.log_ratio)) > margin


@dataclass(frozen=True, slots=True, kw_only=True)
class Trial:
    """A period against its baseline. `medians` leave out the hosts and jobs that are `kept_out`."""

    period: Period
    track: Track
    baseline: Baseline
    screening: Screening
    kept_out: Screening
    medians: Records
    comparison: Comparison
    is_upgrade: bool  # a new version, in a series that doesn't get one every week
    tests: tuple[Test, ...] = ()

    @property
    def hosts(self) -> frozenset[str]:
        """The hosts whose measurements count."""
        return frozenset().union(*(hosts for hosts in self.period.hosts.values() if not hosts & self.kept_out.slow))

    def scores(self) -> Array:
        """Each test's p-value over its allowance for error, after Benjamini and Hochberg's step among the bands."""
        rate = UPGRADE_DISCOVERY_RATE if self.is_upgrade else FALSE_DISCOVERY_RATE
        p_values = np.array([test.p_value for test in self.tests])
        parts = _adjusted(p_values[1:]) if len(p_values) > 2 else p_values[1:]
        return np.asarray(np.append(p_values[:1] / WHOLE_SHARE, parts / (1 - WHOLE_SHARE)) / rate)


@dataclass(frozen=True, slots=True)
class Decision:
    """A verdict. `found` has every test that shows a change, and `moved` those of the direction that is reported."""

    verdict: Verdict
    moved: tuple[Test, ...] = ()
    found: tuple[Test, ...] = ()


def _adjusted(p_values: Array) -> Array:
    from scipy.stats import false_discovery_control

    return np.asarray(false_discovery_control(p_values.clip(max=1)))


def discovery_limit(scores: Sequence[float]) -> float:
    """The score up to which a test is significant, by Benjamini and Hochberg's rule on each period's least score."""
    limits = np.arange(1, len(scores) + 1) / max(len(scores), 1)
    return float(limits[np.sort(scores) <= limits].max(initial=0.0))


def decide(trial: Trial, significant: Sequence[bool], margin: float, kept: Verdict | None) -> Decision:
    """The verdict. One that was `kept` from an earlier release stands while the ratio is beyond the margin."""
    large = [(test, flag) for test, flag in zip(trial.tests, significant, strict=True) if test.is_beyond(margin)]
    found = tuple(test for test, flag in large if flag)
    whole = trial.tests[0] if trial.tests else None
    if kept in ("drift", "local") and large:
        found = found or (min((test for test, _ in large), key=lambda test: test.p_value),)
    moved = tuple(test for test in found if test.log_ratio > 0) or found
    if kept in ("drift", "local") and moved:
        return Decision(kept, moved, found)
    # Once slow hosts are accepted they count, and the shift that they bring is the same change.
    worst = max((test.log_ratio for test in moved), default=0.0)
    if trial.screening.culprits and (kept or not trial.kept_out.culprits or trial.screening.log_ratio > worst):
        return Decision("suspect", moved, found)
    if moved:
        return Decision("drift" if moved[0] is whole else "local", moved, found)
    inside = whole is not None and all(abs(end - 1) <= margin for end in whole.interval)
    return Decision("stable" if inside else "undecided")
