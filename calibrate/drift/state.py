"""What is kept of a series between weeks: running sums per shape, so that no earlier week is read again."""

import io
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from datetime import date, datetime

import msgspec
import numpy as np
import polars as pl
from isal import isal_zlib

from calib.calibrate.drift.noise import Evidence
from calib.calibrate.drift.periods import (
    JOB_TIMING,
    SHAPE,
    Array,
    Period,
    Profile,
    Records,
    Series,
    match_shapes,
    shape_frame,
)
from calib.warehouse.columns import SERIES, TEXT
from calib.warehouse.runs import RUN_OP

KEPT_VERSIONS = 8
RECENT_PERIODS = 5  # a fit takes each shape's median over this many
AMPLE_SHAPES = 5000  # older shapes add nothing to a fit that has this many newer ones

# A regime is the periods since the last change. `own` counts this version's, and `regime` its forerunners' too.
# A shape in no period of the regime is one from before the change, rescaled.
KNOWN = np.dtype(
    [
        ("shape", SHAPE),
        ("own_log_sum", "f8"),
        ("own_periods", "i4"),
        ("regime_log_sum", "f8"),
        ("regime_periods", "i4"),
        ("recent_us", "f8", RECENT_PERIODS),  # newest first, then NaN
        ("regime_calls", "i8"),
        # Of the last period that had the shape:
        ("calls", "i8"),
        ("log_sd", "f8"),
        ("noise", "f8"),
        ("source_id", "i8"),
        ("period", "i4"),
    ]
)


@dataclass(frozen=True, slots=True)
class Level:
    """The mean log cost of some periods, where the series' first period is 0."""

    log_cost: float = 0.0
    periods: int = 0

    def including(self, log_cost: float) -> "Level":
        """The mean with one more period."""
        return Level((self.log_cost * self.periods + log_cost) / (self.periods + 1), self.periods + 1)


@dataclass(frozen=True, slots=True)
class Baseline:
    """The shapes that a period is compared with, their mean log times, and how many periods each mean is of."""

    known: Records
    log_us: Array
    periods: Array
    level: Level
    old_reader: bool


@dataclass(frozen=True, slots=True)
class Doubt:
    """A band's periods that have all been beyond the margin on one side, so far within chance.

    They join the baseline and draw it towards them, by `shift`. Were that forgotten, a missed step would stay missed.
    """

    since: str
    log_ratio: float  # their mean, against the baseline before them
    periods: int
    baseline_share: float  # 1/j, for that baseline of j periods
    shift: float

    @classmethod
    def of(cls, label: str, log_ratio: float, exposure: float, replaces_baseline: bool) -> "Doubt":
        """The doubt that one period raises."""
        return cls(label, log_ratio, 1, exposure - 1, log_ratio * (1 if replaces_baseline else 1 - 1 / exposure))

    @property
    def exposure(self) -> float:
        """The multiple of one period's variance that the mean has."""
        return 1 / self.periods + self.baseline_share

    def including(self, log_ratio: float, exposure: float, margin: float) -> "Doubt | None":
        """With one more period, given against today's baseline; None if that period has come back."""
        own = log_ratio + self.shift
        if own * self.log_ratio < 0 or abs(math.expm1(own)) <= margin:
            return None
        mean = (self.log_ratio * self.periods + own) / (self.periods + 1)
        shift = self.shift + log_ratio * (1 - 1 / exposure)
        return replace(self, log_ratio=mean, periods=self.periods + 1, shift=shift)


