"""The corpus's files that the cost models are measured on, and the peer that they are measured beside."""

import argparse
import os
from pathlib import Path

import numpy as np
import polars as pl
from packaging.version import Version

from calib.warehouse.columns import SHAPE_COLUMNS
from calib.warehouse.operations import memory_bytes, work
from calib.warehouse.traits import TRAIT_COUNTS

TREES = 20
NAMES = ("op", "operator", "dtype", "device", "variant")


def corpus_parser(description: str | None) -> argparse.ArgumentParser:
    """A command line whose first argument is the corpus."""
    parser = argparse.ArgumentParser(description=description)
    default = os.environ.get("CALIB_CORPUS")
    parser.add_argument("corpus", type=Path, nargs="?" if default else None, default=default, help="or $CALIB_CORPUS")
    return parser


def latest_aiconfigurator_tables(corpus: Path) -> list[Path]:
    """One table for each device, operation and framework."""
    tables = sorted((corpus / "ops/aiconfigurator").rglob("*.parquet"), key=lambda path: Version(path.parent.name))
    return sorted({(path.parent.parent, path.name): path for path in tables}.values())


def forest_us(train: pl.DataFrame, test: pl.DataFrame, jobs: int = 1) -> np.ndarray:
    """A random forest's predictions. It is given logs of times and sizes, which suit it far better than raw ones."""
    from sklearn.ensemble import RandomForestRegressor

    both = pl.concat([train, test], how="diagonal_relaxed")
    names = [pl.col(name).rank("dense") for name in NAMES if name in both.columns]
    counts = [name for name in TRAIT_COUNTS if name in both.columns]
    features = both.select(*SHAPE_COLUMNS, work(), memory_bytes(), *names, *counts).cast(pl.Float64).fill_null(0)
    logs = np.log1p(features.to_numpy())
    logs = logs[:, np.ptp(logs, axis=0) > 0]
    forest = RandomForestRegressor(TREES, random_state=0, n_jobs=jobs).fit(logs[: len(train)], train["time_us"].log())
    return np.exp(forest.predict(logs[len(train) :]))
