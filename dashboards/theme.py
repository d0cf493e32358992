"""How every page and plot looks: its frame, its colours, its axes, and names kept as text."""

import re
from importlib.resources import files
from typing import Any

from bokeh.resources import Resources
from jinja2 import Environment, FunctionLoader, StrictUndefined
from markupsafe import Markup

INK, MUTED, FAINT, RULE = "#1b2430", "#5b6675", "#9aa4b1", "#e6e9ee"
ACCENT, ALERT = "#0072b2", "#b3261e"
FONT = "system-ui, Helvetica, Arial, sans-serif"
ROW_CHARACTERS = 58  # of a row's name; the page fits this to each plot's width

_TEX_OPENING = re.compile(r"(?<=\$)(?=\$)|(?<=\\)(?=[(\[])")
_WORD_JOINER = "\u2060"


def asset(name: str, folder: str = "assets") -> str:
    """The text of a script, style sheet or template."""
    return files("calib.dashboards").joinpath(folder, name).read_text(encoding="utf-8")


_TEMPLATES = Environment(loader=FunctionLoader(asset), autoescape=True, undefined=StrictUndefined)


def fill(template: str, **values: object) -> str:
    """A template of `assets/`, with BokehJS and the style sheet inside it. Values are escaped."""
    # Only BokehJS's core: Panel's export and Bokeh's other bundles bring megabytes and calls to a CDN.
    bokeh = "\n".join(Resources(mode="inline", components=["bokeh"], log_level="warn").js_raw)
    return _TEMPLATES.get_template(template).render(bokeh=Markup(bokeh), style=Markup(asset("page.css")), **values)


def plain_text(text: str) -> str:
    """Text for a title, legend or axis. Bokeh would typeset what follows `$$`, `\\(` or `\\[`, fetching MathJax."""
    return _TEX_OPENING.sub(_WORD_JOINER, text)


def tick_formatter(unit: str = "", *, is_row: bool = False) -> Any:
    """Numbers as `20k` or `1.5G`, or in full with a unit; names cut to fit."""
    from bokeh.models import CustomJSTickFormatter  # slow to import, and the page's own process draws nothing

    return CustomJSTickFormatter(args={"unit": unit, "room": ROW_CHARACTERS if is_row else 0}, code=asset("ticks.js"))


def styled(plot: Any, *, xlabel: str, ylabel: str, **options: Any) -> Any:
    """A HoloViews element or overlay in calib's style. `options` are HoloViews' own, and outrank the style."""
    defaults = {
        "responsive": True,
        "height": 340,
        "show_grid": True,
        "toolbar": "above",
        "active_tools": [],  # a wheel zoom would catch the scrolling of the page
    }
    hooks = [_restyle, *options.pop("hooks", ())]
    chosen = defaults | options | {"xlabel": plain_text(xlabel), "ylabel": plain_text(ylabel), "hooks": hooks}
    return plot.opts(**chosen, backend="bokeh")


def _restyle(plot: Any, _element: Any) -> None:
    figure = plot.state
    figure.outline_line_color = None
    figure.toolbar.logo = None
    figure.toolbar.autohide = True
    figure.title.update(text_font=FONT, text_color=INK, text_font_size="14px")
    for axis in figure.axis:
        axis.update(axis_line_color=FAINT, major_tick_line_color=FAINT, minor_tick_line_color=None, major_tick_in=0)
        axis.update(major_label_text_font=FONT, major_label_text_color=MUTED, major_label_text_font_size="12px")
        axis.update(axis_label_text_font=FONT, axis_label_text_color=MUTED, axis_label_text_font_size="12px")
        axis.axis_label_text_font_style = "normal"
    for grid in figure.grid:
        grid.grid_line_color = None if grid.grid_line_color is None else RULE
    for legend in figure.legend:
        legend.update(label_text_font=FONT, label_text_color=INK, label_text_font_size="12px", border_line_color=None)
