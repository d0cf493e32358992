"""HoloViews plots in HTML that needs no network."""

import json
from typing import Any

import holoviews as hv
import holoviews.plotting.bokeh  # registers the backend
from bokeh.embed import json_item
from markupsafe import Markup

from calib.dashboards.theme import fill


def standalone_html(plot: Any, title: str) -> str:
    """A page that holds one HoloViews plot."""
    item = json_item(hv.render(plot, backend="bokeh"))
    return fill("plot.html", title=title, item=script_json(item))


def script_json(value: object) -> Markup:
    """JSON that no name inside it can end a script element with."""
    return Markup(json.dumps(value, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c"))
