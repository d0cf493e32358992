"""Slowdowns that are confined to certain hosts or to one job, which a median over sources would hide."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from calib.calibrate.drift.periods import (
    LEAST_CALL_SD,
    MEDIAN_VARIANCE,
    Array,
    Period,
    Records,
    dimension,
    match_shapes,
    robust_sd,
    runs_of_keys,
)
from calib.calibrate.drift.state import Baseline, SeriesState

SLOW_DEVIATIONS = 4.0  # by chance, one test in 30,000
LEAST_HOST_SD = 0.015  # assumed, not fitted: the spread between healthy hosts
LEAST_FOR_SPREAD = 5
GROSS_LOG_RATIO = math.log(1.5)  # more than two healthy jobs are assumed to differ by
LARGE_QUANTILE = 2 / 3  # a bad cable spares small messages, so the largest third is judged by itself too


@dataclass(frozen=True, slots=True)
class Culprit:
    """Slow hosts, or with none a slow job: its own log ratio, its slow readings, and what its peers take on those."""

    hosts: frozenset[str]
    log_ratio: float
    readings: Records
    expected_us: Array

    @property
    def is_job(self) -> bool:
        """Whether no host can be blamed."""
        return not self.hosts

    @property
    def source_id(self) -> int:
        """Where it loses most time."""
        return int(self.readings["source_id"][np.argmax(self.readings["time_us"] - self.expected_us)])

    @property
    def delta_us(self) -> float:
        """The time that it loses in that source."""
        lost_us = self.readings["calls"] * (self.readings["time_us"] - self.expected_us)
        return float(lost_us[self.readings["source_id"] == self.source_id].sum())


@dataclass(frozen=True, slots=True)
class Screening:
    """What explains the slow sources, the costliest first, and the hosts seen at full speed."""

    culprits: tuple[Culprit, ...] = ()
    healthy: frozenset[str] = frozenset()
    has_slow_jobs: bool = False  # even accepted ones

    @property
    def slow(self) -> frozenset[str]:
        """The slow hosts."""
        return frozenset().union(*(culprit.hosts for culprit in self.culprits))

    @property
    def slow_jobs(self) -> list[int]:
        """The sources that are slow though their hosts are not."""
        return [culprit.source_id for culprit in self.culprits if culprit.is_job]

    @property
    def log_ratio(self) -> float:
        """That of the slowest."""
        return max((culprit.log_ratio for culprit in self.culprits), default=0.0)


@dataclass(frozen=True)
class _HostGroup:
    """The hosts of one or more sources, and their log time above their peers': on all shapes, and on the large."""

    hosts: frozenset[str]
    readings: Records
    expected: Array
    offsets: Array
    variances: Array
    least_excess: float

    @cached_property
    def keys(self) -> frozenset[int]:
        return frozenset(self.readings["shape"]["key"].tolist())

    def blamed(self, hosts: frozenset[str], log_ratio: float) -> Culprit:
        slow = np.log(self.readings["time_us"]) - self.expected >= min(log_ratio, self.offsets.max()) / 2
        return Culprit(hosts, log_ratio, self.readings[slow], np.exp(self.expected[slow]))


def screen(period: Period, baseline: Baseline, state: SeriesState, margin: float, weekly_sd: float) -> Screening:
    """Compare each set of hosts, and then each log, with its peers on the same shapes. `margin` is a fraction."""
    # One rank's view of a collective is mostly its wait for the others, so the slow host looks the fastest.
    if period.profile or period.series.timing == "upper_bound" or (period.of_unknown_place and period.undated_loads):
        return Screening()
    log_margin = float(np.log1p(margin))
    found = _screen_hosts(period, baseline, state, log_margin, weekly_sd)
    jobs = _slow_jobs(period, baseline, found.slow | state.accepted_hosts, log_margin, weekly_sd)
    culprits = (*found.culprits, *(() if state.accepts_slow_jobs else jobs))
    return Screening(tuple(sorted(culprits, key=lambda its: -its.delta_us)), found.healthy, bool(jobs))


