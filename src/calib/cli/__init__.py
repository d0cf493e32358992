"""The `calib` command. Each command imports what it needs when it runs, so that `--help` is instant."""

import atexit
import errno
import gc
import io
import logging
import os
import signal
import sys
import traceback
from collections import UserDict
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperGroup
from typer.main import get_group

from calib.cli.messages import StderrHandler, say
from calib.cli.options import ExitStatus
from calib.version import __version__
from calib.warehouse.errors import CalibError

ALLOCATIONS_PER_COLLECTION = 50_000
# Each command, with the module of `cli/` that has its options.
SECTIONS = {
    "Start here": {
        "ingest": "ingesting", "steps": "steps", "fit": "fitting", "dashboard": "publishing",
        "recalibrate": "recalibrating",
    },
    "What changed": {"drift": "drifting", "accept": "drifting", "diff": "diff", "compare": "comparing"},
    "Cost models": dict.fromkeys(("report", "parameters", "predict", "score", "export"), "fitting"),
    "Planning": {
        "replay": "replaying", "forecast": "forecasting", "search": "forecasting", "runs": "runs",
        "measure": "measuring",
    },
    "The warehouse": {"sources": "querying", "sql": "querying", "forget": "ingesting", "prune": "ingesting"},
}  # fmt: skip
_MODULES = {command: module for section in SECTIONS.values() for command, module in section.items()}
_STYLE: dict[str, Any] = {"add_completion": False, "rich_markup_mode": None, "pretty_exceptions_enable": False}


@cache
def _commands_of(module: str) -> Mapping[str, Any]:
    group = typer.Typer(**_STYLE)
    group.add_typer(import_module(f"calib.cli.{module}").app)
    return get_group(group).commands


class _Commands(UserDict[str, Any]):
    """Holds each command's module, and gives the command. So only the one that runs has its options built."""

    def __getitem__(self, name: str) -> Any:
        return _commands_of(self.data[name])[name]


class _InSections(TyperGroup):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.commands = _Commands(_MODULES)

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for title, names in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), self.commands[name].help) for name in names])


app = typer.Typer(cls=_InSections, no_args_is_help=True, **_STYLE)


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"calib {__version__}")
        raise typer.Exit


@app.callback()
def calib(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the release and exit.")
    ] = False,
) -> None:
    """Cost models for LLM training that say how wrong they are. Start with `calib ingest traces/`."""
    if context.invoked_subcommand != "measure":  # calib's matrices are small, and idle BLAS threads spin
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def main() -> None:
    """Run the command line, turning errors into messages and exit statuses."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # cron's locale may be ASCII, and JSON and CSV are always UTF-8
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    logging.getLogger("calib").addHandler(StderrHandler())
    logging.getLogger("calib").setLevel(logging.INFO)
    terminated: list[int] = []

    def terminate(number: int, _frame: object) -> None:
        terminated.append(128 + number)
        sys.exit(terminated[0])

    signal.signal(signal.SIGTERM, terminate)
    # Nearly all objects are the libraries' own and last to the end, so searching them for garbage only costs time.
    gc.set_threshold(ALLOCATIONS_PER_COLLECTION)
    atexit.register(gc.freeze)
    try:
        app(prog_name="calib")
    except CalibError as error:
        say(f"error: {error}")
        sys.exit(ExitStatus.REFUSED)
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would try again as it exits
            say(f"error: can't write {error.filename or 'the output'}: {error.strerror}. Make room, and run it again.")
            sys.exit(ExitStatus.REFUSED)
        traceback.print_exc()
        say("This is a fault in calib, not in your input. Please report it with the text above.")
        sys.exit(ExitStatus.FAULT)
    finally:
        if terminated:  # in a query, it comes out as Ctrl-C does
            sys.exit(terminated[0])
