"""Operation cost models: a small physical base, times a learned correction."""

from calib.calibrate.models.fit import (
    datasheet_us,
    fit_and_validate,
    fit_model,
    held_out_log_errors,
    predict_each_from_the_rest,
)
from calib.calibrate.models.model import CostModel

__all__ = [
    "CostModel",
    "datasheet_us",
    "fit_and_validate",
    "fit_model",
    "held_out_log_errors",
    "predict_each_from_the_rest",
]
