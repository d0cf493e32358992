"""`calib dashboard`."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from calib.cli.hints import FIT, Hint, suggest
from calib.cli.messages import say
from calib.cli.options import DbOption, Format, FormatOption

app = typer.Typer()


@app.command()
def dashboard(
    out: Annotated[Path | None, typer.Option("--out", metavar="FILE", help="Write the page to this file.")] = None,
    serve: Annotated[bool, typer.Option("--serve", help="Serve the page, and follow the warehouse.")] = False,
    host: Annotated[str, typer.Option("--host", help="The address to serve on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option("--port", min=0, max=65535, help="The port; 0 picks a free one.")] = 8765,
    db: DbOption = None,
    format: FormatOption = Format.TABLE,
) -> None:
    """Make the dashboard: one HTML page that works offline."""
    if (out is not None) == serve:
        raise typer.BadParameter("give either --out FILE or --serve.")
    import polars as pl

    from calib.api import Warehouse
    from calib.cli.output import emit

    if out is None:
        with suppress(KeyboardInterrupt):
            Warehouse(db).serve(host, port)
        return
    page = Warehouse(db).dashboard(out)
    if format is Format.TABLE:
        say(f"Wrote {page}. Open it in a browser.")
    else:
        emit(pl.DataFrame({"path": [str(page)]}), format)
    suggest(db, FIT, Hint("recalibrate", "PATH", out="DIR", why="each week, to renew the page"))
