"""What a worker does with one file."""

import errno
import shutil
import traceback
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from calib.ingest.archives import is_archive
from calib.ingest.content import Content
from calib.ingest.formats import read_content
from calib.ingest.reading import ReadOptions
from calib.ingest.source import Source, SourceContext, settle
from calib.warehouse.errors import InputError, UnknownFormatError
from calib.warehouse.store.sources import StoredSource


@dataclass(frozen=True, kw_only=True)
class ReadTask:
    """A file to read."""

    path: Path
    unpacked_at: Path | None
    options: ReadOptions
    context: SourceContext
    scratch: Path
    known_digests: tuple[str, ...] = ()  # stored content that this file may be, which isn't worth reading
    stored: StoredSource | None = None  # the source to read again; any other content isn't worth reading


@dataclass(frozen=True, kw_only=True)
class ReadResult:
    """A source, or the reason why there is none. With only a digest, the content wasn't worth reading."""

    digest: str | None = None
    source: Source | None = None
    is_archive: bool = False
    failure: Literal["skipped", "refused"] | None = None
    message: str | None = None
    worth_retrying: bool = False  # the failure may not lie in the file
    fault: str | None = None  # the traceback of a fault in calib

    def remove_spills(self) -> None:
        """Delete the tables that waited in scratch."""
        for rows in self.source.tables.values() if self.source else ():
            if isinstance(rows, Path):
                shutil.rmtree(rows)


ReadFiles = Callable[[Sequence[ReadTask]], Generator[ReadResult]]


def read_file(request: ReadTask) -> ReadResult:
    """Read one file. Whatever goes wrong, the other files still land."""
    content = Content(request.path, request.unpacked_at)
    try:
        return _read(content, request)
    except UnknownFormatError as error:
        return ReadResult(failure="skipped", message=str(error))
    except InputError as error:
        return ReadResult(digest=_digest_if_readable(content), failure="refused", message=str(error))
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return _passing_failure(f"no room for its rows beside the warehouse (a full disk?): {error.strerror}.")
        return _passing_failure(f"can't be read: {error.strerror or error}.")
    except MemoryError:
        return _passing_failure("reading it ran out of memory. Try again with --jobs 1.")
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic in Polars is no Exception
        message = f"a fault in calib, not in the file ({type(error).__name__}: {error})."
        return replace(_passing_failure(message), fault=traceback.format_exc())


def killed_its_worker(request: ReadTask) -> ReadResult:
    """The answer for a file whose worker died each time that it was read."""
    return _passing_failure("reading it killed the worker process, twice. Is there enough memory?")


def _passing_failure(message: str) -> ReadResult:
    return ReadResult(failure="refused", message=message, worth_retrying=True)


def _read(content: Content, request: ReadTask) -> ReadResult:
    if not request.unpacked_at and not request.stored and is_archive(content):
        return ReadResult(is_archive=True)
    if request.known_digests or request.stored:
        digest, _ = content.identity()
        if digest in request.known_digests or (request.stored and digest != request.stored.digest):
            return ReadResult(digest=digest)
    reading = read_content(content, request.options, request.scratch)
    if request.stored:
        reading = replace(reading, version=request.stored.version)
    source = settle(reading, content, request.context)
    return ReadResult(digest=source.row["digest"], source=source)


def _digest_if_readable(content: Content) -> str | None:
    """A refused file may be the copy of one that landed with the right options."""
    with suppress(InputError, OSError):
        return content.identity()[0]
    return None
