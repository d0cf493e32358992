"""The learned correction: a Gaussian process on what the base leaves of log time."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from calib.calibrate.models.gp_covariance import (
    LEAST_NOISE,
    Kernel,
    Points,
    distances,
    fit_kernel,
    invert,
    prior_kernel,
)
from calib.calibrate.models.physics import Array, Indices
from calib.warehouse.columns import MAD_TO_SD

EXACT_SHAPES = 600  # up to here every shape informs every prediction
NEIGHBOURS = 32  # beyond it, only the nearest do
NEIGHBOUR_SLACK = 0.5  # the search may settle for a neighbour this much further off, which halves its time
CHUNK = 128  # shapes predicted at once, so that their matrices stay in the cache
THREADED_CHUNKS, MOST_THREADS = 16, 8  # the search and the solver both release the interpreter's lock
SCALE_SHAPES = 250
LOCAL_BLOCKS = (12, 48)  # in two rounds, since the scales decide which shapes are neighbours
LOCAL_BLOCK_SHAPES, SPREAD_BLOCK_SHAPES = 60, 150

OUTLIER_SDS = 5.0
LEAST_OUTLIER = np.log(1.8)  # kernel choices make real cliffs of less than this
OUTLIER_WITNESSES = 5


@dataclass(frozen=True, slots=True)
class Posterior:
    """What measured shapes say about others."""

    mean: Array
    variance: Array  # noise included
    slopes: Array  # the base's slopes, interpolated as the residuals are


def _tree(places: Array) -> Any:
    from scipy.spatial import cKDTree

    return cKDTree(places, leafsize=32, balanced_tree=False)


def _categories(points: Points) -> int:
    return int(points.categories.max()) + 1


def find_outliers(kernel: Kernel, points: Points, residuals: Array) -> Indices:
    """The shapes whose residual is far from the usual one, and from those of most of the shapes beside it."""
    deviations = np.abs(residuals - np.median(residuals))
    limit = max(LEAST_OUTLIER, OUTLIER_SDS * MAD_TO_SD * float(np.median(deviations)))
    suspects = np.flatnonzero(deviations > limit)
    witnesses = min(OUTLIER_WITNESSES, len(points) - 1)
    if witnesses <= OUTLIER_WITNESSES / 2 or not len(suspects):
        return suspects[:0]
    places = kernel.place(points, _categories(points))
    nearest = _tree(places).query(places[suspects], witnesses + 1)[1][:, 1:]
    alike = points.categories[nearest] == points.categories[suspects, None]
    agreeing = np.abs(residuals[nearest] - residuals[suspects, None]) < limit / 2
    outliers: Indices = suspects[(alike & ~agreeing).sum(axis=1) > OUTLIER_WITNESSES / 2]
    return outliers


def learn_kernel(points: Points, residuals: Array, rng: np.random.Generator) -> Kernel:
    """Scales for a series of any size. Dense data is judged in neighbourhoods, as it will be predicted."""
    if len(points) <= EXACT_SHAPES:
        return fit_kernel(points, residuals, [rng.permutation(len(points))[:SCALE_SHAPES]])
    kernel, spread = prior_kernel(points.features.shape[1]), rng.permutation(len(points))[:SPREAD_BLOCK_SHAPES]
    for count in LOCAL_BLOCKS:
        places = kernel.place(points, _categories(points))
        neighbourhoods = _tree(places).query(places[rng.permutation(len(points))[:count]], LOCAL_BLOCK_SHAPES)[1]
        kernel = fit_kernel(points, residuals, [*neighbourhoods, spread], kernel)
    return kernel


class Correction:
    """A kernel conditioned on measured shapes. Outliers stay in it, with noise as large as their residual."""

    def __init__(self, kernel: Kernel, points: Points, residuals: Array, slopes: Array) -> None:
        self._kernel, self._categories = kernel, _categories(points)
        self._places = kernel.place(points, self._categories)
        self._known = np.column_stack([residuals, slopes])
        self.outliers = find_outliers(kernel, points, residuals)
        self._noise_variance = kernel.noise**2 + LEAST_NOISE**2
        self._own_variances = np.full(len(points), self._noise_variance)
        self._own_variances[self.outliers] += residuals[self.outliers] ** 2

    def at(self, points: Points) -> Posterior:
        """The correction of any shapes."""
        places = self._kernel.place(points, self._categories)
        solve = self._exactly if len(self._places) <= EXACT_SHAPES else self._from_neighbours
        if len(places) <= CHUNK:
            return self._posterior([solve(places)])
        chunks = [places[first : first + CHUNK] for first in range(0, len(places), CHUNK)]
        if len(chunks) < THREADED_CHUNKS or solve == self._exactly:
            return self._posterior([solve(chunk) for chunk in chunks])
        first = solve(chunks[0])  # builds the index, which the threads then share
        with ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_THREADS)) as threads:
            return self._posterior([first, *threads.map(solve, chunks[1:])])

    def left_out(self, rows: Indices) -> Posterior:
        """The correction of some measured shapes, each as if it had not been measured."""
        if len(self._places) > EXACT_SHAPES:
            chunks = np.array_split(rows, -(-len(rows) // CHUNK))
            return self._posterior([self._from_neighbours(self._places[chunk], chunk) for chunk in chunks])
        precisions = self._inverse.diagonal()[rows]
        interpolated = self._known[rows] - self._inverse[rows] @ self._known / precisions[:, None]
        explained = self._kernel.signal**2 + self._own_variances[rows] - 1 / precisions
        return self._posterior([(interpolated, explained)])

    def _posterior(self, chunks: list[tuple[Array, Array]]) -> Posterior:
        interpolated, explained = map(np.concatenate, zip(*chunks, strict=True)) if chunks[1:] else chunks[0]
        variance = np.maximum(self._kernel.signal**2 - explained, 0) + self._noise_variance
        return Posterior(interpolated[:, 0], variance, interpolated[:, 1:])

    def _covariance(self, distance: Array) -> Array:
        covariance: Array = np.exp(np.negative(distance, out=distance), out=distance)
        covariance *= self._kernel.signal**2
        return covariance

    @cached_property
    def _inverse(self) -> Array:
        covariance = self._covariance(distances(self._places, self._places))
        np.fill_diagonal(covariance, self._kernel.signal**2 + self._own_variances)
        return invert(covariance)[0]

    @cached_property
    def _index(self) -> Any:
        return _tree(self._places)

    def _exactly(self, places: Array) -> tuple[Array, Array]:
        covariance = self._covariance(distances(places, self._places))
        weights = covariance @ self._inverse
        return weights @ self._known, np.vecdot(weights, covariance)

    def _from_neighbours(self, places: Array, without: Indices | None = None) -> tuple[Array, Array]:
        distance, nearest = self._index.query(places, NEIGHBOURS + (without is not None), eps=NEIGHBOUR_SLACK)
        if without is not None:
            others = np.argsort(nearest == without[:, None], axis=1, kind="stable")[:, :NEIGHBOURS]
            distance, nearest = (np.take_along_axis(each, others, axis=1) for each in (distance, nearest))
        around = self._places.take(nearest, axis=0) - places[:, None]
        among = self._covariance(distances(around, around))
        among.reshape(len(places), -1)[:, :: NEIGHBOURS + 1] = self._kernel.signal**2 + self._own_variances[nearest]
        covariance = self._covariance(distance)
        weights = np.linalg.solve(among, covariance[..., None])[..., 0]
        return np.vecmat(weights, self._known.take(nearest, axis=0)), np.vecdot(weights, covariance)
