"""Scratch folders beside the warehouse, where workers on other machines can reach them and renames are atomic."""

import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from calib.warehouse.errors import WarehouseError

LOCK_NAME = "lock"
UNCLAIMED_S = 60  # how long a new folder may be without a lock, before its maker is taken for dead


def scratch_prefix(warehouse_path: Path) -> str:
    """How the names of a warehouse's scratch folders start."""
    return f"{warehouse_path.resolve().name}.scratch-"


@contextmanager
def scratch_folder(warehouse_path: Path) -> Iterator[Path]:
    """A new folder, removed afterwards. If this process is killed first, the next one to need a folder removes it."""
    parent, prefix = warehouse_path.resolve().parent, scratch_prefix(warehouse_path)
    folder = parent / f"{prefix}{os.urandom(6).hex()}"
    try:
        try:
            folder.mkdir(parents=True)
            lock = os.open(folder / "claim", os.O_CREAT | os.O_WRONLY, 0o666)
        except OSError as error:
            raise WarehouseError(f"{warehouse_path}: can't write in its folder: {error.strerror}.") from None
        try:
            with suppress(OSError):  # on a file system without locks, folders are only ever removed by their maker
                fcntl.flock(lock, fcntl.LOCK_EX)
            (folder / "claim").rename(folder / LOCK_NAME)
            for other in parent.iterdir():
                if other.name.startswith(prefix) and other != folder and _abandoned(other):
                    shutil.rmtree(other, ignore_errors=True)
            yield folder
        finally:
            os.close(lock)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _abandoned(folder: Path) -> bool:
    try:
        if not (folder / LOCK_NAME).exists():
            return time.time() - folder.stat().st_mtime > UNCLAIMED_S
        with (folder / LOCK_NAME).open("r+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
