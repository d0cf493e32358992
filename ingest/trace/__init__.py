"""PyTorch Profiler (Kineto) traces: their events, calls, steps and coverage."""

from calib.ingest.trace.reader import read, recognises

__all__ = ["read", "recognises"]
