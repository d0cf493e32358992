"""The "Next:" line. A command lists the hints that could follow it, and the first that fits the warehouse is shown."""

import shlex
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from calib.cli.messages import say
from calib.warehouse.errors import CalibError

WAIT_S = 0.2  # no hint is worth waiting for a writer

Status = Mapping[str, Any]  # the row of `Warehouse.status`


class Hint:
    """A calib command. Words in capitals are for the user to fill in, and an option that is None is left out.

    It fits if the status has what it `needs`, and the file that it `writes` isn't already newer than the warehouse.
    """

    def __init__(
        self,
        *words: object,
        why: str = "",
        needs: Callable[[Status], object] | None = None,
        writes: str | None = None,
        **options: object,
    ) -> None:
        self.words, self.why, self.needs, self.writes = [*words, *_as_words(options)], why, needs, writes

    def text(self, db: Path | None) -> str:
        """The command as a shell takes it. Its reason goes elsewhere, since zsh reads no comment in a pasted line."""
        return f"{shlex.join(['calib', *map(_word, self.words)])}{db_option(db)}"


def _as_words(options: Mapping[str, object]) -> list[object]:
    return [word for name, value in options.items() if value is not None for word in (f"--{name}", value)]


def _word(value: object) -> str:
    return f"./{value}" if isinstance(value, Path) and str(value).startswith("-") else str(value)


def db_option(db: Path | None) -> str:
    """What a command needs at its end to use the warehouse that the user named."""
    return f" --db {shlex.quote(_word(db))}" if db else ""


FIT = Hint("fit", needs=lambda status: status["needs_fit"])
STEPS = Hint("steps", needs=lambda status: status["traces"])
DASHBOARD = Hint("dashboard", out="report.html", needs=lambda status: status["sources"], writes="report.html")
# What to go on with when a command has nothing more particular to offer.
ONWARD = (FIT, DASHBOARD, Hint("ingest", "PATH", needs=lambda status: not status["sources"]))


def suggest(db: Path | None, *hints: Hint) -> None:
    """End a command with the first hint that fits, if any does. The command's own work is done, so this never fails."""
    from calib.api import Warehouse

    warehouse, status = Warehouse(db), None
    with suppress(CalibError, OSError):
        for hint in hints:
            if hint.needs:
                status = status or warehouse.status(wait_s=WAIT_S).row(0, named=True)
                if not hint.needs(status):
                    continue
            if not (hint.writes and _is_newer(Path(hint.writes), warehouse.path)):
                say_next(hint.text(db), hint.why)
                return


def _is_newer(output: Path, warehouse: Path) -> bool:
    return output.exists() and output.stat().st_mtime_ns >= warehouse.stat().st_mtime_ns


def say_next(step: str, why: str = "") -> None:
    """Name a next step, which need not be a command of calib's."""
    say(f"Next ({why}): {step}" if why else f"Next: {step}")