@dataclass(frozen=True, slots=True, kw_only=True)
class Track:
    """One version's running sums. Its week, label, drivers, hosts and profile are those of its last period."""

    version: str | None = None
    known: Records = field(default_factory=lambda: np.zeros(0, KNOWN))
    regime: int = 0  # the number of the period that began it
    own_level: Level = Level()
    regime_level: Level = Level()
    doubts: dict[str, Doubt] = field(default_factory=dict)  # by band
    week: date = date.min
    label: str = ""
    profile: Profile | None = None
    old_reader: bool = False  # of any period
    drivers: frozenset[str] = frozenset()
    hosts: frozenset[str] = frozenset()
    loads: frozenset[datetime] = frozenset()
    undated_loads: frozenset[datetime] = frozenset()

    def baseline(self, version: str | None) -> Baseline:
        """Each shape's earlier periods in this very version if it has any, else all since the last change."""
        known = self.known.compress(self.known["regime_periods"] > 0)
        is_own = (known["own_periods"] > 0) & (version == self.version)
        log_sums = np.where(is_own, known["own_log_sum"], known["regime_log_sum"])
        periods = np.where(is_own, known["own_periods"], known["regime_periods"]).astype(float)
        level = self.own_level if version == self.version else self.regime_level
        return Baseline(known, log_sums / periods, periods, level, self.old_reader)

    def arrived_with(self, period: Period) -> bool:
        """Whether undated files on one side were loaded together with files on the other."""
        return bool(period.undated_loads & self.loads or period.loads & self.undated_loads)

    def forked(self) -> "Track":
        """The start of a new version's track."""
        known = self.known.copy()
        known["own_log_sum"] = known["own_periods"] = 0
        return replace(self, known=known, own_level=Level())

    def restarted(self, number: int, log_shifts: Array, untouched: np.typing.NDArray[np.bool_]) -> "Track":
        """The start of a new regime, in which each known shape but the untouched is expected to move by its shift."""
        known = rescaled(self.known, log_shifts)
        known[untouched] = self.known[untouched]
        return Track(version=self.version, known=known, regime=number)

    def including(
        self, period: Period, medians: Records, hosts: frozenset[str], number: int, log_cost: float
    ) -> "Track":
        """The track with one more period."""
        return Track(
            version=period.version,
            known=_without_stale(_merged(self.known, medians, number)),
            regime=self.regime,
            own_level=self.own_level.including(log_cost),
            regime_level=self.regime_level.including(log_cost),
            doubts=self.doubts,
            old_reader=self.old_reader or period.old_reader,
            week=period.week,
            label=period.label,
            profile=period.profile,
            drivers=period.drivers,
            hosts=hosts,
            loads=self.loads | period.loads,
            undated_loads=self.undated_loads | period.undated_loads,
        )


