"""A chart's description, and the HoloViews plot that it makes from frames.

A notebook gets the plot with its data. The page gets it once with stand-in data, which its script replaces.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal

import holoviews as hv
import polars as pl
from bokeh.core.property.vectorization import value
from bokeh.embed import json_item
from bokeh.models import FixedTicker, HoverTool, NoOverlap
from bokeh.models.renderers.glyph_renderer import GlyphRenderer

from calib.dashboards.theme import FAINT, FONT, MUTED, log_ticker, plain_text, styled, tick_formatter

X, Y = 0, 1
HEIGHT_PX, ROW_PX, AXIS_PX = 380, 25, 120  # in a notebook; the page sizes its own plots
_LISTED = ("Contours", "Polygons")  # elements whose coordinates are lists, one row to a line or an area
NOBODY = {"colour": MUTED, "marker": "circle"}  # the look of a row with no device

Looks = Mapping[str, Mapping[str, str]]


@dataclass(frozen=True, kw_only=True)
class Layer:
    """One element of a chart, drawn from the rows of one sheet."""

    sheet: str
    element: Literal["Points", "Segments", "Contours", "Polygons", "Labels"]
    at: tuple[str, ...]  # the columns of its coordinates, x and y in turn
    only: tuple[str, tuple[object, ...]] | None = None  # a column, and the values of the rows to draw
    label: str | None = None
    colour: str | None = None  # None: the row's device's
    style: Mapping[str, Any] = field(default_factory=dict)
    hover: Mapping[str, tuple[str, str]] = field(default_factory=dict)  # label: column and Bokeh's number format
    text: str | None = None  # the column that Labels write
    frames: bool = True  # whether the axes stretch to hold it

    @property
    def fields(self) -> list[str]:
        """The columns that it reads besides its coordinates."""
        return list(dict.fromkeys([*(column for column, _ in self.hover.values()), *filter(None, [self.text])]))

    @property
    def slots(self) -> tuple[str, ...]:
        """The names of its coordinates in the plot, which leave the columns' own names to the tooltips."""
        return ("xs", "ys") if self.element in _LISTED else ("x", "y", "x1", "y1")[: len(self.at)]

    def drawn(self, sheet: pl.DataFrame) -> pl.DataFrame:
        """The rows of its sheet that it is meant for, and that have all of their coordinates."""
        return (sheet.filter(pl.col(self.only[0]).is_in(self.only[1])) if self.only else sheet).drop_nulls(set(self.at))


@dataclass(frozen=True, kw_only=True, eq=False)
class Chart:
    """A kind of plot. Pairs are for the x and the y axis."""

    title: str
    about: str | None = None
    labels: tuple[str, str]
    layers: tuple[Layer, ...]
    log: tuple[int, int] = (0, 0)  # the base of a log axis
    units: tuple[str, str] = ("", "")
    includes: tuple[tuple[float, ...], tuple[float, ...]] = ((), ())  # values that an axis always shows
    rule: tuple[int, float] | None = None  # an axis and a value to draw a line at
    square: bool = False  # both axes alike, with the diagonal
    categories: int | None = None  # the axis whose coordinates are labels
    limit: int | None = None  # of categories
    one_of: tuple[str, ...] = ()  # columns that must have one value in a plot


def plot(chart: Chart, sheets: Mapping[str, pl.DataFrame], looks: Looks, title: str) -> Any:
    """The chart with these sheets' rows."""
    frames = [_coordinates(layer, sheets[layer.sheet]) for layer in chart.layers]
    labels = None
    if chart.categories is not None:
        frames, labels = _numbered(chart.layers, frames, chart.categories, chart.limit)
    elements = [
        element
        for layer, rows in zip(chart.layers, frames, strict=True)
        if len(rows)
        for element in _elements(layer, rows, looks)
    ]
    height = AXIS_PX + ROW_PX * len(labels) if labels and chart.categories == Y else HEIGHT_PX
    limits = {("xlim", "ylim")[chart.categories or X]: (-0.5, len(labels) - 0.5)} if labels else {}
    return _overlay(chart, elements, labels, **limits, title=plain_text(title), height=height, legend_position="right")


@cache
def template(chart: Chart) -> dict[str, Any]:
    """The chart as a Bokeh document whose renderers are named `layer-0` and so on, for the page's script to fill."""
    elements = [_element(layer, _stand_in(layer), NOBODY, "") for layer in chart.layers]
    labels: list[str] | None = None if chart.categories is None else []
    figure = hv.render(_overlay(chart, elements, labels, title="", show_legend=False), backend="bokeh")
    figure.update(sizing_mode="stretch_both", height=None, toolbar_inner=True, min_border_right=16)
    drawn: list[Any] = [renderer for renderer in figure.renderers if isinstance(renderer, GlyphRenderer)]
    for index, (layer, renderer) in enumerate(zip(chart.layers, drawn, strict=True)):
        renderer.update(name=f"layer-{index}", hover_glyph=None, selection_glyph=None, nonselection_glyph=None)
        renderer.muted_glyph = None
        _follow_devices(layer, renderer.glyph)
        renderer.data_source.data = {name: [] for name in (*renderer.data_source.data, *NOBODY)}
    return dict(json_item(figure))


