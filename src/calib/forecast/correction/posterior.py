"""The statistics of the correction: a robust fit under priors, and the interval that follows from it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from calib.forecast.correction.pooling import Design, Indices
from calib.forecast.step.config_arrays import Flags, Floats

LogTimes = Callable[[Floats], tuple[Floats, Floats]]  # each case's correction -> its log time, and the gradient

# Of a run's log time, for a dense model and a mixture of experts: the least scale of the Cauchy loss, and the floor of
# every interval. Chosen on published runs of 2022-26.
DENSE_NOISE, ROUTED_NOISE = 0.05, 0.13
RUNS_PER_VOTE = 10  # runs of one architecture share their errors: however many, they count as ten at most
LEVEL = 0.9
NORMAL_QUANTILE = 1.645  # two-sided, at that level
NORMAL_WEIGHT = 10  # how many held-out errors the normal quantile counts as

MOST_LINEARISATIONS, REWEIGHTINGS = 30, 3
TOLERANCE = 2e-3  # of any run's log time
LEAST_GAIN = 0.05  # of the loss, which is twice the negative log posterior
LONGEST_MOVE = 1.0  # of any coefficient, between two linearisations


def noise_of(routed: Flags) -> Floats:
    """What no correction explains of each plan's log time."""
    return np.where(routed, ROUTED_NOISE, DENSE_NOISE)


@dataclass(frozen=True, slots=True)
class Observations:
    """Timed runs. Each is of a case: a configuration on a site, in one release."""

    cases: Indices
    log_times: Floats
    noise: Floats
    peers: Indices  # runs with the same number share a scale of their errors
    architectures: Indices

    def weights(self, used: Flags) -> Floats:
        """Each run's weight in a fit on those that are used."""
        alike = np.bincount(self.architectures, weights=used)[self.architectures]
        return np.asarray(used / (1 + np.maximum(alike - 1, 0) / RUNS_PER_VOTE))

    def scales(self, errors: Floats, used: Flags) -> Floats:
        """The scale of each run's loss. Runs that the model can't explain get a wide one, and teach others little."""
        spreads = np.zeros(self.peers.max() + 1)
        for number in np.unique(self.peers[used]):
            own = errors[used & (self.peers == number)]
            spreads[number] = np.median(np.abs(own - np.median(own)))
        return np.maximum(self.noise, spreads[self.peers])


@dataclass(frozen=True)
class Posterior:
    """Fitted coefficients, with the cases' log times and gradients there."""

    design: Design
    coefficients: Floats
    log_times: Floats
    gradient: Floats
    information: Floats  # that each case gives

    @cached_property
    def covariance(self) -> Floats:
        """Laplace's approximation."""
        precision = _Precision(self.design, self.design.jacobians(self.gradient), self.information)
        return precision.solve(np.eye(len(self.coefficients)))

    def variances(self) -> Floats:
        """Of each case's log time, from the doubt about the coefficients."""
        variances = np.empty(self.design.cases)
        for block, jacobian in zip(self.design.blocks, self.design.jacobians(self.gradient), strict=True):
            covariance = self.covariance[np.ix_(block.coefficients, block.coefficients)]
            variances[block.cases] = (jacobian @ covariance * jacobian).sum(axis=1)
        return variances


