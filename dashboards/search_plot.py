"""The front of a search: throughput against cost."""

import holoviews as hv
import polars as pl

from calib.dashboards.export import standalone_html
from calib.dashboards.theme import ACCENT, ALERT, FAINT, INK, styled, tick_formatter

HEIGHT = 520
_MARKS = {"fastest": ("triangle", ALERT), "cheapest": ("diamond", INK)}
_TOOLTIPS = [
    ("tokens/s", "@tokens_per_s{0,0} (90%: @tokens_per_s_low{0,0} to @tokens_per_s_high{0,0})"),
    ("USD", "@cost_usd{0,0} (90%: @cost_usd_low{0,0} to @cost_usd_high{0,0})"),
    ("hours", "@wall_clock_h{0,0.0}"),
    ("plan", "@plan"),
]
_AXES = ["cost_usd", "tokens_per_s"]
_DETAILS = ["tokens_per_s_low", "tokens_per_s_high", "cost_usd_low", "cost_usd_high", "wall_clock_h", "plan"]


def _points(plans: pl.DataFrame, label: str) -> hv.Points:
    return hv.Points(plans.select(*_AXES, *_DETAILS).to_dict(as_series=False), _AXES, _DETAILS, label=label)


def front_page(front: pl.DataFrame, name: str) -> str:
    """A page that needs no network, with a point for each plan. Hovering shows its intervals and its islands."""
    hv.Store.set_current_backend("bokeh")
    # Between two plans, money buys only the slower one's throughput.
    steps = hv.Curve(front.sort("cost_usd").select(_AXES).rows(), *_AXES).opts(color=FAINT, interpolation="steps-post")
    plot = steps * _points(front, "front").opts(color=ACCENT, size=7, hover_tooltips=_TOOLTIPS)
    for choice, (marker, colour) in _MARKS.items():
        label = choice if choice == "fastest" else "cheapest that is fast enough"
        marked = _points(front.filter(pl.col("choice").str.contains(choice)), label)
        plot *= marked.opts(marker=marker, size=18, fill_color=None, line_color=colour, line_width=2)
    plot = styled(
        plot,
        xlabel="Cost of the run, USD",
        ylabel="Tokens a second",
        xformatter=tick_formatter(),
        yformatter=tick_formatter(),
        height=HEIGHT,
        padding=0.08,
        legend_position="bottom_right",
    )
    return standalone_html(plot, f"{name}: throughput against cost")
