"""The folder of one device and its software, and the record by which an interrupted run goes on."""

import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path

from calib.files import replace_atomically
from calib.warehouse.errors import InputError

JOURNAL_NAME = "journal.json"


@dataclass
class Entry:
    """What is known of one configuration."""

    unfinished_starts: int = 0
    out_of_memory: bool = False
    step_time_s: float | None = None


@dataclass(kw_only=True)
class Journal:
    """The machine as it was first found, which fixes the catalogue, and what was tried on it."""

    device: str
    dtype: str
    software: dict[str, str | None]
    memory_bytes: float
    flops_per_s: float
    configurations: dict[str, Entry] = field(default_factory=dict)
    shapes_tried: dict[str, int] = field(default_factory=dict)  # by sweep

    def save(self, folder: Path) -> None:
        """Replace the folder's journal."""
        replace_atomically(folder / JOURNAL_NAME, json.dumps(asdict(self), indent=2) + "\n")


def load_journal(folder: Path) -> Journal | None:
    """The folder's journal, if it has one."""
    path = folder / JOURNAL_NAME
    try:
        journal = Journal(**json.loads(path.read_bytes()))
        journal.configurations = {name: Entry(**entry) for name, entry in asdict(journal)["configurations"].items()}
        if not min(journal.memory_bytes, journal.flops_per_s) > 0:
            raise ValueError("the machine's limits aren't positive")
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{path}: {error}. Remove this file; the traces beside it will be kept.") from None
    return journal


def folder_name(device: str, dtype: str, software: dict[str, str | None]) -> str:
    """A name that changes with whatever makes earlier times out of date."""
    versions = [f"{name}-{software[name]}" for name in ("torch", "driver") if software[name]]
    return "_".join(re.sub(r"[^a-z0-9.]+", "-", part.lower()).strip("-") for part in (device, dtype, *versions))
