"""Operation tables and run tables, as CSV or Parquet, however they were saved."""

from calib.ingest.tables.opening import recognises
from calib.ingest.tables.reader import read, read_runs, read_scores, read_shapes

__all__ = ["read", "read_runs", "read_scores", "read_shapes", "recognises"]
