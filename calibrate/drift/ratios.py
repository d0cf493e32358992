"""How a period's times compare with its baseline's: which method its shapes allow, and which bands are tested."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from calib.calibrate.drift.bands import LEAST_FOR_SPREAD, WHOLE, Band, Comparison, Pairs, regressed, thirds
from calib.calibrate.drift.periods import LEAST_CALL_SD, Array, Indices, Period, Records, dimension, robust_sd
from calib.calibrate.drift.state import Baseline
from calib.calibrate.drift.unmatched import Expected, expect
from calib.warehouse.devices import Device
from calib.warehouse.runs import RUN_OP

LEAST_SHAPES = 10
LEAST_TIME_SHARE = 0.1  # unrelated jobs share a few tiny calls, and those can't speak for a series
LEAST_RUN_SD = 0.015  # between repeats of a whole run; the GH200 campaign's steady rates differ by 1.1%
LEAST_REGIME = 3  # sizes, so that no single one decides

LATENCY, BANDWIDTH, BETWEEN = "latency", "bandwidth", "between"


def compare(period: Period, medians: Records, baseline: Baseline, device: Device, seed: int) -> Comparison:
    """Compare by the most direct method that the shapes allow."""
    pairs, series = Pairs.of(medians, baseline), period.series
    count = len(pairs.medians)
    if series.op == RUN_OP:
        return _by_runs(pairs) if count else pairs.compared("too few")
    if count >= LEAST_SHAPES:
        parts = thirds(pairs.before_log_us + pairs.log_ratios / 2)  # by one side alone, noise would look like a slope
        finer = _scales(pairs, np.arange(count)) if series.is_sweep else _of_busy_shapes(period, pairs)
        return pairs.compared("shapes", *(pairs.regressed(*part) for part in parts), *finer)
    # Each row of a collective's benchmark is already a mean of many calls, so a few sizes are enough.
    if series.is_sweep and count and 2 * count >= len(medians):
        return pairs.compared("shapes", pairs.evenly(pairs.own_noise(LEAST_CALL_SD)), *_scales(pairs, np.arange(count)))
    busy = pairs.where(pairs.busy)
    if len(busy.medians) and _time_us(busy.medians) >= LEAST_TIME_SHARE * _time_us(medians):
        return busy.compared("calls", busy.evenly(busy.own_noise()), *_of_busy_shapes(period, busy))
    expected = expect(period, medians, baseline, device, seed, LEAST_SHAPES)
    return _by_model(expected, baseline) if expected else pairs.compared("too few")


def _time_us(medians: Records) -> float:
    return float(medians["calls"] @ medians["time_us"])


def _by_runs(pairs: Pairs) -> Comparison:
    noise, count = pairs.own_noise(LEAST_RUN_SD), len(pairs.medians)
    whole = pairs.regressed(WHOLE, np.arange(count)) if count >= LEAST_SHAPES else pairs.evenly(noise)
    each = (
        replace(pairs.single("configuration", str(key), index, noise), pool="configurations")
        for index, key in enumerate(pairs.medians["shape"]["key"])
    )
    return pairs.compared("runs", whole, *(each if count > 1 else ()))


def _by_model(expected: Expected, baseline: Baseline) -> Comparison:
    log_ratios = np.log(expected.medians["time_us"]) - expected.log_us
    groups, exposure = expected.medians["shape"]["group"], 1 + 1 / baseline.level.periods
    moves = log_ratios * math.sqrt(2 / exposure)
    bands = tuple(
        regressed(name, members, log_ratios, moves, groups, expected.variance_of_mean(members), exposure)
        for name, members in thirds(expected.log_us)
    )
    return Comparison("model", expected.medians, expected.log_us, log_ratios, bands)


def _of_busy_shapes(period: Period, pairs: Pairs) -> list[Band]:
    """The ratio of a job's time, in which two heavy shapes outweigh two dozen light ones, and its scales."""
    members = np.flatnonzero(pairs.busy)
    if not len(members) or len(pairs.medians) == 1:
        return []
    time_us = pairs.medians["calls"] * np.exp(pairs.before_log_us + pairs.log_ratios / 2)
    busiest = pairs.weighted("busiest", "the shapes that take the time", members, time_us[members], pairs.own_noise())
    has_scales = period.series.is_collective and period.series.timing == "kernel"
    return [busiest, *(_scales(pairs, members) if has_scales else ())]


def by_scale(shapes: Records, members: Indices) -> dict[tuple[int, int], Indices]:
    """Some collectives by their ranks and nodes, each in order of size."""
    ranks, nodes, sizes = (dimension(shapes[members], name) for name in ("ranks", "nodes", "bytes"))
    scales = sorted(set(zip(ranks.tolist(), nodes.tolist(), strict=True)))
    order = np.argsort(sizes, kind="stable")
    return {scale: members[order[((ranks == scale[0]) & (nodes == scale[1]))[order]]] for scale in scales}


def _scales(pairs: Pairs, members: Indices) -> Iterator[Band]:
    """Each regime of each scale, so that changes of opposite sign don't cancel."""
    scales = by_scale(pairs.medians["shape"], members)
    for (ranks, nodes), sizes in scales.items():
        regimes = _regimes(pairs, sizes)
        for regime, its in regimes.items():
            scatter = max(_scatter(pairs.log_ratios[sizes]), _scatter(pairs.log_ratios[its]))
            noise = np.maximum(pairs.noise(LEAST_CALL_SD if len(sizes) < LEAST_FOR_SPREAD else 0), scatter**2)
            weights = np.ones(len(its))
            if len(its) >= LEAST_REGIME:  # real sweeps often have one stray size
                weights[np.argsort(pairs.log_ratios[its])[[0, -1]]] = 0
            band = pairs.weighted("scale", f"{ranks} {nodes} {regime}", its, weights, noise)
            yield replace(band, pool="scales" if len(scales) > 1 else None, share=1 / len(regimes))


def _regimes(pairs: Pairs, sizes: Indices) -> dict[str, Indices]:
    """Sizes are bound by bandwidth from half the baseline's best rate, and by latency under twice its least time."""
    before_us = np.exp(pairs.before_log_us[sizes])
    rates = dimension(pairs.medians["shape"][sizes], "bytes") / before_us
    bandwidth_from = min(int(np.argmax(rates >= rates.max() / 2)), len(sizes) - LEAST_REGIME)
    if bandwidth_from < LEAST_REGIME:
        return {BANDWIDTH: sizes}
    latency_to = int(np.count_nonzero(before_us[:bandwidth_from] < 2 * before_us.min()))
    if min(latency_to, bandwidth_from - latency_to) < LEAST_REGIME:
        return {LATENCY: sizes[:bandwidth_from], BANDWIDTH: sizes[bandwidth_from:]}
    return {LATENCY: sizes[:latency_to], BETWEEN: sizes[latency_to:bandwidth_from], BANDWIDTH: sizes[bandwidth_from:]}


def _scatter(log_ratios: Array) -> float:
    """From the differences between neighbouring sizes, which a change in a range of sizes barely widens."""
    return robust_sd(np.diff(log_ratios)) / math.sqrt(2) if len(log_ratios) >= LEAST_FOR_SPREAD else 0.0
