"""Which fitted series answers a request."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from calib.calibrate.models.collectives import ASSUMED_NIC_GB_PER_S
from calib.calibrate.models.physics import Flags, Indices
from calib.calibrate.models.shape_arrays import Shapes
from calib.calibrate.prediction.series import INEXACT_TIMINGS, FittedSeries
from calib.warehouse.dtypes import describe_dtype
from calib.warehouse.operations import FAMILIES
from calib.warehouse.traits import TRACED_TIMINGS

BITS_PER_BYTE = 8
POOLED_HANDICAP_OCTAVES = 1
SAME_SPEED_DTYPES = {"bf16", "fp16"}
SIZED_BY_BYTES = ("collective", "memory")
STREAMING_OPS = ("elementwise", "norm", "softmax", "reduction", "copy", "optimizer")  # they read all that they count


@dataclass(frozen=True, slots=True)
class SeriesQuery:
    """What is asked for. A label that is None matches any."""

    op: str
    dtype: str | None
    device: str
    cluster: str | None = None
    framework: str | None = None
    timing: str | None = None

    @property
    def is_from_a_job(self) -> bool:
        """Whether it asks for a call as a real job would run it, and not for a benchmark's."""
        return self.timing in TRACED_TIMINGS

    def accepts_labels(self, series: FittedSeries) -> bool:
        """Whether a series is of the wanted cluster and framework."""
        return self.cluster in (None, series.cluster) and self.framework in (None, series.framework)


def distance(request: SeriesQuery, series: FittedSeries) -> int | None:
    """How far a series is from the operation and dtype asked for: 0 is the same, and None is no use."""
    family = FAMILIES[request.op]
    same_dtype = request.dtype == series.dtype
    stands_in = request.dtype is None or family in SIZED_BY_BYTES or {request.dtype, series.dtype} == SAME_SPEED_DTYPES
    if not (same_dtype or stands_in):
        return None
    if series.op == request.op:
        return 0 if same_dtype else 1
    return 2 if family == series.model.family == "collective" else None


def closest(request: SeriesQuery, pool: Sequence[FittedSeries]) -> list[FittedSeries]:
    """The series that are nearest to a request, the best supported first."""
    distances = [(apart, series) for series in pool if (apart := distance(request, series)) is not None]
    least = min((apart for apart, _ in distances), default=None)
    size = describe_dtype(request.dtype).element_bytes
    nearest = [series for apart, series in distances if apart == least]
    return sorted(nearest, key=lambda series: (-series.shapes, abs(describe_dtype(series.dtype).element_bytes - size)))


def stand_ins(request: SeriesQuery, pool: Sequence[FittedSeries]) -> list[FittedSeries]:
    """The series of the same operation in the dtypes that can stand in, the best supported first."""
    return sorted((series for series in pool if distance(request, series) == 1), key=lambda series: -series.shapes)


def other_streams(request: SeriesQuery, pool: Sequence[FittedSeries]) -> list[FittedSeries]:
    """For memory-bound work, the series of other operations that show how fast the device moves bytes."""
    streams = (series for series in pool if series.op in STREAMING_OPS and FAMILIES[request.op] == "memory")
    return sorted(streams, key=lambda series: -series.shapes)


def assign_series(shapes: Shapes, candidates: Sequence[FittedSeries]) -> Iterator[tuple[FittedSeries, Indices]]:
    """Give each shape to the first series whose range holds it, else to the first that spanned nodes as it does."""
    if len(candidates) == 1:
        yield candidates[0], np.arange(len(shapes))
        return
    across, merits = shapes.cross_nodes, []
    for series in candidates:
        merits.append(np.where(across, series.max_nodes > 1, series.min_nodes == 1) * (1 + series.model.covers(shapes)))
        if (np.max(merits, axis=0) == 2).all():  # no later one can do better
            break
    chosen = np.argmax(merits, axis=0)
    for index in np.unique(chosen):
        yield candidates[index], np.flatnonzero(chosen == index)


def nearer_to_jobs(shapes: Shapes, from_jobs: FittedSeries, benchmark: FittedSeries) -> Flags:
    """Whether real jobs' calls say more of each shape than a benchmark: they do, unless it lies far from them."""
    handicap = POOLED_HANDICAP_OCTAVES * from_jobs.is_pooled
    near = from_jobs.model.octaves_outside(shapes) <= benchmark.model.octaves_outside(shapes) + handicap
    return near & ~from_jobs.model.on_unmeasured_link(shapes)


def describe_choice(request: SeriesQuery, series: FittedSeries) -> str:
    """The series that answered, and each way in which it isn't what was asked for."""
    notes = [series.label]
    if series.op != request.op:
        lender = "other collectives" if series.model.family == "collective" else f"{series.op}, by bytes"
        notes.append(f"{request.op} was not measured, so borrowed from the device's {lender}")
    if request.dtype is None and series.dtype is not None:
        notes.append("no dtype was given")
    elif request.dtype != series.dtype:
        how = " by bytes" if FAMILIES[request.op] in SIZED_BY_BYTES else ""
        notes.append(f"{request.dtype} is borrowed{how} from {series.dtype or 'an unnamed dtype'}")
    if series.is_pooled and not series.shapes:
        notes.append("from the model of all traced calls")
    if not series.is_true_cost:
        notes.append(INEXACT_TIMINGS[series.timing])
    return "; ".join(notes)


def describe_guessed_link(series: FittedSeries) -> str:
    """What stands in for the link that a series never used."""
    if series.max_nodes > 1:
        return "nothing was measured inside one node, so the link's speed is assumed"
    gbit_per_s = BITS_PER_BYTE * ASSUMED_NIC_GB_PER_S
    return f"nothing was measured across nodes, so a network of {gbit_per_s:g} Gbit/s for each GPU is assumed"
