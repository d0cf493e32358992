"""Charts of whole runs, and of their traced steps."""

from calib.dashboards.charts.marks import AS_TEXT, AS_WHOLE, SPECK, interval
from calib.dashboards.figures import Chart, Layer, Y

_BAR = {"line_width": 17}
_RUN_HOVER = {"Run": ("run", AS_TEXT), "Device": ("device", AS_TEXT)}
# A step's parts, in the order in which they are stacked. Neighbours differ in lightness as well as in hue.
_STEP_PARTS = {
    "compute": ("compute", "#3d5673"),
    "exposed": ("exposed communication: transfer", "#8fb3d6"),
    "waiting": ("exposed communication: waiting", "#c98a1b"),
    "idle": ("idle", "#d9dee5"),
}


CHARTS = {
    "run_groups": Chart(
        title="Medians and quartiles",
        labels=("", ""),
        layers=(
            Layer(
                sheet="run_groups",
                element="Segments",
                at=("q1", "row", "q3", "row"),
                label="first to third quartile",
                style={"line_width": 13, "line_alpha": 0.25},
            ),
            *interval(
                "run_groups",
                "median",
                {"": ("row", AS_TEXT), "Median": ("median", "0,0.[000]"), "Runs": ("runs", AS_WHOLE)},
                "median, with its 95% interval",
            ),
        ),
        categories=Y,
        limit=20,
        one_of=("by", "metric"),
    ),
    "scaling": Chart(
        title="Throughput against scale",
        about="A line joins one model's medians.",
        labels=("GPUs", "Throughput (tokens/s per GPU)"),
        layers=(
            Layer(sheet="scaling_lines", element="Contours", at=("scales", "rates"), style={"line_width": 1.5}),
            Layer(
                sheet="runs",
                element="Points",
                at=("n_gpus", "tokens_per_s_per_gpu"),
                style=SPECK,
                hover=_RUN_HOVER
                | {"GPUs": ("n_gpus", AS_WHOLE), "Tokens/s per GPU": ("tokens_per_s_per_gpu", AS_WHOLE)},
            ),
        ),
        log=(2, 10),
    ),
    "forecasts": Chart(
        title="Forecast against measured",
        about="Each run is forecast by a correction that did not see it.",
        labels=("Measured step (s)", "Forecast step (s)"),
        layers=(
            Layer(
                sheet="forecasts",
                element="Points",
                at=("step_time_s", "predicted_step_time_s"),
                style=SPECK,
                hover=_RUN_HOVER
                | {
                    "Measured, s": ("step_time_s", "0,0.[000]"),
                    "Forecast, s": ("predicted_step_time_s", "0,0.[000]"),
                },
            ),
        ),
        log=(10, 10),
        square=True,
    ),
    "steps": Chart(
        title="Device time by step and rank",
        about="Communication that compute hides is left out. The rest is split as the rank's transfer and waiting are.",
        labels=("Time (ms)", ""),
        layers=tuple(
            Layer(
                sheet="steps",
                element="Segments",
                at=(f"{part}_from", "row", f"{part}_to", "row"),
                colour=colour,
                style=_BAR,
                label=label,
                hover={"": ("row", AS_TEXT), f"{label}, ms": (f"{part}_ms", "0,0.[000]")},
            )
            for part, (label, colour) in _STEP_PARTS.items()
        ),
        includes=((0,), ()),
        categories=Y,
        limit=32,
        one_of=("job",),
    ),
}
