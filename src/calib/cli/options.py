"""The options and exit statuses that commands share."""

from enum import IntEnum, StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer


class ExitStatus(IntEnum):
    """What a script can rely on. Wrong usage, which Typer reports, is 2."""

    REFUSED = 1
    GATE_TRIPPED = 3
    FAULT = 70


class Format(StrEnum):
    """How results are printed."""

    TABLE = "table"
    JSON = "json"
    CSV = "csv"


class Decimal(StrEnum):
    """A table's decimal mark."""

    POINT = "point"
    COMMA = "comma"


class DateOrder(StrEnum):
    """How to read a date such as 01/02/2026."""

    DMY = "dmy"
    MDY = "mdy"


DbOption = Annotated[Path | None, typer.Option("--db", help="The warehouse. [default: $CALIB_DB, else calib.duckdb]")]
FormatOption = Annotated[Format, typer.Option("--format", help="How to print the result.")]
AllOption = Annotated[bool, typer.Option("--all", help="Show every row in the table; JSON and CSV always do.")]
JobsOption = Annotated[int | None, typer.Option("--jobs", min=1, help="Worker processes. [default: one per core]")]
SchedulerOption = Annotated[
    str | None, typer.Option("--scheduler", metavar="ADDRESS", help="Use this Dask scheduler's workers.")
]
SeedOption = Annotated[int | None, typer.Option("--seed", min=0, help="Seed of the folds and bootstraps. [default: 0]")]
MarginOption = Annotated[
    float | None, typer.Option("--margin", metavar="PERCENT", help="The smallest change that matters. [default: 5]")
]
MapOption = Annotated[
    list[str] | None, typer.Option("--map", metavar="THEIRS=OURS", help="Rename a table's column. Repeatable.")
]
SetOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="COLUMN=VALUE", help="Add a column that a table lacks. Repeatable.")
]
DecimalOption = Annotated[Decimal | None, typer.Option("--decimal", help="A table's decimal mark, if it is ambiguous.")]
DateOrderOption = Annotated[
    DateOrder | None, typer.Option("--date-order", help="The order of day and month, if it is ambiguous.")
]


def pairs(values: list[str] | None, option: str) -> dict[str, str]:
    """The values of a repeatable NAME=VALUE option."""
    split = [value.partition("=") for value in values or ()]
    for name, equals, _ in split:
        if not (name.strip() and equals):
            raise typer.BadParameter(f"{name!r} is not of the form NAME=VALUE.", param_hint=option)
    return {name.strip(): value.strip() for name, _, value in split}


def _text_option(name: str, help: str, metavar: str = "NAME") -> Any:
    return typer.Option(name, metavar=metavar, help=help)


PathsArgument = Annotated[list[Path], typer.Argument(metavar="PATH...", help="Files and folders.", readable=False)]
ClusterLabel = Annotated[str | None, _text_option("--cluster", "Label new sources with this cluster.")]
FrameworkLabel = Annotated[str | None, _text_option("--framework", "Label new sources with this framework.")]
VersionLabel = Annotated[
    str | None, _text_option("--software-version", "Label new sources with this version.", "VERSION")
]
DateLabel = Annotated[str | None, _text_option("--measured-at", "Label new sources with this date.", "DATE")]
DeviceFallback = Annotated[str | None, _text_option("--device", "The device, where a file doesn't say.")]
CollectiveFallback = Annotated[str | None, _text_option("--collective", "The collective, where a log doesn't say.")]
