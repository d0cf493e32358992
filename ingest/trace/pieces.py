"""Cutting the host's time into pieces that fit in memory, and never through a call."""

from collections.abc import Iterator

import polars as pl

from calib.ingest.spool import LAST_EDGE, Spool, slices


def pieces(ranges: Spool, *moments: Spool) -> Iterator[list[pl.DataFrame]]:
    """Ranges, and moments within them, by `start`. Ranges of a `thread` that overlap or touch stay in one piece."""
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
    last_runs = ranges.sort("start").group_by("thread").agg(start.filter(begins_a_run).max(), end.max())
    still_open = last_runs.filter(end >= edge)
    since = pl.col("thread").replace_strict(
        still_open["thread"], still_open["start"], default=None, return_dtype=pl.Int64
    )
    return (start >= since).fill_null(False)
