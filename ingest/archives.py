"""Tar and zip archives, unpacked under names of calib's own, so that no member can choose where it is written."""

import lzma
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import IO
from uuid import uuid4

from calib.ingest.content import CHUNK_BYTES, MAX_STREAMED_BYTES, Content
from calib.ingest.formats import READERS
from calib.warehouse.errors import InputError

MAX_MEMBERS = 100_000
MAX_DEPTH = 3  # of archives within archives

_ZIP_MAGIC = (b"PK\x03\x04", b"PK\x05\x06")
_TAR_MAGIC_AT, _TAR_MAGIC = 257, (b"ustar\x0000", b"ustar  \x00")
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, ValueError)


@dataclass
class Unpacked:
    """Where each member of an archive is now; None for a link or a device."""

    members: dict[PurePosixPath, Path | None] = field(default_factory=dict)
    size_bytes: int = 0
    entries: int = 0
    fault: str | None = None  # why the rest is missing


def is_archive(content: Content) -> bool:
    """Whether a file is a tar or zip archive. Workbooks and checkpoints are zips too, so a zip is told by name also."""
    if content.head.startswith(_ZIP_MAGIC):
        return ".zip" in content.path.name.lower() or not content.path.suffix
    return content.head.startswith(_TAR_MAGIC, _TAR_MAGIC_AT)


def unpack(path: Path, folder: Path) -> Unpacked:
    """Write an archive's members into a folder, as far as they are whole."""
    unpacked = Unpacked()
    try:
        _unpack(Content(path), PurePosixPath(), folder, unpacked, MAX_DEPTH)
    except InputError as error:
        unpacked.fault = str(error)
    except _DAMAGE as error:
        unpacked.fault = f"the archive is damaged or cut short ({error}). Copy or pack it again."
    except RuntimeError as error:  # zipfile's, for a password or an unknown method
        unpacked.fault = f"can't be unpacked: {error}. Unpack it yourself."
    except OSError as error:
        unpacked.fault = f"can't be unpacked beside the warehouse: {error.strerror or error}."
    return unpacked


def _unpack(content: Content, prefix: PurePosixPath, folder: Path, unpacked: Unpacked, depth: int) -> None:
    if not depth:
        raise InputError(f"holds archives within archives, deeper than the limit of {MAX_DEPTH}. Unpack it yourself.")
    for name, source in (_zip_members if content.head.startswith(_ZIP_MAGIC) else _tar_members)(content):
        unpacked.entries += 1
        if unpacked.entries > MAX_MEMBERS:
            raise InputError(f"holds more than the limit of {MAX_MEMBERS:,} files. Split it.")
        inner = prefix / _relative(name)
        if source is None or isinstance(source, str):
            unpacked.members[inner] = unpacked.members.get(prefix / _relative(source)) if source else None
            continue
        member = _written(source, Path(inner), folder, unpacked)
        if _starts_like(member, is_archive):
            _unpack(member, inner, folder, unpacked, depth - 1)
        else:
            unpacked.members[inner] = member.file


def _relative(name: str) -> PurePosixPath:
    parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".", "..")]
    return PurePosixPath(*parts or "_")


def _starts_like(member: Content, *tests: Callable[[Content], bool]) -> bool | None:
    """Whether any test holds; None if its compression is damaged, for which it is refused when it is read."""
    try:
        return any(test(member) for test in tests)
    except InputError:
        return None


def _written(source: IO[bytes], name: Path, folder: Path, unpacked: Unpacked) -> Content:
    """A member on disk. Of a long one in no known format, such as a checkpoint, the start is enough to turn it away."""
    file, tests = folder / uuid4().hex, (is_archive, *(reader.recognises for reader in READERS))
    try:
        with source, file.open("wb") as target:
            while chunk := source.read(CHUNK_BYTES):
                target.write(chunk)
                target.flush()
                unpacked.size_bytes += len(chunk)
                if unpacked.size_bytes > MAX_STREAMED_BYTES:
                    raise InputError(f"holds more than the limit of {MAX_STREAMED_BYTES / 2**30:g} GiB. Split it.")
                if target.tell() == CHUNK_BYTES and _starts_like(Content(name, file), *tests) is False:
                    break
    except BaseException:
        file.unlink(missing_ok=True)  # it may have filled the disk that the warehouse is on
        raise
    return Content(name, file)


def _tar_members(content: Content) -> Iterator[tuple[str, IO[bytes] | str | None]]:
    """Each name with its bytes, or for a hard link the name that has them."""
    with content.opened() as stream, tarfile.open(fileobj=stream, mode="r|", ignore_zeros=True) as archive:
        end = 0
        for member in archive:
            end = archive.offset
            if member.isfile():
                yield member.name, archive.extractfile(member)
            elif not member.isdir():
                yield member.name, member.linkname if member.islnk() else None
        if archive.offset == end:  # tarfile stops in silence where a header is missing
            raise tarfile.ReadError("no end mark")


def _zip_members(content: Content) -> Iterator[tuple[str, IO[bytes] | str | None]]:
    with zipfile.ZipFile(content.file) as archive:
        for member in archive.infolist():
            if not member.is_dir():
                yield member.filename, None if stat.S_ISLNK(member.external_attr >> 16) else archive.open(member)
