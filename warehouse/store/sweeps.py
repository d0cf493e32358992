"""The times of collectives by size and scale, for showing a change."""

import polars as pl

from calib.warehouse.columns import SERIES
from calib.warehouse.store.database import Connection, query, registered

_PERIOD = (*SERIES, "week", "version")


def collective_times(connection: Connection, periods: pl.DataFrame) -> pl.DataFrame:
    """Each source's median `time_us` by `ranks`, `nodes` and `bytes`, in some periods: a series, week and version."""
    # Only traced collectives need their ranks matched, which is slow.
    table = "_store.measurements" if (periods["timing"] == "benchmark").all() else "measurements"
    same = " and ".join(f"m.{name} is not distinct from wanted.{name}" for name in _PERIOD)
    with registered(connection, "wanted", periods.select(_PERIOD).unique()):
        return query(
            connection,
            f"""
            select {", ".join(_PERIOD)}, source_id, ranks, nodes, bytes, median(time_us) as time_us
            from (select *, date_trunc('week', measured_at)::date as week from {table}) m
            semi join wanted on {same}
            where excluded is null and time_us > 0 and bytes > 0
            group by all
            """,
        )
