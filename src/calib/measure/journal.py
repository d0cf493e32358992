"""The folder of one device and its software, and the record by which an interrupted run goes on."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import msgspec

from calib.warehouse.errors import InputError

Write = Callable[[Path, bytes], None]  # the whole file or none of it
Positive = Annotated[float, msgspec.Meta(gt=0)]

JOURNAL_NAME = "journal.json"


class Entry(msgspec.Struct, omit_defaults=True):
    """What is known of one configuration."""

    unfinished_starts: int = 0
    out_of_memory: bool = False
    step_time_s: float | None = None


class Journal(msgspec.Struct, kw_only=True):
    """The machine as it was first found, which fixes the catalogue, and the configurations that were tried."""

    device: str
    dtype: str
    software: dict[str, str | None]
    memory_bytes: Positive
    flops_per_s: Positive
    configurations: dict[str, Entry] = {}

    def save(self, folder: Path, write: Write) -> None:
        """Replace the folder's journal."""
        write(folder / JOURNAL_NAME, msgspec.json.format(msgspec.json.encode(self)) + b"\n")


def load_journal(folder: Path) -> Journal | None:
    """The folder's journal, if it has one."""
    path = folder / JOURNAL_NAME
    try:
        return msgspec.json.decode(path.read_bytes(), type=Journal)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path}: {error}. Remove this file; the traces beside it will be kept.") from None


def folder_name(device: str, dtype: str, software: dict[str, str | None]) -> str:
    """A name that changes with whatever makes earlier times out of date."""
    versions = [f"{name}-{software[name]}" for name in ("torch", "driver") if software[name]]
    return "_".join(re.sub(r"[^a-z0-9.]+", "-", part.lower()).strip("-") for part in (device, dtype, *versions))
