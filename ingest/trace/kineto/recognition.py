"""Telling a PyTorch Profiler trace from the files that lie beside it."""

import codecs
import json
import re
from collections.abc import Iterator

from calib.ingest.content import Content
from calib.ingest.trace.kineto.schema import CHUNK_BYTES

ADVICE = "Record a trace with torch.profiler.profile, and save it with export_chrome_trace."

_KINETO_KEY = rb'"(?:traceEvents|deviceProperties|computeProperties|distributedInfo|baseTimeNanoseconds)"\s*:'
_TRACE = re.compile(rb'\s*\{\s*"schemaVersion"|\s*\{.*?' + _KINETO_KEY, re.DOTALL)
# A rank that opens a path which another is writing empties it, and what the other wrote so far becomes zeros.
_LOST_START = re.compile(rb'\0{8}.*?"ph"\s*:\s*"X"', re.DOTALL)
_LOOKALIKES = {
    rb'\s*\{\s*"schema"\s*:.{0,2000}?"nodes"\s*:': "a PyTorch execution trace, which has the graph but no kernel times",
    rb'\s*\[\s*\{.{0,2000}?"ph"\s*:': "a bare list of events (a legacy autograd export), not a Kineto trace",
    rb"\s*\[\s*\[(?:\s*-?\d+\s*,){3}\s*-?\d+\s*[,\]]": "a list of numbers, such as a memory timeline, not a trace",
    rb'\s*\{\s*"rocprofiler-sdk-tool"': "rocprofiler's own output, not a PyTorch Profiler trace",
}


def utf8_chunks(content: Content) -> Iterator[bytes]:
    """The content as UTF-8 with no byte-order mark, even if an editor or a shell saved it otherwise."""
    return _as_utf8(content.chunks(CHUNK_BYTES), content.head)


def _as_utf8(chunks: Iterator[bytes], head: bytes) -> Iterator[bytes]:
    if _LOST_START.match(head) or (encoding := json.detect_encoding(head)) == "utf-8":
        return chunks
    return (text.encode() for text in codecs.iterdecode(chunks, encoding, errors="replace"))


def _head(content: Content) -> bytes:
    return b"".join(_as_utf8(iter([content.head]), content.head))


def starts_like_a_trace(content: Content) -> bool:
    """Whether the file opens a JSON object with one of Kineto's keys, or has zeros where that was."""
    head = _head(content)
    return bool(_TRACE.match(head) or _LOST_START.match(head))


def lookalike(content: Content) -> str | None:
    """What the file is, if it is one that people mistake for a trace."""
    head = _head(content)
    return next((what for pattern, what in _LOOKALIKES.items() if re.match(pattern, head, re.DOTALL)), None)
