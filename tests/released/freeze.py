"""`python -m tests.released.freeze` saves a small warehouse and export of the present formats, once and for good."""

import gzip
import json
import sys
import tempfile
from pathlib import Path

import calib
from calib.warehouse.store.migrations import current_version
from tests.released.inputs import write_inputs
from tests.released.uses import uses

HERE = Path(__file__).parent
SHAPES = [
    {"op": "gemm", "device": "h100", "dtype": "bf16", "m": 100, "n": 2048, "k": 1024},
    {"op": "gemm", "device": "b200", "dtype": "bf16", "m": 4096, "n": 4096, "k": 4096},
    {"op": "all_reduce", "device": "a100", "dtype": "fp32", "bytes": 100_000, "ranks": 2},
]


def predictions(models):
    return [list(models.predict(**shape).select("predicted_us", "low_us", "high_us").row(0)) for shape in SHAPES]


def view_summary(warehouse, view, columns):
    """For each column its count of values, with the sum of a number or the least and greatest of anything else."""
    rows = warehouse.sql(f"from {view}").select(columns)
    return {
        column.name: [column.count(), float(column.cast(float).sum())]
        if column.dtype.is_numeric()
        else [column.count(), str(column.min()), str(column.max())]
        for column in rows.iter_columns()
    }


def freeze(scratch):
    warehouse = calib.open(scratch / "calib.duckdb")
    warehouse.ingest(write_inputs(scratch / "inputs"), jobs=1)
    warehouse.drift()
    warehouse.accept(all=True, note="a new driver")
    warehouse.recalibrate(scratch / "inputs", out=scratch, jobs=1)
    warehouse._context.database.compact()
    views = warehouse.sql("show tables")["name"]
    expected = {
        "views": {view: view_summary(warehouse, view, warehouse.sql(f"from {view}").columns) for view in views},
        "predictions": predictions(warehouse),
    }
    exported = json.loads((scratch / "models.json").read_text())
    folder = HERE / f"warehouse{current_version()}-models{exported['format_version']}"
    if folder.exists():
        sys.exit(f"{folder} exists. A released format never changes: add a migration first.")
    folder.mkdir()
    for name in ("calib.duckdb", "models.json"):
        (folder / f"{name}.gz").write_bytes(gzip.compress((scratch / name).read_bytes(), mtime=0))
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")
    (folder / "uses.json").write_text(json.dumps(uses(warehouse, scratch)) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="calib-") as name:
        freeze(Path(name))
