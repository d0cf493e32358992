"""A file's bytes, plain or compressed, read once and hashed on the way."""

import bz2
import lzma
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import xxhash
from isal import igzip, igzip_lib

from calib.warehouse.errors import InputError

HEAD_BYTES = 1 << 20
MAX_STREAMED_BYTES = 64 << 30
MAX_WHOLE_BYTES = 1 << 30
CHUNK_BYTES = 4 << 20


def _open_zstd(file: IO[bytes]) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(file, "zstd")


# By name: how a stream starts, and what opens it. zstd's may start with a frame to be skipped.
_CODECS: dict[str, tuple[bytes, Callable[[IO[bytes]], Any]]] = {
    "gzip": (rb"\x1f\x8b", igzip.open),
    "bzip2": (rb"BZh[1-9](?:1AY&SY|\x17rE8P)", bz2.open),
    "xz": (rb"\xfd7zXZ\0", lzma.open),
    "zstd": (rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", _open_zstd),
}
_MAGIC = re.compile(b"|".join(b"(?P<%s>%s)" % (name.encode(), magic) for name, (magic, _) in _CODECS.items()))
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")


class DamagedStreamError(InputError):
    """A checksum comes last, so unlike a stream that is cut short, a damaged one may be wrong anywhere."""


class Content:
    """The decompressed content of one file. Errors give the cause; whoever opened the file adds its name."""

    def __init__(self, path: Path, unpacked_at: Path | None = None) -> None:
        self.path = path
        self.file = unpacked_at or path  # where the bytes are, which for a member of an archive is in scratch
        self._identity: tuple[str, int] | None = None

    @cached_property
    def head(self) -> bytes:
        """The first megabyte, by which formats are recognised."""
        with self.opened() as file:
            return file.read(HEAD_BYTES)

    @cached_property
    def whole(self) -> bytes:
        """All of the content, for formats that are read in memory."""
        return b"".join(self.chunks(limit_bytes=MAX_WHOLE_BYTES))

    def chunks(self, size: int = CHUNK_BYTES, limit_bytes: int = MAX_STREAMED_BYTES) -> Iterator[bytes]:
        """The content from its start, in pieces of `size` bytes."""
        digest, total = xxhash.xxh3_128(), 0
        with self.opened() as file:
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
    def opened(self) -> Iterator[IO[bytes]]:
        """The content as a stream."""
        with self.file.open("rb") as file:
            magic = _MAGIC.match(file.peek())
            if not (codec := magic and magic.lastgroup):
                yield file
                return
            advice = "Copy or record the file again."
            try:
                with _CODECS[codec][1](file) as decompressed:
                    yield decompressed
            except EOFError:
                raise InputError(f"the {codec} stream is cut short. {advice}") from None
            except (OSError, lzma.LZMAError, igzip_lib.IsalError) as error:  # type: ignore[misc]
                if getattr(error, "errno", None):  # the system's, not the decompressor's
                    raise
                raise DamagedStreamError(f"the {codec} stream is damaged ({error}). {advice}") from None
