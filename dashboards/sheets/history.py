"""The order of changes."""

import polars as pl

from calib.dashboards.contents import Contents, series_name

CHANGE_VERDICTS = ("drift", "local", "suspect")

_IS_CHANGE = pl.col("verdict").is_in(CHANGE_VERDICTS)


def _urgent_first(periods: pl.DataFrame) -> pl.DataFrame:
    """Changes that wait to be accepted, then other changes, then the rest; of each, the costliest slowdown first."""
    size = pl.col("affected_ratio").log().abs()
    keys = (
        pl.col("gate").fill_null(False),
        _IS_CHANGE,
        pl.col("direction") == "slower",
        pl.col("delta_us").abs(),
        size,
    )
    return periods.with_columns(series_name()).sort(keys, descending=True, nulls_last=True, maintain_order=True)


def changes(contents: Contents) -> pl.DataFrame:
    """The changes found, the most urgent first."""
    return _urgent_first(contents["drift"].filter(_IS_CHANGE))
