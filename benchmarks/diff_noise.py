"""How often `calib diff` calls noise a change: each real trace's steps are split in two, and the halves compared.

    python benchmarks/diff_noise.py TRACES

TRACES is a folder of traces. Those with four or more steps count. Both halves are of one run, so this shows nothing of
the noise between runs.
"""

import argparse
import tempfile
from dataclasses import replace
from itertools import combinations, islice
from pathlib import Path

import polars as pl

import calib
from calib.commands.context import Context
from calib.commands.diff import load_side
from calib.timeline.diff import diff_kernels, diff_operators, diff_parts

MIN_STEPS = 4
MOST_SPLITS = 10  # of one trace


def main() -> None:
    """Print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("traces", type=Path, nargs="+")
    paths = parser.parse_args().traces
    diffs = {"part": diff_parts, "operator": diff_operators, "kernel": diff_kernels}
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        warehouse = calib.open(Path(scratch, "calib.duckdb"))
        warehouse.ingest(paths)
        for source_id in warehouse.steps()["source_id"].unique():
            side = load_side(Context.at(warehouse.path), [source_id])
            steps = side.counted["step"].to_list()
            if len(steps) < MIN_STEPS:
                continue
            for others in islice(combinations(steps[1:], len(steps) // 2 - 1), MOST_SPLITS):
                chosen = pl.col("step").is_in([steps[0], *others])
                halves = [replace(side, steps=side.steps.filter(half)) for half in (chosen, ~chosen)]
                rows += [
                    diff(*halves).filter(pl.col("after_us") > 0).select("status", by=pl.lit(by), trace=source_id)
                    for by, diff in diffs.items()
                ]
    print("| By | Traces | Rows | Not `unchanged`, % |\n| --- | ---: | ---: | ---: |")
    false_pct = 100 * (pl.col("status") != "unchanged").mean()
    totals = pl.concat(rows).group_by("by", maintain_order=True).agg(pl.col("trace").n_unique(), pl.len(), false_pct)
    for by, traces, count, percent in totals.iter_rows():
        print(f"| {by} | {traces} | {count:,} | {percent:.1f} |")


if __name__ == "__main__":
    main()
