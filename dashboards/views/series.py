"""Where is this one wrong? One series, shape by shape."""

from typing import Any

import polars as pl

from calib.dashboards.charts import AS_NUMBER, AS_TEXT, BAND, DASHED, SPECK, Chart, Layer, Y
from calib.dashboards.contents import Contents, series_name
from calib.dashboards.rows import evenly, file_name, share_of_budget
from calib.dashboards.theme import INK, MUTED
from calib.warehouse.columns import REAL, SERIES, TEXT
from calib.warehouse.operations import FAMILIES, describe_shape, flops, in_family, link_bytes, memory_bytes, work

WORST_SHAPES = 10
POINT_BUDGET = 80_000  # about 4 MB of the page
LEAST_POINTS, MOST_POINTS = 10, 1200  # of one series
FLOPS_PER_US_PER_TFLOPS, BYTES_PER_US_PER_GB_PER_S = 1e6, 1e3
GB_PER_TB = 1e3

_FAMILY = pl.col("op").replace_strict(FAMILIES, default=None, return_dtype=TEXT).alias("family")
_SIZE = pl.coalesce(flops(), pl.col("bytes").cast(REAL)).alias("size")
_KEYS = ("series", *SERIES, "family")


def parameters(contents: Contents) -> pl.DataFrame:
    """Each series' fitted parameters."""
    in_words = pl.col("parameter").str.replace_all("_", " "), pl.col("unit").replace("us", "µs")
    return contents["parameters"].with_columns(in_words).select(series_name(), pl.exclude(SERIES))


def _rate(time_column: str) -> pl.Expr:
    """TFLOP/s, else GB/s of bus or memory."""
    done = pl.coalesce(
        flops() / FLOPS_PER_US_PER_TFLOPS, pl.coalesce(link_bytes(), "bytes") / BYTES_PER_US_PER_GB_PER_S
    )
    return pl.when(done > 0).then(done / pl.col(time_column))


def shapes(contents: Contents) -> pl.DataFrame:
    """The shapes to draw: of a dense series, the worst and an even spread of sizes."""
    error = 100 * (pl.col("predicted_us") / pl.col("time_us") - 1)
    rows = contents["held_out"].with_columns(series_name(), _FAMILY, error=error).sort("series", work(), "time_us")
    kept = share_of_budget(rows["series"].value_counts()["count"].to_list(), POINT_BUDGET, LEAST_POINTS, MOST_POINTS)
    is_worst = pl.col("error").abs().rank("ordinal", descending=True) <= WORST_SHAPES
    return rows.filter((evenly(kept) | is_worst).over("series")).select(
        *_KEYS,
        describe_shape(),
        "path",
        file_name(contents),
        "time_us",
        "predicted_us",
        "error",
        _SIZE,
        intensity=flops() / memory_bytes(),
        rate=_rate("time_us"),
        rate_low=_rate("high_us"),
        rate_high=_rate("low_us"),
    )


def bands(contents: Contents) -> pl.DataFrame:
    """The outline of a collective's prediction band, for each count of ranks and nodes."""
    keys = (*_KEYS, "ranks", "nodes")
    return (
        contents["held_out"]
        .filter(in_family("collective"))
        .select(series_name(), *SERIES, _FAMILY, "ranks", "nodes", _SIZE, low=_rate("high_us"), high=_rate("low_us"))
        .drop_nulls(["low", "high"])
        .sort(*keys, "size")
        .filter(evenly(MOST_POINTS // WORST_SHAPES).over(keys))
        .group_by(keys, maintain_order=True)
        .agg(
            sizes=pl.col("size").append(pl.col("size").reverse()), rates=pl.col("low").append(pl.col("high").reverse())
        )
        .filter(pl.col("sizes").list.len() > 2)
    )


def roofs(contents: Contents) -> pl.DataFrame:
    """The datasheet's limit across each series' range: a roofline, or the bandwidth of a link or of the memory."""
    along = pl.coalesce(flops() / memory_bytes(), _SIZE)
    ranges = (
        contents["held_out"]
        .filter(along > 0)
        .group_by(series_name(), *SERIES, _FAMILY, maintain_order=True)
        .agg(start=along.min(), end=along.max(), in_one_node=(pl.col("nodes").fill_null(1) == 1).any())
    )
    lines = [_roof(contents, row) for row in ranges.iter_rows(named=True)]
    corners = pl.DataFrame(lines, dict.fromkeys(("along", "rates"), pl.List(REAL)), orient="row")
    return ranges.select(_KEYS).hstack(corners).drop_nulls("along")


def _roof(contents: Contents, row: dict[str, Any]) -> tuple[list[float] | None, list[float] | None]:
    device, ends = contents.catalogue.resolve(row["device"]), [row["start"], row["end"]]
    levels = {"memory": device.memory_gb_per_s, "collective": device.link_gb_per_s if row["in_one_node"] else None}
    if level := levels.get(row["family"]):
        return ends, [level, level]
    peak = device.peak(row["dtype"])
    if row["family"] in levels or not (peak and device.memory_gb_per_s):
        return None, None
    slope = device.memory_gb_per_s / GB_PER_TB
    corners = sorted([*ends, min(max(peak / slope, ends[0]), ends[1])])
    return corners, [min(peak, slope * intensity) for intensity in corners]


SHEETS = {"parameters": parameters, "shapes": shapes, "bands": bands, "roofs": roofs}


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
