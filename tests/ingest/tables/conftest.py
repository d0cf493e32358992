import polars as pl
import pytest

from calib.ingest import tables
from calib.ingest.content import Content
from calib.ingest.reading import ReadOptions


@pytest.fixture
def save(tmp_path):
    """Writes text, bytes or a frame (as Parquet) to a file."""

    def write(data, name="table.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(data, pl.DataFrame):
            data.write_parquet(path)
        else:
            path.write_bytes(data.encode() if isinstance(data, str) else data)
        return path

    return write


@pytest.fixture
def read(save, tmp_path):
    def reading(data, name="table.csv", **options):
        return tables.read(Content(save(data, name)), ReadOptions(**options), tmp_path)

    return reading


@pytest.fixture
def rows(read):
    """A table's rows as dictionaries of their filled cells."""

    def filled(*args, **options):
        reading = read(*args, **options)
        frame = reading.tables["runs" if reading.kind == "run_table" else "measurements"]
        return [{name: value for name, value in row.items() if value is not None} for row in frame.to_dicts()]

    return filled
