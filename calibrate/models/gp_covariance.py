"""The correction's covariance, and the choice of its scales by marginal likelihood."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calib.calibrate.models.physics import Array, Indices

# The centres of log-normal priors, chosen on AIConfigurator's tables.
# Lengths are in octaves; the others are in natural log time.
PRIOR_LENGTH = 7.0
PRIOR_SIGNAL = 0.12
PRIOR_NOISE = 0.025
PRIOR_WIDTH = 0.75
LEAST_NOISE = 0.002  # keeps the covariance invertible on data with no noise
# Degrees of freedom of a block's Student t likelihood. Some neighbourhoods hold cliffs between kernels, and under a
# Gaussian those few would decide the scales of all.
BLOCK_FREEDOM, GAUSSIAN_FREEDOM = 4.0, 1e6
MAX_STEPS = 12
SETTLED = 0.05  # the expected gain in log likelihood below which a search ends


@dataclass(frozen=True, slots=True)
class Points:
    """Shapes as the correction sees them. Different categories are one more feature apart."""

    features: Array
    categories: Indices

    def __len__(self) -> int:
        return len(self.features)

    def take(self, rows: Indices | slice) -> "Points":
        """Some of the points, in the shape of the index."""
        return Points(self.features[rows], self.categories[rows])


@dataclass(frozen=True, slots=True)
class Kernel:
    """Covariance signal² × exp(−distance), plus noise² for a shape with itself."""

    lengths: Array  # one for each feature, then one for the category
    signal: float
    noise: float

    def place(self, points: Points, categories: int) -> Array:
        """Coordinates whose Euclidean distance is the kernel's. Category `categories` is any unseen one."""
        scaled = points.features / self.lengths[:-1]
        corners = np.eye(categories + 1) / (np.sqrt(2) * self.lengths[-1])
        return np.hstack([scaled, corners[points.categories]])


def prior_kernel(features: int) -> Kernel:
    """The kernel before any measurement."""
    return Kernel(np.full(features + 1, PRIOR_LENGTH), PRIOR_SIGNAL, PRIOR_NOISE)


def distances(left: Array, right: Array) -> Array:
    """All distances between two sets of coordinates, or between two stacks of such sets."""
    squares: Array = left @ np.swapaxes(-2 * right, -1, -2)
    squares += np.einsum("...i,...i", left, left)[..., :, None]
    squares += np.einsum("...i,...i", right, right)[..., None, :]
    return np.sqrt(np.maximum(squares, 0, out=squares), out=squares)


def _squared_gaps(block: Points, active: Indices) -> Array:
    """For each active feature, the squared difference between each two points."""
    columns = np.column_stack([block.features, block.categories]).T[active]
    gaps: Array = (columns[:, :, None] - columns[:, None, :]) ** 2
    if active[-1] == block.features.shape[1]:
        gaps[-1] = gaps[-1] > 0
    return gaps


def _assess(logs: Array, freedom: float, gaps: Array, residuals: Array) -> tuple[float, Array, Array]:
    """One block's log likelihood, its gradient, and its average information, which stands in for the curvature."""
    size, precisions = len(residuals), np.exp(-2 * logs[:-2])
    signal_variance, noise_variance = np.exp(2 * logs[-2:])
    distance = np.sqrt(precisions @ gaps.reshape(len(gaps), -1)).reshape(size, size)
    smooth = signal_variance * np.exp(-distance)
    inverse, log_determinant = invert(smooth + (noise_variance + LEAST_NOISE**2) * np.eye(size))
    weights = inverse @ residuals
    misfit = float(residuals @ weights)
    weights *= np.sqrt((freedom + size) / (freedom + misfit))

    by_length = smooth / np.maximum(distance, np.finfo(float).eps)
    pushes = np.vstack(
        [
            precisions[:, None] * np.einsum("fij,ij->fi", gaps, by_length * weights),
            2 * smooth @ weights,
            2 * noise_variance * weights,
        ]
    )
    traces = np.append(
        precisions * (gaps.reshape(len(gaps), -1) @ (by_length * inverse).ravel()),
        [2 * np.vdot(smooth, inverse), 2 * noise_variance * inverse.trace()],
    )
    likelihood = -((freedom + size) * float(np.log1p(misfit / freedom)) + log_determinant) / 2
    return likelihood, (pushes @ weights - traces) / 2, pushes @ inverse @ pushes.T / 2


def invert(covariance: Array) -> tuple[Array, float]:
    """The inverse and the log determinant of a covariance matrix."""
    from scipy.linalg import lapack

    factor, _ = lapack.dpotrf(covariance, lower=True, clean=True)
    root_inverse, _ = lapack.dtrtri(factor, lower=True)
    return root_inverse.T @ root_inverse, 2 * float(np.log(factor.diagonal()).sum())


def fit_kernel(points: Points, residuals: Array, blocks: Sequence[Indices], start: Kernel | None = None) -> Kernel:
    """The most probable scales, treating blocks of shapes as independent. A constant feature keeps its prior."""
    prior = prior_kernel(points.features.shape[1])
    active = np.flatnonzero(np.ptp(np.column_stack([points.features, points.categories]), axis=0) > 0)
    if not len(active):
        return prior
    centre, logs = (np.log([*each.lengths[active], each.signal, each.noise]) for each in (prior, start or prior))
    data = [(_squared_gaps(points.take(rows), active), residuals[rows]) for rows in blocks]
    freedom = BLOCK_FREEDOM if len(blocks) > 1 else GAUSSIAN_FREEDOM

    def assess(logs: Array) -> tuple[float, Array, Array]:
        likelihood, gradient, information = map(
            sum, zip(*(_assess(logs, freedom, *block) for block in data), strict=True)
        )
        moved = (logs - centre) / PRIOR_WIDTH
        curvature = information + np.eye(len(logs)) / PRIOR_WIDTH**2
        return float(likelihood - moved @ moved / 2), gradient - moved / PRIOR_WIDTH, curvature

    (posterior, gradient, information), reach = assess(logs), 1.0
    for _ in range(MAX_STEPS):
        step = np.linalg.solve(information, gradient)
        if reach * step @ gradient / 2 < SETTLED:
            break
        trial = logs + reach * step / max(1, np.abs(step).max())
        outcome = assess(trial)
        if outcome[0] > posterior:
            logs, (posterior, gradient, information), reach = trial, outcome, min(1.0, 2 * reach)
        else:
            reach /= 3
    lengths = prior.lengths.copy()
    lengths[active] = np.exp(logs[:-2])
    return Kernel(lengths, float(np.exp(logs[-2])), float(np.exp(logs[-1])))
