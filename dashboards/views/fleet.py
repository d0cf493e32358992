"""How is the fleet drifting? Every series, by generation and week."""

from dataclasses import replace
from datetime import date

import polars as pl

from calib.dashboards.charts import AS_TENTHS, AS_TEXT, WEEKS, Chart, Layer, over_time, ringed
from calib.dashboards.contents import Contents, series_name
from calib.dashboards.findings import CHANGE_VERDICTS
from calib.dashboards.rows import OPERATION, by_generation, with_previous
from calib.dashboards.theme import MUTED
from calib.warehouse.columns import SERIES

MOST_WEEKS = 52  # of those that have data
FIRST_MONDAY = date(1970, 1, 5)  # week 0 of the time axis, as in ticks.js
WEEK_FILL = 0.8  # of a week's width, over which its versions are spread
DEVICE_GAP = 0.09  # in weeks, so that one device's intervals don't hide another's


def fleet(contents: Contents) -> pl.DataFrame:
    """The periods of the series that were ever compared, each with its place in the heat map and on the time axis."""
    keys, week = (*SERIES, "period"), pl.col("week")
    ratios = contents["drift"].select(*SERIES, "ratio", "ratio_low", "ratio_high", "accepted", period="after")
    errors = contents["prospective"].select(*keys, "mape", "mape_low", "mape_high")
    rows = contents["cost"].select(*keys, series_name(), "week", "version", "verdict", "cost", "cost_low", "cost_high")
    for figures in (ratios, errors):
        rows = rows.join(figures, on=keys, how="left", nulls_equal=True, maintain_order="left")
    version, monday = pl.col("version"), week.str.to_date("%F")
    within_week = ((pl.int_range(pl.len()) + 0.5) / pl.len() - 0.5).over("series", "week")
    generation = pl.col("device").rle_id()
    rows = (
        by_generation(contents, rows, "device")
        .with_columns(OPERATION, switched=(version != version.forward_fill().shift()).over("series"))
        .filter(week.rank("dense", descending=True) <= MOST_WEEKS)
        .filter(pl.col("ratio").count().over("series") > 0)
        .with_columns(
            week=monday.dt.strftime("%G-W%V"),
            is_change=pl.col("verdict").is_in(CHANGE_VERDICTS),
            time=(monday - FIRST_MONDAY).dt.total_days() / 7
            + WEEK_FILL * within_week
            + DEVICE_GAP * (generation - generation.max() / 2).over("operation") / pl.len().over("series", "week"),
            changed_with=pl.when(pl.col("verdict").is_in(CHANGE_VERDICTS), "switched")
            .then(version + "    ")
            .fill_null(""),
        )
    )
    return with_previous(rows, "time", "cost", "mape")


SHEETS = {"fleet": fleet}

_SERIES = {"": ("series", AS_TEXT)}
_ABOVE = {"text_align": "right", "text_baseline": "bottom"}
_COST = Chart(
    title="Cost by generation",
    about="Each series against its own first period.",
    labels=("", "Time (× the first period's)"),
    layers=(
        *over_time("fleet", "time", "cost", _SERIES | {"Cost": ("cost", "0.000")}, None),
        ringed("fleet", "time", "cost"),
        Layer(sheet="fleet", element="Labels", at=("time", "cost"), colour=MUTED, text="changed_with", style=_ABOVE),
    ),
    units=(WEEKS, "×"),
    includes=((), (0.95, 1.05)),
    one_of=("operation",),
)
CHARTS = {
    "fleet_cost": _COST,
    "fleet_error": replace(
        _COST,
        title="Error by generation",
        about="Each period, scored by the model fitted before it.",
        labels=("", "MAPE"),
        layers=over_time("fleet", "time", "mape", _SERIES | {"MAPE, %": ("mape", AS_TENTHS)}, None),
        units=(WEEKS, "%"),
        includes=((), (0,)),
    ),
}
