"""Charts of change over time."""

from dataclasses import replace

from calib.dashboards.charts.marks import (
    AS_TENTHS,
    AS_TEXT,
    AS_WHOLE,
    BAND,
    DASHED,
    LINE,
    beside,
)
from calib.dashboards.figures import Chart, Layer, X
from calib.dashboards.theme import ALERT, MUTED

CHANGE_VERDICTS = ("drift", "local", "suspect")

_COST_HOVER = {"Cost": ("cost", "0.000"), "Verdict": ("verdict", AS_TEXT), "Note": ("note", AS_TEXT)}
_CHANGED = ("verdict", CHANGE_VERDICTS)
_RING = {"marker": "circle", "size": 18, "fill_alpha": 0, "line_width": 2}
_MARGIN = Layer(sheet="margins", element="Contours", at=("periods", "values"), colour=MUTED, style=DASHED)
_MARK = Layer(sheet="cost", element="Labels", at=("period", "cost"), colour=ALERT, text="mark")


def _over_time(sheet: str, value: str, hover: dict[str, tuple[str, str]], label: str) -> tuple[Layer, ...]:
    lines, hover = f"{sheet}_lines", {"Period": ("period", AS_TEXT)} | hover
    return (
        Layer(sheet=sheet, element="Points", at=("period", value), style={"size": 8}, hover=hover, label=label),
        # A band needs two periods; a whisker shows the interval of a lone one.
        Layer(sheet=sheet, element="Segments", at=("period", f"{value}_low", "period", f"{value}_high")),
        Layer(sheet=lines, element="Contours", at=("periods", "values"), style=LINE),
        Layer(sheet=lines, element="Polygons", at=("ring_periods", "ring_values"), style=BAND, label="95% interval"),
    )


CHARTS = {
    "cost": Chart(
        title="Cost over time",
        about="Time on like shapes. Higher is slower.",
        labels=("Week and version", "Time (× the first period's)"),
        layers=(
            *_over_time("cost", "cost", _COST_HOVER, "cost"),
            replace(_MARGIN, label="margin around the baseline"),
            Layer(
                sheet="cost",
                element="Points",
                at=("period", "cost"),
                only=_CHANGED,
                colour=ALERT,
                style=_RING,
                label="change",
            ),
            replace(_MARK, at=("period", "mark_left"), style={"text_align": "right", "text_baseline": "bottom"}),
            replace(_MARK, at=("period", "mark_right"), style={"text_align": "left", "text_baseline": "bottom"}),
        ),
        units=("", "×"),
        categories=X,
        one_of=("series",),
    ),
    "prospective": Chart(
        title="Prospective error",
        about="Each period, scored by the model fitted before it.",
        labels=("Week and version", "Error (% of the measured time)"),
        layers=(
            *_over_time(
                "prospective", "mape", {"MAPE, %": ("mape", AS_TENTHS), "Shapes": ("shapes", AS_WHOLE)}, "MAPE"
            ),
            replace(beside("prospective", "median_error", "median error"), at=("period", "median_error")),
        ),
        units=("", "%"),
        includes=((), (0,)),
        categories=X,
        one_of=("series",),
    ),
}
