"""Ordering, naming and thinning the rows that views draw."""

import os
from collections.abc import Sequence
from pathlib import PurePath

import polars as pl

from calib.dashboards.contents import Contents

OPERATION = pl.concat_str("op", "dtype", separator=" ", ignore_nulls=True).alias("operation")


def by_generation(contents: Contents, rows: pl.DataFrame, *columns: str) -> pl.DataFrame:
    """The rows in the order of the devices in some columns, the oldest first."""
    order = contents["devices"]["device"].to_list()
    keys = [pl.col(name).replace_strict(order, range(len(order)), default=len(order)) for name in columns]
    return rows.sort(keys, maintain_order=True) if len(rows) else rows


def with_previous(rows: pl.DataFrame, x: str, *ys: str) -> pl.DataFrame:
    """Add `previous_Y` and `previous_Y_at`: the last point before each row on its series' line."""
    return rows.with_columns(
        pl.when(pl.col(y).is_not_null()).then(column).forward_fill().shift().over("series").alias(f"previous_{y}{end}")
        for y in ys
        for column, end in ((y, ""), (x, "_at"))
    )


def common_folder(contents: Contents) -> str:
    """The folder that holds every file, with its closing separator; empty if that is only the root."""
    folders = {PurePath(path).parent for name in ("sources", "refusals") for path in contents[name]["path"]}
    shared = os.path.commonpath(folders).rstrip(os.sep) if folders else ""
    return shared and shared + os.sep


def file_name(contents: Contents) -> pl.Expr:
    """A row's path without the part that all paths share."""
    return pl.col("path").str.strip_prefix(common_folder(contents)).alias("file")


def share_of_budget(counts: Sequence[int], budget: int, least: int, most: int) -> int:
    """The most points that any group may keep for all to fit the budget. What small groups leave, large ones get."""
    remaining = budget
    for position, count in enumerate(sorted(counts)):
        share = remaining // (len(counts) - position)
        if count > share:
            return max(least, min(share, most))
        remaining -= count
    return most


def evenly(kept: int) -> pl.Expr:
    """Whether a row is one of `kept` that are spread evenly over the rows, the first included."""
    position = pl.int_range(pl.len(), dtype=pl.Int64)
    return position * kept % pl.len() < kept
