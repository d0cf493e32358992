"""Base × correction on arrays: learning its few numbers, and conditioning them on measurements."""

from dataclasses import dataclass

import msgspec
import numpy as np

from calib.calibrate.models.correction import Correction, Posterior, find_outliers, learn_kernel
from calib.calibrate.models.design import Design, Rates, complete_rates, feature_names, missing_rates
from calib.calibrate.models.gp_covariance import Kernel, Points, prior_kernel
from calib.calibrate.models.physics import Array, Indices, Term
from calib.calibrate.models.roofline import TINY_US, BaseValue, fit_base, starting_parameters
from calib.warehouse.shapes import Family

BASE_SHAPES = 3000  # a base has about ten parameters, so more shapes add nothing
BASE_FEATURES = ("balance", "size")
LEAST_OCTAVES, MOST_OCTAVES = -4, np.array([4, 6])  # of each of those
UNSURE_RATE_PRIOR_WEIGHT = 0.5
# Shapes that are nearly all overhead say nothing of a rate, and their scatter must not be taken for it.
REVEALING_SHARE, UNMEASURED_RATE_PRIOR_WEIGHT = 0.5, 5.0
CONTRADICTION = np.log(1.8)  # large collectives this far from what the link promises show that it is not the limit


@dataclass(frozen=True, slots=True)
class FittedParameters:
    """Everything that is chosen by looking at times, apart from the residuals themselves."""

    rates: Rates
    parameters: Array
    covariance: Array
    kernel: Kernel


def length_names(family: Family) -> tuple[str, ...]:
    """What each of a kernel's lengths belongs to."""
    return (*feature_names(family), *BASE_FEATURES, "category")


def _codes(design: Design) -> dict[str, int]:
    return {name: code for code, name in enumerate(sorted(set(design.categories)))}


def _points(design: Design, base: BaseValue, codes: dict[str, int]) -> Points:
    """The shapes' own features, and where the base puts them between compute, memory and overhead."""
    ratios = base.compute_us / base.memory_us, (base.compute_us + base.memory_us) / base.overhead_us
    octaves = np.minimum(np.maximum(np.log2(ratios).T, LEAST_OCTAVES), MOST_OCTAVES)
    categories = np.zeros(len(design), dtype=np.intp)
    if design.physics.category:
        categories[:] = [codes.get(name, len(codes)) for name in design.categories]
    return Points(np.concatenate([design.features, octaves], axis=1), categories)


def _without_contradicted_link(datasheet: Rates, design: Design, log_us: Array) -> Rates:
    """Drop the link's rate if large collectives contradict it, as they do where NVLink is off or partly wired.

    A collective that is slow across nodes contradicts nothing: the network is the likelier cause.
    """
    if design.family != "collective" or datasheet.link_gb_per_s is None:
        return datasheet
    promised = design.base(datasheet, starting_parameters(design.physics))
    link_bound = promised.memory_us > np.maximum(promised.overhead_us, promised.compute_us)
    log_ratios = log_us - promised.log_us
    telling = link_bound & ((promised.compute_us <= TINY_US) | (log_ratios < 0))
    contradicted = telling.any() and abs(np.median(log_ratios[telling])) > CONTRADICTION
    return msgspec.structs.replace(datasheet, link_gb_per_s=None) if contradicted else datasheet


def _prior_weights(design: Design, datasheet: Rates, rates: Rates) -> Array:
    """Only NVLink gives about its datasheet's rate in every machine; other links depend on how they are wired."""
    doubtful = {*missing_rates(design.family, datasheet), *(["link_gb_per_s"] if datasheet.link != "nvlink" else [])}
    promised = design.base(rates, starting_parameters(design.physics))
    only_overhead = bool((promised.busy_us < REVEALING_SHARE * promised.overhead_us).all())

    def prior_weight(term: Term) -> float:
        if term.rate in doubtful:
            return UNSURE_RATE_PRIOR_WEIGHT
        return (
            max(term.prior_weight, UNMEASURED_RATE_PRIOR_WEIGHT)
            if only_overhead and term.part != "overhead"
            else term.prior_weight
        )

    return np.array([*map(prior_weight, design.physics.terms.values()), 1.0])


def learn(design: Design, log_us: Array, datasheet: Rates, rng: np.random.Generator) -> FittedParameters:
    """Fit the base, then the scales of its correction."""
    sample = rng.permutation(len(design))[:BASE_SHAPES]
    sampled = design.take(sample)
    datasheet = _without_contradicted_link(datasheet, sampled, log_us[sample])
    rates = complete_rates(datasheet, sampled, np.exp(log_us[sample]))
    parameters, covariance = fit_base(
        design.physics, sampled.terms_us(rates), log_us[sample], _prior_weights(design, datasheet, rates)
    )
    base = design.base(rates, parameters)
    points, residuals = _points(design, base, _codes(design)), log_us - base.log_us
    outliers = find_outliers(prior_kernel(points.features.shape[1]), points, residuals)
    sound = np.delete(np.arange(len(points)), outliers)
    return FittedParameters(rates, parameters, covariance, learn_kernel(points.take(sound), residuals[sound], rng))


class Regression:
    """Predicts log time and its standard deviation."""

    def __init__(self, learned: FittedParameters, design: Design, log_us: Array) -> None:
        self._learned, self._codes = learned, _codes(design)
        self._base = design.base(learned.rates, learned.parameters)
        points = _points(design, self._base, self._codes)
        self.correction = Correction(learned.kernel, points, log_us - self._base.log_us, self._base.slopes)

    def at(self, design: Design, rates: Rates) -> tuple[Array, Array]:
        """Any shapes, on a device with these rates."""
        base = design.base(rates, self._learned.parameters)
        return self._combine(base.log_us, base.slopes, self.correction.at(_points(design, base, self._codes)))

    def left_out(self, rows: Indices) -> tuple[Array, Array]:
        """Measured shapes, each without its own residual."""
        return self._combine(self._base.log_us[rows], self._base.slopes[rows], self.correction.left_out(rows))

    def _combine(self, base_log_us: Array, slopes: Array, posterior: Posterior) -> tuple[Array, Array]:
        # A wrong coefficient matters only as far as the measured shapes nearby don't share its effect.
        unshared = slopes - posterior.slopes
        base_variance = np.vecdot(unshared @ self._learned.covariance, unshared)
        return base_log_us + posterior.mean, np.sqrt(posterior.variance + base_variance)
