"""What a baseline expects of shapes that it never measured."""

from dataclasses import dataclass

import numpy as np

from calib.calibrate.drift.periods import Array, Indices, Period, Records, can_be_fitted, series_frame
from calib.calibrate.drift.state import Baseline
from calib.warehouse.devices import Device
from calib.warehouse.operations import MEMORY_BOUND

MOST_SHAPES = 1000  # on either side; with more, the week's own noise is all that is left
USUAL_GAP_QUANTILE = 0.95
OPERATOR_GAP = 1000.0  # in octaves: another operator's shape is never near


@dataclass(frozen=True, slots=True)
class Expected:
    """Predictions for new shapes, the baseline shape nearest to each, and the variance of a prediction's error."""

    medians: Records
    log_us: Array
    nearest: Indices
    variance: float

    def variance_of_mean(self, members: Indices) -> float:
        """Shapes that lean on one neighbour share its error, so a crowd in one corner counts for few."""
        shares = np.bincount(self.nearest[members]) / len(members)
        return self.variance * float(shares @ shares)


def expect(
    period: Period, medians: Records, baseline: Baseline, device: Device, seed: int, least: int
) -> Expected | None:
    """Predict the new shapes that are like the baseline's. Elsewhere a model's bias would pass for a change."""
    usable_before = can_be_fitted(period.series, baseline.known["shape"])
    medians = medians[can_be_fitted(period.series, medians["shape"])]
    # Two readers may size one call differently, and a model would take that for a change.
    if (
        min(len(medians), usable_before.sum()) < least
        or _may_be_another_job(period)
        or period.old_reader != baseline.old_reader
    ):
        return None
    from calib.calibrate.models import fit_model, held_out_log_errors

    # Records are in the order of a hash, so the first are a fair sample.
    before, before_us = (
        baseline.known["shape"][usable_before][:MOST_SHAPES],
        np.exp(baseline.log_us[usable_before][:MOST_SHAPES]),
    )
    medians = medians[:MOST_SHAPES]
    near, nearest = _neighbours(before, medians["shape"])
    if near.sum() < least:
        return None
    names = {code: str(code) for code in np.union1d(before["operator"], medians["shape"]["operator"]).tolist()}
    operators = names if period.operators else {}
    training = series_frame(period.series, before, operators, time_us=before_us)
    asked = series_frame(period.series, medians["shape"], operators)
    model = fit_model(training, device, seed=seed)
    usable = near & model.covers(asked)
    if usable.sum() < least:
        return None
    errors = held_out_log_errors(training, device, seed=seed)
    log_us = np.log(model.predict_us(asked.filter(usable))) + errors.mean()
    return Expected(medians[usable], log_us, nearest[usable], float(errors.var(ddof=1)))


def _may_be_another_job(period: Period) -> bool:
    """A traced memory-bound call's time follows its strides and its machine's launch cost, which bytes don't tell."""
    return period.of_unknown_place and period.series.op in MEMORY_BOUND and period.series.timing != "benchmark"


def _neighbours(before: Records, after: Records) -> tuple[np.typing.NDArray[np.bool_], Indices]:
    """Whether each new shape is as close to the old ones as they are to each other, and to which."""
    from scipy.spatial import KDTree

    both = np.concatenate([before, after])
    operators = np.unique(both["operator"], return_inverse=True)[1]
    points = np.column_stack([np.log2(np.maximum(both["dims"], 0.5)), OPERATOR_GAP * operators])
    tree = KDTree(points[: len(before)])
    own_gaps = tree.query(tree.data, k=2)[0][:, 1]
    gaps, nearest = tree.query(points[len(before) :])
    return gaps <= min(np.quantile(own_gaps, USUAL_GAP_QUANTILE), OPERATOR_GAP / 2), nearest
