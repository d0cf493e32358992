"""How wrong predictions are, with seeded bootstrap intervals. The unit of resampling is the shape."""

from dataclasses import asdict, dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]

RESAMPLES = 1000
TAILS = (0.025, 0.975)
MOST_DRAWN = 1000  # a studentised mean of more errors has much the same distribution
LEAST_FOR_INTERVALS = 3
# Cross-validated errors share their training data, so their bootstrap misses some of the refitted model's variance.
# This factor gave 95% intervals about that coverage on samples of 30 and of 200 shapes from AIConfigurator's tables.
CROSS_VALIDATION_WIDENING = 1.25


@dataclass(frozen=True, slots=True)
class Accuracy:
    """Errors in percent of the measured value, with 95% intervals. Too few errors have no interval."""

    mape: float
    mape_low: float | None
    mape_high: float | None
    median_error: float
    median_error_low: float | None
    median_error_high: float | None
    bias: float  # the mean signed error: positive if predictions are too slow
    weighted_error: float  # the summed absolute error over the summed time
    p90_error: float

    def as_row(self) -> dict[str, float | None]:
        """The figures by their column names."""
        return asdict(self)


def summarise(
    predicted: ArrayLike,
    measured: ArrayLike,
    *,
    seed: int = 0,
    calls: ArrayLike | None = None,
    widening: float = 1.0,
) -> Accuracy:
    """The accuracy of one prediction for each shape. `calls` weights the shapes in `weighted_error` only."""
    truth = np.asarray(measured, dtype=float)
    signed = 100 * (np.asarray(predicted, dtype=float) / truth - 1)
    errors, rng = np.sort(np.abs(signed)), np.random.default_rng(seed)
    mape, median = float(errors.mean()), float(np.median(errors))
    enough = len(errors) >= LEAST_FOR_INTERVALS
    mape_low, mape_high = _widened(mape, _mean_interval(errors, rng), widening) if enough else (None, None)
    median_ends = median_interval(errors, median_draws(len(errors), rng))
    median_low, median_high = _widened(median, median_ends, widening) if enough else (None, None)
    return Accuracy(
        mape,
        mape_low,
        mape_high,
        median,
        median_low,
        median_high,
        bias=float(signed.mean()),
        weighted_error=float(np.average(np.abs(signed), weights=truth * np.asarray(1 if calls is None else calls))),
        p90_error=float(np.quantile(errors, 0.9)),
    )


def _widened(value: float, ends: Array, factor: float) -> tuple[float, float]:
    """The lower arm grows as a ratio, since an error can't be negative."""
    low, high = min(ends[0], value), max(ends[1], value)
    return float(value * (low / value) ** factor if value else 0), float(value + factor * (high - value))


def _mean_interval(errors: Array, rng: np.random.Generator) -> Array:
    """The studentised bootstrap, which keeps its coverage on skewed errors where the percentile one doesn't."""
    drawn, mean, spread = min(len(errors), MOST_DRAWN), errors.mean(), errors.std(ddof=1)
    if spread == 0:
        return np.array([mean, mean])
    samples = (errors - mean)[rng.integers(len(errors), size=(RESAMPLES, drawn))]
    shifts = samples.mean(axis=1)
    # A resample of a few errors may repeat one value, and would have an infinite statistic.
    spreads = np.maximum(np.sqrt(np.abs(np.vecdot(samples, samples) - drawn * shifts**2) / (drawn - 1)), spread / drawn)
    statistics = shifts / spreads * np.sqrt(drawn)
    low, high = mean - np.quantile(statistics, TAILS[::-1]) * spread / np.sqrt(len(errors))
    # One wild error among few makes either arm absurd. No resample has a mean beyond these bounds.
    return np.array([max(low, mean + shifts.min()), min(high, errors[-1])])


def median_draws(size: int, rng: np.random.Generator) -> NDArray[np.intp]:
    """The ranks of each resample's two middle values. They follow beta distributions, so only they are drawn."""
    middle = (size + 1) // 2
    lower = rng.beta(middle, size + 1 - middle, RESAMPLES)
    upper = lower if size % 2 else lower + (1 - lower) * rng.beta(1, size - middle, RESAMPLES)
    return np.asarray(np.minimum(size * np.array([lower, upper]), size - 1), dtype=np.intp)


def median_interval(ordered: Array, draws: NDArray[np.intp]) -> Array:
    """The percentile bootstrap. `np.quantile` would take five times as long, and a page asks thousands of times."""
    medians = np.sort(ordered[draws[0]] + ordered[draws[1]]) / 2
    return np.asarray(np.interp(np.multiply(TAILS, RESAMPLES - 1), np.arange(RESAMPLES), medians))
