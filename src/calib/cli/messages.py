"""Messages and progress, on standard error."""

import logging
import re
import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")

# Control characters and bidirectional overrides in a user's file must not steer the terminal.
_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """The text with its control characters spelt out."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def say(message: str) -> None:
    """Tell the user something that is not the result."""
    sys.stderr.write(printable(message) + "\n")


class StderrHandler(logging.Handler):
    """Shows what the API logs."""

    def emit(self, record: logging.LogRecord) -> None:
        say(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


def progress_bar(items: Iterable[Item], total: int, label: str) -> Iterator[Item]:
    """Pass items through, with a progress bar if standard error is a terminal."""
    if not sys.stderr.isatty():
        yield from items
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    # No refresh thread: workers may be forked while the bar is up.
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False) as bar:
        task = bar.add_task(label, total=total)
        for item in items:
            bar.update(task, advance=1, refresh=True)
            yield item
