"""Writing the page. Rendering its charts takes as long as reading their rows, so a second process does it meanwhile."""

import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

from calib.commands.context import Context
from calib.commands.outputs import safe_output
from calib.dashboards.rendering import Renderer, chart_template, render_here, render_in_worker
from calib.files import replace_atomically
from calib.options import PathLike
from calib.warehouse.errors import CalibError
from calib.workers.local import LocalPool, usable_cores
from calib.workers.pool import WorkerDiedError


def dashboard(context: Context, out: PathLike) -> Path:
    """Write the page, one HTML file that needs no network, and return its path."""
    with chart_renderer(context.settings.jobs, at_once=True) as render:  # while this process can still be forked
        path = safe_output(context, out)
        if path.is_dir():
            raise CalibError(f"{path}: is a folder. Name the page, such as {path / 'index.html'}.")
        from calib.commands.contents import contents_of
        from calib.commands.drift import judged_history
        from calib.dashboards.page import start_page

        contents = contents_of(context, judged_history(context))
        with context.database.reading():  # its dozens of queries see one state, and open the file once
            finish = start_page(contents, render)
        page = finish()
    replace_atomically(path, page)
    return path.absolute()


@contextmanager
def chart_renderer(jobs: int | None, *, at_once: bool = False) -> Iterator[Renderer]:
    """A renderer that starts on each chart once. Its process starts with the first, unless it would save nothing."""
    if "holoviews" in sys.modules or min(jobs or usable_cores(), usable_cores()) == 1:
        yield render_here
        return

    def finished(name: str, handle: Any) -> Any:
        try:
            return pool.result(handle)
        except WorkerDiedError:
            return chart_template(name)

    @cache
    def render(name: str) -> Callable[[], Any]:
        return partial(finished, name, pool.submit(render_in_worker, name))

    with closing(LocalPool(1)) as pool:
        if at_once:
            pool.submit(render_in_worker, None)
        yield render
