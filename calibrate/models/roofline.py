"""The physical base: its value, its slopes and its robust fit."""

import math
from dataclasses import dataclass

import numpy as np

from calib.calibrate.models.physics import PARTS, Array, Physics

ROBUST_SCALE = 0.1  # a log error beyond this counts by its size, not by its square
MAX_STEPS = 60
MAX_LOG_STEP = 1.5
SETTLED = 1e-4  # the relative fall in the loss below which a fit has converged
TINY_US = 1e-30  # in place of a part that a family lacks, so that its logarithm exists
LOG_SHARPNESS_RANGE = (-6.0, 3.0)


@dataclass(frozen=True, slots=True)
class BaseValue:
    """The base at some shapes."""

    log_us: Array
    slopes: Array  # of `log_us`, by shape and parameter
    overhead_us: Array
    compute_us: Array
    memory_us: Array
    busy_us: Array  # compute and memory, overlapped


def starting_parameters(physics: Physics) -> Array:
    """The logs of the starting coefficients, then log(p − 1)."""
    return np.log([*(term.start for term in physics.terms.values()), physics.start_sharpness - 1])


def part_membership(physics: Physics) -> Array:
    """A matrix that sums terms into overhead, compute and memory."""
    return np.array([[term.part == part for part in PARTS] for term in physics.terms.values()], dtype=float)


def evaluate(parameters: Array, terms_us: Array, membership: Array) -> BaseValue:
    """The base and its exact derivatives."""
    least, most = LOG_SHARPNESS_RANGE
    sharpness = 1 + math.exp(min(max(parameters[-1], least), most))
    scaled_us = terms_us * np.exp(parameters[:-1])
    parts_us = membership.T @ scaled_us.T + TINY_US
    log_parts = np.log(parts_us[1:])
    powers = sharpness * log_parts
    log_sum = np.logaddexp(powers[0], powers[1])
    log_busy, shares = log_sum / sharpness, np.exp(powers - log_sum)
    busy_us = np.exp(log_busy)
    total_us = parts_us[0] + busy_us

    by_part = np.ones(parts_us.shape)
    by_part[1:] = shares * busy_us / parts_us[1:]
    slopes = np.empty((len(total_us), len(parameters)))
    slopes[:, :-1] = scaled_us * (membership @ by_part).T
    slopes[:, -1] = busy_us * ((shares * log_parts).sum(axis=0) - log_busy) * (1 - 1 / sharpness)
    return BaseValue(np.log(total_us), slopes / total_us[:, None], parts_us[0], parts_us[1], parts_us[2], busy_us)


def _softened(squares: Array) -> tuple[float, Array]:
    """The soft-L1 loss of some squared errors, and the weight that it leaves each of them."""
    roots = np.sqrt(1 + squares / ROBUST_SCALE**2)
    return 2 * ROBUST_SCALE**2 * float((roots - 1).sum()), 1 / roots


def fit_base(physics: Physics, terms_us: Array, log_us: Array, prior_weights: Array) -> tuple[Array, Array]:
    """The parameters that fit log times best, each pulled towards its start, and their covariance."""
    start, membership = starting_parameters(physics), part_membership(physics)
    stiffness = (ROBUST_SCALE * prior_weights) ** 2

    def assess(parameters: Array) -> tuple[float, Array, Array]:
        value = evaluate(parameters, terms_us, membership)
        errors, moved = log_us - value.log_us, parameters - start
        loss, weights = _softened(errors**2)
        weighted = value.slopes.T * weights
        curvature = weighted @ value.slopes + np.diag(stiffness)
        return loss + float(stiffness @ moved**2), weighted @ errors - stiffness * moved, curvature

    parameters, reach = start, 1.0
    loss, descent, curvature = assess(parameters)
    for _ in range(MAX_STEPS):
        step = np.linalg.solve(curvature, descent)
        if step @ descent < SETTLED * loss:
            break
        trial = parameters + reach * step / max(1, np.abs(step).max() / MAX_LOG_STEP)
        outcome = assess(trial)
        if outcome[0] < loss:
            parameters, (loss, descent, curvature), reach = trial, outcome, min(1.0, 2 * reach)
        else:
            reach /= 4
    return parameters, ROBUST_SCALE**2 * np.linalg.inv(curvature)
