"""The page's views. Each is NAME.py, which arranges frames as `SHEETS` and describes `CHARTS`, and NAME.js, its layout.

Sheets hold labels and coordinates, and no new statistic.
"""

from collections.abc import Callable
from importlib import import_module

import polars as pl

from calib.dashboards.charts import Chart
from calib.dashboards.contents import Contents

VIEWS = ("trust", "fleet", "series", "changes", "cause", "hardware", "runs", "steps", "inventory")

_MODULES = [import_module(f"{__name__}.{view}") for view in VIEWS]
SHEETS: dict[str, Callable[[Contents], pl.DataFrame]] = {
    name: sheet for module in _MODULES for name, sheet in module.SHEETS.items()
}
CHARTS: dict[str, Chart] = {name: chart for module in _MODULES for name, chart in module.CHARTS.items()}
