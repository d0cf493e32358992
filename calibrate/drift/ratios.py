"""How a period's times compare with its baseline's, overall and in bands of shapes."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from calib.calibrate.drift.periods import RUN_OP, Array, Indices, Period, Records, match_shapes, robust_sd
from calib.calibrate.drift.state import Baseline
from calib.calibrate.drift.unmatched import Expected, expect
from calib.warehouse.devices import Device

Method = Literal["shapes", "calls", "runs", "model", "too few"]

LEAST_SHAPES = 10
LEAST_GROUPS = 10  # clustered errors are unreliable with fewer
LEAST_CALLS = 20
LEAST_TIME_SHARE = 0.1  # unrelated jobs share a few tiny calls, and those can't speak for a series
LEAST_FOR_THIRDS = 24
LEAST_FOR_SPREAD = 8
LEAST_RUN_SD = 0.015  # between repeats of a whole run; the GH200 campaign's steady rates differ by 1.1%

WHOLE, BUSIEST, CONFIGURATION = "all shapes", "the shapes that take the time", "one configuration"
THIRDS = ("the smallest third", "the middle third", "the largest third")


@dataclass(frozen=True, slots=True)
class Band:
    """The weighted mean log ratio of some shapes. Its variance leaves out the noise that a whole period shares."""

    name: str
    members: Indices
    weights: Array
    log_ratio: float
    variance: float
    exposure: float  # 1 + 1/j, against a baseline of j periods: the multiple of a period's shared variance to add


@dataclass(frozen=True, slots=True)
class Comparison:
    """Each compared shape's log ratio. The first band is the whole; too few shapes have none."""

    method: Method
    medians: Records
    before_log_us: Array
    log_ratios: Array
    bands: tuple[Band, ...]

    @property
    def log_ratio(self) -> float | None:
        """The mean log ratio, if any shape could be compared."""
        return float(self.log_ratios.mean()) if len(self.log_ratios) else None

    def shifts_at(self, log_us: Array) -> Array:
        """The log ratio to expect of shapes that took these log times before."""
        bands = [band for band in self.bands if band.name in THIRDS] or self.bands[:1]
        centres = np.array([self.before_log_us[band.members].mean() for band in bands])
        order = np.argsort(centres)
        return np.asarray(np.interp(log_us, centres[order], np.array([band.log_ratio for band in bands])[order]))


@dataclass(frozen=True)
class _Pairs:
    """Shapes on both sides: the new medians, and the baseline's view of them."""

    medians: Records
    before: Records
    before_log_us: Array
    periods: Array

    def where(self, chosen: np.typing.NDArray[np.bool_]) -> "_Pairs":
        return _Pairs(self.medians[chosen], self.before[chosen], self.before_log_us[chosen], self.periods[chosen])

    @cached_property
    def log_ratios(self) -> Array:
        return np.asarray(np.log(self.medians["time_us"]) - self.before_log_us)

    @property
    def busy(self) -> np.typing.NDArray[np.bool_]:
        return np.asarray(np.minimum(self.medians["calls"], self.before["calls"]) >= LEAST_CALLS)

    def noise(self, least_sd: float = 0.0) -> Array:
        """The variance of each log ratio, from its repeats."""
        new, old = (np.maximum(side["noise"], least_sd**2 / side["calls"]) for side in (self.medians, self.before))
        return np.asarray(new + old / self.periods)

    def own_noise(self, least_sd: float = 0.0) -> Array:
        """As `noise`, but no less than the shapes' ratios scatter: each can have a bad week of its own."""
        scatter = robust_sd(self.log_ratios) if len(self.medians) >= LEAST_FOR_SPREAD else 0.0
        return np.maximum(self.noise(least_sd), scatter**2)

    def weighted(self, name: str, members: Indices, weights: Array, noise: Array) -> Band:
        shares = weights / weights.sum()
        mean, variance = shares @ self.log_ratios[members], shares**2 @ noise[members]
        return Band(
            name, members, shares, float(mean), float(variance), 1 + float(shares @ (1 / self.periods[members]))
        )

    def evenly(self, noise: Array) -> Band:
        return self.weighted(WHOLE, np.arange(len(noise)), np.ones(len(noise)), noise)

    def regressed(self, name: str, members: Indices) -> Band:
        exposure = 1 + float(np.mean(1 / self.periods[members]))
        return _regressed(name, members, self.log_ratios, self.medians["shape"]["group"], 0.0, exposure)

    def compared(self, method: Method, *bands: Band) -> Comparison:
        return Comparison(method, self.medians, self.before_log_us, self.log_ratios, bands)


