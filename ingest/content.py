"""A file's bytes, plain or gzip, read once and hashed on the way."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO

import xxhash
from isal import igzip, igzip_lib

from calib.warehouse.errors import InputError

GZIP_MAGIC = b"\x1f\x8b"
HEAD_BYTES = 1 << 20
MAX_STREAMED_BYTES = 64 << 30
MAX_WHOLE_BYTES = 1 << 30
CHUNK_BYTES = 4 << 20


def digest_of(data: bytes | memoryview) -> str:
    """The identity of some content."""
    return xxhash.xxh3_128_hexdigest(data)


class Content:
    """The decompressed content of one file. Errors give the cause; whoever opened the file adds its name."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._identity: tuple[str, int] | None = None

    @cached_property
    def head(self) -> bytes:
        """The first megabyte, by which formats are recognised."""
        with self._opened() as file:
            return file.read(HEAD_BYTES)

    @cached_property
    def whole(self) -> bytes:
        """All of the content, for formats that are read in memory."""
        return b"".join(self.chunks(limit_bytes=MAX_WHOLE_BYTES))

    def chunks(self, size: int = CHUNK_BYTES, limit_bytes: int = MAX_STREAMED_BYTES) -> Iterator[bytes]:
        """The content from its start, in pieces of `size` bytes."""
        digest, total = xxhash.xxh3_128(), 0
        with self._opened() as file:
            while chunk := file.read(size):
                total += len(chunk)
                if total > limit_bytes:
                    raise InputError(f"holds more than the limit of {limit_bytes / 2**30:g} GiB. Split it.")
                digest.update(chunk)
                yield chunk
        self._identity = digest.hexdigest(), total

    def identity(self) -> tuple[str, int]:
        """The content's digest and length. Free once `chunks` has run to its end."""
        if self._identity is None:
            for _ in self.chunks():
                pass
        assert self._identity is not None
        return self._identity

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        with self.path.open("rb") as file:
            if file.peek(2)[:2] != GZIP_MAGIC:
                yield file
                return
            try:
                with igzip.open(file) as unzipped:  # type: ignore[no-untyped-call]
                    yield unzipped
            except EOFError:
                raise InputError("the gzip stream is cut short. Copy or record the file again.") from None
            except (igzip.BadGzipFile, igzip_lib.IsalError) as error:  # type: ignore[misc]
                raise InputError(f"the gzip stream is damaged ({error}). Copy or record the file again.") from None
