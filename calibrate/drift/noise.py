"""How much a whole period moves by chance. All its shapes share its clocks and temperature, so more don't help.

That standard deviation is never known well, so it is kept as a distribution over a grid. A warehouse has a typical
noise, each pool of like bands has its own around that, and each band its own around its pool's.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from calib.calibrate.drift.periods import Array, Series

SDS: Array = np.geomspace(0.008, 0.2, 28)

# These priors are not fitted to real weeks. They were chosen on the simulations of benchmarks/drift_rates.py.
TYPICAL_SD, WAREHOUSE_WIDTH = 0.012, 0.7  # log-normal
CHILD_WIDTH, UNRELATED_SHARE = 0.2, 0.1  # a pool around its warehouse, and a band around its pool
CHANGE_CHANCE, UPGRADE_CHANGE_CHANCE, CHANGE_SCALE = 0.03, 0.5, 0.2  # real changes are Cauchy in log time
RETAINED = 0.98  # of the evidence, from one period to the next
MOVE_WEIGHT = 0.8  # two successive moves share a period, so each is less than one observation
ONE_WAY_DEVIATIONS = 1.5
KEPT_BANDS = 300

Key = tuple[Series, str]  # a series, and the name of one of its bands


@dataclass(frozen=True, slots=True)
class Evidence:
    """A band's log likelihood of each of `SDS`: for itself, and as far as it also speaks for its pool."""

    pool: str | None
    own: Array
    shared: Array


class Move(NamedTuple):
    """A band's log ratio to the period before. Unlike the ratio to a baseline, it doesn't grow during a creep."""

    key: Key
    pool: str | None
    share: float  # below 1 for bands that repeat each other
    size: float
    variance: float  # from sampling
    is_upgrade: bool

    def log_likelihood(self) -> Array:
        """Of each of `SDS`, allowing that the move may be a real change."""
        variances, chance = self.variance + 2 * SDS**2, UPGRADE_CHANGE_CHANCE if self.is_upgrade else CHANGE_CHANCE
        noise = np.exp(-(self.size**2) / (2 * variances)) / np.sqrt(2 * np.pi * variances)
        change = CHANGE_SCALE / (np.pi * (CHANGE_SCALE**2 + self.size**2))
        return np.asarray(MOVE_WEIGHT * np.log((1 - chance) * noise + chance * change))


def _log_normal(median: float, width: float) -> Array:
    """The chance of each of `SDS`. The two ends take the tails."""
    edges = (np.log(SDS[1:]) + np.log(SDS[:-1])) / 2
    return np.diff([0, *map(NormalDist(math.log(median), width).cdf, edges), 1])


_WAREHOUSE = _log_normal(TYPICAL_SD, WAREHOUSE_WIDTH)
_CHILD = np.array([(1 - UNRELATED_SHARE) * _log_normal(sd, CHILD_WIDTH) + UNRELATED_SHARE * _WAREHOUSE for sd in SDS])
_NONE = np.zeros(len(SDS))


def _chances(log_weights: Array) -> Array:
    weights = np.exp(log_weights - log_weights.max(axis=-1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True))


def _for_parent(log_likelihoods: Array) -> Array:
    return np.asarray(np.log(_chances(log_likelihoods) @ _CHILD.T))


def _for_child(log_weights: Array) -> Array:
    return np.asarray(np.log(_chances(log_weights) @ _CHILD))


class WeeklyNoise:
    """What all bands' evidence, and any moves of the present week, say of each band's noise."""

    def __init__(self, evidence: Mapping[Series, Mapping[str, Evidence]], moves: Sequence[Move] = ()) -> None:
        pools: dict[str, dict[Key, Array]] = defaultdict(dict)
        for series, bands in evidence.items():
            for name, its in bands.items():
                if its.pool:
                    pools[its.pool][series, name] = its.shared
        for move, weight in zip(moves, shared_weights(moves), strict=True):
            if move.pool:
                pools[move.pool][move.key] = pools[move.pool].get(move.key, _NONE) + weight * move.log_likelihood()
        self._from_band: dict[tuple[str, Key], Array] = {}
        self._of_pool: dict[str, Array] = {}
        for pool, members in pools.items():
            keys = sorted(
                members, key=lambda key: (key[0].order, key[1])
            )  # sums must not depend on the order of arrival
            messages = _for_parent(np.array([members[key] for key in keys]))
            self._from_band |= {(pool, key): message for key, message in zip(keys, messages, strict=True)}
            self._of_pool[pool] = messages.sum(axis=0)
        self._from_pool = {pool: _for_parent(self._of_pool[pool]) for pool in sorted(pools)}
        self._of_warehouse = sum(self._from_pool.values(), np.log(_WAREHOUSE))

    def chances(self, pool: str, member: Key, own: Evidence | None) -> Array:
        """The chance of each of `SDS` for a band with its `own` evidence, which stands in a pool as `member`."""
        from_others = _for_child(self._of_warehouse - self._from_pool.get(pool, _NONE))
        from_peers = self._of_pool.get(pool, _NONE) - self._from_band.get((pool, member), _NONE)
        return _chances(_for_child(from_others + from_peers) + (own.own if own else _NONE))


def quantile(chances: Array, share: float) -> float:
    """The standard deviation below which this share of the chances lies."""
    return float(np.interp(share, np.cumsum(chances) - chances / 2, SDS))


def shared_weights(moves: Sequence[Move]) -> list[float]:
    """How far each of a week's moves speaks for its pool. Many that go one way have one cause, and count as few."""
    counts: dict[tuple[str | None, bool], float] = defaultdict(float)
    for move in moves:
        counts[move.pool, move.size > 0] += move.share * (abs(move.size) > SDS[0])

    def weight(move: Move) -> float:
        alike, opposite = counts[move.pool, move.size > 0], counts[move.pool, move.size <= 0]
        return move.share / (1 + max(0, alike - opposite - ONE_WAY_DEVIATIONS * math.sqrt(alike + opposite)))

    return [weight(move) for move in moves]


def with_moves(evidence: Mapping[str, Evidence], weighted: Iterable[tuple[Move, float]]) -> dict[str, Evidence]:
    """A series' evidence after one more period. Alarms count too: quiet weeks alone understate the noise."""
    bands = dict(evidence)
    for move, weight in weighted:
        old, new = bands.pop(move.key[1], Evidence(None, _NONE, _NONE)), move.log_likelihood()
        bands[move.key[1]] = Evidence(move.pool, RETAINED * old.own + new, RETAINED * old.shared + weight * new)
    return dict(list(bands.items())[-KEPT_BANDS:])
