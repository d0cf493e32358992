"""Sheets about whole training runs."""

import polars as pl

from calib.dashboards.contents import Contents
from calib.dashboards.sheets.hardware import by_generation
from calib.dashboards.sheets.thinning import evenly
from calib.warehouse.runs import CAMPAIGN_RATES

MOST_RUNS = 6000


def groups(contents: Contents) -> pl.DataFrame:
    """The summaries by group. A label names the device and cluster only where they tell groups apart."""

    def where_needed(name: str, missing: str | None) -> pl.Expr:
        return pl.when(pl.col(name).n_unique().over("by", "metric") > 1).then(
            pl.coalesce(name, pl.lit(missing, pl.String))
        )

    label = pl.concat_str(
        where_needed("device", "no device"), where_needed("cluster", None), "group", separator=" · ", ignore_nulls=True
    )
    rows = contents["run_groups"].with_columns(row=pl.when(label != "").then(label).otherwise(pl.lit("all runs")))
    # Other metrics carry their unit in their name.
    axis = pl.concat_str(
        "metric", pl.when(pl.col("metric").is_in(CAMPAIGN_RATES)).then(pl.lit(" (tokens/s)")), ignore_nulls=True
    )
    return by_generation(contents, rows.with_columns(axis=axis), "device")


def points(frame: str, contents: Contents) -> pl.DataFrame:
    """The runs to draw. Devices with few runs come last, so that they are drawn on top."""
    return contents[frame].sort(pl.len().over("device"), descending=True, maintain_order=True).filter(evenly(MOST_RUNS))


def scaling_lines(contents: Contents) -> pl.DataFrame:
    """Each model's median throughput at each scale that it ran at."""
    return (
        contents["scaling"]
        .drop_nulls(["model", "n_gpus", "median"])
        .sort("n_gpus")
        .group_by("device", "cluster", "model", maintain_order=True)
        .agg(scales="n_gpus", rates="median")
        .filter(pl.col("scales").list.len() > 1)
    )
