"""Which ranges of a thread's time enclose which moments, found without a loop over events."""

import polars as pl

from calib.warehouse.errors import InputError

MAX_MEAN_DEPTH = 100
_ALWAYS_ALLOWED_PAIRS = 1 << 20


def _position(time: str) -> pl.Expr:
    """Thread and time as one number, so that one binary search serves all threads."""
    return pl.col("thread").cast(pl.Int128) * 2**64 + pl.col(time)


def enclosing(ranges: pl.DataFrame, points: pl.DataFrame) -> pl.DataFrame:
    """Each row of `ranges` once for every row of `points` that starts within it on its thread.

    `range` and `point` are their row numbers. Both frames need `thread` and `start`, and `ranges` also `end`.
    A range whose times were lost encloses nothing.
    """
    ordered = points.select(position=_position("start")).with_row_index("point").sort("position")
    bounds = ranges.select(start=_position("start"), end=_position("end"))
    positions = ordered["position"]
    low, high = positions.search_sorted(bounds["start"], "left"), positions.search_sorted(bounds["end"], "right")
    timed = (ranges["start"] != 0) | (ranges["end"] != 0)
    covered = pl.DataFrame({"low": low, "high": high}).with_row_index("range").filter((high > low) & timed)
    count = (covered["high"] - covered["low"]).cast(pl.Int64).sum()
    if count > max(MAX_MEAN_DEPTH * len(points), _ALWAYS_ALLOWED_PAIRS):
        raise InputError(
            f"host events nest deeper than the limit of {MAX_MEAN_DEPTH} on average, so their times must be damaged. "
            "Record the trace again."
        )
    pairs = covered.select("range", point=pl.int_ranges("low", "high", dtype=pl.UInt32)).explode("point")
    pairs = pairs.with_columns(ordered["point"].gather(pairs["point"]))
    return pairs.hstack(ranges[pairs["range"]])


def best_per_point(pairs: pl.DataFrame, *preferences: pl.Expr) -> pl.DataFrame:
    """Each point's pair that is greatest in the preferences, and then innermost."""
    inward = (pl.col("start"), -pl.col("end"), pl.col("range"))
    return pairs.sort("point", *preferences, *inward).filter(pl.col("point").ne_missing(pl.col("point").shift(-1)))


def spread(chosen: pl.DataFrame, column: str, length: int) -> pl.Series:
    """A column of `best_per_point`, in the order of the points; null for a point that nothing encloses."""
    return chosen[column].clear(length).scatter(chosen["point"], chosen[column])


def outermost(ranges: pl.DataFrame) -> pl.DataFrame:
    """The ranges that lie in no other range of their thread."""
    reached = pl.col("end").cum_max().shift().over("thread")
    ordered = ranges.sort("thread", "start", -pl.col("end"), maintain_order=True)
    return ordered.filter((pl.col("end") > reached).fill_null(True))
