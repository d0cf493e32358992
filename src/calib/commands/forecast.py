"""Forecasting runs and searching deployments. Neither needs a warehouse; both use its calibration if there is one."""

import logging
from collections.abc import Iterable, Mapping

import polars as pl

from calib import forecasting
from calib.commands.calibration import find_models
from calib.commands.context import Context
from calib.commands.outputs import safe_output
from calib.forecast.scenario.traced import traced_runs
from calib.forecasting import Knowledge, ScenarioLike
from calib.options import Decimal, PathLike
from calib.warehouse.errors import CalibError
from calib.warehouse.store import breakdown, sources, traces

log = logging.getLogger("calib")


def forecast(
    context: Context,
    scenario: ScenarioLike | None = None,
    *,
    table: PathLike | pl.DataFrame | None = None,
    sweep: bool = False,
    trace: PathLike | None = None,
    calibration: int | None = None,
    map: Mapping[str, str] | None = None,
    set: Mapping[str, object] | None = None,
    decimal: Decimal | None = None,
    as_run: int | PathLike | Iterable[int | PathLike] | None = None,
) -> pl.DataFrame:
    """A scenario's figures, one to a row; the step time of each row of a run table; or traces as a run table."""
    if as_run is None:
        return forecasting.forecast(
            _knowledge(context, calibration),
            scenario,
            table=table,
            sweep=sweep,
            trace=trace and safe_output(context, trace),
            map=map,
            set=set,
            decimal=decimal,
        )
    if scenario is None or table is not None or sweep or trace or map or set or decimal:
        raise CalibError("as_run goes with a scenario, and nothing else.")
    from calib.commands.diff import find_traces

    with context.database.reading() as connection:
        ids = find_traces(breakdown.trace_files(connection), as_run)
        steps, files = traces.step_rows(connection, traces.Selection(ids)), sources.by_id(connection, ids)
    with forecasting.read_job(Knowledge(None, context.catalogue, None), scenario) as job:
        return traced_runs(job, steps, files)


def search(
    context: Context,
    scenario: ScenarioLike,
    *,
    keep: float,
    plot: PathLike | None = None,
    calibration: int | None = None,
) -> pl.DataFrame:
    """The front of throughput against cost, from its fastest plan. `plot` draws it in an HTML file."""
    plot = plot and safe_output(context, plot)
    return forecasting.search(_knowledge(context, calibration), scenario, keep=keep, plot=plot)


def _knowledge(context: Context, calibration: int | None) -> Knowledge:
    models = None
    if calibration is not None or context.database.exists():
        models = find_models(context, calibration)
        if models is None:
            log.info("%s has no calibration yet, so only datasheets are used. `calib fit` makes one.", context.path)
    return Knowledge(models, context.catalogue, context.path)
