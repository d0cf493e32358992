"""Reading a stored calibration, and using its models. Models are imported late, so that `report` stays quick."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack

import msgspec
import polars as pl

from calib.calibrate.fitting.report import by_time, worst_shapes
from calib.commands.context import Context
from calib.commands.outputs import safe_output
from calib.files import replace_atomically
from calib.ingest.reading import ReadOptions
from calib.options import PathLike, SeriesFilter
from calib.warehouse.columns import SERIES
from calib.warehouse.dtypes import canonical_dtype
from calib.warehouse.errors import CalibError, InputError
from calib.warehouse.operations import canonical_op
from calib.warehouse.store import calibrations
from calib.warehouse.store.calibrations import Calibration, ResultTable
from calib.warehouse.store.database import Connection

if TYPE_CHECKING:
    from calib.calibrate.model_set import ModelSet

log = logging.getLogger("calib")


def report(
    context: Context,
    *,
    calibration: int | None = None,
    worst: bool = False,
    generations: bool = False,
    **only: Unpack[SeriesFilter],
) -> pl.DataFrame:
    """Held-out accuracy by series, the costliest first, of the latest calibration or an earlier one."""
    if worst and generations:
        raise CalibError("Choose the worst shapes or the generations, not both.")
    number = required(context, calibration).calibration_id
    if worst:
        return worst_shapes(_filtered(context, results(context, "held_out", number), only))
    return _filtered(
        context, results(context, "generation_errors", number) if generations else accuracy(context, number), only
    )


def parameters(context: Context, *, calibration: int | None = None, **only: Unpack[SeriesFilter]) -> pl.DataFrame:
    """Each series' overheads and achieved rates, with their percentage of the datasheet's peak."""
    rows = results(context, "parameters", required(context, calibration).calibration_id)
    return _filtered(context, rows.sort(*SERIES, "parameter", "ranks", "nodes", nulls_last=True), only)


def predict(
    context: Context,
    table: PathLike | pl.DataFrame | None,
    calibration: int | None,
    options: ReadOptions,
    columns: Mapping[str, str | int | bool | None],
) -> pl.DataFrame:
    """Predict an operation table, whose gaps `columns` fill, or the one shape that they give."""
    from calib.table_input import predict_request

    return predict_request(models_of(context, required(context, calibration)), table, columns, options)


def score(
    context: Context,
    table: PathLike | pl.DataFrame,
    by: str | Sequence[str] | None,
    seed: int | None,
    options: ReadOptions,
) -> pl.DataFrame:
    """The accuracy of any simulator's predictions, with intervals."""
    from calib.calibrate.scoring import score_predictions
    from calib.ingest.tables import read_scores
    from calib.table_input import as_frame

    rows = as_frame(table, read_scores, options)
    groups = [name.strip() for name in by.split(",") if name.strip()] if isinstance(by, str) else by
    try:
        scores = score_predictions(rows, groups, context.settings.catalogue(), seed=context.seed(seed))
    except InputError as error:
        raise InputError(f"{'The table' if isinstance(table, pl.DataFrame) else table}: {error}") from None
    for warning in scores.warnings:
        log.warning("%s", warning)
    return scores.frame


def export(context: Context, path: PathLike, *, calibration: int | None = None) -> pl.DataFrame:
    """Write a calibration as JSON for `calib.load_models`. Returns one row, which says what was written."""
    stored, target = required(context, calibration), safe_output(context, path)
    models = models_of(context, stored)
    replace_atomically(target, models.to_json(stored.calib_version))
    counts = {"series": len(models.series), "run_corrections": len(models.corrections)}
    return pl.from_dicts([{"path": str(target.absolute()), "calibration_id": stored.calibration_id, **counts}])


def _find(context: Context, connection: Connection, calibration: int | None) -> Calibration | None:
    found = calibrations.find(connection, calibration)
    if found is None and calibration is not None:
        latest = calibrations.find(connection)
        advice = f"They run from 1 to {latest.calibration_id}." if latest else "Run `calib fit` first."
        raise CalibError(f"{context.path}: there is no calibration {calibration}. {advice}")
    return found


def find(context: Context, calibration: int | None = None) -> Calibration | None:
    """The stored record of a calibration: the latest, or None if there is none yet."""
    with context.database.reading() as connection:
        return _find(context, connection, calibration)


def required(context: Context, calibration: int | None) -> Calibration:
    """The stored record of a calibration, which must exist."""
    found = find(context, calibration)
    if found is None:
        raise CalibError(f"{context.path}: there is no calibration yet. Run `calib fit` first.")
    return found


def results(context: Context, table: ResultTable, calibration: int | None) -> pl.DataFrame:
    """A calibration's rows of one table. It is empty, with its columns, while there is no calibration."""
    with context.database.reading() as connection:
        found = _find(context, connection, calibration)
        return calibrations.results(connection, table, found.parts if found else [])


def accuracy(context: Context, calibration: int | None = None) -> pl.DataFrame:
    """The report of a calibration, the series that take most time first."""
    return by_time(results(context, "accuracy", calibration))


def find_models(context: Context, calibration: int | None = None) -> "ModelSet | None":
    """The models of a calibration, or None if there is none yet."""
    found = find(context, calibration)
    return models_of(context, found) if found else None


def models_of(context: Context, stored: Calibration) -> "ModelSet":
    """The models that a calibration holds."""
    from calib.calibrate.model_set import ModelSet
    from calib.calibrate.prediction.document import decode_model

    documents = context.read(calibrations.model_documents, stored.parts)
    try:
        models = [decode_model(document) for document in documents.values()]
    except InputError as error:
        raise InputError(f"{context.path}: calibration {stored.calibration_id}: {error}") from None
    corrections = msgspec.json.decode(stored.corrections, type=list[dict[str, Any]])
    return ModelSet(models, context.catalogue, corrections, seed=stored.seed, calibration_id=stored.calibration_id)


def _filtered(context: Context, rows: pl.DataFrame, only: SeriesFilter) -> pl.DataFrame:
    if unknown := only.keys() - SeriesFilter.__annotations__.keys():
        raise TypeError(f"unexpected keyword {min(unknown)!r}")
    stored_names: dict[str, Callable[[str], str | None]] = {
        "op": canonical_op,
        "dtype": canonical_dtype,
        "device": lambda spelling: context.catalogue.resolve(spelling).id,
    }
    for name, spelling in only.items():
        if spelling is None or rows.is_empty():
            continue
        columns = [column for column in (name, f"from_{name}", f"to_{name}") if column in rows.columns]
        if not columns:
            raise CalibError(f"These rows have no {name} to choose by.")
        wanted = stored_names.get(name, str)(str(spelling)) or spelling
        matching = rows.filter(pl.any_horizontal(pl.col(columns) == wanted))
        if matching.is_empty():
            present = ", ".join(rows[columns[-1]].drop_nulls().unique().sort()) or "none"
            log.warning("No series matches %s %r. There are: %s.", name, spelling, present)
        rows = matching
    return rows
