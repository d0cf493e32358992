"""What is in here? The files, and what was left out of them."""

from functools import partial

import polars as pl

from calib.dashboards.charts import Chart
from calib.dashboards.contents import Contents
from calib.dashboards.rows import file_name


def listing(name: str, contents: Contents) -> pl.DataFrame:
    """A frame about files, with short paths and dates."""
    return contents[name].with_columns(file_name(contents), pl.col(pl.Datetime).dt.date().cast(pl.String))


SHEETS = {name: partial(listing, name) for name in ("sources", "coverage", "exclusions", "refusals")}

CHARTS: dict[str, Chart] = {}
