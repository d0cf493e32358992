"""The files under the paths that the user named."""

import os
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from calib.settings import SETTINGS_NAME


@dataclass(frozen=True, slots=True)
class Found:
    """A file to consider, or a path that can't be one."""

    path: Path
    named: bool  # on the command line, rather than met inside a folder
    stamp: str = ""
    skip: str | None = None  # why it is not data
    fault: str | None = None  # why it can't be read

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
                yield Found(path, named, skip="hidden. Name it to have it read.")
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
