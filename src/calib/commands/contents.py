"""The frames that the dashboard shows."""

import json
from collections.abc import Callable
from functools import cache, partial

import polars as pl

from calib.calibrate.fitting.report import IS_TRACED
from calib.calibrate.generations import compare as speedups
from calib.calibrate.generations import generation_order
from calib.calibrate.run_overview import run_groups, run_points, run_scaling
from calib.commands import calibration, causes, steps
from calib.commands.compare import measured_shapes
from calib.commands.context import Context
from calib.commands.drift import judged_history, lost_series
from calib.commands.history import History
from calib.dashboards.contents import Contents
from calib.forecast.correction import held_out_runs
from calib.version import __version__
from calib.warehouse.store import inventory, traces
from calib.warehouse.store.runs import read_runs
from calib.warehouse.store.traces import Selection

MOST_TRACES = 2000  # whose ranks the page matches: years of weekly traces must neither swell it nor slow it


def contents_of(context: Context, judged: History | None = None) -> Contents:
    """Each frame is read when first asked for. Nothing is refitted or written."""
    stored = calibration.find(context)
    number = stored.calibration_id if stored else None
    history = cache(lambda: judged or judged_history(context))
    runs, sources = (cache(partial(context.read, reader)) for reader in (read_runs, inventory.sources))
    latest = cache(lambda: context.read(traces.trace_ids)[-MOST_TRACES:])
    traced_steps = cache(lambda: steps.by_step(context, Selection(latest())))

    def placed(rows: pl.DataFrame) -> pl.DataFrame:
        """Rows about traces, with each one's path, device and cluster."""
        places = sources().select("source_id", "path", "device", "cluster").unique("source_id", keep="first")
        return rows.drop("path", "device", "cluster", strict=False).join(places, on="source_id")

    loaders: dict[str, Callable[[], pl.DataFrame]] = {
        "devices": partial(_devices_by_generation, context),
        "accuracy": lambda: _with_traced_shares(calibration.accuracy(context, number)),
        "held_out": lambda: calibration.results(context, "held_out", number),
        "parameters": lambda: calibration.results(context, "parameters", number),
        "transfers": lambda: calibration.results(context, "generation_errors", number).rename(
            {"from_device": "baseline_device", "to_device": "device"}
        ),
        "speedups": lambda: speedups(measured_shapes(history()), context.catalogue, seed=context.settings.seed),
        "drift": lambda: history().comparisons(),
        "cost": lambda: history().cost_over_time(),
        "prospective": lambda: history().prospective_errors(),
        "lost": lambda: lost_series(context, history()),
        "run_groups": lambda: run_groups(runs(), context.settings.seed),
        "runs": lambda: run_points(runs()),
        "scaling": lambda: run_scaling(runs(), context.settings.seed),
        "forecasts": lambda: held_out_runs(json.loads(stored.corrections) if stored else []),
        "steps": lambda: placed(traced_steps()),
        "stragglers": lambda: steps.name_stragglers(context, latest()),
        "job_steps": lambda: history().job_steps(),
        "diffs": lambda: causes.job_diffs(context, history()),
        "headroom": lambda: causes.headroom(context, history(), traced_steps()),
        "bandwidths": lambda: causes.bandwidths(context, history()),
        "operators": lambda: steps.by_operator(context, "operator", Selection(latest())),
        "sources": sources,
        "coverage": lambda: placed(steps.coverage(context)).sort("covered_pct", "path", nulls_last=True),
        "exclusions": lambda: context.read(inventory.exclusions, first_matched=min(latest(), default=0)),
        "refusals": lambda: context.read(inventory.refusals),
    }
    return Contents(
        loaders=loaders,
        catalogue=context.catalogue,
        release=__version__,
        calibration_id=number,
        calibrated_at=stored.created_at if stored else None,
    )


def _with_traced_shares(report: pl.DataFrame) -> pl.DataFrame:
    """A benchmark's share of a sweep says nothing of where a job's time goes."""
    return report.with_columns(pl.when(IS_TRACED).then("time_share_pct"))


def _devices_by_generation(context: Context) -> pl.DataFrame:
    devices = context.read(inventory.devices)
    order = sorted(devices["device"], key=lambda name: generation_order(context.catalogue.resolve(name)))
    return devices.sort(pl.col("device").cast(pl.Enum(order)))
