"""Which reader a file goes to. A new format is one more module in `READERS`."""

import re
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Protocol

from calib.ingest.content import COMPRESSED_SUFFIXES, Content
from calib.ingest.reading import Reading, ReadOptions
from calib.warehouse.errors import InputError, UnknownFormatError


class Reader(Protocol):
    """A module that reads one format."""

    def recognises(self, content: Content) -> bool:
        """Whether the start of the file looks like this format."""

    def read(self, content: Content, options: ReadOptions, scratch: Path) -> Reading:
        """The file's content. Raises `UnknownFormatError` if it isn't this format after all."""


READERS = ("trace.reader", "nccl", "tables")
DATA_SUFFIXES = (".json", ".parquet", *COMPRESSED_SUFFIXES)  # an empty one is a recording that failed, not a stray file

# As Megatron-LM, torchtitan, NeMo, DeepSpeed and Transformers print each step.
_TRAINING_STEP = re.compile(rb"(?:iteration|iter|[Ss]tep)[ :=]+\d+[^\n]{0,400}?(?:loss|lr)\W|\{'loss': ")
_EMPTY = "the file is empty. If a job should have written it, that job failed or is still running."
_ZEROS = (
    "the file starts with nothing but zero bytes, as after a crash or when several ranks write to one path. "
    "Record or copy it again."
)


def readers() -> Iterator[Reader]:
    """The readers in turn. Each is imported only once a file gets that far."""
    return (import_module(f"calib.ingest.{name}") for name in READERS)


def read_content(content: Content, options: ReadOptions, scratch: Path) -> Reading:
    """Read a file with the reader that recognises its content."""
    if not content.head.strip(b"\0 \t\r\n"):
        error_type = InputError if content.path.suffix.lower() in DATA_SUFFIXES else UnknownFormatError
        raise error_type(_ZEROS if b"\0" in content.head else _EMPTY)
    near_misses = []
    for reader in readers():
        if reader.recognises(content):
            try:
                return reader.read(content, options, scratch)
            except UnknownFormatError as error:
                near_misses.append(error)
    if len(_TRAINING_STEP.findall(content.head.replace(b"\0", b""))) > 1:
        from calib.ingest.tables.layouts import series_error

        raise UnknownFormatError(str(series_error("a training log")))
    if near_misses:
        raise near_misses[0]
    raise UnknownFormatError("not a PyTorch Profiler trace, an nccl-tests log, an operation table or a run table.")
