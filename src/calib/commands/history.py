"""Updates the drift verdicts, starting from the last stored week whose inputs are unchanged."""

import heapq
from collections.abc import Callable, Iterable, Iterator
from datetime import date
from functools import cached_property
from itertools import groupby, takewhile
from operator import attrgetter
from typing import Any

import polars as pl
import xxhash

from calib.calibrate.drift import results
from calib.calibrate.drift.detector import DriftDetector
from calib.calibrate.drift.jobs import trace_periods
from calib.calibrate.drift.periods import Period, hash_probe, split_periods
from calib.calibrate.drift.prospective import Replay, replay_of
from calib.calibrate.drift.runs import run_observations
from calib.calibrate.drift.state import SeriesState, pack, training_frame, unpack
from calib.options import Progress
from calib.settings import Settings
from calib.version import __version__
from calib.warehouse.columns import SHAPE_KEY
from calib.warehouse.store import devices
from calib.warehouse.store import drift as store
from calib.warehouse.store.database import Connection, Database, transaction
from calib.warehouse.store.observations import dated_runs, observations, source_weeks, traced_steps

RULES = 2  # raise it when the tests or the stored states change, so that stored verdicts are computed again
BATCH_MEASUREMENTS = 250_000
BATCH_REPLAYED_SHAPES = 500_000
KEPT_WEEKS = 3  # files that come this late, or suspects accepted this late, need no new start from the first week

_WEEK = attrgetter("week")

Scorer = Callable[[dict[str, Replay]], Iterable[dict[str, Any]]]


