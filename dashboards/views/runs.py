"""How did the runs go? Whole training runs, by group and by scale."""

from functools import partial

import polars as pl

from calib.dashboards.charts import AS_TEXT, AS_WHOLE, SPECK, Chart, Layer, Y, interval
from calib.dashboards.contents import Contents
from calib.dashboards.rows import by_generation, evenly
from calib.dashboards.theme import plain_text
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
        pl.col("metric").map_elements(plain_text, pl.String),
        pl.when(pl.col("metric").is_in(CAMPAIGN_RATES)).then(pl.lit(" (tokens/s)")),
        ignore_nulls=True,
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


SHEETS = {
    "run_groups": groups,
    "runs": partial(points, "runs"),
    "forecasts": partial(points, "forecasts"),
    "scaling_lines": scaling_lines,
}

_RUN_HOVER = {"Run": ("run", AS_TEXT), "Device": ("device", AS_TEXT)}
CHARTS = {
    "run_groups": Chart(
        title="Medians and quartiles",
        labels=("", ""),
        layers=(
            Layer(
                sheet="run_groups",
                element="Segments",
                at=("q1", "row", "q3", "row"),
                label="first to third quartile",
                style={"line_width": 13, "line_alpha": 0.25},
            ),
            *interval(
                "run_groups",
                "median",
                {"": ("row", AS_TEXT), "Median": ("median", "0,0.[000]"), "Runs": ("runs", AS_WHOLE)},
                "median, with its 95% interval",
            ),
        ),
        categories=Y,
        limit=20,
        one_of=("by", "metric"),
    ),
    "scaling": Chart(
        title="Throughput against scale",
        about="A line joins one model's medians.",
        labels=("GPUs", "Throughput (tokens/s per GPU)"),
        layers=(
            Layer(sheet="scaling_lines", element="Contours", at=("scales", "rates"), style={"line_width": 1.5}),
            Layer(
                sheet="runs",
                element="Points",
                at=("n_gpus", "tokens_per_s_per_gpu"),
                style=SPECK,
                hover=_RUN_HOVER
                | {"GPUs": ("n_gpus", AS_WHOLE), "Tokens/s per GPU": ("tokens_per_s_per_gpu", AS_WHOLE)},
            ),
        ),
        log=(2, 10),
    ),
    "forecasts": Chart(
        title="Forecast against measured",
        about="Each run is forecast by a correction that did not see it.",
        labels=("Measured step (s)", "Forecast step (s)"),
        layers=(
            Layer(
                sheet="forecasts",
                element="Points",
                at=("step_time_s", "predicted_step_time_s"),
                style=SPECK,
                hover=_RUN_HOVER
                | {
                    "Measured, s": ("step_time_s", "0,0.[000]"),
                    "Forecast, s": ("predicted_step_time_s", "0,0.[000]"),
                },
            ),
        ),
        log=(10, 10),
        square=True,
    ),
}
