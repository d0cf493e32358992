"""Builds a timeline's integer columns from Kineto's events."""

import re
from itertools import islice
from typing import Any

import polars as pl

from calib.ingest.spool import SpillStore, Spool
from calib.ingest.trace.kineto.packing import NO_SIGNATURE, TOO_LARGE, Packed, Packer, numbering
from calib.ingest.trace.kineto.schema import Event
from calib.ingest.trace.timeline import LABEL_COLUMNS, NS_PER_US, Role, Timeline

BATCH_EVENTS = 1 << 17
MAX_START_NS = 2**62  # the year 2116; it leaves room to add the base time in 64 bits
MAX_DURATION_NS = 2**53

OLD_CATEGORIES = {"operator": "cpu_op", "runtime": "cuda_runtime", "memcpy": "gpu_memcpy", "memset": "gpu_memset"}
ROLES = {
    "cpu_op": Role.OPERATOR,
    "user_annotation": Role.ANNOTATION,
    **dict.fromkeys(("cuda_runtime", "cuda_driver", "xpu_runtime", "xpu_driver", "privateuse1_runtime"), Role.LAUNCH),
    "kernel": Role.KERNEL,
    **dict.fromkeys(("gpu_memcpy", "gpu_memset"), Role.COPY),
}
STEP_MARKER = re.compile(r"ProfilerStep#([0-9]{1,18})")
# Older traces file annotations under operators. These are the ones that can be told by their names.
_ANNOTATION_NAMES = ("ProfilerStep#", "nccl:", "xccl:", "gloo:", "Optimizer.", "enumerate(DataLoader)", "## ")

_WAIT_COLUMNS = dict.fromkeys(("correlation", "waited_stream", "record_correlation"), pl.Int64)


class TimelineBuilder:
    """Collects batches of events, in bounded memory."""

    def __init__(self, spill: SpillStore) -> None:
        self._label_ids, self._thread_ids, self._signature_ids = numbering(), numbering(), numbering()
        self._signature_ids[NO_SIGNATURE]  # takes number 0
        self._labels = pl.DataFrame(schema=LABEL_COLUMNS)
        self._packer = Packer()
        self._events, self._waits = Spool(spill), Spool(spill)
        self._spans: dict[Role, Spool] = {role: Spool(spill) for role in Role if role is not Role.OTHER}
        self._timeless = 0

    def add(self, batch: list[Event] | Packed) -> None:
        """Take the next events."""
        if isinstance(batch, Packed):
            if len(self._packer):
                self._flush()
            self._append(batch)
            return
        self._packer.add(batch)
        if len(self._packer) >= BATCH_EVENTS:
            self._flush()

    def finish(self) -> Timeline:
        """Everything that was added."""
        self._flush()
        return Timeline(self._labels, self._spans, list(self._signature_ids), self._events, self._waits, self._timeless)

    def _flush(self) -> None:
        self._append(self._packer.packed())
        self._packer = Packer()

    def _append(self, packed: Packed) -> None:
        label = _renumbered(packed, "label", [self._label_ids[label] for label in packed.labels])
        self._describe_new_labels()
        start = _start_ns(packed.columns["ts"]).head(len(label))
        duration = _duration_ns(_column(packed, "dur", pl.Float64()))
        timeless = start.is_null() | duration.is_null()
        self._timeless += int(timeless.sum())
        correlation = _whole_numbers(packed, "correlation")
        spans = pl.DataFrame(
            {
                "label": label,
                "thread": self._labels["thread"].gather(label),
                "start": start.set(timeless, 0),
                "end": (start + duration).fill_null(0),
                "correlation": correlation,
                "node": _whole_numbers(packed, "node"),
                "signature": _renumbered(
                    packed, "signature", [self._signature_ids[text] for text in packed.signatures]
                ),
            }
        ).with_row_index("event", self._events.rows)
        self._events.append(
            pl.DataFrame({"label_id": label, "start_ns": start, "duration_ns": duration, "correlation": correlation})
        )
        self._waits.append(pl.DataFrame(packed.waits, _WAIT_COLUMNS, orient="row", strict=False))
        roles = self._labels["role"].gather(label)
        for role, batches in self._spans.items():
            columns = spans.drop("node" if role in (Role.LAUNCH, Role.KERNEL, Role.COPY) else "correlation")
            batches.append(columns.filter(roles == role.value))

    def _describe_new_labels(self) -> None:
        rows = [self._describe(*label) for label in islice(self._label_ids, len(self._labels), None)]
        self._labels = pl.concat([self._labels, pl.DataFrame(rows, LABEL_COLUMNS, orient="row")], rechunk=True)

    def _describe(self, spelling: str, name: str, pid: int | str, tid: int | str) -> tuple[Any, ...]:
        category = OLD_CATEGORIES.get(spelling.lower(), spelling.lower())
        role = ROLES.get(category, Role.OTHER)
        if role is Role.OPERATOR and name.startswith(_ANNOTATION_NAMES):
            role = Role.ANNOTATION
        marker = STEP_MARKER.fullmatch(name) if role is Role.ANNOTATION else None
        thread = self._thread_ids[str(pid), str(tid)]
        step = int(marker[1]) if marker else None
        return category, name, str(pid), str(tid), thread, int(Role.STEP if marker else role), step


def _column(packed: Packed, name: str, dtype: pl.DataType) -> pl.Series:
    if not packed.events:
        return pl.Series(name, dtype=dtype)
    values = pl.Series(name, [bytes(packed.columns[name])]).bin.reinterpret(dtype=pl.Array(dtype, packed.events))
    return values.reshape((-1,))


def _renumbered(packed: Packed, name: str, numbers: list[int]) -> pl.Series:
    return pl.Series(name, numbers, pl.UInt32).gather(_column(packed, name, pl.UInt32()))


def _whole_numbers(packed: Packed, name: str) -> pl.Series:
    values = _column(packed, name, pl.Int64())
    return values.replace(TOO_LARGE, None) if values.min() == TOO_LARGE else values


def _start_ns(joined: bytearray) -> pl.Series:
    """Microseconds, as their digits, to exact nanoseconds. Null for what isn't a time."""
    text = pl.Series([joined.replace(b'"', b"").decode("latin-1")]).str.split("\0").explode(empty_as_null=True)
    scaled = text.cast(pl.Decimal(38, 3), strict=False).to_physical()
    return _within(scaled.cast(pl.Int64, strict=False), -MAX_START_NS, MAX_START_NS)


def _duration_ns(microseconds: pl.Series) -> pl.Series:
    return _within((microseconds * NS_PER_US).round().cast(pl.Int64, strict=False), 0, MAX_DURATION_NS)


def _within(values: pl.Series, low: int, high: int) -> pl.Series:
    outside = (values < low) | (values > high)
    return values.set(outside.fill_null(True), None) if outside.any() else values
