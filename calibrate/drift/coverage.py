"""Series that were measured regularly, and have stopped arriving."""

from collections.abc import Iterable
from datetime import date, timedelta
from itertools import pairwise
from typing import Any

import polars as pl

from calib.calibrate.drift.periods import JOB_TIMING, change_id, week_label
from calib.warehouse.columns import SERIES, TEXT, WHOLE, Schema

LEAST_ARRIVALS = 3
RECENT_ARRIVALS = 9
LONGEST_GAP_WEEKS = 6  # rarer than this is occasional, not regular
WEEK = timedelta(weeks=1)

LOST_COLUMNS: Schema = {
    **dict.fromkeys((*SERIES, "change_id"), TEXT),
    "last_week": pl.Date(),
    **dict.fromkeys(("usual_gap_weeks", "weeks_missing"), WHOLE),
    "summary": TEXT,
}


def lost_coverage(periods: pl.DataFrame, ingested_weeks: Iterable[date], today: date) -> pl.DataFrame:
    """The overdue series, and a row with no series if files have stopped arriving altogether.

    A series is overdue by the data's own latest week, so that old history raises no alarm for being old. That week
    can't advance when everything stops, so the pipeline is judged by the calendar, from when files were ingested.
    A traced job is never overdue, since jobs end.
    """
    periods = periods.filter(pl.col("timing") != JOB_TIMING)
    this_week = today - timedelta(days=today.weekday())
    # One undated file says when it was ingested, and nothing of how far the measurements have got.
    telling = periods.filter(~pl.col("undated") | (pl.col("week").n_unique().over(SERIES) > 1))
    latest = max(telling["week"], default=this_week)
    whole_week = latest - WEEK if latest == this_week else latest  # the rest of this week's files may yet come
    rows = [
        _overdue(series, weeks, whole_week, "Last measured")
        for *series, weeks in periods.group_by(SERIES).agg(pl.col("week").unique()).iter_rows()
    ]
    # A week of grace: a job that slips from Sunday to Monday skips a week's number.
    rows.append(
        _overdue([None] * len(SERIES), ingested_weeks, this_week - 2 * WEEK, "No new file at all: the last came")
    )
    lost = pl.from_dicts([row for row in rows if row], schema=dict(LOST_COLUMNS))
    return lost.sort(SERIES)


def _overdue(series: list[str | None], weeks: Iterable[date], due_by: date, opening: str) -> dict[str, Any] | None:
    recent = sorted(set(weeks))[-RECENT_ARRIVALS:]
    gaps = [(later - earlier) // WEEK for earlier, later in pairwise(recent)]
    while max(gaps, default=0) > LONGEST_GAP_WEEKS:  # what came before a long pause says nothing of today's habit
        del gaps[0]
    if len(gaps) + 1 < LEAST_ARRIVALS or (missing := (due_by - recent[-1]) // WEEK) < max(gaps):
        return None
    usual = sorted(gaps)[len(gaps) // 2]
    habit = "every week" if usual == 1 else f"every {usual} weeks"
    return dict(zip(SERIES, series, strict=True)) | {
        "change_id": change_id(*series, recent[-1], "lost", "coverage"),
        "last_week": recent[-1],
        "usual_gap_weeks": usual,
        "weeks_missing": missing,
        "summary": f"{opening} in {week_label(recent[-1])}, after arriving {habit}.",
    }
