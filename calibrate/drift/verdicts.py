"""Significance tests of a period's ratios, and its verdict."""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal

from calib.calibrate.drift.hosts import Screening
from calib.calibrate.drift.periods import Period, Records
from calib.calibrate.drift.ratios import Band, Comparison
from calib.calibrate.drift.state import Baseline, Move, Track

Verdict = Literal["drift", "local", "suspect", "stable", "undecided"]

CHANGES: tuple[Verdict, ...] = ("drift", "local", "suspect")
FALSE_DISCOVERY_RATE = 0.05
INTERVAL_DEVIATIONS = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True, slots=True)
class Test:
    """A band's ratio against all that could move it by chance."""

    band: Band
    weekly_sd: float

    @property
    def shared_variance(self) -> float:
        """The part of the variance that more shapes can't average away."""
        return self.weekly_sd**2 * self.band.exposure

    @property
    def error(self) -> float:
        """The standard error of the log ratio."""
        return math.sqrt(self.band.variance + self.shared_variance)

    @property
    def p_value(self) -> float:
        """Two-sided, against no change."""
        return math.erfc(abs(self.band.log_ratio) / self.error / math.sqrt(2))

    @property
    def interval(self) -> tuple[float, float]:
        """The ratio's 95% interval."""
        reach = INTERVAL_DEVIATIONS * self.error
        return math.exp(self.band.log_ratio - reach), math.exp(self.band.log_ratio + reach)


@dataclass(frozen=True, slots=True, kw_only=True)
class Trial:
    """A period against its baseline. `medians` leave out the hosts that are `kept_out`."""

    period: Period
    track: Track
    baseline: Baseline
    screening: Screening
    kept_out: frozenset[str]
    medians: Records
    comparison: Comparison
    tests: tuple[Test, ...] = ()

    def move(self, band: Band, *, was_change: bool = False) -> Move:
        """A band's ratio as evidence of the series' noise."""
        return Move(band.log_ratio / math.sqrt(band.exposure), was_change, self.period.version != self.track.version)

    @property
    def hosts(self) -> frozenset[str]:
        """The hosts whose measurements count."""
        return frozenset().union(*(hosts for hosts in self.period.hosts.values() if not hosts & self.kept_out))


@dataclass(frozen=True, slots=True)
class Decision:
    """A verdict, and the test that shows that the series has moved, if it has."""

    verdict: Verdict
    moved: Test | None


def discoveries(p_values: list[float]) -> list[bool]:
    """Which tests are significant, by Benjamini and Hochberg's rule."""
    if min(p_values, default=1.0) > FALSE_DISCOVERY_RATE:
        return [False] * len(p_values)
    from statsmodels.stats.multitest import multipletests

    return list(multipletests(p_values, alpha=FALSE_DISCOVERY_RATE, method="fdr_bh")[0])


def decide(trial: Trial, significant: list[bool], margin: float) -> Decision:
    """The first verdict that applies. `margin` is a fraction, and applies to the estimate, not the interval's end."""
    found = [
        test
        for test, flag in zip(trial.tests, significant, strict=True)
        if flag and abs(math.expm1(test.band.log_ratio)) > margin
    ]
    whole = trial.tests[0] if trial.tests else None
    moved = whole if any(test is whole for test in found) else min(found, key=lambda test: test.p_value, default=None)
    # Once slow hosts are accepted they count, and the shift that they bring is the same change.
    if trial.screening.slow and not (moved and trial.kept_out):
        return Decision("suspect", moved)
    if moved:
        return Decision("drift" if moved is whole else "local", moved)
    inside = whole is not None and all(abs(end - 1) <= margin for end in whole.interval)
    return Decision("stable" if inside else "undecided", None)
