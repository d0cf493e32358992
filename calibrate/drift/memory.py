"""What is remembered of a series between weeks, and its form in storage."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import numpy as np
import polars as pl
from isal import isal_zlib

from calib.calibrate.drift.periods import RUN_OP, Records, Series, match_shapes, shape_frame
from calib.calibrate.drift.tracks import AMPLE_SHAPES, KNOWN, Track, by_key, fitted_calls, rescaled, typical_us
from calib.warehouse.columns import SERIES, TEXT

KEPT_MOVES = 52
KEPT_VERSIONS = 8


class Move(NamedTuple):
    """A past log ratio, scaled to the noise of one period."""

    size: float
    was_change: bool = False
    was_upgrade: bool = False  # from one version to another


@dataclass(frozen=True, slots=True, kw_only=True)
class SeriesState:
    """The last of `tracks` is that of the latest period. `moves` are by band."""

    series: Series
    tracks: tuple[Track, ...] = ()
    versions: tuple[str | None, ...] = ()  # of every period so far
    operators: dict[int, str] = field(default_factory=dict)
    moves: dict[str, tuple[Move, ...]] = field(default_factory=dict)
    suspects: frozenset[str] = frozenset()
    accepted_hosts: frozenset[str] = frozenset()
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
            known = by_key(np.concatenate([known, missing]))
        return known


def training_frame(memories: Iterable[SeriesState]) -> pl.DataFrame:
    """Each operation's current shapes with `time_us`, `calls`, `log_sd`, `version`, `source_id` and `rescaled`."""
    frames = [_training(memory) for memory in memories if memory.series.op != RUN_OP]
    return pl.concat(frames or [_training(SeriesState(series=Series(*[""] * len(SERIES)), tracks=(Track(),))).clear()])


def _training(memory: SeriesState) -> pl.DataFrame:
    known = memory.current()
    return shape_frame(known["shape"], memory.operators).select(
        *(pl.lit(label, TEXT).alias(name) for name, label in memory.series._asdict().items()),
        pl.all(),
        time_us=typical_us(known),
        calls=fitted_calls(known),
        log_sd=pl.Series(known["log_sd"], nan_to_null=True),
        version=pl.Series(memory.versions, dtype=TEXT).gather(known["period"]),
        source_id=known["source_id"],
        rescaled=known["regime_periods"] == 0,
    )


def pack(memory: SeriesState) -> bytes:
    """A memory as plain data."""
    return isal_zlib.compress(msgspec.msgpack.encode(memory, enc_hook=np.ndarray.tobytes))


def unpack(packed: bytes) -> SeriesState:
    """The memory that this release packed."""

    def records(_: type, content: Any) -> Records:
        return np.frombuffer(bytes(content), KNOWN)

    return msgspec.msgpack.decode(isal_zlib.decompress(packed), type=SeriesState, dec_hook=records)
