"""Forecasting runs and searching deployments. Neither needs a warehouse; both use its calibration if there is one."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import msgspec
import polars as pl

from calib.commands.calibration import find_models
from calib.commands.context import Context
from calib.files import replace_atomically
from calib.ingest.reading import ReadOptions
from calib.ingest.text import decode_text
from calib.options import PathLike
from calib.warehouse.errors import CalibError, InputError

if TYPE_CHECKING:
    from calib.calibrate.model_set import ModelSet
    from calib.forecast.correction.forecaster import Forecaster
    from calib.forecast.scenario.job import Job

log = logging.getLogger("calib")


def forecast(
    context: Context,
    scenario: PathLike | None = None,
    *,
    table: PathLike | pl.DataFrame | None = None,
    sweep: bool = False,
    trace: PathLike | None = None,
    calibration: int | None = None,
    map: Mapping[str, str] | None = None,
    set: Mapping[str, object] | None = None,
    decimal: Literal["point", "comma"] | None = None,
) -> pl.DataFrame:
    """A scenario's figures, one to a row; or the step time of each row of a run table."""
    if table is not None and scenario is None and not (sweep or trace):
        constants = {column: str(value) for column, value in (set or {}).items()}
        options = ReadOptions(renames=map or {}, constants=constants, decimal=decimal)
        return _forecast_table(context, table, options, calibration)
    if scenario is None or table is not None or map or set or decimal or (sweep and trace):
        raise CalibError("Give a scenario, with sweep or trace if you like; or a table, with map, set and decimal.")
    from calib.forecast.report.sweep import sweep_batch

    path = Path(scenario).expanduser()
    job, forecaster = _job(context, path, calibration)
    with _naming(path):
        return sweep_batch(job, forecaster) if sweep else _figures(context, path, job, forecaster, trace)


def search(
    context: Context,
    scenario: PathLike,
    *,
    keep: float,
    plot: PathLike | None = None,
    calibration: int | None = None,
) -> pl.DataFrame:
    """The front of throughput against cost, from its fastest plan. `plot` draws it in an HTML file."""
    from calib.forecast.search.deployments import search_deployments

    if not 0 < keep <= 1:
        raise CalibError(f"keep is {keep:g}; it is a share of the best throughput, above 0 and at most 1.")
    path = Path(scenario).expanduser()
    job, forecaster = _job(context, path, calibration)
    with _naming(path):
        found = search_deployments(job, forecaster, keep)
    for warning in found.warnings:
        log.warning("%s", warning)
    for note in found.notes:
        log.info("%s", note)
    if plot is not None:
        from calib.dashboards.search_plot import front_page

        replace_atomically(_output(context, plot, path), front_page(found.front, path.stem))
    return found.front


def _forecast_table(
    context: Context, table: PathLike | pl.DataFrame, options: ReadOptions, calibration: int | None
) -> pl.DataFrame:
    from calib.forecast.correction.forecaster import Forecaster
    from calib.ingest.tables import read_runs
    from calib.table_input import as_frame

    runs = as_frame(table, read_runs, options)
    rows = Forecaster(_models_if_any(context, calibration), context.catalogue).table(runs)
    if unanswered := rows["predicted_step_time_s"].null_count():
        log.warning("%d of %d rows have no forecast; `basis` says why.", unanswered, len(rows))
    return rows


def _figures(
    context: Context, path: Path, job: "Job", forecaster: "Forecaster", trace: PathLike | None
) -> pl.DataFrame:
    from calib.forecast.report.report import forecast_job

    report = forecast_job(job, forecaster)
    if report.figures.is_empty():
        raise InputError("no figure follows from it. Start with n_params or preset in [model], and an [[island]].")
    if trace is not None:
        if report.step is None:
            raise InputError(f"there is no step to draw: {report.why_no_step}.")
        replace_atomically(_output(context, trace, path), msgspec.json.encode(report.step.graph().chrome_trace()))
    for warning in report.warnings:
        log.warning("%s", warning)
    if report.why_no_step:
        log.info("The step is not modelled: %s.", report.why_no_step)
    return report.figures


def _job(context: Context, path: Path, calibration: int | None) -> tuple["Job", "Forecaster"]:
    from calib.forecast.correction.forecaster import Forecaster
    from calib.forecast.scenario.hugging_face import config_warnings, read_config
    from calib.forecast.scenario.job import resolve_job
    from calib.forecast.scenario.schema import parse_scenario

    models, catalogue, config = _models_if_any(context, calibration), context.catalogue, None
    with _naming(path):
        scenario = parse_scenario(_read(path))
        if scenario.model.hf_config is not None:
            named = path.parent / Path(scenario.model.hf_config).expanduser()
            with _naming(file := named / "config.json" if named.is_dir() else named):
                config = read_config(text := _read(file))
            for warning in config_warnings(text):
                log.warning("%s: %s", file, warning)
        measured = [series.device for series in models.series] if models else []
        job = resolve_job(scenario, catalogue, config, measured)
    return job, Forecaster(models, job.catalogue)


def _models_if_any(context: Context, calibration: int | None) -> "ModelSet | None":
    if calibration is None and not context.database.exists():
        return None
    models = find_models(context, calibration)
    if models is None:
        log.info("%s has no calibration yet, so only datasheets are used. `calib fit` makes one.", context.path)
    return models


def _output(context: Context, name: PathLike, scenario: Path) -> Path:
    target = Path(name).expanduser()
    if target.exists() and any(other.exists() and target.samefile(other) for other in (context.path, scenario)):
        raise CalibError(f"{target}: that would overwrite an input. Name another file.")
    return target


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _read(path: Path) -> str:
    try:
        return decode_text(path.read_bytes())
    except OSError as error:
        raise InputError(f"can't read it: {error.strerror}.") from None
    except ValueError as error:  # a null character in the name
        raise InputError(f"can't read it: {error}.") from None
