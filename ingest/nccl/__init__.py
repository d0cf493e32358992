"""nccl-tests and rccl-tests: their logs, the JSON report of the first, and the CSV and JSON of the second."""

from pathlib import Path

from calib.ingest.content import Content
from calib.ingest.nccl import log, rccl, report
from calib.ingest.nccl.measurements import to_reading
from calib.ingest.reading import Reading, ReadOptions
from calib.ingest.text import decode_text
from calib.warehouse.errors import UnknownFormatError

_FORMATS = (report, rccl, log)
_DEBUG_MARK = b"NCCL INFO"


def _narrowed(data: bytes) -> bytes:
    """ASCII text as plain bytes, even if it was saved as UTF-16 or UTF-32."""
    return data.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xfe\xff")


def recognises(content: Content) -> bool:
    """Whether the file's start is that of a benchmark's output, or debug text that a table may follow."""
    head = _narrowed(content.head)
    return _DEBUG_MARK in head or any(layout.recognises(head) for layout in _FORMATS)


def read(content: Content, options: ReadOptions, scratch: Path) -> Reading:
    """One measurement for each timed half of a row, in the file's order."""
    head = _narrowed(content.head)
    layout = next((layout for layout in _FORMATS if layout.recognises(head)), None)
    # Any training job may print debug text, so its log is searched piece by piece before it is held in memory.
    if layout is None and not any(log.recognises(_narrowed(chunk)) for chunk in content.chunks()):
        raise UnknownFormatError(
            "holds NCCL debug text but no nccl-tests table. If a log of one was rotated, ingest its earlier part."
        )
    return to_reading((layout or log).parse(decode_text(content.whole)), content.path, options)
