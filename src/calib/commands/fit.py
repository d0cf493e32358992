"""One fit: read the warehouse, fit what has changed, and store a calibration."""

import logging
from datetime import UTC, datetime

import msgspec
import polars as pl
from threadpoolctl import threadpool_limits

from calib.calibrate.fitting.assessment import fit_groups
from calib.calibrate.fitting.disagreement import comparable_places, disagreements
from calib.calibrate.fitting.groups import Group, batches, group_shapes
from calib.calibrate.fitting.report import REPORT_COLUMNS
from calib.calibrate.fitting.transfer import generation_errors, spreads
from calib.calibrate.model_set import ModelSet
from calib.calibrate.prediction.document import decode_model, encode_model
from calib.commands.calibration import accuracy
from calib.commands.context import Context
from calib.commands.fit_inputs import fit_inputs
from calib.commands.history import History
from calib.commands.status import digest_inputs
from calib.forecast.correction import learn_corrections
from calib.forecast.correction.fitting import FittedCorrections
from calib.version import __version__
from calib.warehouse.columns import conform
from calib.warehouse.errors import CalibError
from calib.warehouse.store import calibrations
from calib.warehouse.store.calibrations import Calibration
from calib.warehouse.store.database import transaction
from calib.warehouse.store.runs import all_runs

NOTHING_USABLE = (
    "There is nothing to fit: no source holds a usable measurement or run, so the calibration is empty. "
    "`calib sources` says what was left out, and why."
)

log = logging.getLogger("calib")


def fit(
    context: Context, seed: int | None, jobs: int | None, scheduler: str | None, judged: History | None = None
) -> pl.DataFrame:
    """Refit the series that have changed, store a calibration and return its report."""
    calibration = _calibrate(context.with_settings(seed=context.seed(seed)), jobs, scheduler, judged)
    for warning in calibration.warnings:
        log.warning("%s", warning)
    return accuracy(context, calibration.calibration_id)


def _calibrate(context: Context, jobs: int | None, scheduler: str | None, judged: History | None) -> Calibration:
    """Bring the latest calibration up to date. The warehouse is free while models are fitted."""
    database, settings = context.database, context.settings
    # The inputs are noted first: if a source lands meanwhile, the next fit sees a difference and runs again.
    with database.reading() as connection:
        sources, latest = calibrations.labelled_sources(connection), calibrations.find(connection)
        accepted = calibrations.accepted_suspects(connection)
    if sources.is_empty():
        raise CalibError(f"{database.path}: there is nothing to fit. Run `calib ingest PATH` first.")
    inputs_digest = digest_inputs(sources, accepted, settings)
    if latest and latest.inputs_digest == inputs_digest:
        return _unchanged(latest)

    runs, (groups, warnings) = context.read(all_runs), _groups(context, judged)
    digests = [group.digest for group in groups]
    stored = context.read(calibrations.model_documents, digests)
    tasks = batches([group for group in groups if group.digest not in stored])
    done = context.run_tasks(fit_groups, tasks, total=len(tasks), label="Fitting", jobs=jobs, scheduler=scheduler)
    fitted = [each for batch in done for each in batch]
    del groups, tasks  # their frames weigh as much as the models that come next
    learnt, shared = _across_series(context, [*stored.values(), *(each.document for each in fitted)], runs)
    if not (digests or learnt.corrections):
        warnings.append(NOTHING_USABLE)

    parts = {each.digest: {"models": pl.DataFrame({"document": [each.document]}), **each.tables} for each in fitted}
    with database.writing() as connection, transaction(connection):
        latest = calibrations.find(connection)
        if latest and latest.inputs_digest == inputs_digest:  # another fit of the same inputs finished first
            return _unchanged(latest)
        calibration = Calibration(
            calibration_id=latest.calibration_id + 1 if latest else 1,
            created_at=datetime.now(UTC).replace(tzinfo=None),
            seed=settings.seed,
            calib_version=__version__,
            inputs_digest=inputs_digest,
            source_ids=sources["source_id"].to_list(),
            parts=[inputs_digest, *digests],
            corrections=msgspec.json.encode(learnt.corrections).decode(),
            warnings=[*warnings, *learnt.notes],
        )
        calibrations.store_parts(connection, parts | {inputs_digest: shared})
        calibrations.store(connection, calibration)
    counts = f"{len(fitted)} fitted, {len(stored)} unchanged"
    log.info("Stored calibration %d (operation models: %s).", calibration.calibration_id, counts)
    return calibration


def _groups(context: Context, judged: History | None) -> tuple[list[Group], list[str]]:
    """What is to be fitted, and warnings about it."""
    shapes, calls, warnings = fit_inputs(context, judged)
    groups = group_shapes(shapes, calls, context.catalogue, seed=context.settings.seed, calib_version=__version__)
    return groups, warnings + _disagreeing_sources(context)


def _across_series(
    context: Context, documents: list[str], runs: pl.DataFrame
) -> tuple[FittedCorrections, dict[str, pl.DataFrame]]:
    """What takes all the models at once: the correction of runs, and the rows that belong to no one series."""
    catalogue, seed = context.catalogue, context.settings.seed
    models = ModelSet(map(decode_model, documents), catalogue, seed=seed)
    with threadpool_limits(1):
        learnt = learn_corrections(runs, models if documents else None, catalogue, seed=seed)
        shared = {"accuracy": _as_report(learnt.report), "generation_errors": generation_errors(models)}
        if (spread := spreads(models)).log_reaches:
            shared["models"] = pl.DataFrame({"document": [encode_model(spread)]})
    return learnt, shared


def _unchanged(latest: Calibration) -> Calibration:
    log.info("Nothing has changed since calibration %d.", latest.calibration_id)
    return latest


def _disagreeing_sources(context: Context) -> list[str]:
    places, pairs = comparable_places(context.read(calibrations.series_sources))
    if pairs.is_empty():
        return []
    times = context.read(calibrations.shape_times, places["source_id"].unique().to_list())
    return disagreements(times, places, pairs)


def _as_report(rows: pl.DataFrame) -> pl.DataFrame:
    return conform(rows, REPORT_COLUMNS).select(list(REPORT_COLUMNS)) if len(rows) else pl.DataFrame()
