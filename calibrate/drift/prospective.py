"""The error that users really had: each period, as the model of the weeks before it predicted it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
import xxhash
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from calib.calibrate.accuracy import summarise
from calib.calibrate.drift.detector import JudgedPeriod
from calib.calibrate.drift.periods import Array, Records, Series, can_be_fitted, series_frame
from calib.calibrate.drift.state import SeriesState, fitted_calls, typical_us
from calib.warehouse.devices import Catalogue, Device
from calib.warehouse.operations import COLLECTIVES
from calib.warehouse.runs import RUN_OP

MOST_SCORED = 3000
TASK_REPLAYS, TASK_SHAPES = 64, 60_000  # about a second's work; less isn't worth a worker


@dataclass(frozen=True, slots=True)
class _Timed:
    """Some of a series' shapes, with their times."""

    series: Series
    operators: Mapping[int, str]
    shapes: Records
    time_us: Array
    calls: NDArray[np.int64]

    def frame(self) -> pl.DataFrame:
        return series_frame(self.series, self.shapes, self.operators, time_us=self.time_us, calls=self.calls)

    def digest(self) -> str:
        content = b"".join(array.tobytes() for array in (self.shapes["key"], self.time_us, self.calls))
        return xxhash.xxh3_128_hexdigest(repr(self.series).encode() + content)


@dataclass(frozen=True, slots=True)
class Replay:
    """One fit and its test: the shapes that were known, and those that arrived next."""

    known: tuple[_Timed, ...]
    arrived: _Timed
    device: Device
    seed: int

    @property
    def size(self) -> int:
        """The shapes that it holds."""
        return sum(len(part.shapes) for part in (*self.known, self.arrived))

    def fingerprint(self, salt: str) -> str:
        """Equal for replays that give equal scores, so that a late file costs only its own series' fits."""
        digests = [part.digest() for part in (*self.known, self.arrived)]
        return xxhash.xxh3_128_hexdigest(repr((salt, self.device, self.seed, digests)).encode())


def replay_of(outcome: JudgedPeriod, catalogue: Catalogue, seed: int) -> Replay | None:
    """What scoring a period takes, if an operation's model came before it."""
    period, series, earlier = outcome.period, outcome.period.series, outcome.earlier
    if earlier is None or series.op == RUN_OP or period.profile:
        return None
    # As in a calibration, the collectives of one place share a model.
    fitted_together = [series._replace(op=op) for op in COLLECTIVES] if series.op in COLLECTIVES else [series]
    known = tuple(_known(earlier[its]) for its in fitted_together if its in earlier)
    # They are in the order of a hash, so the first are a fair sample.
    medians = outcome.medians[can_be_fitted(series, outcome.medians["shape"])][:MOST_SCORED]
    if not len(medians) or not any(len(part.shapes) for part in known):
        return None
    arrived = _Timed(series, period.operators, medians["shape"], medians["time_us"], medians["calls"])
    return Replay(known, arrived, catalogue.resolve(series.device), seed)


def _known(state: SeriesState) -> _Timed:
    known = state.current()
    known = known[can_be_fitted(state.series, known["shape"])]
    return _Timed(state.series, state.operators, known["shape"], typical_us(known), fitted_calls(known))


def in_tasks(replays: dict[str, Replay]) -> list[dict[str, Replay]]:
    """Replays in portions for workers."""
    tasks: list[dict[str, Replay]] = []
    for fingerprint, replay in replays.items():
        if not tasks or len(tasks[-1]) >= TASK_REPLAYS or sum(its.size for its in tasks[-1].values()) >= TASK_SHAPES:
            tasks.append({})
        tasks[-1][fingerprint] = replay
    return tasks


def score_replays(replays: dict[str, Replay]) -> list[dict[str, Any]]:
    """The scores of replays that are given by fingerprint."""
    import scipy.linalg  # noqa: F401  (its own BLAS must be loaded to be limited)

    from calib.calibrate.models import CostModel, fit_model

    models: dict[tuple[str, ...], CostModel] = {}
    scores = []
    with threadpool_limits(1):
        for fingerprint, replay in replays.items():
            digests = tuple(part.digest() for part in replay.known)
            if digests not in models:
                training = pl.concat(part.frame() for part in replay.known)
                models[digests] = fit_model(training, replay.device, seed=replay.seed)
            predicted_us = models[digests].predict_us(replay.arrived.frame())
            accuracy = summarise(predicted_us, replay.arrived.time_us, seed=replay.seed)
            scores.append({"replay": fingerprint, "shapes": len(predicted_us), **accuracy.as_row()})
    return scores
