"""Tar and zip archives, unpacked under names of calib's own, so that no member can choose where it is written."""

import lzma
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import IO, Self
from uuid import uuid4

from calib.ingest.content import CHUNK_BYTES, MAX_STREAMED_BYTES, Content, DamagedStreamError
from calib.ingest.formats import readers
from calib.warehouse.errors import InputError

MAX_MEMBERS = 100_000
MAX_DEPTH = 3  # of archives within archives

_ZIP_MAGIC = (b"PK\x03\x04", b"PK\x05\x06")
_TAR_MAGIC_AT, _TAR_MAGIC = 257, (b"ustar\x0000", b"ustar  \x00")
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, ValueError)

_Members = Iterator[tuple[str, IO[bytes] | str | None]]  # each name with its bytes, or with a hard link's target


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
    _unpack(Content(path), PurePosixPath(), folder, unpacked, MAX_DEPTH)
    return unpacked


def _unpack(content: Content, prefix: PurePosixPath, folder: Path, unpacked: Unpacked, depth: int) -> None:
    """A fault ends only the archive that has it, not one around that."""
    try:
        with content.opened() as stream:
            members = _zip_members(content.file) if content.head.startswith(_ZIP_MAGIC) else _tar_members(stream)
            _write_members(members, prefix, folder, unpacked, depth)
        return
    except DamagedStreamError as error:
        unpacked.members = {name: file for name, file in unpacked.members.items() if not name.is_relative_to(prefix)}
        fault = str(error)
    except InputError as error:
        fault = str(error)
    except RuntimeError as error:  # zipfile's, for a password or an unknown method
        fault = f"can't be unpacked: {error}. Unpack it yourself."
    except (OSError, *_DAMAGE) as error:
        fault = f"the archive is damaged or cut short ({error}). Copy or pack it again."
        if isinstance(error, OSError) and error.errno:  # the system's, not a decompressor's
            fault = f"can't be unpacked beside the warehouse: {error.strerror}."
    fault = f"{prefix}: {fault}" if prefix.parts else fault
    unpacked.fault = fault.encode(errors="backslashreplace").decode()  # a member's name needn't be UTF-8


def _write_members(members: _Members, prefix: PurePosixPath, folder: Path, unpacked: Unpacked, depth: int) -> None:
    if not depth:
        raise InputError(f"is an archive within archives, deeper than the limit of {MAX_DEPTH}. Unpack it yourself.")
    for name, source in members:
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
    file, tests = folder / uuid4().hex, (is_archive, *(reader.recognises for reader in readers()))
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


class _CheckedHeader(tarfile.TarInfo):
    """With `ignore_zeros`, which reads joined archives, tarfile would also pass over a damaged header and its file."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.InvalidHeaderError as error:  # type: ignore[attr-defined]
            raise tarfile.ReadError(str(error)) from None


def _tar_members(stream: IO[bytes]) -> _Members:
    try:
        with tarfile.open(fileobj=stream, mode="r|", ignore_zeros=True, tarinfo=_CheckedHeader) as archive:
            end = 0
            for member in archive:
                end = archive.offset
                if member.isfile():
                    yield member.name, archive.extractfile(member)
                elif not member.isdir():
                    yield member.name, member.linkname if member.islnk() else None
            if archive.offset == end:  # tarfile stops in silence where a header is missing
                raise tarfile.ReadError("no end mark")
    except tarfile.ReadError:
        for _ in range(MAX_STREAMED_BYTES // CHUNK_BYTES):  # on to the checksum, which may condemn the earlier members
            if not stream.read(CHUNK_BYTES):
                break
        raise


def _zip_members(file: Path) -> _Members:
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            if not member.is_dir():
                yield member.filename, None if stat.S_ISLNK(member.external_attr >> 16) else archive.open(member)
