"""Parses a PyTorch Profiler trace into a timeline and an envelope."""

from calib.ingest.content import Content
from calib.ingest.spool import SpillStore
from calib.ingest.trace.kineto.columns import TimelineBuilder
from calib.ingest.trace.kineto.envelope import Envelope, read_envelope
from calib.ingest.trace.kineto.recognition import ADVICE, lookalike, starts_like_a_trace, utf8_chunks
from calib.ingest.trace.kineto.stream import EVENTS_KEY, TraceStream
from calib.ingest.trace.timeline import Timeline
from calib.warehouse.errors import InputError, UnknownFormatError


def parse(content: Content, spill: SpillStore) -> tuple[Timeline, Envelope, list[str]]:
    """A trace's events, what it says about its job, and a warning if its JSON needed repair."""
    if not starts_like_a_trace(content):
        raise UnknownFormatError(f"this is {lookalike(content)}. {ADVICE}")
    stream, builder = TraceStream(utf8_chunks(content)), TimelineBuilder(spill)
    for batch in stream.batches():
        builder.add(batch)
    timeline = builder.finish()
    if not stream.has_events:
        raise UnknownFormatError(f"JSON with no {EVENTS_KEY}, so not a PyTorch Profiler trace. {ADVICE}")
    if timeline.labels.is_empty():
        raise InputError("the trace holds no complete events. Check that the profiler was active during the work.")
    if "schemaVersion" not in stream.envelope and not timeline.labels["role"].sum():
        raise UnknownFormatError(f"a Chrome trace with none of PyTorch's operators or kernels. {ADVICE}")
    repairs = ", ".join(f"{fault} ({count:,})" for fault, count in sorted(stream.repairs.items()))
    return timeline, read_envelope(stream.envelope), [f"Repaired invalid JSON: {repairs}."] if repairs else []
