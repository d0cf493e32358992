"""Every kind of plot, described once for the page and for notebooks."""

from calib.dashboards.charts import hardware, history, models, runs

CHARTS = models.CHARTS | history.CHARTS | hardware.CHARTS | runs.CHARTS
