"""The page's plots one at a time, for notebooks."""

from collections.abc import Mapping
from typing import Any

import polars as pl

from calib.dashboards.contents import Contents
from calib.dashboards.figures import plot
from calib.dashboards.looks import device_looks
from calib.dashboards.views import CHARTS, SHEETS
from calib.warehouse.errors import CalibError


def named_plot(contents: Contents, name: str, where: Mapping[str, object]) -> Any:
    """A HoloViews plot of the rows whose columns have the given values."""
    if name not in CHARTS:
        raise CalibError(f"There is no plot named {name!r}. The plots are {', '.join(CHARTS)}.")
    chart = CHARTS[name]
    sheets = {sheet: SHEETS[sheet](contents) for sheet in dict.fromkeys(layer.sheet for layer in chart.layers)}
    rows = sheets[chart.leading.sheet]
    if unknown := [column for column in where if column not in rows.columns]:
        raise CalibError(
            f"The plot {name!r} can't be narrowed by {unknown[0]!r}. Its columns: {', '.join(rows.columns)}."
        )
    rows = chart.leading.drawn(_narrowed(rows, where))
    if rows.is_empty():
        asked = ", ".join(f"{column}={value!r}" for column, value in where.items())
        raise CalibError(f"The warehouse holds nothing for the plot {name!r}{asked and f' with {asked}'}.")
    chosen = {column: rows[column][0] for column in chart.one_of}
    title = ": ".join(filter(None, [chart.title, ", ".join(map(str, chosen.values()))]))
    narrowed = {sheet: _narrowed(frame, {**where, **chosen}) for sheet, frame in sheets.items()}
    return plot(chart, narrowed, device_looks(contents), title)


def _narrowed(sheet: pl.DataFrame, where: Mapping[str, object]) -> pl.DataFrame:
    for column in where.keys() & set(sheet.columns):
        value = where[column]
        sheet = sheet.filter(pl.col(column).cast(pl.String).eq_missing(None if value is None else str(value)))
    return sheet
