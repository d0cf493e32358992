"""A device with few shapes or none: other devices' models, run at its datasheet's rates."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from calib.calibrate.models.design import Rates, datasheet_rates, missing_rates
from calib.calibrate.models.model import NORMAL_REACH, UNMEASURED_LINK_LOG_HALF_WIDTH, Prediction
from calib.calibrate.models.shape_arrays import Shapes
from calib.calibrate.prediction.selection import SeriesQuery, assign_series, closest, distance
from calib.calibrate.prediction.series import FittedSeries
from calib.warehouse.devices import Catalogue, Device
from calib.warehouse.operations import FAMILIES

FEW_SHAPES = 20  # from here a series' own model is about as good as it is with borrowing
MOST_LENDERS = 3
MUCH_FURTHER = 1.5  # a lender this many times as uncertain as the best one adds nothing
# How much efficiency differs between two parts or software stacks, in natural log time. These are assumptions, which
# `benchmarks/accuracy.py --only new_devices` tests.
SIBLING_LOG_SD = 0.15
GENERATION_LOG_SD, LOG_SD_PER_YEAR = 0.2, 0.02
OTHER_DESIGN_LOG_SD = 0.15  # another link means another vendor, or a card that is held to less power
OTHER_LINK_LOG_SD = 0.7  # for a collective that has only been measured on another kind of link
LEVEL_HALVING_OCTAVES = 6  # a slow launch in a few tiny shapes says little about the rate of large ones
OTHER_OP_LOG_SD = 0.5  # between two memory-bound operations of one device
RESCALED_LOG_SD = 0.12  # what is left of it once some of the device's own shapes have set the level


@dataclass(frozen=True, slots=True)
class Lenders:
    """The devices that lend to one, each with its candidate series and with how far its efficiency may differ."""

    by_device: dict[str, list[FittedSeries]]
    log_sds: list[float]
    rates: Rates
    dtype: str | None

    @property
    def names(self) -> str:
        """The lending devices."""
        return ", ".join(self.by_device)

    @property
    def are_well_measured(self) -> bool:
        """Whether each has enough shapes to improve on a device's own few."""
        return all(candidates[0].model.shape_count >= FEW_SHAPES for candidates in self.by_device.values())

    @property
    def need_spread(self) -> bool:
        """Whether a benchmark is the first to answer for any of them."""
        return any(candidates[0].needs_spread for candidates in self.by_device.values())

    def predict(self, shapes: Shapes) -> Prediction:
        """A geometric mean, weighted by each lender's certainty. Their disagreement widens the interval."""
        log_us, log_half_width = np.empty((2, len(self.by_device), len(shapes)))
        for lender, candidates in enumerate(self.by_device.values()):
            for series, rows in assign_series(shapes, candidates):
                lent = series.as_wide_as(self.dtype).model.predict(shapes.take(rows), self.rates)
                log_us[lender, rows], log_half_width[lender, rows] = lent.log_us, lent.log_half_width
        variances = np.square(self.log_sds)[:, None] + (log_half_width / NORMAL_REACH) ** 2
        mean = np.average(log_us, axis=0, weights=1 / variances)
        variance = np.average(variances + (log_us - mean) ** 2, axis=0, weights=1 / variances)
        return Prediction(mean, NORMAL_REACH * np.sqrt(variance), np.ones(len(shapes)), np.zeros(len(shapes), bool))


def on_another_network(lent: Prediction, shapes: Shapes) -> Prediction:
    """Widen what crosses nodes: no datasheet says how the borrower's network compares with the lenders'."""
    least = UNMEASURED_LINK_LOG_HALF_WIDTH * shapes.cross_nodes
    return replace(lent, log_half_width=np.maximum(lent.log_half_width, least))


def has_datasheet(device: Device, op: str, dtype: str | None) -> bool:
    """Whether a datasheet has every figure that an operation's base needs."""
    return not missing_rates(FAMILIES[op], datasheet_rates(device, dtype))


