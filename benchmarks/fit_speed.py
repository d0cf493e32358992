"""How long `calib fit` and `calib predict` take on AIConfigurator's latest tables, beside a random forest.

python benchmarks/fit_speed.py CORPUS
"""

import os
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
from cost_data import TREES, corpus_parser, forest_us, latest_aiconfigurator_tables
from timing import timed_calib

import calib
from calib.warehouse.columns import SERIES, SHAPE_COLUMNS

PREDICTED_SHAPES = 100_000


def unmeasured(shapes: pl.DataFrame) -> pl.DataFrame:
    """Shapes near the measured ones, but off their grid."""
    rng = np.random.default_rng(0)
    drawn = shapes[rng.integers(len(shapes), size=PREDICTED_SHAPES)].drop("time_us", "timing")
    stretch = pl.Series(rng.uniform(0.7, 1.3, len(drawn)))
    return drawn.with_columns((pl.col("m", "seq_q", "seq_kv", "bytes") * stretch).ceil().cast(pl.Int64))


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="cores, for calib and for the forest")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        path, requests = Path(scratch) / "calib.duckdb", Path(scratch) / "shapes.parquet"
        timed_calib("ingest", path, *latest_aiconfigurator_tables(arguments.corpus))
        usages = {
            "calib fit": timed_calib("fit", path, "--jobs", arguments.jobs),
            "calib fit, with nothing new": timed_calib("fit", path),
            "calib report": timed_calib("report", path),
        }
        columns = ", ".join(f'"{name}"' for name in (*SERIES, *SHAPE_COLUMNS))
        shapes = calib.open(path).sql(
            f"select {columns}, median(time_us) as time_us from measurements where excluded is null "
            "group by all order by all"
        )
        unmeasured(shapes).write_parquet(requests)
        usages[f"calib predict, {PREDICTED_SHAPES:,} shapes"] = timed_calib(
            "predict", path, "--table", requests, "--format", "csv"
        )

    started = time.perf_counter()
    for series in shapes.partition_by(SERIES):
        forest_us(series, series.head(1), arguments.jobs)
    forest_s = time.perf_counter() - started

    print(f"{len(shapes):,} shapes in {shapes.n_unique(SERIES)} series, on {arguments.jobs} cores\n")
    print("| Command | Wall time, s | CPU time, s |\n| --- | --- | --- |")
    for name, usage in usages.items():
        print(f"| {name} | {usage.wall_s:.1f} | {usage.cpu_s:.1f} |")
    print(f"| A forest of {TREES} trees for each series: one fit, no validation, no reading | {forest_s:.1f} | |")
    print(f"\ncalib fit takes {usages['calib fit'].wall_s / forest_s:.2f} times as long as the forests.")


if __name__ == "__main__":
    main()
