"""The dashboard: one HTML file that holds its data, its plots and its scripts."""

import base64
import zlib
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import cache, partial
from typing import Any

import msgspec
import numpy as np
import polars as pl
from markupsafe import Markup

from calib.dashboards.charts import Chart, Layer
from calib.dashboards.contents import Contents
from calib.dashboards.findings import findings
from calib.dashboards.looks import NOBODY, device_looks
from calib.dashboards.rendering import Renderer, render_here
from calib.dashboards.rows import common_folder
from calib.dashboards.summary import colophon
from calib.dashboards.theme import asset, fill
from calib.dashboards.views import CHARTS, SHEETS, VIEWS
from calib.dashboards.views.series import WORST_SHAPES
from calib.warehouse.columns import REAL, SERIES
from calib.warehouse.operations import FAMILIES

_SCRIPTS = {"assets": ("data", "parts", "table", "chart"), "views": VIEWS}  # then app.js, which starts the page
_SWATCHES = {
    "Contours": "line",
    "Polygons": "band",
    "Segments": "band",
}
# Their CSV has the digits of a command's.
_EXACT_SHEETS = ("accuracy", "parameters", "speedups", "transfers", "run_groups", "steps", "operators", "diffs")
SIGNIFICANT_DIGITS = 5
COMPRESSION_LEVEL, GZIP_WINDOW = 6, 16 + zlib.MAX_WBITS
MOST_OF_A_KIND = 3  # sentences: more would push the grid off the first screen

_encode = msgspec.json.Encoder(enc_hook=np.generic.item).encode  # Bokeh's documents hold NumPy values


def as_html(contents: Contents, edition: str | None = None) -> str:
    """The page. One that is served has an `edition`, and reloads when its server reports another."""
    return start_page(contents, render_here, edition=edition)()


def start_page(
    contents: Contents, render: Renderer, gate_reasons: Sequence[str] = (), edition: str | None = None
) -> Callable[[], str]:
    """Read all that the page shows. The function returned waits for its charts, and needs no warehouse."""
    sheet = cache(lambda name: SHEETS[name](contents))
    # Each chart is started as soon as some row is known to need it, while the later sheets are still to be read.
    rendered = {
        name: render(name)
        for name, chart in CHARTS.items()
        if any(len(layer.drawn(sheet(layer.sheet))) for layer in chart.layers)
    }
    sheets = {name: sheet(name) for name in SHEETS}
    looks = device_looks(contents)
    payload = {
        "sheets": {
            name: _columnar(sheet if name in _EXACT_SHEETS else _rounded(sheet)) for name, sheet in sheets.items()
        },
        "charts": {name: _described(chart, sheets) for name, chart in CHARTS.items()},
        "devices": [{"id": id_, "name": contents.catalogue.resolve(id_).name, **look} for id_, look in looks.items()],
        "nobody": NOBODY,
        "choices": _choices(sheets, list(looks)),
        "findings": [asdict(finding) for finding in findings(contents, gate_reasons, MOST_OF_A_KIND)],
        "totals": _totals(contents),
        "thinned": {
            name: len(contents[name])
            for name in ("runs", "forecasts", "steps")
            if len(sheets[name]) < len(contents[name])
        },
        "worst_shapes": WORST_SHAPES,
        "folder": common_folder(contents),
        "edition": edition,
    }
    return partial(_filled, payload, rendered, colophon(contents))


def _filled(payload: dict[str, Any], rendered: dict[str, Callable[[], Any]], last_lines: list[str]) -> str:
    scripts = [asset(f"{name}.js", folder) for folder, names in _SCRIPTS.items() for name in names]
    return fill(
        "page.html",
        title="calib",
        payload=base64.b64encode(_gzipped(payload, rendered)).decode(),
        script=Markup("\n".join([*scripts, asset("app.js")])),
        colophon=last_lines,
    )


