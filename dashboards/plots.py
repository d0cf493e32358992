"""The page's plots one at a time, for notebooks."""

from collections.abc import Mapping
from typing import Any

import polars as pl

from calib.dashboards.contents import Contents
from calib.dashboards.figures import Looks, plot
from calib.dashboards.theme import device_colours, device_markers
from calib.dashboards.views import CHARTS, SHEETS
from calib.warehouse.errors import CalibError


def device_looks(contents: Contents) -> Looks:
    """Each device's colour and marker. The most measured come first, and get the colours that differ most."""
    ids = contents["devices"].sort("rows", descending=True, maintain_order=True)["device"].to_list()
    colours, markers = device_colours(ids), device_markers(ids)
    return {device: {"colour": colours[device], "marker": markers[device]} for device in ids}


def named_plot(contents: Contents, name: str, where: Mapping[str, object]) -> Any:
    """A HoloViews plot of the rows whose columns have the given values."""
    if name not in CHARTS:
        raise CalibError(f"There is no plot named {name!r}. The plots are {', '.join(CHARTS)}.")
    chart = CHARTS[name]
    sheets = {sheet: SHEETS[sheet](contents) for sheet in dict.fromkeys(layer.sheet for layer in chart.layers)}
    leading = next((layer for layer in chart.layers if layer.hover), chart.layers[0])
    rows = sheets[leading.sheet]
    if unknown := [column for column in where if column not in rows.columns]:
        raise CalibError(
            f"The plot {name!r} can't be narrowed by {unknown[0]!r}. Its columns: {', '.join(rows.columns)}."
        )
    rows = leading.drawn(_narrowed(rows, where))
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
