"""PyTorch Profiler (Kineto) traces: their events, calls, steps and coverage."""