def compare(period: Period, medians: Records, baseline: Baseline, device: Device, seed: int) -> Comparison:
    """Compare by the most direct method that the shapes allow."""
    here, there = match_shapes(medians, baseline.known)
    pairs = _Pairs(medians.take(here), baseline.known.take(there), baseline.log_us[there], baseline.periods[there])
    if period.series.op == RUN_OP:
        return _by_runs(pairs) if len(here) else pairs.compared("too few")
    if len(here) >= LEAST_SHAPES:
        thirds = _thirds(pairs.before_log_us + pairs.log_ratios / 2)  # by one side alone, noise would look like a slope
        return pairs.compared("shapes", *(pairs.regressed(*band) for band in thirds), *_busiest(pairs))
    busy = pairs.where(pairs.busy)
    if len(busy.medians) and _time_us(busy.medians) >= LEAST_TIME_SHARE * _time_us(medians):
        return busy.compared("calls", busy.evenly(busy.own_noise()), *_busiest(busy))
    expected = expect(period, medians, baseline, device, seed, LEAST_SHAPES)
    return _by_model(expected, baseline) if expected else pairs.compared("too few")


def _time_us(medians: Records) -> float:
    return float(medians["calls"] @ medians["time_us"])


def _by_runs(pairs: _Pairs) -> Comparison:
    noise, count = pairs.own_noise(LEAST_RUN_SD), len(pairs.medians)
    whole = pairs.regressed(WHOLE, np.arange(count)) if count >= LEAST_SHAPES else pairs.evenly(noise)
    each = [pairs.weighted(CONFIGURATION, np.array([index]), np.ones(1), noise) for index in range(count)]
    return pairs.compared("runs", whole, *(each if count > 1 else ()))


def _by_model(expected: Expected, baseline: Baseline) -> Comparison:
    log_ratios = np.log(expected.medians["time_us"]) - expected.log_us
    groups, exposure = expected.medians["shape"]["group"], 1 + 1 / baseline.level.periods
    bands = tuple(
        _regressed(name, members, log_ratios, groups, expected.variance_of_mean(members), exposure)
        for name, members in _thirds(expected.log_us)
    )
    return Comparison("model", expected.medians, expected.log_us, log_ratios, bands)


def _thirds(sizes: Array) -> list[tuple[str, Indices]]:
    """All shapes, then each third by size if there are enough."""
    order = np.argsort(sizes, kind="stable")
    thirds = zip(THIRDS, np.array_split(order, len(THIRDS)), strict=True) if len(sizes) >= LEAST_FOR_THIRDS else ()
    return [(WHOLE, order), *thirds]


def _busiest(pairs: _Pairs) -> list[Band]:
    """The ratio of a job's time, in which two heavy shapes outweigh two dozen light ones."""
    members = np.flatnonzero(pairs.busy)
    if not len(members) or len(pairs.medians) == 1:
        return []
    time_us = pairs.medians["calls"] * np.exp(pairs.before_log_us + pairs.log_ratios / 2)
    return [pairs.weighted(BUSIEST, members, time_us[members], pairs.own_noise())]


def _regressed(name: str, members: Indices, log_ratios: Array, groups: Records, extra: float, exposure: float) -> Band:
    from statsmodels.regression.linear_model import OLS

    names, clusters = np.unique(groups[members], return_inverse=True)
    model = OLS(log_ratios[members], np.ones((len(members), 1)), hasconst=True)
    if LEAST_GROUPS <= len(names) < len(members):
        fitted = model.fit(cov_type="cluster", cov_kwds={"groups": clusters, "df_correction": False})
    else:  # for a mean, groups of one shape give the plain error too
        fitted = model.fit()
    variance = float(fitted.cov_params()[0, 0]) + extra
    return Band(name, members, np.full(len(members), 1 / len(members)), float(fitted.params[0]), variance, exposure)
