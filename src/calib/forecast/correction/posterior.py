"""The statistics of the correction: a robust fit under priors, and the interval that follows from it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from calib.forecast.step.config_arrays import Floats
from calib.forecast.step.layer_costs import PRIOR_WIDTHS
from calib.forecast.step.schedule import UNCORRECTED

LogTimes = Callable[[Floats], Floats]  # corrections, as rows -> the log step time of each run under each

WIDTHS = np.array(list(PRIOR_WIDTHS.values()))
PRIOR_PRECISION = np.diag(1 / WIDTHS**2)
NOISE = 0.05  # of a run's log time: the scale of the Cauchy loss, and the floor of every interval
RUNS_PER_VOTE = 10  # runs of one architecture share their errors: however many, they count as ten at most
LEVEL = 0.9
NORMAL_QUANTILE = 1.645  # two-sided, at that level
NORMAL_WEIGHT = 10  # how many held-out errors the normal quantile counts as

DIFFERENCE = 1e-5
MAX_ITERATIONS = 200
TOLERANCE = 1e-4
STEP_SIZES = 2.0 ** np.arange(2, -6, -1)  # reweighting converges slowly, so longer steps are tried too


@dataclass(frozen=True, slots=True)
class Posterior:
    """A correction and its uncertainty."""

    theta: Floats
    covariance: Floats

    def predict(self, log_times: LogTimes) -> tuple[Floats, Floats]:
        """Each run's log time, and its standard deviation."""
        values, gradient = _with_gradient(log_times, self.theta)
        return values, np.sqrt(NOISE**2 + np.einsum("in,ij,jn->n", gradient, self.covariance, gradient))


PRIOR = Posterior(UNCORRECTED, np.diag(WIDTHS**2))


def _with_gradient(log_times: LogTimes, theta: Floats) -> tuple[Floats, Floats]:
    values = log_times(np.vstack([theta, theta + DIFFERENCE * np.eye(len(theta))]))
    return values[0], (values[1:] - values[0]) / DIFFERENCE


def architecture_weights(architectures: Floats, used: Floats) -> Floats:
    """Each run's weight in a fit on those that are `used` (1 or 0), given its architecture's number."""
    numbers = architectures.astype(int)
    alike = np.bincount(numbers, weights=used)[numbers]
    return np.asarray(used / (1 + np.maximum(alike - 1, 0) / RUNS_PER_VOTE))


def fit_posterior(log_times: LogTimes, measured_log: Floats, weights: Floats) -> Posterior:
    """Minimise the weighted Cauchy loss and the priors' penalty, by reweighted Gauss-Newton steps from θ = 0."""
    theta = UNCORRECTED
    for _ in range(MAX_ITERATIONS):
        values, gradient = _with_gradient(log_times, theta)
        errors = values - measured_log
        weighted = gradient * (2 * weights / (NOISE**2 + errors**2))
        move = -np.linalg.solve(weighted @ gradient.T + PRIOR_PRECISION, weighted @ errors + PRIOR_PRECISION @ theta)
        trials = theta + np.append(STEP_SIZES, 0.0)[:, None] * move / max(1.0, np.abs(move).max())
        losses = 2 * np.log1p(((log_times(trials) - measured_log) / NOISE) ** 2) @ weights
        best = trials[np.argmin(losses + ((trials / WIDTHS) ** 2).sum(axis=1))]
        settled, theta = np.abs(best - theta).max() < TOLERANCE, best
        if settled:
            break
    _, gradient = _with_gradient(log_times, theta)
    return Posterior(theta, np.linalg.inv((gradient * weights) @ gradient.T / NOISE**2 + PRIOR_PRECISION))


def interval_quantile(standardised_errors: Floats) -> float:
    """How many standard deviations an interval spans: the conformal quantile, shrunk towards the normal one."""
    count = len(standardised_errors)
    rank = min(count, math.ceil(LEVEL * (count + 1)))
    conformal = np.sort(np.abs(standardised_errors))[rank - 1]
    return math.sqrt((NORMAL_WEIGHT * NORMAL_QUANTILE**2 + count * conformal**2) / (NORMAL_WEIGHT + count))
