"""The files under the paths that the user named."""

import os
import stat
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from calib.ingest.archives import unpack
from calib.settings import SETTINGS_NAME

LOT_BYTES = 1 << 30  # archives are unpacked until they take this much, and then read
HIDDEN = "hidden. Name it to have it read."


@dataclass(frozen=True, slots=True)
class Found:
    """A file to consider, or a path that can't be one."""

    path: Path
    named: bool  # on the command line, rather than met inside a folder
    stamp: str = ""
    skip: str | None = None  # why it is not data
    fault: str | None = None  # why it can't be read
    unpacked_at: Path | None = None  # for a member of an archive

    @property
    def text(self) -> str:
        """The path as it is stored. A name that isn't UTF-8 has its bytes spelt out."""
        return os.fsencode(self.path).decode(errors="backslashreplace")


def discover(roots: Iterable[Path], warehouse: Path, outputs: Iterable[Path] = ()) -> list[Found]:
    """Every file under the roots, once and in order, but for calib's own: the warehouse, the settings and `outputs`."""
    walk = _Walk(warehouse.resolve(), {path.resolve() for path in outputs})
    found: dict[Path, Found] = {}
    for root in roots:
        for file in walk.visit(Path(os.path.abspath(root)), named=True):  # noqa: PTH100 (links stay as the user wrote them)
            if file.named or file.path not in found:
                found[file.path] = file
    return list(found.values())


def members_of(archives: Iterable[Found], scratch: Path) -> Iterator[list[tuple[Found, list[Found], str | None]]]:
    """Each archive with its members, and why some are missing. They come in lots, and last until the next lot."""
    waiting = deque(archives)
    while waiting:
        lot, lot_bytes = [], 0
        with TemporaryDirectory(dir=scratch) as folder:
            while waiting and lot_bytes < LOT_BYTES:
                archive = waiting.popleft()
                unpacked = unpack(archive.path, Path(folder))
                members = [_member(archive, *each) for each in sorted(unpacked.members.items())]
                lot.append((archive, [each for each in members if each.path.name != SETTINGS_NAME], unpacked.fault))
                lot_bytes += unpacked.size_bytes
            yield lot


def _member(archive: Found, name: PurePosixPath, file: Path | None) -> Found:
    skip = HIDDEN if any(part.startswith(".") for part in name.parts) else None if file else "not a regular file."
    return Found(archive.path / name, False, archive.stamp, skip, unpacked_at=file)


def file_holding(path: str) -> Path | None:
    """The file at a stored path, or the archive that the path leads into."""
    return next((each for each in (Path(path), *Path(path).parents) if os.path.isfile(each)), None)  # noqa: PTH113


class _Walk:
    def __init__(self, warehouse: Path, outputs: set[Path]) -> None:
        self._warehouse = warehouse
        self._outputs = outputs
        self._own_names = (warehouse.name, *(path.name for path in outputs))
        self._visited: set[tuple[int, int]] = set()

    def visit(self, path: Path, *, named: bool) -> Iterator[Found]:
        if not named and self._is_own(path):
            return
        try:
            status = path.stat()
            if not named and path.name.startswith("."):
                yield Found(path, named, skip=HIDDEN)
            elif stat.S_ISDIR(status.st_mode):
                yield from self._visit_folder(path, status)
            elif stat.S_ISREG(status.st_mode):
                yield Found(path, named, stamp=f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}")
            else:
                yield Found(path, named, skip="not a regular file. Save its content to one.")
        except OSError as error:
            if not named and os.path.islink(path) and not os.path.exists(path):  # noqa: PTH110, PTH114 (never raise)
                yield Found(path, named, skip="a link that leads nowhere.")
            else:
                yield Found(path, named, fault=f"can't be read: {error.strerror}.")

    def _visit_folder(self, path: Path, status: os.stat_result) -> Iterator[Found]:
        identity = status.st_dev, status.st_ino
        if identity not in self._visited:  # links may lead in a circle
            self._visited.add(identity)
            # A link such as `latest` must not take the place of the dated folder that it points to.
            for child in sorted(path.iterdir(), key=lambda child: (os.path.islink(child), child.name)):  # noqa: PTH114
                yield from self.visit(child, named=False)

    def _is_own(self, path: Path) -> bool:
        if path.name == SETTINGS_NAME:
            return True
        if not path.name.startswith(self._own_names):
            return False
        place = path.parent.resolve() / path.name
        companions = tuple(f"{self._warehouse}{ending}" for ending in (".wal", ".tmp", ".scratch-", ".format"))
        return place == self._warehouse or place in self._outputs or str(place).startswith(companions)
