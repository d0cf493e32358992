"""What a log or a table says of each measurement's origin, by which the warehouse knows it again in a copy."""

import polars as pl

from calib.warehouse.columns import MOMENT, TEXT, Schema

SIGHTING_COLUMNS: Schema = {"sweep": pl.Int32(), "origin": TEXT, "stated_at": MOMENT}


def table_sightings(measurements: pl.DataFrame) -> pl.DataFrame:
    """Each row's own labels and date, before any option or path has added to them."""
    labels = (pl.col(name).fill_null("") for name in ("cluster", "framework", "version"))
    return measurements.select(
        sweep=pl.lit(0, pl.Int32),
        origin=pl.concat_str(labels, separator="\n"),
        stated_at=pl.col("measured_at").dt.truncate("1m"),  # spreadsheets drop the seconds
    )
