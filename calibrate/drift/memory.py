"""The former name of `state`."""

from calib.calibrate.drift.state import training_frame

__all__ = ["training_frame"]
