"""The served page, its plots and the weekly summaries.

HoloViews takes seconds to import, so the modules that draw are imported where they are used.
"""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import xxhash

from calib.commands.contents import contents_of
from calib.commands.context import Context
from calib.commands.drift import lost_series
from calib.commands.history import History
from calib.commands.server import LivePage, PageServer
from calib.dashboards.rendering import Renderer
from calib.files import replace_atomically
from calib.version import __version__
from calib.warehouse.errors import CalibError
from calib.warehouse.store.database import Database

PUBLISHED_FILES = ("index.html", "summary.md", "summary.json")  # the last one written vouches for the others

log = logging.getLogger("calib")


def serve(context: Context, host: str, port: int) -> None:
    """Serve the page until interrupted. It follows the warehouse, and never makes a writer wait."""
    with open_server(context, host, port) as server:
        if not server.is_private:
            log.warning("Anyone who can reach %s can read the page: it asks for no password.", host)
        log.info("The dashboard is at %s (Ctrl-C stops it).", server.url)
        server.serve_forever()


def plot(context: Context, name: str, **where: object) -> Any:
    """One of the page's plots as a HoloViews object, of the rows whose columns have the given values."""
    from calib.dashboards.plots import named_plot

    if isinstance(spelling := where.get("device"), str):
        where["device"] = context.catalogue.resolve(spelling).id
    return named_plot(contents_of(context), name, where)


def publish(context: Context, history: History, folder: Path, gate_reasons: Sequence[str], render: Renderer) -> None:
    """Write the page and the summaries, unless they are up to date. None is replaced until all are ready."""
    inputs = (
        __version__,
        context.database.stamp(),
        context.settings,
        gate_reasons,
        lost_series(context, history).rows(),
    )
    edition = xxhash.xxh64_hexdigest(repr(inputs).encode())
    if _published_edition(folder) == edition:
        return
    from calib.dashboards.page import start_page
    from calib.dashboards.summary import as_json, as_markdown

    contents = contents_of(context, history)
    with context.database.reading():  # their dozens of queries see one state, and open the file once
        finish = start_page(contents, render, gate_reasons)
        summaries = as_markdown(contents, gate_reasons), as_json(contents, gate_reasons, edition)
    for name, text in zip(PUBLISHED_FILES, (finish(), *summaries), strict=True):
        replace_atomically(folder / name, text)


def open_server(context: Context, host: str, port: int) -> PageServer:
    """A server that is bound and has its first page ready."""
    if not context.database.exists():
        with context.database.reading():  # which says what to do about it
            pass
    page = LivePage(context.path, partial(_page_of_copy, context))
    server = PageServer(page, host, port)
    try:
        page.latest()
    except BaseException:
        server.server_close()
        raise
    return server


def _page_of_copy(context: Context, path: Path, edition: str) -> str:
    from calib.dashboards.page import as_html

    try:
        return as_html(
            contents_of(replace(context, database=Database(path), read_settings=lambda: context.settings)),
            edition=edition,
        )
    except CalibError as error:
        raise CalibError(str(error).replace(str(path), str(context.path))) from None


def _published_edition(folder: Path) -> str | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        if all((folder / name).is_file() for name in PUBLISHED_FILES):
            return str(json.loads((folder / PUBLISHED_FILES[-1]).read_bytes())["edition"])
    return None
