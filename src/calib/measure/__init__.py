"""The recorder: it runs benchmarks under PyTorch, and writes files that `calib ingest` reads.

It is also exported as one file, so it imports only torch and the standard library, keeps to Python 3.10 and
PyTorch 2.4, and gives no top-level name two meanings.
"""
