"""Nested ranges of a thread's time: which moments they enclose, and where a trace can be cut between them."""

from collections.abc import Iterator

import polars as pl

from calib.ingest.spool import LAST_EDGE, Spool, slices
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


def pieces(ranges: Spool, *moments: Spool) -> Iterator[list[pl.DataFrame]]:
    """Cut ranges and moments by `start`, to fit in memory. Ranges of a `thread` that overlap or touch stay together."""
    waiting: list[list[pl.DataFrame]] = []
    held_ranges = 0
    for edge, fresh in slices("start", ranges, *moments):
        waiting.append(fresh)
        # A call may last for many slices. Trying to cut only when the rows have doubled keeps the time linear.
        if edge != LAST_EDGE and sum(len(frames[0]) for frames in waiting) < 2 * held_ranges:
            continue
        frames = [pl.concat(parts) for parts in zip(*waiting, strict=True)]
        if edge == LAST_EDGE:
            yield frames
            return
        unfinished = _in_open_call(frames[0], edge)
        held = [frame.filter(unfinished) for frame in frames]
        waiting, held_ranges = [held], len(held[0])
        yield [frame.filter(~unfinished) for frame in frames]


def _in_open_call(ranges: pl.DataFrame, edge: int) -> pl.Expr:
    """Whether a row lies in its thread's last run of overlapping ranges, and that run reaches the edge."""
    start, end = pl.col("start"), pl.col("end")
    begins_a_run = (start > end.cum_max().shift()).fill_null(True)
    ordered = ranges.select("thread", start, end).sort("start")
    last_runs = ordered.group_by("thread").agg(start.filter(begins_a_run).max(), end.max())
    still_open = last_runs.filter(end >= edge)
    since = pl.col("thread").replace_strict(
        still_open["thread"], still_open["start"], default=None, return_dtype=pl.Int64
    )
    return (start >= since).fill_null(False)
