"""Slowdowns that are confined to certain hosts, which a median over sources would hide."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from calib.calibrate.drift.periods import MEDIAN_VARIANCE, Array, Period, Records, match_shapes, robust_sd, runs_of_keys
from calib.calibrate.drift.state import Baseline, SeriesState
from calib.warehouse.columns import SHAPE_COLUMNS

SLOW_DEVIATIONS = 4.0  # by chance, one test in 30,000
LEAST_HOST_SD = 0.015  # assumed, not fitted: the spread between healthy hosts
LEAST_CALL_SD = 0.03  # assumed, not fitted: the spread between repeats of a call
LEAST_FOR_SPREAD = 5
LEAST_WITHOUT_BASELINE = 3  # of two, either could be the odd one
LARGE_QUANTILE = 2 / 3  # a bad cable spares small messages, so the largest third is judged by itself too


@dataclass(frozen=True, slots=True)
class Screening:
    """The hosts that explain the slow sources, how much slower those are, and the hosts seen at full speed."""

    slow: frozenset[str] = frozenset()
    log_ratio: float = 0.0
    healthy: frozenset[str] = frozenset()


@dataclass(frozen=True, slots=True)
class _HostGroup:
    """The hosts of one or more sources, and their log time above their peers': on all shapes, and on the large."""

    hosts: frozenset[str]
    keys: frozenset[int]
    offsets: Array
    variances: Array


def screen(period: Period, baseline: Baseline, state: SeriesState, margin: float, weekly_sd: float) -> Screening:
    """Compare each set of hosts with its peers on the same shapes. `margin` is a fraction."""
    watched = state.suspects | state.accepted_hosts
    if len(period.hosts) < 2 and not any(hosts & watched for hosts in period.hosts.values()):
        return Screening()
    # One rank's view of a collective is mostly its wait for the others, so the slow host looks the fastest.
    if period.series.timing == "upper_bound" or (period.of_unknown_place and period.undated_loads):
        return Screening()
    groups = _host_groups(period, baseline, watched)
    if not groups:
        return Screening()
    slow, healthy = _slow_and_healthy(groups, watched, float(np.log1p(margin)), weekly_sd)
    found = Screening(healthy=healthy - (frozenset().union(*slow) & state.accepted_hosts))
    new = [group for group in groups if group.hosts in slow and not group.hosts & state.accepted_hosts]
    others = [group for group in groups if group.hosts not in slow]
    blamed = _blame([_uncleared(group, others) for group in new], state.suspects)
    everyone = frozenset().union(*(group.hosts for group in groups))
    confined = blamed <= state.suspects or 2 * len(blamed) <= len(everyone) or 2 * len(new) <= len(groups)
    if not (blamed and confined):
        return found
    return replace(found, slow=blamed, log_ratio=float(np.median([slow[hosts] for hosts in slow if hosts & blamed])))


def _slow_and_healthy(
    groups: list[_HostGroup], watched: frozenset[str], log_margin: float, weekly_sd: float
) -> tuple[dict[frozenset[str], float], frozenset[str]]:
    """The log ratio of each group that is surely slow, and the hosts of those that are well within the margin."""
    excess = np.array([group.offsets for group in groups]) - _usual(groups, watched, log_margin)
    spread = _spread(excess, max(LEAST_HOST_SD, weekly_sd))
    doubt = np.sqrt(spread**2 + np.array([group.variances for group in groups]))
    is_slow, worst = (excess > np.maximum(log_margin, SLOW_DEVIATIONS * doubt)).max(axis=1), excess.max(axis=1)
    slow = {groups[at].hosts: float(worst[at]) for at in np.flatnonzero(is_slow)}
    return slow, frozenset().union(*(groups[at].hosts for at in np.flatnonzero(worst < log_margin / 2)))


def readings_without(period: Period, hosts: frozenset[str]) -> Records:
    """The period's readings that none of these hosts took part in."""
    codes = [code for code, names in period.hosts.items() if names & hosts]
    return period.readings[~np.isin(period.readings["hosts"], np.array(codes, np.uint64))] if codes else period.readings


def _host_groups(period: Period, baseline: Baseline, watched: frozenset[str]) -> list[_HostGroup]:
    readings = _attributable(period)
    if not len(readings):
        return []
    expected, has_peers = _expected_log_us(readings, baseline)
    order = np.argsort(readings["hosts"], kind="stable")
    codes, starts = np.unique(readings["hosts"][order], return_index=True)
    groups = []
    for code, rows in zip(codes.tolist(), np.split(order, starts[1:]), strict=True):
        hosts = period.hosts.get(code, frozenset())
        # Without peers a slowdown could be anyone's, so only hosts that are already in doubt answer for it.
        judged = rows[~np.isnan(expected[rows]) & (has_peers[rows] | bool(hosts & watched))]
        if hosts and len(judged):
            groups.append(_host_group(hosts, readings.take(judged), expected[judged]))
    return groups


def _attributable(period: Period) -> Records:
    """A traced collective across nodes bears the name of whichever host came last, but its time is all of theirs."""
    if period.series.timing == "benchmark":
        return period.readings
    return period.readings.compress(period.readings["shape"]["dims"][:, list(SHAPE_COLUMNS).index("nodes")] <= 1)


def _expected_log_us(readings: Records, baseline: Baseline) -> tuple[Array, np.typing.NDArray[np.bool_]]:
    """For each reading, what healthy hosts take on its shape (NaN if unknown), and whether other hosts ran it."""
    starts, counts = runs_of_keys(readings)
    log_us, codes = np.log(readings["time_us"]), readings["hosts"]
    has_peers = np.minimum.reduceat(codes, starts) != np.maximum.reduceat(codes, starts)
    before = np.full(len(starts), np.nan)
    here, there = match_shapes(readings.take(starts), baseline.known)
    before[here] = baseline.log_us[there]
    # The baseline, moved as far as most peers have moved: one bad host may be in more than half of the sources.
    quartile, median = log_us[starts + (counts - 1) // 4], log_us[starts + counts // 2]
    by_peers = np.where(counts >= LEAST_WITHOUT_BASELINE, log_us[starts + (counts - 1) // 2], np.nan)
    expected = np.where(has_peers, np.where(np.isnan(before), by_peers, np.clip(before, quartile, median)), before)
    return np.repeat(expected, counts), np.repeat(has_peers, counts)


def _host_group(hosts: frozenset[str], readings: Records, expected: Array) -> _HostGroup:
    residuals = np.log(readings["time_us"]) - expected
    least_variance = LEAST_CALL_SD**2 / readings["calls"].mean()
    bands = (residuals, residuals[expected >= np.quantile(expected, LARGE_QUANTILE)])
    variances = [MEDIAN_VARIANCE * max(robust_sd(band) ** 2, least_variance) / len(band) for band in bands]
    offsets = np.array([np.median(band) for band in bands])
    return _HostGroup(hosts, frozenset(readings["shape"]["key"].tolist()), offsets, np.array(variances))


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
