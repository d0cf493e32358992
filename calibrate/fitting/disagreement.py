"""Noticing that one series holds different machines: its sources disagree on the shapes that they share."""

import math

import polars as pl

from calib.warehouse.columns import SERIES, SHAPE_KEY
from calib.warehouse.operations import in_family

LIMIT = 1.10
LEAST_SHARED_SHAPES = 3
LEAST_CALLS = 20  # on each side; with this many, one shared shape is enough
SIZE_BANDS, LEAST_BAND_SHAPES = 3, 5
MOST_PLACES = 12  # of a series, the latest; every two of them are compared
MOST_WARNINGS = 8
PLACE = ("series", "place", "version", "week")
OTHER_PLACE = ("series", "place_right", "version_right", "week_right")


def comparable_places(sources: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Where each source that is worth comparing lies, and the pairs of places that ought to agree.

    A place is a folder; if the series has only one, it is a file, or all the files of a job. Memory-bound operators
    are left out, because equal bytes don't make two of their calls the same work.
    """
    rows = _placed(sources.filter(pl.col("timing") != "upper_bound", ~in_family("memory")))
    pairs = _comparable_pairs(rows)
    paired = pl.concat(
        [pairs.select(PLACE), pairs.select(OTHER_PLACE).rename(dict(zip(OTHER_PLACE, PLACE, strict=True)))]
    )
    return rows.join(paired, on=PLACE, how="semi").select(*SERIES, *PLACE, "source_id").unique(), pairs


def disagreements(times: pl.DataFrame, places: pl.DataFrame, pairs: pl.DataFrame) -> list[str]:
    """A warning for each two places whose times are over 10% apart, on all shared shapes or in one band of size."""
    rows = times.join(places, on=(*SERIES, "version", "week", "source_id"), nulls_equal=True)
    found = _gaps(rows, pairs).filter(pl.col("log_gap") > math.log(LIMIT))
    named = found.join(places.select("series", "op", "device").unique(), on="series")
    apart = (
        named.group_by("device", "place", "place_right")
        .agg(pl.col("op").unique().sort().str.join(", "), pl.col("log_gap", "widest_log_gap").max())
        .sort(-pl.col("log_gap"), "device", "place", "place_right")
    )
    warnings = [
        f"{ops} on {device}: {first} and {second} are in one series, but differ by {_in_words(log_gap)} over a "
        f"range of sizes, and by up to {_in_words(widest)} on one shape. If they are different machines, name each: "
        "`calib ingest PATH --relabel --cluster NAME`."
        for device, first, second, ops, log_gap, widest in apart.head(MOST_WARNINGS).iter_rows()
    ]
    left = len(apart) - MOST_WARNINGS
    return warnings + ([f"{left:,} more pairs of sources disagree by over {LIMIT - 1:.0%}."] if left > 0 else [])


def _in_words(log_ratio: float) -> str:
    ratio = math.exp(log_ratio)
    return f"{ratio - 1:.0%}" if ratio < 2 else f"{ratio:.1f} times"


def _placed(sources: pl.DataFrame) -> pl.DataFrame:
    several = sources.filter(pl.col("source_id").n_unique().over(SERIES) > 1)
    folder = pl.col("path").str.replace(r"[/\\][^/\\]*$", "")
    first_file = pl.when(pl.col("job").is_null()).then("path").otherwise(pl.col("path").min().over("job"))
    return several.with_columns(
        series=pl.struct(SERIES).rank("dense"),
        place=pl.when(folder.n_unique().over(SERIES) > 1).then(folder).otherwise(first_file),
    )


def _comparable_pairs(rows: pl.DataFrame) -> pl.DataFrame:
    """Two periods of what is known to be one place may differ: that is drift, and is reported as drift."""
    places = (
        rows.group_by(PLACE)
        .agg(
            labelled=(pl.col("cluster").is_not_null() | pl.col("framework").is_not_null()).any(),
            filed_by_date=pl.col("dated_by").is_in(["path", "option"]).all(),
            hosts=pl.col("hosts").drop_nulls().unique().str.join(","),
        )
        .with_columns(pl.col("hosts").str.extract_all("[^,]+"))
        .sort("week", "version", "place", descending=True)
        .group_by("series")
        .head(MOST_PLACES)
    )
    same_week = pl.col("week") == pl.col("week_right")
    same_period = same_week & (pl.col("version") == pl.col("version_right"))
    same_hosts = pl.col("hosts").list.set_intersection("hosts_right").list.len() > 0
    one_place = pl.col("labelled") | same_hosts | (pl.col("filed_by_date") & pl.col("filed_by_date_right") & ~same_week)
    pairs = places.join(places, on="series").filter(pl.col("place") < pl.col("place_right"), same_period | ~one_place)
    return pairs.select(*PLACE, *OTHER_PLACE[1:])


def _gaps(rows: pl.DataFrame, pairs: pl.DataFrame) -> pl.DataFrame:
    """Each pair's gap over its shared shapes, and in each band of them that has enough to go by.

    One site may have the lower latency and the other the higher bandwidth, and those cancel in one mean.
    """
    shared, ratio = _shared_shapes(rows, pairs), pl.col("log_ratio")
    widest = ratio.abs().max().alias("widest_log_gap")
    whole = shared.group_by(pairs.columns).agg(
        widest,
        log_gap=ratio.mean().abs(),
        enough=(pl.len() >= LEAST_SHARED_SHAPES) | (pl.col("calls").sum() >= LEAST_CALLS),
    )
    band = ((pl.col("size").rank("ordinal") - 1) * SIZE_BANDS // pl.len()).over(pairs.columns)
    bands = (
        shared.with_columns(band=band)
        .group_by(*pairs.columns, "band")
        .agg(widest, log_gap=ratio.median().abs(), enough=pl.len() >= LEAST_BAND_SHAPES)
    )
    return pl.concat([whole, bands.drop("band")]).filter("enough")


def _shared_shapes(rows: pl.DataFrame, pairs: pl.DataFrame) -> pl.DataFrame:
    """A shape's size is taken from both times, since ranking by one side's would turn its noise into a slope."""
    times = rows.group_by(*PLACE, *SHAPE_KEY).agg(pl.col("time_us").median().log(), pl.col("calls").sum())
    return (
        pairs.join(times, on=PLACE)
        .join(
            times, left_on=(*OTHER_PLACE, *SHAPE_KEY), right_on=(*PLACE, *SHAPE_KEY), nulls_equal=True, suffix="_other"
        )
        .sort(SHAPE_KEY)
        .select(
            *pairs.columns,
            log_ratio=pl.col("time_us") - pl.col("time_us_other"),
            size=pl.col("time_us") + pl.col("time_us_other"),
            calls=pl.min_horizontal("calls", "calls_other"),
        )
    )