class History:
    """Every series' periods and verdicts, for the sources that the warehouse held when this was made."""

    def __init__(self, database: Database, settings: Settings) -> None:
        with database.reading() as connection:
            self._cells, runs = source_weeks(connection), dated_runs(connection)
            self.acceptances, stored = store.acceptances(connection), store.fingerprints(connection)
            self.periods, self.replays = store.periods(connection), store.replays(connection)
            self._settled_weeks, self._settled_changes = store.settled(connection)
            self._catalogue = settings.catalogue().continuing(devices.kept_ids(connection))
        self._database, self._settings = database, settings
        self._runs = run_observations(runs) if len(runs) else runs
        self._suspects = self.acceptances.filter(verdict="suspect")
        self.fingerprints = self._week_fingerprints()
        sound = list(
            takewhile(lambda row: self.fingerprints.get(row["week"]) == row["mark"], stored.iter_rows(named=True))
        )
        self._is_judged = len(sound) == len(stored) == len(self.fingerprints)
        self._kept = [row["week"] for row in sound if row["kept"]]
        self._start = date.max  # the results of later weeks are not yet stored
        self._packed: dict[date, list[bytes]] = {}
        self._states: list[SeriesState] | None = None
        self.waiting: dict[str, Replay] = {}  # to be scored, by fingerprint

    def judge(self, progress: Progress | None = None, scorer: Scorer | None = None, *, to_save: bool = False) -> None:
        """Bring `periods` up to date and, given a scorer, `replays`, whose last batch is left `waiting`."""
        unscored = min(self._unscored()["week"], default=date.max) if scorer else date.max
        if not self._is_judged or unscored < date.max:
            self._detect(unscored, progress, scorer, to_save)

    def comparisons(self) -> pl.DataFrame:
        """The rows of `drift`."""
        return results.comparisons(self.periods, self.acceptances, self._reported())

    def job_steps(self) -> pl.DataFrame:
        """Each traced job's step and its parts in each period."""
        return results.job_steps(self.periods)

    def settle(self) -> None:
        """Record the weeks as judged, so that nothing that a later reading finds in them holds the gate."""
        weeks = self._row_counts().with_columns(
            last_source=self._cells["source_id"].max(), margin=self._settings.margin
        )
        with self._database.writing() as connection, transaction(connection):
            store.settle(connection, weeks, self._reported())

    def _row_counts(self) -> pl.DataFrame:
        return self._cells.group_by("week").agg(row_count=(pl.col("measurements") + pl.col("runs")).sum())

    def _reported(self) -> pl.DataFrame:
        # A file that grows becomes a new source, and leaves its old weeks as they were.
        weeks = self._settled_weeks.join(self._row_counts(), on="week", suffix="_now")
        weeks = weeks.select("week", "last_source", "margin", is_intact=pl.col("row_count") == pl.col("row_count_now"))
        return results.reported_changes(self.periods, weeks, self._settled_changes)

    def cost_over_time(self) -> pl.DataFrame:
        """Each series' cost in each period, as a multiple of its first."""
        return results.cost_over_time(self.periods, self.acceptances)

    def prospective_errors(self) -> pl.DataFrame:
        """Each period's error under the model of the weeks before it, where that has been scored."""
        return results.prospective_errors(self.periods, self.replays)

    @cached_property
    def shapes(self) -> pl.DataFrame:
        """The `training_frame` of every series after the last week. The states are let go: they weigh far more."""
        states = self._detect(date.max, None, None, False) if self._states is None else self._states
        self._states = None
        return training_frame(states)

    def save(self, database: Database) -> None:
        """Store what `judge` found, whole or not at all."""
        if self._start == date.max:
            return
        weeks = pl.DataFrame(list(self.fingerprints.items()), {"week": pl.Date, "mark": pl.String}, orient="row")
        weeks, periods = (frame.filter(pl.col("week") > self._start) for frame in (weeks, self.periods))
        with database.writing() as connection, transaction(connection):
            store.replace_weeks(connection, self._start, weeks, periods, self._packed, KEPT_WEEKS)
            self._store_replays(connection)
        self._start, self._packed = date.max, {}

    def save_scores(self, scores: Iterable[dict[str, Any]]) -> None:
        """Add and store the scores of the `waiting` replays."""
        if self.waiting:
            self._add_scores(scores)
            with self._database.writing() as connection, transaction(connection):
                self._store_replays(connection)

    def _add_scores(self, scores: Iterable[dict[str, Any]]) -> None:
        self.replays, self.waiting = pl.concat([self.replays, pl.from_dicts(scores, schema=self.replays.schema)]), {}

    def _store_replays(self, connection: Connection) -> None:
        store.add_replays(connection, self.replays)
        if self._unscored().is_empty():
            store.drop_unused_replays(connection)

    def _detect(
        self, before: date, progress: Progress | None, scorer: Scorer | None, to_save: bool
    ) -> list[SeriesState]:
        """Judge the weeks again from one whose states are stored, and return the last states."""
        start, detector = self._resume(before)
        weeks, seed = [week for week in self.fingerprints if week > start], self._settings.seed
        frames, scored = [self.periods.filter(pl.col("week") <= start)], set(self.replays["replay"])
        arriving = self._periods_by_week(start, weeks)
        for week, periods in progress(arriving, len(weeks), "Comparing weeks") if progress else arriving:
            rows = []
            for position, outcome in enumerate(detector.week(periods)):
                row = outcome.row | {"margin": self._settings.margin, "position": position}
                if replay := replay_of(outcome, self._catalogue, seed):
                    row["replay"] = fingerprint = replay.fingerprint(__version__)
                    if scorer and fingerprint not in scored:
                        self.waiting[fingerprint] = replay
                rows.append(row)
            frames.append(pl.from_dicts(rows, schema=self.periods.schema))
            if to_save and week in weeks[-KEPT_WEEKS:]:
                self._packed[week] = [pack(state) for state in detector.states.values()]
            if scorer and week != weeks[-1] and sum(its.size for its in self.waiting.values()) > BATCH_REPLAYED_SHAPES:
                self._add_scores(scorer(self.waiting))
        self.periods, self._is_judged, self._start = pl.concat(frames), True, start if to_save else date.max
        self._states = list(detector.states.values())
        return self._states

    def _resume(self, before: date) -> tuple[date, DriftDetector]:
        margin, accepted = self._settings.margin / 100, frozenset(self._suspects["change_id"])
        detector = DriftDetector(
            margin=margin,
            catalogue=self._catalogue,
            seed=self._settings.seed,
            accepted=accepted,
            kept=dict(self._settled_changes.select("change_id", "verdict").iter_rows()),
        )
        start = max((week for week in self._kept if week < before), default=None)
        if start is None:
            return date.min, detector
        with self._database.reading() as connection:
            packed = store.states(connection, start, self.fingerprints[start])
        detector.states = {state.series: state for state in map(unpack, packed)}
        return start if packed else date.min, detector  # another process may have replaced them meanwhile

    def _unscored(self) -> pl.DataFrame:
        return self.periods.drop_nulls("replay").join(self.replays, on="replay", how="anti")

    def _week_fingerprints(self) -> dict[date, str]:
        """For each week in order, a fingerprint of all that its verdicts rest on."""
        facts = [
            self._cells.select("week", fact=pl.format("{} {} {}", "source_id", "measurements", "stamp")),
            self._suspects.join(self._cells, on="week", how="semi").select("week", fact="change_id"),
        ]
        if len(self._runs):  # which of a run's columns are settings depends on other weeks
            facts.append(self._runs.select("week", fact=pl.format("{} {}", "source_id", "operator")))
        weekly = pl.concat(facts).group_by("week").agg(pl.col("fact").sort().str.join("\n")).sort("week")
        settings = self._settings
        kept = sorted(self._settled_changes.select("change_id", "verdict").rows())
        rules = (
            __version__,
            RULES,
            SHAPE_KEY,
            hash_probe(),
            float(settings.margin),
            settings.seed,
            settings.devices,
            kept,
        )
        digest, fingerprints = xxhash.xxh3_128(repr(rules).encode()), {}
        for week, fact in weekly.iter_rows():
            digest.update(f"{week}\n{fact}\n".encode())
            fingerprints[week] = digest.hexdigest()
        return fingerprints

    def _periods_by_week(self, start: date, weeks: list[date]) -> Iterator[tuple[date, list[Period]]]:
        runs = split_periods(self._runs.filter(pl.col("week") > start)) if len(self._runs) else ()
        arriving = groupby(heapq.merge(self._measured(start), runs, key=_WEEK), _WEEK)
        upcoming = next(arriving, None)
        for week in weeks:
            periods = []  # a week may hold nothing but excluded rows
            if upcoming and upcoming[0] == week:
                periods, upcoming = list(upcoming[1]), next(arriving, None)
            yield week, periods

    def _measured(self, start: date) -> Iterator[Period]:
        """The parts of the periods after a week, in order of week. They are read a batch at a time."""
        rows = pl.col("measurements") + pl.col("kernel_rows")
        cells = self._cells.filter(pl.col("week") > start, rows > 0)
        numbered = cells.with_columns(batch=rows.cum_sum() // BATCH_MEASUREMENTS)
        for batch in numbered.partition_by("batch"):
            yield from self._read(batch)

    def _read(self, cells: pl.DataFrame) -> list[Period]:
        """A list, so that the frames are freed before the periods are judged."""
        traces = cells.filter(pl.col("kernel_rows") > 0)["source_id"].to_list()
        with self._database.reading() as connection:
            observed, traced = observations(connection, cells), traced_steps(connection, traces) if traces else None
        return sorted([*split_periods(observed), *(trace_periods(*traced) if traced else ())], key=_WEEK)