def typical_us(known: Records) -> Array:
    """Each shape's median over its recent periods."""
    ordered = np.sort(known["recent_us"], axis=1)
    rows, count = np.arange(len(known)), np.count_nonzero(~np.isnan(ordered), axis=1)
    medians: Array = (ordered[rows, (count - 1) // 2] + ordered[rows, count // 2]) / 2
    return medians


def fitted_calls(known: Records) -> np.typing.NDArray[np.int64]:
    """Each shape's calls in this regime. A rescaled time is trusted no more than a single call."""
    return np.asarray(np.maximum(known["regime_calls"], 1))


def rescaled(known: Records, log_shifts: Array | float) -> Records:
    """Shapes carried across a change. They serve fits, and no baseline."""
    carried = np.zeros(len(known), KNOWN)
    for name in ("shape", "log_sd", "source_id", "period"):
        carried[name] = known[name]
    carried["recent_us"] = np.nan
    carried["recent_us"][:, 0] = typical_us(known) * np.exp(log_shifts)
    return carried


def joined(parts: list[Records]) -> Records:
    """Records end to end. As plain bytes, since NumPy would copy them one field at a time."""
    dtype = parts[0].dtype
    return np.concatenate([part.view(f"V{dtype.itemsize}") for part in parts]).view(dtype)


def by_key(records: Records) -> Records:
    """Records in the order of their shapes' keys."""
    return records.take(np.argsort(records["shape"]["key"], kind="stable"))


def _merged(known: Records, medians: Records, number: int) -> Records:
    fresh = np.zeros(len(medians), KNOWN)
    here, there = match_shapes(known, medians)
    fresh[there] = known.take(here)
    earlier_us = np.where(fresh["regime_periods"][:, None] > 0, fresh["recent_us"][:, :-1], np.nan)
    fresh["recent_us"] = np.column_stack([medians["time_us"], earlier_us])
    for scope in ("own", "regime"):
        fresh[f"{scope}_log_sum"] += np.log(medians["time_us"])
        fresh[f"{scope}_periods"] += 1
    for name in ("shape", "calls", "log_sd", "noise", "source_id"):
        fresh[name] = medians[name]
    fresh["regime_calls"] += medians["calls"]
    fresh["period"] = number
    return fresh if len(here) == len(known) else by_key(joined([np.delete(known, here), fresh]))


def _without_stale(known: Records) -> Records:
    """Forget a period's shapes once ample others, and more than its own, have been measured since."""
    if len(known) <= AMPLE_SHAPES:
        return known
    numbers, counts = np.unique(known["period"], return_counts=True)
    newer = len(known) - np.cumsum(counts)
    return known.compress(np.isin(known["period"], numbers[newer < np.maximum(AMPLE_SHAPES, counts)]))


@dataclass(frozen=True, slots=True, kw_only=True)
class SeriesState:
    """The last of `tracks` is that of the latest period. `evidence` is by band."""

    series: Series
    tracks: tuple[Track, ...] = ()
    versions: tuple[str | None, ...] = ()  # of every period so far
    operators: dict[int, str] = field(default_factory=dict)
    evidence: dict[str, Evidence] = field(default_factory=dict)
    suspects: frozenset[str] = frozenset()
    accepted_hosts: frozenset[str] = frozenset()
    accepts_slow_jobs: bool = False  # for as long as every period has some
    last_rise: float = 0.0  # the log ratio of the latest period, if it was a slowdown

    def track_before(self, version: str | None) -> Track | None:
        """A known version's own track, else that of whatever came last."""
        own = (track for track in self.tracks if track.version == version)
        return next(own, self.tracks[-1] if self.tracks else None)

    def tracks_with(self, latest: Track) -> tuple[Track, ...]:
        """The tracks, once a version's has moved on."""
        return (*(track for track in self.tracks if track.version != latest.version), latest)[-KEPT_VERSIONS:]

    def current(self) -> Records:
        """The latest version's shapes, and at its level those that only versions beside it have measured."""
        *others, latest = self.tracks
        known = latest.known
        for other in reversed(others):
            missing = np.delete(other.known, match_shapes(other.known, known)[0])
            if not len(missing) or len(known) >= max(AMPLE_SHAPES, len(missing)):
                continue
            if other.regime != latest.regime:
                missing = rescaled(missing, latest.regime_level.log_cost - other.regime_level.log_cost)
            known = by_key(joined([known, missing]))
        return known


def training_frame(states: Iterable[SeriesState]) -> pl.DataFrame:
    """Each operation's current shapes with `time_us`, `calls`, `log_sd`, `version`, `source_id` and `rescaled`."""
    fitted = [state for state in states if state.series.op != RUN_OP and state.series.timing != JOB_TIMING]
    parts = [state.current() for state in fitted]
    # One frame is built for all series: an expression for each would take longer than their shapes do.
    known = joined([np.zeros(0, KNOWN), *parts])
    owners = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    labels = pl.DataFrame([state.series for state in fitted], dict.fromkeys(SERIES, TEXT), orient="row")[owners]
    operators = {code: name for state in fitted for code, name in state.operators.items()}
    versions = pl.Series([version for state in fitted for version in state.versions], dtype=TEXT)
    first_periods = np.cumsum([0, *(len(state.versions) for state in fitted)])
    return labels.hstack(shape_frame(known["shape"], operators)).with_columns(
        time_us=pl.Series(typical_us(known)),
        calls=pl.Series(fitted_calls(known)),
        log_sd=pl.Series(known["log_sd"], nan_to_null=True),
        version=versions.gather(first_periods[owners] + known["period"]),
        source_id=pl.Series(known["source_id"]),
        rescaled=pl.Series(known["regime_periods"] == 0),
    )


def pack(state: SeriesState) -> bytes:
    """A state as plain data."""

    def saved(array: Records) -> bytes:
        np.save(buffer := io.BytesIO(), array, allow_pickle=False)
        return buffer.getvalue()

    return isal_zlib.compress(msgspec.msgpack.encode(state, enc_hook=saved))


def unpack(packed: bytes) -> SeriesState:
    """The state that this release packed."""
    content = isal_zlib.decompress(packed)
    return msgspec.msgpack.decode(content, type=SeriesState, dec_hook=lambda _, saved: _view(saved))


def _view(saved: bytes) -> Records:
    """What `np.load` would give, but read-only, since a fleet's states are too large to copy for nothing."""
    header = io.BytesIO(saved)
    np.lib.format.read_magic(header)
    shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(header)
    return np.frombuffer(saved, dtype, offset=header.tell()).reshape(shape, order="F" if is_fortran else "C")
