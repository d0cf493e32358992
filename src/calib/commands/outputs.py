"""The files that a command must not write over."""

from collections.abc import Iterator
from pathlib import Path

from calib.commands.context import Context
from calib.files import output_path
from calib.options import PathLike
from calib.warehouse.store import timelines


def safe_output(context: Context, name: PathLike) -> Path:
    """The path of an output file, which must be neither the warehouse nor a file that was ingested."""
    return output_path(name, _protected(context))


def _protected(context: Context) -> Iterator[tuple[Path, str]]:
    if context.database.exists():
        yield context.path, "the warehouse"
        yield from ((Path(path), "an ingested file") for path in context.read(timelines.ingested_paths))
