"""One model for all traced compute calls, pooled over operators, dtypes and devices."""

from calib.calibrate.models.traced.fit import fit_and_validate_traces, refit_without
from calib.calibrate.models.traced.model import TracedSeries, TraceModel

__all__ = ["TraceModel", "TracedSeries", "fit_and_validate_traces", "refit_without"]