def _follow_devices(layer: Layer, glyph: Any) -> None:
    """Take colours and markers from the data. HoloViews makes a constant of a column that has one value."""
    if layer.colour is not None:
        return
    for name in {"line_color", "fill_color"} & set(glyph.properties()) - set(layer.style):
        setattr(glyph, name, "colour")
    if layer.element == "Points" and "marker" not in layer.style:
        glyph.marker = "marker"


def _stand_in(layer: Layer) -> pl.DataFrame:
    coordinate = [[1.0, 2.0, 3.0]] if layer.element in _LISTED else [1.0, 2.0]
    return pl.DataFrame(dict.fromkeys(layer.slots, coordinate) | dict.fromkeys(layer.fields, [""] * len(coordinate)))


def _coordinates(layer: Layer, sheet: pl.DataFrame) -> pl.DataFrame:
    coordinates = dict(zip(layer.slots, layer.at, strict=True))
    return layer.drawn(sheet).select(*dict.fromkeys(["device", *layer.fields]), **coordinates)


def _numbered(
    layers: Sequence[Layer], frames: list[pl.DataFrame], axis: int, limit: int | None
) -> tuple[list[pl.DataFrame], list[str]]:
    """Labels replaced by their positions, in order of first appearance."""
    slots = [layer.slots[axis::2] for layer in layers]
    cells = (_flat(rows[slot]) for rows, names in zip(frames, slots, strict=True) for slot in names)
    labels = list(dict.fromkeys(label for column in cells for label in column))[:limit]

    def position(label: pl.Expr) -> pl.Expr:
        return label.replace_strict(labels, range(len(labels)), default=None, return_dtype=pl.Float64)

    def placed(rows: pl.DataFrame, slot: str) -> pl.Expr:
        listed = rows[slot].dtype == pl.List
        return pl.col(slot).list.eval(position(pl.element())) if listed else position(pl.col(slot))

    return [
        rows.with_columns(placed(rows, slot) for slot in names).drop_nulls(names) if len(rows) else rows
        for rows, names in zip(frames, slots, strict=True)
    ], labels


def _flat(column: pl.Series) -> Iterable[str]:
    return (label for labels in column.to_list() for label in labels) if column.dtype == pl.List else column


def _elements(layer: Layer, rows: pl.DataFrame, looks: Looks) -> Iterator[Any]:
    if layer.colour is not None:
        yield _element(layer, rows, NOBODY, layer.label or "")
        return
    for (device,), its_rows in rows.partition_by("device", as_dict=True).items():
        yield _element(layer, its_rows, looks.get(device, NOBODY), device or "no device")


def _element(layer: Layer, rows: pl.DataFrame, look: Mapping[str, str], label: str) -> Any:
    kind = getattr(hv, layer.element)
    data = rows.select(layer.slots).to_dicts() if layer.element in _LISTED else rows.to_pandas()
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
    return element.opts(**(style | dict(layer.style)), backend="bokeh")


def _overlay(chart: Chart, elements: list[Any], labels: list[str] | None, **options: Any) -> Any:
    guides = [hv.Slope(1, 0)] if chart.square else []
    if chart.rule:
        guides.append((hv.VLine, hv.HLine)[chart.rule[0]](chart.rule[1]))

    def label_axes(drawn: Any, _element: Any) -> None:
        for index, axis in enumerate((drawn.state.xaxis[0], drawn.state.yaxis[0])):
            axis.formatter = tick_formatter(labels if index == chart.categories else None, chart.units[index])
            if index == chart.categories:
                axis.update(ticker=FixedTicker(ticks=list(range(len(labels or ())))), major_tick_line_color=None)
                drawn.state.grid[index].visible = False
            elif chart.log[index]:
                axis.ticker = drawn.state.grid[index].ticker = log_ticker(chart.log[index])
            axis.major_label_policy = NoOverlap(min_distance=2)

    return styled(
        hv.Overlay([*(guide.opts(color=FAINT, line_width=1, backend="bokeh") for guide in guides), *elements]),
        xlabel=chart.labels[X],
        ylabel=chart.labels[Y],
        logx=bool(chart.log[X]),
        logy=bool(chart.log[Y]),
        invert_yaxis=chart.categories == Y,
        hooks=[label_axes],
        **options,
    )
