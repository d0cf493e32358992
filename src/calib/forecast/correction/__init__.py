"""What whole runs teach the step model, and the forecasts that follow."""

from calib.forecast.correction.fitting import learn_corrections
from calib.forecast.correction.stored import held_out_runs

__all__ = ["held_out_runs", "learn_corrections"]