def _gzipped(payload: dict[str, Any], rendered: dict[str, Callable[[], Any]]) -> bytes:
    """The payload's JSON, with the charts' `templates` last, so that all else is compressed while they are rendered."""
    stream = zlib.compressobj(COMPRESSION_LEVEL, wbits=GZIP_WINDOW)
    head = stream.compress(_encode(payload).removesuffix(b"}"))
    templates = _encode({name: wait() for name, wait in rendered.items()})
    return head + stream.compress(b',"templates":%b}' % templates) + stream.flush()


def _rounded(sheet: pl.DataFrame) -> pl.DataFrame:
    """Digits that no plot can show would be most of the page. A place on the time axis needs them all."""
    return sheet.with_columns(
        pl.col(REAL).exclude("time", "^previous_.*_at$").round_sig_figs(SIGNIFICANT_DIGITS),
        pl.col(pl.List(REAL)).list.eval(pl.element().round_sig_figs(SIGNIFICANT_DIGITS)),
    )


def _columnar(sheet: pl.DataFrame) -> dict[str, Any]:
    """A sheet as columns, with each distinct text stored once."""

    def encoded(column: pl.Series) -> dict[str, Any]:
        if column.dtype != pl.String:
            return {"cells": column.to_list()}
        words = column.drop_nulls().unique(maintain_order=True)
        return {"words": words.to_list(), "cells": column.cast(pl.Enum(words)).to_physical().to_list()}

    return {"length": len(sheet), "columns": {column.name: encoded(column) for column in sheet}}


def _described(chart: Chart, sheets: dict[str, pl.DataFrame]) -> dict[str, Any]:
    """What the script needs to fill a chart."""
    layers = [
        {**asdict(layer), "fields": layer.fields, "slots": layer.slots, "swatch": _swatch(layer)}
        for layer in chart.layers
    ]
    rows = sheets[chart.leading.sheet]
    drawn = (name for layer in chart.layers if layer.sheet == chart.leading.sheet for name in layer.figures)
    return asdict(chart) | {
        "layers": layers,
        "sheet": chart.leading.sheet,
        "exports": list(dict.fromkeys([*(name for name in (*SERIES, *chart.one_of) if name in rows.columns), *drawn])),
    }


def _swatch(layer: Layer) -> dict[str, Any]:
    """How the legend shows a layer. With no marker of its own, it takes the device's."""
    style = layer.style
    hollow = style.get("fill_alpha") == 0
    marker = "dashed" if "line_dash" in style else style.get("marker", _SWATCHES.get(layer.element))
    faint = not hollow and ("fill_alpha" in style or "line_alpha" in style)
    return {"marker": marker, "hollow": hollow, "opacity": 0.3 if faint else 1}


def _choices(sheets: dict[str, pl.DataFrame], devices: list[str]) -> dict[str, list[str]]:
    """What each filter offers. Operations are in the catalogue's order, which starts with those that matter most."""

    def values(name: str) -> list[str]:
        columns = (sheet[name] for sheet in sheets.values() if name in sheet.columns)
        return sorted({value for column in columns for value in column.drop_nulls().unique()})

    choices = {name: values(name) for name in ("op", "dtype", "cluster")} | {"device": devices}
    order = {op: position for position, op in enumerate(FAMILIES)}
    choices["op"].sort(key=lambda op: order.get(op, len(order)))
    return choices


def _totals(contents: Contents) -> list[tuple[str, int]]:
    sources, refusals = contents["sources"], contents["refusals"]
    is_runs = pl.col("kind") == "run_table"
    return [
        ("Sources", sources["source_id"].n_unique()),
        ("Devices", len(contents["devices"])),
        ("Measurements", int(sources.filter(~is_runs)["rows"].sum())),
        ("Runs", int(sources.filter(is_runs)["rows"].sum())),
        ("Excluded", int(contents["exclusions"]["rows"].sum())),
        ("Files with warnings", sources.drop_nulls("message")["source_id"].n_unique()),
        ("Files refused", len(refusals.filter(status="refused"))),
    ]
