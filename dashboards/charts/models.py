"""Charts of the cost models' accuracy."""

from calib.dashboards.charts.marks import AS_NUMBER, AS_TEXT, BAND, DASHED, SPECK, errors_by_row
from calib.dashboards.figures import Chart, Layer, Y
from calib.dashboards.theme import INK, MUTED


def _shapes(x: str, y: str, *families: str) -> Layer:
    hover = {
        "Shape": ("shape", AS_TEXT),
        "Measured, µs": ("time_us", AS_NUMBER),
        "Predicted, µs": ("predicted_us", AS_NUMBER),
        "Error, %": ("error", "+0,0.0"),
        "Source": ("file", AS_TEXT),
    }
    only = ("family", families) if families else None
    return Layer(sheet="shapes", element="Points", at=(x, y), only=only, style=SPECK, hover=hover)


def _error_by_size(unit: str, *families: str) -> Chart:
    return Chart(
        title="Error against size",
        about="Above zero, the model predicts too long a time.",
        labels=(f"Size ({unit})", "Error (% of the measured time)"),
        layers=(_shapes("size", "error", *families),),
        log=(10, 0),
        units=("", "%"),
        includes=((), (-5, 5)),
        rule=(Y, 0),
        one_of=("series",),
    )


def _rates(title: str, labels: tuple[str, str], x: str, *families: str) -> Chart:
    """What each shape achieved, over the band in which the model expected it."""
    only, band = ("family", families), "90% prediction band"
    strokes = {"line_width": 7, "line_alpha": 0.12}
    expected = Layer(
        sheet="shapes",
        element="Segments",
        at=(x, "rate_low", x, "rate_high"),
        only=only,
        colour=MUTED,
        style=strokes,
        label=band,
        frames=False,
    )
    if "collective" in families:  # whose time is a function of one size, so that the band has an outline
        expected = Layer(sheet="bands", element="Polygons", at=("sizes", "rates"), only=only, style=BAND, label=band)
    return Chart(
        title=title,
        about="What each shape achieved, and where the model expected it.",
        labels=labels,
        layers=(
            expected,
            Layer(
                sheet="roofs",
                element="Contours",
                at=("along", "rates"),
                only=only,
                colour=INK,
                style=DASHED,
                label="datasheet",
            ),
            _shapes(x, "rate", *families),
        ),
        log=(10, 10),
        one_of=("series",),
    )


CHARTS = {
    "accuracy": errors_by_row("accuracy", "Error by operation and device", "The series that matter most."),
    "agreement": Chart(
        title="Predicted against measured",
        about="Each shape is predicted by a model that did not see it.",
        labels=("Measured (µs)", "Predicted (µs)"),
        layers=(_shapes("time_us", "predicted_us"),),
        one_of=("series",),
        log=(10, 10),
        square=True,
    ),
    "error_by_flops": _error_by_size("FLOPs", "gemm", "attention", "convolution"),
    "error_by_bytes": _error_by_size("bytes", "collective", "memory"),
    "roofline": _rates(
        "Roofline",
        ("Arithmetic intensity (FLOPs per byte)", "TFLOP/s"),
        "intensity",
        "gemm",
        "attention",
        "convolution",
    ),
    "bus_bandwidth": _rates("Bus bandwidth", ("Message size (bytes)", "Bus bandwidth (GB/s)"), "size", "collective"),
    "memory_bandwidth": _rates("Memory bandwidth", ("Read and written (bytes)", "GB/s"), "size", "memory"),
}
