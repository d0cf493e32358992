"""The HoloViews plot that a chart's description makes from frames.

A notebook gets the plot with its data. The page gets it once with stand-in data, which its script replaces.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import bokeh
import holoviews as hv
import holoviews.plotting.bokeh  # registers the backend, with none of the set-up that hv.extension does
import polars as pl
from bokeh.core.property.vectorization import value
from bokeh.document import Document
from bokeh.models import CustomJSTicker, HoverTool, NoOverlap
from bokeh.models.renderers.glyph_renderer import GlyphRenderer
from holoviews.core.data import disable_pipeline

from calib.dashboards.charts import LISTED, WEEKS, Chart, Layer, X, Y
from calib.dashboards.looks import NOBODY, Looks
from calib.dashboards.theme import FAINT, FONT, asset, plain_text, styled, tick_formatter

HEIGHT_PX, ROW_PX, AXIS_PX = 380, 30, 120  # in a notebook; the page sizes its own plots
_TOOLS = ["box_zoom", "reset", "save"]  # on the page

if hv.Store.current_backend not in hv.Store.renderers:  # a notebook's own choice stands
    hv.Store.set_current_backend("bokeh")


def plot(chart: Chart, sheets: Mapping[str, pl.DataFrame], looks: Looks, title: str) -> Any:
    """The chart with these sheets' rows."""
    frames = [_coordinates(layer, sheets[layer.sheet]) for layer in chart.layers]
    labels: list[str] = []
    if chart.categories is not None:
        slot = "xy"[chart.categories]
        labels = list(dict.fromkeys(label for rows in frames for label in rows[slot]))[: chart.limit]
        frames = [rows.filter(pl.col(slot).is_in(labels)) for rows in frames]
    elements = [
        element
        for layer, rows in zip(chart.layers, frames, strict=True)
        if len(rows)
        for element in _elements(layer, rows, looks)
    ]
    height = AXIS_PX + ROW_PX * len(labels) if chart.categories == Y else HEIGHT_PX
    return _overlay(chart, elements, labels, title=plain_text(title), height=height, legend_position="right")


def template(chart: Chart) -> dict[str, Any]:
    """The chart as a Bokeh document whose renderers are named `layer-0` and so on, for the page's script to fill."""
    with disable_pipeline():  # nothing replays how a stand-in was made
        # The script sets the ranges, so one layer is enough to give a log axis a valid start.
        elements = [
            _element(layer, _stand_in(chart, layer), NOBODY, "", apply_ranges=layer is chart.leading)
            for layer in chart.layers
        ]
        overlay = _overlay(chart, elements, ["a"], title="", show_legend=False, default_tools=_TOOLS)
        figure = hv.render(overlay, backend="bokeh")
    figure.update(sizing_mode="stretch_both", height=None, toolbar_location="right")
    drawn: list[Any] = [renderer for renderer in figure.renderers if isinstance(renderer, GlyphRenderer)]
    for index, (layer, renderer) in enumerate(zip(chart.layers, drawn, strict=True)):
        renderer.update(name=f"layer-{index}", hover_glyph=None, selection_glyph=None, nonselection_glyph=None)
        renderer.muted_glyph = None
        _follow_devices(layer, renderer.glyph)
        renderer.data_source.data = {name: [] for name in (*renderer.data_source.data, *NOBODY)}
    # This is `json_item`'s result, without its repeated walks through the models.
    document = Document(title="")
    document.add_root(figure)
    return {
        "target_id": None,
        "root_id": figure.id,
        "doc": document.to_json(deferred=False),
        "version": bokeh.__version__,
    }


def _follow_devices(layer: Layer, glyph: Any) -> None:
    """Take colours and markers from the data. HoloViews makes a constant of a column that has one value."""
    if layer.colour is not None:
        return
    for name in {"line_color", "fill_color"} & set(glyph.properties()) - set(layer.style):
        setattr(glyph, name, "colour")
    if layer.element == "Points" and "marker" not in layer.style:
        glyph.marker = "marker"


