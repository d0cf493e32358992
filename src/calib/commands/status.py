"""What the warehouse holds, and whether its calibration is up to date. It imports no model, so that it stays quick."""

import msgspec
import polars as pl
import xxhash

from calib.commands.context import Context
from calib.settings import Settings
from calib.version import __version__
from calib.warehouse.columns import FLAG, WHOLE, Schema
from calib.warehouse.store import calibrations
from calib.warehouse.store.database import Database
from calib.warehouse.store.status import counts, has_fit_inputs

COLUMNS: Schema = {
    **dict.fromkeys(("sources", "traces", "traces_with_kernels"), WHOLE),
    "replayable_ids": pl.List(WHOLE),
    **dict.fromkeys(("series", "parameters", "held_out_shapes", "calibration_id"), WHOLE),
    "needs_fit": FLAG,
}
_NO_WAREHOUSE: dict[str, object] = dict.fromkeys(COLUMNS, 0) | {
    "replayable_ids": [],
    "calibration_id": None,
    "needs_fit": False,
}


def status(context: Context, wait_s: float | None) -> pl.DataFrame:
    """One row of counts, with `needs_fit`."""
    if not context.database.exists():
        return pl.DataFrame([_NO_WAREHOUSE], COLUMNS)
    with (context.database if wait_s is None else Database(context.path, wait_s)).reading() as connection:
        latest = calibrations.find(connection)
        row = counts(connection, latest.parts if latest else []).row(0, named=True)
        needs_fit = has_fit_inputs(connection)
        if latest and needs_fit:  # a calibration with a --seed of its own is as good as any
            inputs = calibrations.labelled_sources(connection), calibrations.accepted_suspects(connection)
            needs_fit = latest.inputs_digest != digest_inputs(*inputs, context.with_settings(seed=latest.seed).settings)
    return pl.DataFrame([row | {"calibration_id": latest and latest.calibration_id, "needs_fit": needs_fit}], COLUMNS)


def digest_inputs(sources: pl.DataFrame, accepted: list[str], settings: Settings) -> str:
    """A fingerprint of all that a calibration rests on."""
    choices = (__version__, settings.seed, settings.margin, settings.catalogue().devices)
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode((choices, sources.rows(), accepted), order="sorted"))
