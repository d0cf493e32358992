"""Parses a PyTorch Profiler trace into a timeline and an envelope."""

from contextlib import closing
from functools import partial
from multiprocessing import current_process, parent_process
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

from calib.ingest.content import Content
from calib.ingest.spool import SpillStore
from calib.ingest.trace.kineto.columns import TimelineBuilder
from calib.ingest.trace.kineto.envelope import Envelope, read_envelope
from calib.ingest.trace.kineto.parallel import packed_pieces
from calib.ingest.trace.kineto.recognition import ADVICE, lookalike, starts_like_a_trace, utf8_chunks
from calib.ingest.trace.kineto.stream import EVENTS_KEY, TraceStream
from calib.ingest.trace.timeline import Timeline
from calib.warehouse.errors import InputError, UnknownFormatError

MAX_PROCESSES = 4  # one process reads the file, and can feed no more
LONG_BYTES = 64 << 20  # of a trace that is worth starting other processes for


def parse(content: Content, spill: SpillStore) -> tuple[Timeline, Envelope, list[str]]:
    """A trace's events, what it says about its job, and a warning if its JSON needed repair."""
    if not starts_like_a_trace(content):
        raise UnknownFormatError(f"this is {lookalike(content)}. {ADVICE}")
    processes = _spare_processes()
    with TemporaryDirectory(dir=spill.scratch) as folder:
        shortcut = partial(packed_pieces, folder=Path(folder), processes=processes) if processes > 1 else None
        shortcut_at = 0 if content.file.stat().st_size >= LONG_BYTES else LONG_BYTES  # if it turns out to be long
        stream, builder = TraceStream(utf8_chunks(content), shortcut, shortcut_at), TimelineBuilder(spill)
        with closing(stream.batches()) as batches:
            for batch in batches:
                builder.add(batch)
                del batch  # so that the next one takes its memory, which is still in the cache
    timeline = builder.finish()
    if not stream.has_events:
        raise UnknownFormatError(f"JSON with no {EVENTS_KEY}, so not a PyTorch Profiler trace. {ADVICE}")
    if timeline.labels.is_empty():
        raise InputError("the trace holds no complete events. Check that the profiler was active during the work.")
    if "schemaVersion" not in stream.envelope and not timeline.labels["role"].sum():
        raise UnknownFormatError(f"a Chrome trace with none of PyTorch's operators or kernels. {ADVICE}")
    repairs = ", ".join(f"{fault} ({count:,})" for fault, count in sorted(stream.repairs.items()))
    return timeline, read_envelope(stream.envelope), [f"Repaired invalid JSON: {repairs}."] if repairs else []


def _spare_processes() -> int:
    """The cores that other workers leave to this one. `--jobs 1` starts no worker, and Dask's can have no child."""
    return min(pl.thread_pool_size(), MAX_PROCESSES) if parent_process() and not current_process().daemon else 1