def find_lenders(request: SeriesQuery, pool: Sequence[FittedSeries], catalogue: Catalogue) -> Lenders | None:
    """The nearest generations that have measured an operation well. The device itself, elsewhere, is the best."""
    device = catalogue.resolve(request.device)
    if not has_datasheet(device, request.op, request.dtype):
        return None
    offers: dict[str, list[FittedSeries]] = {}
    for series in _able_to_lend(request, pool, catalogue):
        offers.setdefault(series.device, []).append(series)
    lenders = [catalogue.resolve(name) for name in ([device.id] if device.id in offers else offers)]
    if not lenders:
        return None
    log_sds = {each.id: _transfer_log_sd(each, device, request.op) for each in lenders}
    support = {name: max(series.shapes for series in offers[name]) for name in log_sds}
    ranked = sorted(log_sds, key=lambda name: (log_sds[name], -support[name], name))[:MOST_LENDERS]
    nearest = [name for name in ranked if log_sds[name] < MUCH_FURTHER * log_sds[ranked[0]]]
    return Lenders(
        {name: _preferred(request, offers[name]) for name in nearest},
        [log_sds[name] for name in nearest],
        datasheet_rates(device, request.dtype),
        request.dtype,
    )


def _able_to_lend(request: SeriesQuery, pool: Sequence[FittedSeries], catalogue: Catalogue) -> list[FittedSeries]:
    """A small traced series rests on the whole pool, so it lends for a job's calls, and when nothing larger can."""
    able = [
        series
        for series in pool
        if series.is_true_cost and series.op == request.op and distance(request, series) is not None
        if has_datasheet(catalogue.resolve(series.device), series.op, series.dtype)
    ]
    large = [series for series in able if series.model.shape_count >= FEW_SHAPES]
    small = [series for series in able if series.is_pooled and series.shapes < FEW_SHAPES]
    return large + small if request.is_from_a_job or not large else large


def _preferred(request: SeriesQuery, offers: list[FittedSeries]) -> list[FittedSeries]:
    """For a job's calls, traces come before benchmarks."""
    nearest = closest(request, offers)
    return sorted(nearest, key=lambda series: not series.is_pooled) if request.is_from_a_job else nearest


def _transfer_log_sd(lender: Device, device: Device, op: str) -> float:
    if FAMILIES[op] == "collective" and lender.link != device.link:
        return OTHER_LINK_LOG_SD
    if device.generation and (lender.generation, lender.link) == (device.generation, device.link):
        return SIBLING_LOG_SD
    years = abs(lender.year - device.year) if lender.year and device.year else 0
    return GENERATION_LOG_SD + LOG_SD_PER_YEAR * years + OTHER_DESIGN_LOG_SD * (lender.link != device.link)


def blend(own: Prediction, series: FittedSeries, lenders: Lenders, shapes: Shapes) -> Prediction:
    """Average a small series' predictions with the lenders', moved to its level, each by its certainty."""
    measured = series.model.measured
    gaps = np.log(measured["time_us"].to_numpy()) - lenders.predict(Shapes.of(measured)).log_us
    spread = np.hypot(RESCALED_LOG_SD, gaps.std()) * np.sqrt(1 + 1 / len(gaps))
    lent = replace(lenders, log_sds=[float(spread)] * len(lenders.log_sds)).predict(shapes)
    level = np.median(gaps) * 0.5 ** (own.octaves_outside / LEVEL_HALVING_OCTAVES)
    weight = own.log_half_width**2 / (own.log_half_width**2 + lent.log_half_width**2) * ~own.measured
    return replace(
        own,
        log_us=own.log_us + weight * (lent.log_us + level - own.log_us),
        # Both rest on the same few shapes, so averaging them narrows nothing.
        log_half_width=own.log_half_width + weight * (lent.log_half_width - own.log_half_width),
    )
