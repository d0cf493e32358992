"""How a kind of plot is described, once for the page and for notebooks, and the marks that plots share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import polars as pl

from calib.dashboards.findings import CHANGE_VERDICTS
from calib.dashboards.theme import ALERT, INK

X, Y = 0, 1
WEEKS = "weeks"  # the unit of a time axis
LISTED = ("Contours", "Polygons")  # elements whose coordinates are lists, one row to a line or an area

AS_TEXT, AS_WHOLE, AS_NUMBER, AS_TENTHS = "", "0,0", "0,0.[00]", "0,0.0"  # formats of a tooltip
DOT = {"size": 9}
SPECK = {"size": 6, "fill_alpha": 0.5, "line_alpha": 0}
OUTLINE = {"marker": "diamond", "size": 11, "fill_alpha": 0, "line_width": 1.3}
WHISKER = {"line_width": 2}
LINE = {"line_width": 2}
UNSEEN = {"line_alpha": 0}
BAR = {"line_width": 9, "line_alpha": 0.25}
DASHED = {"line_width": 1.3, "line_dash": "dashed"}
BAND = {"fill_alpha": 0.18, "line_alpha": 0}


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
    def figures(self) -> list[str]:
        """The columns that it adds to a chart's CSV. Labels and joining lines repeat what other layers draw."""
        repeats = self.element == "Labels" or self.style is UNSEEN or self.at[0].startswith("previous_")
        return [] if repeats else [*self.fields, *self.at]

    @property
    def slots(self) -> tuple[str, ...]:
        """The names of its coordinates in the plot, which leave the columns' own names to the tooltips."""
        return ("xs", "ys") if self.element in LISTED else ("x", "y", "x1", "y1")[: len(self.at)]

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

    @property
    def leading(self) -> Layer:
        """The layer whose rows the chart is about."""
        return next((layer for layer in self.layers if layer.hover), self.layers[0])


def interval(
    sheet: str, value: str, hover: dict[str, tuple[str, str]], label: str, low: str = "low"
) -> tuple[Layer, Layer]:
    """A dot and its interval, one to a `row`."""
    return (
        Layer(sheet=sheet, element="Points", at=(value, "row"), style=DOT, hover=hover, label=label),
        Layer(sheet=sheet, element="Segments", at=(f"{value}_{low}", "row", f"{value}_high", "row"), style=WHISKER),
    )


def over_time(sheet: str, x: str, y: str, hover: dict[str, tuple[str, str]], label: str | None) -> tuple[Layer, ...]:
    """Dots with their intervals, joined by a line. The sheet is made by `with_previous`."""
    hover = {"Period": ("period", AS_TEXT)} | hover
    return (
        Layer(sheet=sheet, element="Points", at=(x, y), style=DOT, hover=hover, label=label),
        Layer(sheet=sheet, element="Segments", at=(x, f"{y}_low", x, f"{y}_high"), style=BAR, label="95% interval"),
        Layer(sheet=sheet, element="Segments", at=(f"previous_{y}_at", f"previous_{y}", x, y), style=LINE),
    )


def ringed(sheet: str, x: str, y: str) -> Layer:
    """A ring around each period in which a change was found."""
    ring, changed = OUTLINE | {"marker": "circle", "size": 18, "line_width": 2}, ("verdict", CHANGE_VERDICTS)
    return Layer(sheet=sheet, element="Points", at=(x, y), only=changed, colour=ALERT, style=ring, label="change")


def beside(sheet: str, value: str, label: str) -> Layer:
    """A second figure for each `row`, to compare the first with."""
    return Layer(sheet=sheet, element="Points", at=(value, "row"), colour=INK, style=OUTLINE, label=label)


def errors_by_row(sheet: str, title: str, about: str) -> Chart:
    """MAPE and median error, one pair to a `row`."""
    hover = {"": ("row", AS_TEXT), "MAPE, %": ("mape", AS_TENTHS), "Median error, %": ("median_error", AS_TENTHS)}
    return Chart(
        title=title,
        about=about,
        labels=("Error (% of the measured time)", ""),
        layers=(
            *interval(sheet, "mape", hover | {"Shapes": ("shapes", AS_WHOLE)}, "MAPE, with its 95% interval", "from"),
            beside(sheet, "median_error", "median error"),
        ),
        log=(10, 0),
        units=("%", ""),
        includes=((2, 20), ()),
        categories=Y,
        limit=20,
    )
