"""The parser of the JSON that Kineto, PyTorch's profiler, writes."""
