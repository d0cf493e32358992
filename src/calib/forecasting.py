"""Forecasts and searches from a set of models, with their files. Nothing here opens a warehouse."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import polars as pl

from calib.calibrate.model_set import ModelSet
from calib.files import output_path, replace_atomically
from calib.forecast.correction.forecaster import FORECAST_COLUMNS, Forecaster
from calib.forecast.report.report import forecast_job
from calib.forecast.report.sweep import sweep_batch
from calib.forecast.scenario.columns import PLAN_COLUMNS
from calib.forecast.scenario.hugging_face import read_config
from calib.forecast.scenario.job import Job, resolve_job
from calib.forecast.scenario.schema import parse_scenario
from calib.forecast.search.deployments import search_deployments
from calib.ingest.reading import ReadOptions
from calib.ingest.text import decode_text
from calib.options import Decimal, PathLike
from calib.warehouse.devices import Catalogue
from calib.warehouse.errors import CalibError, InputError

ScenarioLike = PathLike | Mapping[str, Any]
COLUMNS_SHOWN = 12

log = logging.getLogger("calib")


@dataclass(frozen=True, slots=True)
class Knowledge:
    """What a forecast may draw on."""

    models: ModelSet | None
    catalogue: Catalogue
    file: Path | None  # that holds it, and that no output may overwrite


def forecast(
    knowledge: Knowledge,
    scenario: ScenarioLike | None,
    *,
    table: PathLike | pl.DataFrame | None,
    sweep: bool,
    trace: PathLike | None,
    map: Mapping[str, str] | None,
    set: Mapping[str, object] | None,
    decimal: Decimal | None,
) -> pl.DataFrame:
    """A scenario's figures, one to a row; or the step time of each row of a run table."""
    if table is not None and scenario is None and not (sweep or trace):
        constants = {column: str(value) for column, value in (set or {}).items()}
        return _forecast_table(knowledge, table, ReadOptions(renames=map or {}, constants=constants, decimal=decimal))
    if scenario is None or table is not None or map or set or decimal or (sweep and trace):
        raise CalibError("Give a scenario, with sweep or trace if you like; or a table, with map, set and decimal.")
    with read_job(knowledge, scenario) as job:
        forecaster = Forecaster(knowledge.models, job.catalogue)
        if sweep:
            return sweep_batch(job, forecaster)
        report = forecast_job(job, forecaster)
        if report.figures.is_empty():
            raise InputError("no figure follows from it. Start with n_params or preset in [model], and an [[island]].")
        if trace is not None:
            if report.step is None:
                raise InputError(f"there is no step to draw: {report.why_no_step}.")
            events = msgspec.json.encode(report.step.graph().chrome_trace())
            replace_atomically(_output(knowledge, trace, scenario), events)
    for warning in report.warnings:
        log.warning("%s", warning)
    if report.why_no_step and not any(report.why_no_step in warning for warning in report.warnings):
        # A scenario may leave the step out on purpose. One that describes it in full expects it.
        level = logging.INFO if job.why_no_step() else logging.WARNING
        log.log(level, "The step is not modelled: %s.", report.why_no_step)
    return report.figures


def search(knowledge: Knowledge, scenario: ScenarioLike, *, keep: float, plot: PathLike | None) -> pl.DataFrame:
    """The front of throughput against cost, from its fastest plan. `plot` draws it in an HTML file."""
    if not 0 < keep <= 1:
        raise CalibError(f"keep is {keep:g}; it is a share of the best throughput, above 0 and at most 1.")
    with read_job(knowledge, scenario) as job:
        found = search_deployments(job, Forecaster(knowledge.models, job.catalogue), keep)
    for warning in found.warnings:
        log.warning("%s", warning)
    for note in found.notes:
        log.info("%s", note)
    if plot is not None:
        from calib.dashboards.search_plot import front_page

        path = _path(scenario)
        replace_atomically(_output(knowledge, plot, scenario), front_page(found.front, path.stem if path else "search"))
    return found.front


def _forecast_table(knowledge: Knowledge, table: PathLike | pl.DataFrame, options: ReadOptions) -> pl.DataFrame:
    from calib.ingest.tables import read_runs
    from calib.table_input import as_frame

    runs = as_frame(table, read_runs, options)
    rows = Forecaster(knowledge.models, knowledge.catalogue).table(runs)
    if unknown := [
        name for name in runs.columns if name not in {*PLAN_COLUMNS, *FORECAST_COLUMNS, "source_id", "extra"}
    ]:
        more = f" and {len(unknown) - COLUMNS_SHOWN} more" * (len(unknown) > COLUMNS_SHOWN)
        log.warning("These columns play no part in the forecast: %s%s.", ", ".join(unknown[:COLUMNS_SHOWN]), more)
    if unanswered := rows["predicted_step_time_s"].null_count():
        log.warning("%d of %d rows have no forecast; `basis` says why.", unanswered, len(rows))
    return rows


def _path(scenario: ScenarioLike) -> Path | None:
    return None if isinstance(scenario, Mapping) else Path(scenario).expanduser()


@contextmanager
def read_job(knowledge: Knowledge, scenario: ScenarioLike) -> Iterator[Job]:
    """A scenario's job. An error about it names the scenario's file."""
    path, config = _path(scenario), None
    with _naming(path or "The scenario"):
        tables = parse_scenario(scenario if isinstance(scenario, Mapping) else _read(Path(scenario).expanduser()))
        if tables.model.hf_config is not None:
            named = (path.parent if path else Path()) / Path(tables.model.hf_config).expanduser()
            with _naming(file := named / "config.json" if named.is_dir() else named):
                config = read_config(_read(file))
        measured = [series.device for series in knowledge.models.series] if knowledge.models else []
        yield resolve_job(tables, knowledge.catalogue, config, measured)


def _output(knowledge: Knowledge, name: PathLike, scenario: ScenarioLike) -> Path:
    return output_path(name, [(knowledge.file, "where the models are"), (_path(scenario), "the scenario")])


@contextmanager
def _naming(source: Path | str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from None


def _read(path: Path) -> str:
    try:
        return decode_text(path.read_bytes())
    except OSError as error:
        raise InputError(f"can't read it: {error.strerror}.") from None
    except ValueError as error:  # a null character in the name
        raise InputError(f"can't read it: {error}.") from None
