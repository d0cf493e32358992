"""Bands: the groups of a period's shapes that are each tested against the baseline."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from calib.calibrate.drift.periods import Array, Indices, Records, match_shapes, robust_sd
from calib.calibrate.drift.state import Baseline

Method = Literal["shapes", "calls", "runs", "steps", "model", "too few"]
Kind = Literal["whole", "third", "busiest", "scale", "configuration", "part", "work"]

LEAST_GROUPS = 10  # clustered errors are unreliable with fewer
LEAST_CALLS = 20
LEAST_FOR_THIRDS = 24
LEAST_FOR_SPREAD = 8

WHOLE = "all shapes"
THIRDS = ("the smallest third", "the middle third", "the largest third")


@dataclass(frozen=True, slots=True, kw_only=True)
class Band:
    """The weighted mean log ratio of some shapes. Its variance leaves out the noise that a whole period shares."""

    kind: Kind
    name: str  # the same in every period
    members: Indices
    weights: Array
    log_ratio: float
    move: float  # the log ratio to the last period alone
    variance: float
    exposure: float  # 1 + 1/j, against a baseline of j periods: the multiple of a period's shared variance to add
    pool: str | None = None  # of bands that are about as noisy; None if its noise is mostly the whole's
    share: float = 1.0  # of one independent observation of that pool
    matters: bool = True  # False if too little time is at stake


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
        """The log ratio of the whole, if any shape could be compared."""
        if self.bands:
            return self.bands[0].log_ratio
        return float(self.log_ratios.mean()) if len(self.log_ratios) else None

    def delta_us(self, members: Indices) -> float:
        """The time that these shapes add to one file's calls of them."""
        medians = self.medians[members]
        return float(medians["calls"] / medians["sources"] @ (medians["time_us"] - np.exp(self.before_log_us[members])))

    def shifts_at(self, log_us: Array) -> Array:
        """The log ratio to expect of shapes that took these log times before."""
        whole, *parts = (members for _, members in thirds(self.before_log_us + self.log_ratios / 2))
        points = sorted((self.before_log_us[its].mean(), self.log_ratios[its].mean()) for its in parts or [whole])
        return np.asarray(np.interp(log_us, *np.transpose(points)))


@dataclass(frozen=True)
class Pairs:
    """Shapes on both sides: the new medians, and the baseline's view of them."""

    medians: Records
    before: Records
    before_log_us: Array
    periods: Array

    @classmethod
    def of(cls, medians: Records, baseline: Baseline) -> "Pairs":
        """The shapes that a period shares with its baseline."""
        here, there = match_shapes(medians, baseline.known)
        return cls(medians.take(here), baseline.known.take(there), baseline.log_us[there], baseline.periods[there])

    def where(self, chosen: NDArray[np.bool_]) -> "Pairs":
        """Some of the pairs."""
        return Pairs(self.medians[chosen], self.before[chosen], self.before_log_us[chosen], self.periods[chosen])

    @cached_property
    def log_ratios(self) -> Array:
        """Each shape's, to the baseline."""
        return np.asarray(np.log(self.medians["time_us"]) - self.before_log_us)

    @cached_property
    def moves(self) -> Array:
        """Each shape's log ratio to the last period that had it."""
        return np.asarray(np.log(self.medians["time_us"] / self.before["recent_us"][:, 0]))

    @property
    def busy(self) -> NDArray[np.bool_]:
        """Whether each shape has enough calls on both sides to be judged by itself."""
        return np.asarray(np.minimum(self.medians["calls"], self.before["calls"]) >= LEAST_CALLS)

    def noise(self, least_sd: float = 0.0) -> Array:
        """The variance of each log ratio, from its repeats."""
        new, old = (np.maximum(side["noise"], least_sd**2 / side["calls"]) for side in (self.medians, self.before))
        return np.asarray(new + old / self.periods)

    def own_noise(self, least_sd: float = 0.0) -> Array:
        """As `noise`, but no less than the shapes' ratios scatter: each can have a bad week of its own."""
        scatter = robust_sd(self.log_ratios) if len(self.medians) >= LEAST_FOR_SPREAD else 0.0
        return np.maximum(self.noise(least_sd), scatter**2)

    def weighted(self, kind: Kind, name: str, members: Indices, weights: Array, noise: Array) -> Band:
        """A band whose shapes have independent errors of known variance."""
        shares = weights / weights.sum()
        return Band(
            kind=kind,
            name=name,
            members=members,
            weights=shares,
            log_ratio=float(shares @ self.log_ratios[members]),
            move=float(shares @ self.moves[members]),
            variance=float(shares**2 @ noise[members]),
            exposure=1 + float(shares @ (1 / self.periods[members])),
        )

    def single(self, kind: Kind, name: str, index: int, noise: Array) -> Band:
        """A band of one shape."""
        return self.weighted(kind, name, np.array([index]), np.ones(1), noise)

    def evenly(self, noise: Array) -> Band:
        """The whole, for shapes too few to show their own scatter."""
        return self.weighted("whole", WHOLE, np.arange(len(noise)), np.ones(len(noise)), noise)

    def regressed(self, name: str, members: Indices) -> Band:
        """The whole or a third, with the error that its shapes' scatter implies."""
        exposure = 1 + float(np.mean(1 / self.periods[members]))
        return regressed(name, members, self.log_ratios, self.moves, self.medians["shape"]["group"], 0.0, exposure)

    def compared(self, method: Method, *bands: Band) -> Comparison:
        """The pairs' ratios, with these bands."""
        return Comparison(method, self.medians, self.before_log_us, self.log_ratios, bands)


def thirds(sizes: Array) -> list[tuple[str, Indices]]:
    """All shapes, then each third by size if there are enough."""
    order = np.argsort(sizes, kind="stable")
    parts = zip(THIRDS, np.array_split(order, len(THIRDS)), strict=True) if len(sizes) >= LEAST_FOR_THIRDS else ()
    return [(WHOLE, order), *parts]


def regressed(
    name: str, members: Indices, log_ratios: Array, moves: Array, groups: Records, extra: float, exposure: float
) -> Band:
    """The mean of some log ratios. Its error is clustered by `groups`, and has `extra` variance."""
    from statsmodels.regression.linear_model import OLS

    names, clusters = np.unique(groups[members], return_inverse=True)
    model = OLS(log_ratios[members], np.ones((len(members), 1)), hasconst=True)
    if LEAST_GROUPS <= len(names) < len(members):
        fitted = model.fit(cov_type="cluster", cov_kwds={"groups": clusters, "df_correction": False})
    else:  # for a mean, groups of one shape give the plain error too
        fitted = model.fit()
    return Band(
        kind="whole" if name == WHOLE else "third",
        name=name,
        members=members,
        weights=np.full(len(members), 1 / len(members)),
        log_ratio=float(fitted.params[0]),
        move=float(moves[members].mean()),
        variance=float(fitted.cov_params()[0, 0]) + extra,
        exposure=exposure,
    )
