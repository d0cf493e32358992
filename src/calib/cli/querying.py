"""`sources` and `sql`."""

from typing import Annotated

import typer

from calib.cli.hints import ONWARD, suggest
from calib.cli.messages import say
from calib.cli.options import DbOption, Format, FormatOption

app = typer.Typer()


@app.command()
def sources(db: DbOption = None, format: FormatOption = Format.TABLE) -> None:
    """List what was ingested, and how much of each trace is covered."""
    from calib.api import Warehouse
    from calib.cli.output import emit
    from calib.cli.views import advice_lines, sources_view

    listed = Warehouse(db).sources()
    emit(listed, format, view=sources_view)
    if listed.is_empty():
        say("The warehouse holds no source.")
    for line in advice_lines(listed) if format is Format.TABLE else ():
        say(line)
    suggest(db, *ONWARD)


@app.command()
def sql(
    query: Annotated[str, typer.Argument(help="A SELECT on the views; `show tables` lists them.")],
    db: DbOption = None,
    format: FormatOption = Format.TABLE,
) -> None:
    """Query the warehouse, read-only."""
    from calib.api import Warehouse
    from calib.cli.output import emit

    result = Warehouse(db).sql(query)
    emit(result, format)
    if result.is_empty() and format is Format.TABLE:
        say("No rows.")
