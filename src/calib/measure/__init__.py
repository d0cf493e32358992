"""Runs a benchmark catalogue under PyTorch, and writes files that `calib ingest` reads."""
