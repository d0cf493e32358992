"""What whole runs teach the step model, and the forecasts that follow."""

from calib.forecast.correction.fitting import held_out_runs, learn_corrections

__all__ = ["held_out_runs", "learn_corrections"]
