"""The marks that charts share."""

from calib.dashboards.figures import Chart, Layer, Y
from calib.dashboards.theme import INK

AS_TEXT, AS_WHOLE, AS_NUMBER, AS_TENTHS = "", "0,0", "0,0.[00]", "0,0.0"  # formats of a tooltip
DOT = {"size": 9}
SPECK = {"size": 6, "fill_alpha": 0.5, "line_alpha": 0}
OUTLINE = {"marker": "diamond", "size": 11, "fill_alpha": 0, "line_width": 1.3}
WHISKER = {"line_width": 2}
LINE = {"line_width": 2}
DASHED = {"line_width": 1.3, "line_dash": "dashed"}
BAND = {"fill_alpha": 0.18, "line_alpha": 0}


def interval(
    sheet: str, value: str, hover: dict[str, tuple[str, str]], label: str, low: str = "low"
) -> tuple[Layer, Layer]:
    """A dot and its interval, one to a `row`."""
    return (
        Layer(sheet=sheet, element="Points", at=(value, "row"), style=DOT, hover=hover, label=label),
        Layer(sheet=sheet, element="Segments", at=(f"{value}_{low}", "row", f"{value}_high", "row"), style=WHISKER),
    )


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
