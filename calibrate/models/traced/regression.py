"""The pooled model on arrays: its base, the fit of its weights, and a Gaussian process on what they leave.

The scales here are those that predicted held-out calls best in the public traces that design.py names.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from calib.calibrate.models.gp_covariance import distances, invert
from calib.calibrate.models.physics import Array
from calib.calibrate.models.roofline import MAX_LOG_STEP, MAX_STEPS, SETTLED, TINY_US, BaseValue

# Deviations of natural log time.
CALL_LOG_SD, OPAQUE_CALL_LOG_SD = 0.3, 0.9  # of a call about the base
JOB_LOG_SD = 0.1  # of one job's calls together
SAME_OP_LOG_SD, SAME_KIND_LOG_SD, NOISE_LOG_SD = 0.07, 0.2, 0.06  # of the correction
TIMER_US = 0.1  # a profiler's jitter
LENGTH_OCTAVES = 4.0
WILD_RESIDUAL = 0.5  # a call this far from the base says half as much about its neighbours
MOST_CORRECTING_CALLS = 800  # of one operation on one device
LOG_SCALE_LIMIT = 50.0
STEP_TOLERANCE = 1e-3  # of the descent; the next step makes up the rest


def evaluate(start_us: Array, log_scales: Array) -> BaseValue:
    """The base, by call. Its slopes, by the log of each part, are the parts' shares of the time."""
    floor_us, serial_us, compute_us, memory_us = (start_us * np.exp(log_scales.clip(max=LOG_SCALE_LIMIT))).T
    busy_us = np.hypot(compute_us, memory_us) + TINY_US
    time_us = floor_us + serial_us + busy_us
    shares = np.column_stack([floor_us, serial_us, compute_us**2 / busy_us, memory_us**2 / busy_us]) / time_us[:, None]
    return BaseValue(np.log(time_us), shares, floor_us + serial_us, compute_us, memory_us, busy_us)


class _StepSolver:
    """The curvature changes little between steps, so the first one's factors precondition conjugate gradients."""

    def __init__(self, stiffness: Array) -> None:
        self._stiffness = stiffness
        self._factors: Any = None

    def step(self, slopes: Any, precisions: Array, descent: Array) -> Array:
        from scipy import sparse
        from scipy.sparse.linalg import LinearOperator, cg, splu

        weighted, shape = slopes.T @ sparse.diags_array(precisions), (len(descent), len(descent))
        if self._factors is None:
            first = (weighted @ slopes + sparse.diags_array(self._stiffness)).tocsc()
            self._factors = splu(first, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
        curvature = LinearOperator(shape, lambda move: weighted @ (slopes @ move) + self._stiffness * move, dtype=float)
        step: Array = cg(
            curvature, descent, rtol=STEP_TOLERANCE, M=LinearOperator(shape, self._factors.solve, dtype=float)
        )[0]
        return step


def fit_weights(traits: Any, start_us: Array, log_us: Array, variances: Array, prior_sds: Array) -> Array:
    """The most probable weights under a soft-L1 loss, by Gauss-Newton.

    `traits` is sparse, with a row for each part of each call and a column for each weight.
    """
    from scipy import sparse

    calls, parts = start_us.shape
    stiffness = prior_sds**-2

    def assess(weights: Array) -> tuple[float, BaseValue, Array]:
        base = evaluate(start_us, (traits @ weights).reshape(calls, parts))
        roots = np.sqrt(1 + (log_us - base.log_us) ** 2 / variances)
        return float(2 * (roots - 1).sum() + stiffness @ weights**2), base, 1 / (roots * variances)

    weights = np.zeros(len(prior_sds))
    loss, base, precisions = assess(weights)
    by_call = np.arange(calls * parts), np.arange(0, calls * parts + 1, parts)
    solver = _StepSolver(stiffness)
    for _ in range(MAX_STEPS):
        slopes = sparse.csr_array((base.slopes.ravel(), *by_call)) @ traits
        descent = (precisions * (log_us - base.log_us)) @ slopes - stiffness * weights
        step = solver.step(slopes, precisions, descent)
        if step @ descent <= SETTLED * loss:
            break
        step /= max(1, np.abs(step).max() / MAX_LOG_STEP)
        while (outcome := assess(weights + step))[0] > loss and np.abs(step).max() > SETTLED:
            step /= 2
        weights, (loss, base, precisions) = weights + step, outcome
    return weights


def part_variances(shares: Array, variances: Array, prior_sd: float) -> Array:
    """How unsure the log of each part is after some calls. Tiny calls leave the rates as unsure as they were."""
    information = (shares**2 / variances[:, None]).sum(axis=0)
    found: Array = 1 / (prior_sd**-2 + information)
    return found


class CallCorrection:
    """A Gaussian process on the residuals of one operation on one device."""

    def __init__(self, features: Array, kinds: NDArray[Any], residuals: Array, log_us: Array) -> None:
        spaced = np.linspace(0, len(log_us) - 1, min(len(log_us), MOST_CORRECTING_CALLS)).round().astype(int)
        rows = np.argsort(log_us, kind="stable")[spaced]
        self._places = features[rows] / LENGTH_OCTAVES
        self._codes = {kind: code for code, kind in enumerate(dict.fromkeys(kinds[rows]))}
        self._kinds = np.array([self._codes[kind] for kind in kinds[rows]], dtype=int)
        noise = _noise(log_us[rows]) * (1 + (residuals[rows] / WILD_RESIDUAL) ** 2)
        covariance = self._covariance(features[rows], kinds[rows]) + np.diag(noise)
        self._inverse = invert(covariance)[0] if len(rows) else covariance
        self._pulls = self._inverse @ residuals[rows]

    def at(self, features: Array, kinds: NDArray[Any], base: BaseValue, part_variance: Array) -> tuple[Array, Array]:
        """The log times of some calls in a new job, and their standard deviations."""
        shifts, explained = np.empty((2, len(features)))
        for first in range(0, len(features), MOST_CORRECTING_CALLS):
            rows = slice(first, first + MOST_CORRECTING_CALLS)
            covariance = self._covariance(features[rows], kinds[rows])
            shifts[rows] = covariance @ self._pulls
            explained[rows] = np.einsum("ij,ij->i", covariance @ self._inverse, covariance)
        unexplained = np.maximum(SAME_OP_LOG_SD**2 + SAME_KIND_LOG_SD**2 - explained, 0)
        variance = unexplained + _noise(base.log_us) + JOB_LOG_SD**2 + base.slopes**2 @ part_variance
        return base.log_us + shifts, np.sqrt(variance)

    def _covariance(self, features: Array, kinds: NDArray[Any]) -> Array:
        same_kind = np.array([self._codes.get(kind, -1) for kind in kinds], dtype=int)[:, None] == self._kinds
        closeness = np.exp(-distances(features / LENGTH_OCTAVES, self._places))
        covariance: Array = closeness * (SAME_OP_LOG_SD**2 + SAME_KIND_LOG_SD**2 * same_kind)
        return covariance


def jitter_variance(log_us: Array) -> Array:
    """What the profiler's timer adds to the variance of a log time."""
    variance: Array = np.minimum(TIMER_US / np.exp(log_us), 1) ** 2
    return variance


def _noise(log_us: Array) -> Array:
    return NOISE_LOG_SD**2 + jitter_variance(log_us)
