"""What a worker does with one file."""

import traceback
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from calib.ingest.content import Content, digest_of
from calib.ingest.formats import read_content
from calib.ingest.reading import ReadOptions
from calib.ingest.source import Source, SourceContext, settle
from calib.warehouse.errors import InputError, UnknownFormatError
from calib.warehouse.store.sources import StoredSource


@dataclass(frozen=True, kw_only=True)
class ReadTask:
    """A file to read."""

    path: Path
    options: ReadOptions
    context: SourceContext
    scratch: Path
    earlier: tuple[StoredSource, ...]  # what this file may have been before


@dataclass(frozen=True, kw_only=True)
class ReadResult:
    """A source, or the reason why there is none. With neither, the content is one of `ReadTask.earlier`."""

    digest: str | None = None
    source: Source | None = None
    continued: StoredSource | None = None  # the shorter self of a file that has grown
    failure: Literal["skipped", "refused"] | None = None
    message: str | None = None
    worth_retrying: bool = False  # the failure may not lie in the file
    fault: str | None = None  # the traceback of a fault in calib


def read_file(request: ReadTask) -> ReadResult:
    """Read one file. Whatever goes wrong, the other files still land."""
    content = Content(request.path)
    try:
        return _read(content, request)
    except UnknownFormatError as error:
        return ReadResult(failure="skipped", message=str(error))
    except InputError as error:
        return ReadResult(digest=_digest_if_readable(content), failure="refused", message=str(error))
    except OSError as error:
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
    context = request.context
    if any(content.identity()[0] == earlier.digest for earlier in request.earlier):
        return ReadResult(digest=content.identity()[0])
    reading = read_content(content, request.options, request.scratch)
    continued = next((old for old in request.earlier if old.kind == reading.kind and _continues(content, old)), None)
    if continued:
        inherited = {"cluster": continued.cluster, "framework": continued.framework}
        context = replace(context, inherited=inherited)
    source = settle(reading, content, context)
    return ReadResult(digest=source.row["digest"], source=source, continued=continued)


def _continues(content: Content, earlier: StoredSource) -> bool:
    if earlier.kind == "pytorch_trace":  # which is written once, and may not fit in memory
        return False
    return digest_of(memoryview(content.whole)[: earlier.content_bytes]) == earlier.digest


def _digest_if_readable(content: Content) -> str | None:
    """A refused file may be the copy of one that landed with the right options."""
    with suppress(InputError, OSError):
        return content.identity()[0]
    return None
