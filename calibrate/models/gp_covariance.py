"""The correction's covariance, and the choice of its scales by marginal likelihood."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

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
LEAST_DISTANCE = 1e-7  # about the rounding error of `distances`
STACKED_BLOCKS = 12  # at once, so that their matrices stay in the cache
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
        corners = (points.categories[:, None] == np.arange(categories + 1)) / (2**0.5 * self.lengths[-1])
        return np.concatenate([points.features / self.lengths[:-1], corners], axis=1)


def prior_kernel(features: int) -> Kernel:
    """The kernel before any measurement."""
    return Kernel(np.full(features + 1, PRIOR_LENGTH), PRIOR_SIGNAL, PRIOR_NOISE)


def distances(left: Array, right: Array) -> Array:
    """All distances between two sets of coordinates, or between two stacks of such sets."""
    squares: Array = left @ (-2 * right).mT
    lengths = np.vecdot(left, left)
    squares += lengths[..., :, None]
    squares += (lengths if right is left else np.vecdot(right, right))[..., None, :]
    return np.sqrt(np.abs(squares, out=squares), out=squares)


def invert(covariance: Array) -> tuple[Array, float]:
    """The inverse and the log determinant of a covariance matrix."""
    from scipy.linalg import lapack

    factor, _ = lapack.dpotrf(covariance, lower=True, clean=True)
    root_inverse, _ = lapack.dtrtri(factor, lower=True)
    return root_inverse.T @ root_inverse, 2 * float(np.log(factor.diagonal()).sum())


class _Blocks:
    """A stack of blocks of one size. Arrays are by block, shape and then coordinate or shape."""

    def __init__(self, points: Points, residuals: Array, rows: Indices, active: Indices) -> None:
        features, categories = points.features.shape[1], int(points.categories.max()) + 1
        unscaled = Kernel(np.ones(features + 1), 0, 0).place(points.take(rows.ravel()), categories)
        # Which active length scales each coordinate. All the categories' corners share one.
        owners = np.minimum(np.arange(unscaled.shape[1]), features)[:, None] == active
        places = unscaled[:, owners.any(axis=1)].reshape(*rows.shape, -1)
        self._places, self._residuals = places - places[:, :1], residuals[rows][..., None]
        self._owners = owners[owners.any(axis=1)].astype(float)

    def assess(self, logs: Array, freedom: float) -> tuple[float, Array, Array]:
        """The log likelihood, its gradient, and its average information, which stands in for the curvature."""
        places, size = self._places * (self._owners @ np.exp(-logs[:-2])), self._places.shape[1]
        signal_variance, noise_variance = np.exp(2 * logs[-2:])
        distance = np.maximum(distances(places, places), LEAST_DISTANCE)
        smooth = np.exp(2 * logs[-2] - distance)
        covariance = smooth.copy()
        np.einsum("bii->bi", covariance)[:] = signal_variance + noise_variance + LEAST_NOISE**2
        inverses, log_determinants = zip(*map(invert, covariance), strict=True)
        inverse = np.array(inverses)
        weights = inverse @ self._residuals
        misfits = (self._residuals * weights).sum(axis=1, keepdims=True)
        weights *= np.sqrt((freedom + size) / (freedom + misfits))

        # The covariance's slope by a log length is `by_length` times the squared gaps along it. With (x − y)² expanded,
        # its sums are matrix products, and no gap is ever held.
        by_length, squares = np.divide(smooth, distance, out=distance), places**2
        gaps = by_length @ (weights * squares) - 2 * places * (by_length @ (weights * places))
        gaps += squares * (by_length @ weights)
        pushes = np.dstack([gaps @ self._owners, 2 * (smooth @ weights), 2 * noise_variance * weights])
        by_length *= inverse
        gap_traces = squares * (by_length @ np.ones_like(weights)) - places * (by_length @ places)
        traces = 2 * np.append(
            gap_traces.sum(axis=(0, 1)) @ self._owners,
            [np.vdot(smooth, inverse), noise_variance * np.einsum("bii->", inverse)],
        )
        likelihood = -((freedom + size) * np.log1p(misfits / freedom).sum() + sum(log_determinants)) / 2
        information = np.tensordot(pushes, inverse @ pushes, ((0, 1), (0, 1))) / 2
        return float(likelihood), ((pushes * weights).sum(axis=(0, 1)) - traces) / 2, information


def fit_kernel(points: Points, residuals: Array, blocks: Sequence[Indices], start: Kernel | None = None) -> Kernel:
    """The most probable scales, treating blocks of shapes as independent. A constant feature keeps its prior."""
    prior = prior_kernel(points.features.shape[1])
    active = np.flatnonzero(np.ptp(np.column_stack([points.features, points.categories]), axis=0) > 0)
    if not len(active):
        return prior
    centre, logs = (np.log([*each.lengths[active], each.signal, each.noise]) for each in (prior, start or prior))
    alike = (np.array(list(rows)) for _, rows in groupby(blocks, len))
    stacks = [
        _Blocks(points, residuals, rows[first : first + STACKED_BLOCKS], active)
        for rows in alike
        for first in range(0, len(rows), STACKED_BLOCKS)
    ]
    freedom = BLOCK_FREEDOM if len(blocks) > 1 else GAUSSIAN_FREEDOM

    def assess(logs: Array) -> tuple[float, Array, Array]:
        likelihood, gradient, information = map(
            sum, zip(*(stack.assess(logs, freedom) for stack in stacks), strict=True)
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
