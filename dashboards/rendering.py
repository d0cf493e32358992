"""Charts as HoloViews renders them. That takes seconds, so a worker may do it, and all imports are late."""

import gc
import importlib
from collections.abc import Callable
from functools import cache, partial
from typing import Any

Renderer = Callable[[str], Callable[[], Any]]  # starts on a chart, and returns what waits for its template


@cache
def chart_template(name: str) -> dict[str, Any]:
    """A chart with no data."""
    from calib.dashboards.figures import template
    from calib.dashboards.views import CHARTS

    return template(CHARTS[name])


def render_here(name: str) -> Callable[[], Any]:
    """The renderer that uses no other process."""
    return partial(chart_template, name)


def render_in_worker(name: str | None) -> dict[str, Any]:
    """A short-lived worker's task. With no name, it only gets ready."""
    gc.disable()  # collecting would take a quarter of its time
    importlib.import_module("calib.dashboards.figures")
    return chart_template(name) if name else {}
