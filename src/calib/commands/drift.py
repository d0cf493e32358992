"""What changed and when, and which changes are known."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any

import msgspec
import polars as pl

from calib.calibrate.drift import results
from calib.calibrate.drift.coverage import lost_coverage
from calib.calibrate.drift.prospective import Replay, in_tasks, score_replays
from calib.calibrate.drift.verdicts import CHANGES
from calib.commands.context import Context
from calib.commands.history import History, Scorer
from calib.warehouse.columns import MOMENT, SERIES, TEXT
from calib.warehouse.errors import CalibError, WarehouseError
from calib.warehouse.store import drift as store
from calib.warehouse.store.database import QUIET_WAIT_S, Database, transaction
from calib.warehouse.store.observations import ingested_weeks
from calib.workers import background_tasks

LOST = "lost"  # the verdict of a series that has stopped arriving
SCORING = "Scoring earlier models"
ACCEPTED_COLUMNS = (*SERIES, "change_id", "after", "verdict", "summary")

log = logging.getLogger("calib")


def drift(context: Context, *, margin: float | None = None) -> pl.DataFrame:
    """Compare each period of each series with the periods before it, back to the series' last change."""
    history = _history(context, margin)
    history.judge(context.progress, to_save=True)
    with suppress(WarehouseError):  # read-only or busy: storing would only have saved time later
        history.save(Database(context.path, wait_s=QUIET_WAIT_S))
    _warn_of_early_suspects(history.periods)
    return history.comparisons()


def accept(context: Context, *change_ids: str, all: bool = False, note: str | None = None) -> pl.DataFrame:
    """Mark changes or lost coverage as known, each with its whole finding. Accepted slow hosts count in fits again."""
    if bool(change_ids) == all:
        raise CalibError("Name the changes to accept, or pass --all, but not both. `calib drift` lists their ids.")
    if not all:
        return _record(context, _named(_acceptable(context), [text.strip().lower() for text in change_ids]), note)
    rounds: list[pl.DataFrame] = []
    # Letting a slow host count can turn its repair, weeks later, into a change.
    while not rounds or "suspect" in rounds[-1]["verdict"]:
        pending = _acceptable(context).filter(pl.col("verdict").is_in([*CHANGES, LOST]), ~pl.col("accepted"))
        rounds.append(_record(context, pending, note))
    return pl.concat(rounds)


def _record(context: Context, chosen: pl.DataFrame, note: str | None) -> pl.DataFrame:
    now = datetime.now(UTC).replace(tzinfo=None, microsecond=0)
    rows = chosen.select("change_id", "week", "verdict", note=pl.lit(note, TEXT), accepted_at=pl.lit(now, MOMENT))
    with context.database.writing() as connection, transaction(connection):
        store.accept(connection, rows)
        acceptances = store.acceptances(connection)
    return results.with_acceptance(chosen.select(ACCEPTED_COLUMNS), acceptances).drop("accepted")


def _acceptable(context: Context) -> pl.DataFrame:
    """Every comparison and lost series. The last stored ones may be at another margin, and their changes count."""
    history = _history(context, None)
    reported = history.comparisons()
    history.judge(context.progress)
    current = history.comparisons()
    other = reported.filter(pl.col("margin") != context.settings.margin, pl.col("verdict").is_in(CHANGES))
    lost = lost_series(context, history).with_columns(week="last_week", verdict=pl.lit(LOST), after=pl.lit(None, TEXT))
    # Of two verdicts on one period, the one that the user was last shown comes first.
    cause = pl.coalesce("cause_id", "change_id")
    frames = (other, current, lost.with_columns(cause_id="change_id"))
    columns = (*ACCEPTED_COLUMNS, "week", "accepted", cause)
    return pl.concat(frame.select(columns) for frame in frames).unique("change_id", keep="first", maintain_order=True)


def judged_history(context: Context) -> History:
    """Every period's verdict, with the prospective errors that are stored. It never writes."""
    history = _history(context, None)
    history.judge(context.progress)
    return history


@contextmanager
def updating_history(context: Context, jobs: int | None = None, scheduler: str | None = None) -> Iterator[History]:
    """Bring the stored verdicts up to date, computing only what is new. Prospective errors follow during the block."""
    history = _history(context, None)
    history.judge(context.progress, _scorer(context, jobs, scheduler), to_save=True)
    tasks, settings = in_tasks(history.waiting), context.settings
    jobs, scheduler = settings.jobs if jobs is None else jobs, scheduler or settings.scheduler
    with background_tasks(score_replays, tasks, jobs=jobs, scheduler=scheduler) as done:
        history.save(context.database)
        _warn_of_early_suspects(history.periods)
        yield history
        history.save_scores([row for rows in context.progress(done, len(tasks), SCORING) for row in rows])


def settle(context: Context) -> None:
    """Before sources are read again: whatever the new reading finds in the weeks so far won't hold the gate."""
    judged_history(context).settle()


def lost_series(context: Context, history: History) -> pl.DataFrame:
    """The series that have stopped arriving. A row with no series means that everything has."""
    lost = lost_coverage(history.periods, context.read(ingested_weeks), datetime.now(UTC).date())
    return results.with_acceptance(lost, history.acceptances).with_columns(gate=~pl.col("accepted"))


def _history(context: Context, margin: float | None) -> History:
    if margin is not None and not (math.isfinite(margin) and margin > 0):
        raise CalibError(f"The margin is {margin:g}; it must be a percentage above 0, such as 5.")
    settings = context.settings if margin is None else msgspec.structs.replace(context.settings, margin=float(margin))
    return History(context.database, settings)


def _scorer(context: Context, jobs: int | None, scheduler: str | None) -> Scorer:
    def score(replays: dict[str, Replay]) -> list[dict[str, Any]]:
        tasks = in_tasks(replays)
        done = context.run_tasks(score_replays, tasks, total=len(tasks), label=SCORING, jobs=jobs, scheduler=scheduler)
        return [row for rows in done for row in rows]

    return score


def _warn_of_early_suspects(periods: pl.DataFrame) -> None:
    name = pl.concat_str("op", "dtype", "device", "cluster", "framework", separator=" ", ignore_nulls=True)
    for series, summary in results.early_suspects(periods).select(name, "summary").iter_rows():
        log.warning("%s: %s That is its first period; if it recurs, it will be a suspect.", series, summary)


def _named(known: pl.DataFrame, change_ids: list[str]) -> pl.DataFrame:
    if unknown := [text for text in change_ids if text not in known["change_id"]]:
        ids = ", ".join(map(repr, unknown))
        raise CalibError(f"No change has the id {ids}, so nothing was accepted. `calib drift` lists the ids.")
    is_named = pl.col("change_id").is_in(change_ids)
    chosen = known.filter(is_named.any().over("cause_id")).sort(~is_named, maintain_order=True)
    for change_id, verdict in chosen.select("change_id", "verdict").iter_rows():
        if verdict in ("stable", "undecided"):
            log.warning("%s is %s, so it didn't trip the gate at this margin.", change_id, verdict)
    return chosen
