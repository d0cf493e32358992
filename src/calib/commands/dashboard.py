"""The dashboard, its plots and the weekly summaries.

HoloViews takes seconds to import, so the modules that draw are imported where they are used.
"""

import gc
import json
import logging
import sys
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import xxhash

from calib.commands.contents import contents_of
from calib.commands.context import Context
from calib.commands.drift import lost_series
from calib.commands.history import History
from calib.commands.outputs import safe_output
from calib.commands.server import LivePage, PageServer
from calib.dashboards.contents import Contents
from calib.files import replace_atomically
from calib.options import PathLike
from calib.version import __version__
from calib.warehouse.errors import CalibError
from calib.warehouse.store.database import Database
from calib.workers.local import LocalPool, usable_cores
from calib.workers.pool import WorkerDiedError

PUBLISHED_FILES = ("index.html", "summary.md", "summary.json")  # the last one written vouches for the others

log = logging.getLogger("calib")


def dashboard(context: Context, out: PathLike) -> Path:
    """Write the page, one HTML file that needs no network, and return its path."""
    path = safe_output(context, out)
    if path.is_dir():
        raise CalibError(f"{path}: is a folder. Name the page, such as {path / 'index.html'}.")
    replace_atomically(path, _page(context, contents_of(context)))
    return path.absolute()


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


def publish(context: Context, history: History, folder: Path, gate_reasons: Sequence[str]) -> None:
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
    from calib.dashboards.summary import as_json, as_markdown

    contents = contents_of(context, history)
    texts = (
        _page(context, contents, gate_reasons),
        as_markdown(contents, gate_reasons),
        as_json(contents, gate_reasons, edition),
    )
    for name, text in zip(PUBLISHED_FILES, texts, strict=True):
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


def _page(context: Context, contents: Contents, gate_reasons: Sequence[str] = ()) -> str:
    """Rendering the charts takes as long as reading their rows, so a second process does it meanwhile."""
    from calib.dashboards.page import as_html

    if "holoviews" not in sys.modules and min(context.settings.jobs or usable_cores(), usable_cores()) > 1:
        with closing(LocalPool(1)) as pool, suppress(WorkerDiedError):

            def render(name: str) -> Callable[[], Any]:
                return partial(pool.result, pool.submit(_chart_template, name))

            return as_html(contents, gate_reasons, render=render)
    return as_html(contents, gate_reasons)


def _chart_template(name: str) -> dict[str, Any]:
    gc.disable()  # collecting would take a quarter of this short-lived worker's time
    from calib.dashboards.page import chart_template

    return chart_template(name)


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
