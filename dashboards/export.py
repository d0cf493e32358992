"""HoloViews plots in HTML that needs no network."""

import json
from typing import Any

import holoviews as hv
from bokeh.embed import json_item
from bokeh.resources import Resources
from jinja2 import Environment, FunctionLoader, StrictUndefined
from markupsafe import Markup

from calib.dashboards.theme import asset

_TEMPLATES = Environment(loader=FunctionLoader(asset), autoescape=True, undefined=StrictUndefined)


def standalone_html(plot: Any, title: str) -> str:
    """A page that holds one HoloViews plot."""
    item = json_item(hv.render(plot, backend="bokeh"))
    return fill("plot.html", title=title, item=script_json(item))


def fill(template: str, **values: object) -> str:
    """A template of `assets/`, with BokehJS and the style sheet inside it. Values are escaped."""
    # Only BokehJS's core: Panel's export and Bokeh's other bundles bring megabytes and calls to a CDN.
    bokeh = "\n".join(Resources(mode="inline", components=["bokeh"], log_level="warn").js_raw)
    return _TEMPLATES.get_template(template).render(bokeh=Markup(bokeh), style=Markup(asset("page.css")), **values)


def script_json(value: object) -> Markup:
    """JSON that no name inside it can end a script element with."""
    return Markup(json.dumps(value, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c"))
