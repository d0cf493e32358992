"""Charts of generations of hardware."""

from dataclasses import replace

from calib.dashboards.charts.marks import (
    AS_TEXT,
    AS_WHOLE,
    beside,
    errors_by_row,
    interval,
)
from calib.dashboards.figures import Chart, Layer, X, Y
from calib.dashboards.theme import INK

_SPEEDUP_HOVER = {
    "": ("row", AS_TEXT),
    "Speed-up": ("speedup", "0.00"),
    "Datasheet": ("datasheet_speedup", "0.00"),
    "Shapes": ("shapes", AS_WHOLE),
}

CHARTS = {
    "speedup": Chart(
        title="Speed-up on shared shapes",
        about="The geometric mean over the shapes that both sides measured.",
        labels=("Speed-up (× the baseline)", ""),
        layers=(
            Layer(
                sheet="speedups",
                element="Segments",
                at=("parity", "row", "speedup", "row"),
                style={"line_width": 13, "line_alpha": 0.25},
            ),
            *interval("speedups", "speedup", _SPEEDUP_HOVER, "measured, with its 95% interval"),
            beside("speedups", "datasheet_speedup", "promised by the datasheets"),
        ),
        units=("×", ""),
        log=(2, 0),
        includes=((1, 2), ()),
        rule=(X, 1),
        categories=Y,
        limit=24,
        one_of=("operation", "size"),
    ),
    "share_of_peak": Chart(
        title="Share of peak",
        about="The TFLOP/s or GB/s that the largest shapes achieve.",
        labels=("Share of the datasheet's peak (%)", ""),
        layers=(
            Layer(
                sheet="peaks",
                element="Segments",
                at=("zero", "row", "share_of_peak", "row"),
                style={"line_width": 13},
                hover={"": ("row", AS_TEXT), "Achieved": ("value", AS_WHOLE), "Unit": ("unit", AS_TEXT)},
            ),
            Layer(
                sheet="peaks",
                element="Labels",
                at=("share_of_peak", "row"),
                colour=INK,
                text="figure",
                style={"text_align": "left"},
            ),
        ),
        units=("%", ""),
        includes=((0, 113), ()),
        categories=Y,
        limit=24,
        one_of=("operation",),
    ),
    "next_generation": replace(
        errors_by_row("transfers", "Predicting the next generation", "The older model, given the newer datasheet."),
        log=(0, 0),
        includes=((0, 10), ()),
        one_of=("operation",),
    ),
}
