"""Cross-validation by shape. Nothing that predicts a held-out shape has seen its time."""

from dataclasses import dataclass

import numpy as np

from calib.calibrate.models.correction import EXACT_SHAPES
from calib.calibrate.models.design import Design, Rates
from calib.calibrate.models.physics import Array, Indices
from calib.calibrate.models.regression import FittedParameters, Regression, learn

LEAST_SHAPES = 5  # with fewer, a held-out error says more about the split than about the model
MANY_SHAPES = 100  # from here the base and the scales barely depend on which third is missing
FOLDS, FOLDS_OF_MANY = 6, 3
DENSE_SHAPES = 3 * EXACT_SHAPES
MOST_HELD_OUT = 3000

COVERAGE = 0.9
LEAST_REACH = 0.5
UNTESTED_REACH = 2.5  # standard deviations; a normal's 1.64, widened because nothing has checked them


@dataclass(frozen=True, slots=True)
class HeldOut:
    """Predictions of the shapes that were held out."""

    rows: Indices
    log_us: Array
    log_sd: Array


def _generator(seed: int, purpose: int) -> np.random.Generator:
    return np.random.default_rng([seed, purpose])


def _folds(shapes: int, seed: int) -> list[Indices]:
    order = _generator(seed, 0).permutation(shapes)
    if shapes > DENSE_SHAPES:
        return [order[: min(MOST_HELD_OUT, shapes // FOLDS_OF_MANY)]]
    return np.array_split(order, min(shapes, FOLDS if shapes < MANY_SHAPES else FOLDS_OF_MANY))


def _learn_without(rows: Indices, design: Design, log_us: Array, datasheet: Rates, seed: int) -> FittedParameters:
    kept = np.delete(np.arange(len(design)), rows)
    return learn(design.take(kept), log_us[kept], datasheet, _generator(seed, 1))


def learn_series(design: Design, log_us: Array, datasheet: Rates, seed: int) -> FittedParameters:
    """The final base and scales. A dense series can spare one fold from them, which then tests that very model."""
    spared = _folds(len(design), seed)[0] if len(design) > DENSE_SHAPES else np.arange(0)
    return _learn_without(spared, design, log_us, datasheet, seed)


def cross_validate(
    design: Design, log_us: Array, datasheet: Rates, seed: int, final: FittedParameters | None = None
) -> HeldOut:
    """Learn the base and the scales without each fold, and predict each of its shapes from all the others."""
    if len(design) < LEAST_SHAPES:
        return HeldOut(np.arange(0), np.empty(0), np.empty(0))
    folds, predictions = _folds(len(design), seed), []
    for fold in folds:
        learned = final if final and len(folds) == 1 else _learn_without(fold, design, log_us, datasheet, seed)
        predictions.append(Regression(learned, design, log_us).left_out(fold))
    rows = np.concatenate(folds)
    order = np.argsort(rows)
    return HeldOut(rows[order], *(np.concatenate(part)[order] for part in zip(*predictions, strict=True)))


def interval_reach(held_out: HeldOut, log_us: Array) -> float:
    """The standard deviations either side of a prediction that hold 90% of new shapes: a conformal quantile."""
    scores = np.sort(np.abs(held_out.log_us - log_us[held_out.rows]) / held_out.log_sd)
    rank = int(np.ceil(COVERAGE * (len(scores) + 1)))
    if rank > len(scores):
        return float(scores.max(initial=UNTESTED_REACH))
    return max(float(scores[rank - 1]), LEAST_REACH)