class _Precision:
    """Most coefficients belong to one site. Each site's are eliminated apart, which leaves a small system to share."""

    def __init__(self, design: Design, jacobians: list[Floats], information: Floats) -> None:
        self._shared = design.shared
        self._reduced = np.diag(design.widths[design.shared] ** -2.0)
        self._sites = []
        for block, jacobian in zip(design.blocks, jacobians, strict=True):
            is_shared = design.shared[block.coefficients]
            own, places = block.coefficients[~is_shared], design.shared.cumsum()[block.coefficients[is_shared]] - 1
            gram = jacobian.T * information[block.cases] @ jacobian
            by_own, by_shared = gram[~is_shared], gram[is_shared]
            inverse = np.linalg.inv(by_own[:, ~is_shared] + np.diag(design.widths[own] ** -2.0))
            coupling = inverse @ by_own[:, is_shared]
            self._reduced[np.ix_(places, places)] += by_shared[:, is_shared] - by_shared[:, ~is_shared] @ coupling
            self._sites.append((own, places, inverse, coupling))

    def solve(self, slopes: Floats) -> Floats:
        """The inverse times a vector or a matrix."""
        solution, reduced = np.empty_like(slopes), slopes[self._shared]
        for own, places, _, coupling in self._sites:
            reduced[places] -= coupling.T @ slopes[own]
        solution[self._shared] = shared = np.linalg.solve(self._reduced, reduced)
        for own, places, inverse, coupling in self._sites:
            solution[own] = inverse @ slopes[own] - coupling @ shared[places]
        return solution


def fit_posterior(
    design: Design, log_times: LogTimes, runs: Observations, used: Flags, start: Posterior | None = None
) -> Posterior:
    """Minimise the used runs' Cauchy loss and the priors' penalty, by reweighted Gauss-Newton steps."""
    coefficients = start.coefficients if start else np.zeros_like(design.widths)
    values, gradient = (start.log_times, start.gradient) if start else log_times(design.thetas(coefficients))
    weights, scales = runs.weights(used), runs.noise

    def loss(at: Floats, times: Floats) -> float:
        misfit = 2 * weights @ np.log1p(((times[runs.cases] - runs.log_times) / scales) ** 2)
        return float(misfit + np.sum((at / design.widths) ** 2))

    for _ in range(MOST_LINEARISATIONS):
        errors = values[runs.cases] - runs.log_times
        scales = runs.scales(errors, used)
        move = _linear_move(design, design.jacobians(gradient), coefficients, runs.cases, errors, weights, scales)
        move /= max(1.0, np.abs(move).max() / LONGEST_MOVE)
        before, least = values, loss(coefficients, values)
        while True:
            values, gradient = log_times(design.thetas(coefficients + move))
            settled = np.abs(values - before).max() < TOLERANCE
            if settled or not loss(coefficients + move, values) > least:
                break
            move /= 2
        coefficients = coefficients + move
        if settled or least - loss(coefficients, values) < LEAST_GAIN:
            break
    return Posterior(design, coefficients, values, gradient, design.by_case(runs.cases, weights / scales**2))


def _linear_move(
    design: Design,
    jacobians: list[Floats],
    start: Floats,
    cases: Indices,
    errors: Floats,
    weights: Floats,
    scales: Floats,
) -> Floats:
    """The move that suits the model where it is taken as linear. Reweighting there is cheaper than a new gradient."""
    move, change = np.zeros_like(start), np.zeros(design.cases)
    for _ in range(REWEIGHTINGS):
        robust = 2 * weights / (scales**2 + (errors + change[cases]) ** 2)
        precision = _Precision(design, jacobians, design.by_case(cases, robust))
        pull, slope = design.by_case(cases, robust * errors), start / design.widths**2
        for block, jacobian in zip(design.blocks, jacobians, strict=True):
            slope[block.coefficients] += pull[block.cases] @ jacobian
        move = -precision.solve(slope)
        for block, jacobian in zip(design.blocks, jacobians, strict=True):
            change[block.cases] = jacobian @ move[block.coefficients]
    return move


def interval_quantile(standardised_errors: Floats) -> float:
    """How many standard deviations an interval spans: the conformal quantile, shrunk towards the normal one."""
    count = len(standardised_errors)
    rank = min(count, math.ceil(LEVEL * (count + 1)))
    conformal = np.sort(np.abs(standardised_errors))[rank - 1]
    return math.sqrt((NORMAL_WEIGHT * NORMAL_QUANTILE**2 + count * conformal**2) / (NORMAL_WEIGHT + count))
