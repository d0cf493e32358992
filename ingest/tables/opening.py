"""A file to a sheet, whether it is delimited text or Parquet."""

import re
from collections.abc import Callable, Sequence
from functools import partial

from calib.ingest.content import HEAD_BYTES, Content
from calib.ingest.reading import ReadOptions
from calib.ingest.tables import parquet
from calib.ingest.tables.delimited import read_delimited
from calib.ingest.tables.header_row import HeaderRow, find_header
from calib.ingest.tables.layouts import count_known
from calib.ingest.tables.sheet import Sheet
from calib.ingest.text import decode_start, decode_text
from calib.warehouse.errors import InputError, UnknownFormatError

SNIFFED_BYTES = 1024

_WORKBOOK = re.compile(rb"PK\x03\x04.*?(xl/|opendocument\.spreadsheet)", re.S)
_NOT_A_TABLE = re.compile(r"""\s*(?:\{|\[\s*[\[{"\]]|<[!?a-zA-Z]|#!|%PDF)""")  # JSON, markup, a script
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x19]")


def recognises(content: Content) -> bool:
    """Whether a file may be a table. Only the options can tell whether it is one of ours, since --map names columns."""
    head = content.head
    return head.startswith(parquet.MAGIC) or bool(_WORKBOOK.match(head)) or _is_plain_text(head)


def _is_plain_text(head: bytes) -> bool:
    start = decode_start(head, SNIFFED_BYTES).lstrip()
    return bool(start) and not _NOT_A_TABLE.match(start) and not _CONTROL_CHARACTER.search(start.partition("\n")[0])


def open_sheet(content: Content, options: ReadOptions, vet: Callable[[Sequence[str]], object]) -> Sheet:
    """A file's cells. `vet` sees the headers first, so that a large file of no use is turned away unread."""
    if content.head.startswith(parquet.MAGIC):
        sheet = parquet.read_parquet(content.whole, vet)
    else:
        header = _header(content, decode_start(content.head, HEAD_BYTES), options)
        vet(header.cells)
        text = decode_text(content.whole)
        if len(content.whole) > HEAD_BYTES:  # the rest may have shown another encoding
            header = _header(content, text[:HEAD_BYTES], options)
        sheet = read_delimited(text, header)
    if sheet.lines.is_empty():
        raise InputError("has a header but no rows. Export it again with its data.")
    return sheet


def _header(content: Content, start: str, options: ReadOptions) -> HeaderRow:
    if _WORKBOOK.match(content.head):
        raise UnknownFormatError("this is a spreadsheet's workbook. Save the sheet as CSV.")
    known = partial(count_known, options=options)
    header = find_header(start, known) if _is_plain_text(content.head) else None
    if header is None:
        raise UnknownFormatError(
            "this is in no format that calib reads: it has no header that names a table's columns."
        )
    return header