def _screen_hosts(
    period: Period, baseline: Baseline, state: SeriesState, log_margin: float, weekly_sd: float
) -> Screening:
    watched = state.suspects | state.accepted_hosts
    if len(period.hosts) < 2 and not any(hosts & watched for hosts in period.hosts.values()):
        return Screening()
    groups = _host_groups(_attributable(period), period.hosts, baseline, watched)
    slow, healthy = _slow_and_healthy(groups, watched, log_margin, weekly_sd)
    healthy -= frozenset().union(*slow) & state.accepted_hosts
    new = [group for group in groups if group.hosts in slow and not group.hosts & state.accepted_hosts]
    others = [group for group in groups if group.hosts not in slow]
    blamed = _blame([_uncleared(group, others) for group in new], state.suspects)
    everyone = frozenset().union(*(group.hosts for group in groups))
    if not (blamed <= state.suspects or 2 * len(blamed) <= len(everyone) or 2 * len(new) <= len(groups)):
        return Screening(healthy=healthy)
    explained: dict[frozenset[str], list[_HostGroup]] = defaultdict(list)
    for group in sorted(new, key=lambda group: slow[group.hosts]):
        explained[group.hosts & blamed].append(group)
    typical = {hosts: its[len(its) // 2] for hosts, its in explained.items() if hosts}
    return Screening(tuple(group.blamed(hosts, slow[group.hosts]) for hosts, group in typical.items()), healthy)


def _slow_jobs(
    period: Period, baseline: Baseline, known: frozenset[str], log_margin: float, weekly_sd: float
) -> list[Culprit]:
    """Logs that are far slower than their peers with no slow host in them, as when one job falls back to TCP."""
    if not period.series.is_sweep or len(period.paths) < 2:
        return []
    readings = _without_hosts(period, known).copy()
    readings["hosts"] = readings["source_id"]
    groups = _host_groups(
        readings, {source: frozenset([str(source)]) for source in period.paths}, baseline, frozenset()
    )
    slow, _ = _slow_and_healthy(groups, frozenset(), max(log_margin, GROSS_LOG_RATIO), weekly_sd)
    jobs = [group.blamed(frozenset(), slow[group.hosts]) for group in groups if group.hosts in slow]
    return jobs if 2 * len(jobs) <= len(groups) else []


def _slow_and_healthy(
    groups: list[_HostGroup], watched: frozenset[str], log_margin: float, weekly_sd: float
) -> tuple[dict[frozenset[str], float], frozenset[str]]:
    """The log ratio of each group that is surely slow, and the hosts of those that are well within the margin."""
    if not groups:
        return {}, frozenset()
    excess = np.array([group.offsets for group in groups]) - _usual(groups, watched, log_margin)
    spread = _spread(excess, max(LEAST_HOST_SD, weekly_sd))
    doubt = np.sqrt(spread**2 + np.array([group.variances for group in groups]))
    least = np.array([[max(log_margin, group.least_excess)] for group in groups])
    is_slow, worst = (excess > np.maximum(least, SLOW_DEVIATIONS * doubt)).max(axis=1), excess.max(axis=1)
    slow = {groups[at].hosts: float(worst[at]) for at in np.flatnonzero(is_slow)}
    return slow, frozenset().union(*(groups[at].hosts for at in np.flatnonzero(worst < log_margin / 2)))


def _without_hosts(period: Period, hosts: frozenset[str]) -> Records:
    codes = [code for code, names in period.hosts.items() if names & hosts]
    return period.readings[~np.isin(period.readings["hosts"], np.array(codes, np.uint64))] if codes else period.readings


def readings_without(period: Period, screening: Screening) -> Records:
    """The period's readings that no slow host or job took part in."""
    readings = _without_hosts(period, screening.slow)
    return readings[~np.isin(readings["source_id"], screening.slow_jobs)] if screening.slow_jobs else readings


def _host_groups(
    readings: Records, names: Mapping[int, frozenset[str]], baseline: Baseline, watched: frozenset[str]
) -> list[_HostGroup]:
    if not len(readings):
        return []
    expected, has_peers, is_guess = _expected_log_us(readings, baseline)
    order = np.argsort(readings["hosts"], kind="stable")
    codes, starts = np.unique(readings["hosts"][order], return_index=True)
    groups = []
    for code, rows in zip(codes.tolist(), np.split(order, starts[1:]), strict=True):
        hosts = names.get(code, frozenset())
        # Without peers a slowdown could be anyone's, so only hosts that are already in doubt answer for it.
        judged = rows[~np.isnan(expected[rows]) & (has_peers[rows] | bool(hosts & watched))]
        judged = judged if is_guess[judged].all() else judged[~is_guess[judged]]
        if hosts and len(judged):
            least = GROSS_LOG_RATIO if is_guess[judged[0]] else 0.0
            groups.append(_host_group(hosts, readings.take(judged), expected[judged], least))
    return groups


def _attributable(period: Period) -> Records:
    """A traced collective across nodes bears the name of whichever host came last, but its time is all of theirs."""
    if period.series.is_sweep or not period.series.is_collective:
        return period.readings
    return period.readings.compress(dimension(period.readings["shape"], "nodes") == 1)


def _expected_log_us(readings: Records, baseline: Baseline) -> tuple[Array, NDArray[np.bool_], NDArray[np.bool_]]:
    """For each reading, what healthy hosts take on its shape (NaN if unknown), and whether other hosts ran it.

    Last, whether that time is only the faster of two, either of which could be the odd one.
    """
    starts, counts = runs_of_keys(readings)
    log_us, codes = np.log(readings["time_us"]), readings["hosts"]
    has_peers = np.minimum.reduceat(codes, starts) != np.maximum.reduceat(codes, starts)
    before = np.full(len(starts), np.nan)
    here, there = match_shapes(readings.take(starts), baseline.known)
    before[here] = baseline.log_us[there]
    # The baseline, moved as far as most peers have moved: one bad host may be in more than half of the sources.
    quartile, median = log_us[starts + (counts - 1) // 4], log_us[starts + counts // 2]
    by_peers = log_us[starts + (counts - 1) // 2]
    expected = np.where(has_peers, np.where(np.isnan(before), by_peers, np.clip(before, quartile, median)), before)
    return (
        np.repeat(expected, counts),
        np.repeat(has_peers, counts),
        np.repeat(np.isnan(before) & (counts == 2), counts),
    )


def _host_group(hosts: frozenset[str], readings: Records, expected: Array, least_excess: float) -> _HostGroup:
    residuals = np.log(readings["time_us"]) - expected
    least_variance = LEAST_CALL_SD**2 / readings["calls"].mean()
    bands = (residuals, residuals[expected >= np.quantile(expected, LARGE_QUANTILE)])
    variances = [MEDIAN_VARIANCE * max(robust_sd(band) ** 2, least_variance) / len(band) for band in bands]
    offsets = np.array([np.median(band) for band in bands])
    return _HostGroup(hosts, readings, expected, offsets, np.array(variances), least_excess)


def _usual(groups: list[_HostGroup], watched: frozenset[str], log_margin: float) -> Array | float:
    """The offsets of the faster groups, which are above zero when everything has slowed."""
    offsets = np.array([group.offsets for group in groups if not group.hosts & watched])
    if not len(offsets):
        return 0.0
    limits = np.quantile(offsets, 0.25, axis=0, method="lower") + log_margin
    return np.array([max(np.median(band[band <= limit]), 0) for band, limit in zip(offsets.T, limits, strict=True)])


def _spread(excess: Array, least: float) -> Array | float:
    """How much groups differ by chance. Unlike the median deviation, Qn stands half of them being slow."""
    from statsmodels.robust.scale import qn_scale

    return np.maximum(qn_scale(excess), least) if len(excess) >= LEAST_FOR_SPREAD else least


def _uncleared(group: _HostGroup, others: list[_HostGroup]) -> frozenset[str]:
    """A slow group's hosts that ran the same shapes in no faster group. A bad cable passes a test inside its node."""
    return group.hosts.difference(*(other.hosts for other in others if not other.keys.isdisjoint(group.keys)))


def _blame(candidates: list[frozenset[str]], suspects: frozenset[str]) -> frozenset[str]:
    """Few hosts that between them are in every slow group. Hosts that nothing tells apart are all named."""
    blamed: set[str] = set()
    while unexplained := [hosts for hosts in candidates if hosts and not hosts & blamed]:
        counts = Counter(host for hosts in unexplained for host in hosts)
        guilt = {host: (count, host in suspects) for host, count in counts.items()}
        most = max(guilt.values())
        blamed |= {host for host, its in guilt.items() if its == most}
    return frozenset(blamed)
