"""Can I trust the models? The report's errors, series by series."""

import polars as pl

from calib.dashboards.charts import errors_by_row
from calib.dashboards.contents import Contents, series_name


def accuracy(contents: Contents) -> pl.DataFrame:
    """The report. A log axis has no zero, so an interval that reaches it is drawn from a tenth of the MAPE."""
    start = pl.when(pl.col("mape_low") == 0).then(pl.col("mape") / 10).otherwise("mape_low")
    return contents["accuracy"].with_columns(series_name(), row=series_name(), mape_from=start)


SHEETS = {"accuracy": accuracy}

CHARTS = {"accuracy": errors_by_row("accuracy", "Error by operation and device", "The series that take most time.")}