def _stand_in(chart: Chart, layer: Layer) -> pl.DataFrame:
    numbers = [[1.0, 2.0, 3.0]] * 2 if layer.element in LISTED else [1.0, 2.0]
    coordinates = {slot: "a" if at % 2 == chart.categories else numbers for at, slot in enumerate(layer.slots)}
    return pl.DataFrame(coordinates | dict.fromkeys(layer.fields, ""))


def _coordinates(layer: Layer, sheet: pl.DataFrame) -> pl.DataFrame:
    coordinates = dict(zip(layer.slots, layer.at, strict=True))
    fields = layer.fields if layer.colour else ["device", *layer.fields]
    return layer.drawn(sheet).select(*dict.fromkeys(fields), **coordinates)


def _elements(layer: Layer, rows: pl.DataFrame, looks: Looks) -> Iterator[Any]:
    if layer.colour is not None:
        yield _element(layer, rows, NOBODY, layer.label or "")
        return
    for (device,), its_rows in rows.partition_by("device", as_dict=True).items():
        yield _element(layer, its_rows, looks.get(device, NOBODY), device or "no device")


def _element(layer: Layer, rows: pl.DataFrame, look: Mapping[str, str], label: str, **options: Any) -> Any:
    kind = getattr(hv, layer.element)
    data = rows.select(layer.slots).to_dicts() if layer.element in LISTED else rows.to_dict(as_series=False)
    element = kind(data, list(layer.slots), layer.fields, label=plain_text(label))
    colour = layer.colour or look["colour"]
    style: dict[str, Any] = {"color": colour}
    if layer.element == "Labels":
        style = {"text_color": colour, "text_font": value(FONT), "text_font_size": "12px"}
    elif layer.element == "Points":
        style["marker"] = look["marker"]
    if layer.hover:
        # Tooltips given as pairs are written as text; a template would be HTML.
        tooltips = [(name, f"@{{{column}}}{form and f'{{{form}}}'}") for name, (column, form) in layer.hover.items()]
        style["tools"] = [HoverTool(tooltips=tooltips, limit=1, visible=False)]
    return element.opts(**(style | dict(layer.style)), **options, backend="bokeh")


def _log_ticker(base: int) -> CustomJSTicker:
    """Round ticks for a log axis. Bokeh's own are evenly spaced below two decades, and crowd at one end."""
    return CustomJSTicker(args={"base": base}, major_code=asset("log_ticks.js"), minor_code="return []")


def _overlay(chart: Chart, elements: list[Any], labels: list[str], **options: Any) -> Any:
    guides = [hv.Slope(1, 0)] if chart.square else []
    if chart.rule:
        guides.append((hv.VLine, hv.HLine)[chart.rule[0]](chart.rule[1]))

    def label_axes(drawn: Any, _element: Any) -> None:
        for index, axis in enumerate((drawn.state.xaxis[0], drawn.state.yaxis[0])):
            axis.formatter = tick_formatter(chart.units[index], is_row=index == Y)
            if index == chart.categories:
                (drawn.state.x_range, drawn.state.y_range)[index].factors = labels[:: -1 if index == Y else 1]
                axis.major_tick_line_color = None
                drawn.state.grid[index].visible = False
            elif chart.units[index] == WEEKS:
                axis.ticker.update(min_interval=1)
            elif chart.log[index]:
                axis.ticker = drawn.state.grid[index].ticker = _log_ticker(chart.log[index])
            if index == chart.categories == Y:  # every row keeps its name, which may take two lines
                axis.major_label_text_line_height = 1.0
            else:
                axis.major_label_policy = NoOverlap(min_distance=2 if index == Y else 8)

    return styled(
        hv.Overlay([*(guide.opts(color=FAINT, line_width=1, backend="bokeh") for guide in guides), *elements]),
        xlabel=chart.labels[X],
        ylabel=chart.labels[Y],
        logx=bool(chart.log[X]),
        logy=bool(chart.log[Y]),
        hooks=[label_axes],
        **options,
    )
