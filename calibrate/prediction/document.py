"""Models as versioned JSON of plain numbers and arrays: all of them in an export, or one in the warehouse."""

from collections.abc import Callable
from typing import Any

import msgspec
import polars as pl

from calib.calibrate.models import CostModel
from calib.calibrate.models.design import PHYSICS, missing_rates
from calib.calibrate.models.regression import length_names
from calib.calibrate.models.shape_arrays import Shapes, key_names
from calib.calibrate.models.traced import TraceModel
from calib.calibrate.prediction.series import LabelledModel
from calib.calibrate.prediction.spread import Spreads
from calib.warehouse.devices import Device
from calib.warehouse.errors import InputError
from calib.warehouse.operations import FAMILIES, in_family
from calib.warehouse.shapes import DIMENSIONS, SHAPES, Family

FORMAT = "calib-models"
ADVICE = "Write it again with `calib export`."

StoredModel = LabelledModel | TraceModel | Spreads
_KINDS: dict[str, type[StoredModel]] = {"series": LabelledModel, "traces": TraceModel, "spreads": Spreads}


def _keep_treating_traces_alike(model: dict[str, Any]) -> None:
    model["tells_traces_apart"] = False


# A model's numbers mean something only beside the terms and features that they were fitted with. Whoever changes those
# appends a function here, which raises the version. It rewrites the JSON of one model of the version before (a
# `CostModel`, which has a `family`, or a `TraceModel`), so that it predicts as it did: a new term gets a negligible
# coefficient, and a new feature a vast length. A new shape column needs none, since it has a default.
UPGRADES: list[Callable[[dict[str, Any]], None]] = [_keep_treating_traces_alike]


class _StoredHeader(msgspec.Struct):
    format_version: int = 1
    kind: str = "series"


class _Header(msgspec.Struct):
    format: str
    format_version: int


class Document(_Header):
    """A calibration, with no dates, paths or ids, so that the same data always gives the same bytes."""

    calib_version: str
    seed: int
    devices: list[Device]
    models: list[LabelledModel]
    corrections: list[dict[str, Any]]
    trace_models: list[TraceModel] = []
    spreads: Spreads = Spreads()


def format_version() -> int:
    """The version that this calib writes."""
    return len(UPGRADES) + 1


def encode_model(model: StoredModel) -> str:
    """A model as the warehouse stores it."""
    kind = next(name for name, its_type in _KINDS.items() if isinstance(model, its_type))
    header = _StoredHeader(format_version(), kind)
    return msgspec.json.encode(msgspec.structs.asdict(header) | msgspec.structs.asdict(model)).decode()


def decode_model(text: str) -> StoredModel:
    """Read a stored model, of this version or an earlier one."""
    header = msgspec.json.decode(text, type=_StoredHeader)
    _refuse_newer(header.format_version)
    if header.format_version == format_version() or header.kind == "spreads":
        stored = msgspec.json.decode(text, type=_KINDS[header.kind])
    else:
        stored = msgspec.convert(_upgraded(msgspec.json.decode(text), header.format_version), _KINDS[header.kind])
    if isinstance(stored, LabelledModel):
        _add_shape_columns(stored.model)
    return stored


def _add_shape_columns(model: CostModel) -> None:
    """Give a model's shapes, by their defaults, the columns that were added after it was stored."""
    if absent := [name for name in SHAPES[model.family] if name not in model.shapes]:
        keys = Shapes.of(pl.DataFrame(model.shapes)).keys(model.family)
        model.shapes.update(keys.select(absent).to_dict(as_series=False))


def _refuse_newer(version: int) -> None:
    if version > format_version():
        raise InputError(
            f"its models were written by a newer calib (format {version}; this one reads up to {format_version()}). "
            "Upgrade calib."
        )


def _upgraded(stored: dict[str, Any], version: int) -> dict[str, Any]:
    for upgrade in UPGRADES[version - 1 :]:
        upgrade(stored.get("model", stored))
    return stored


def _decode_version(text: bytes | str, version: int) -> Document:
    if version == format_version():
        return msgspec.json.decode(text, type=Document)
    older = msgspec.json.decode(text)
    for stored in (*older["models"], *older.get("trace_models", ())):
        _upgraded(stored, version)
    return msgspec.convert(older, Document)


def decode_document(text: bytes | str) -> Document:
    """Read and check an export."""
    try:
        header = msgspec.json.decode(text, type=_Header)
    except msgspec.ValidationError:
        header = _Header("", 0)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"damaged, or not JSON ({error}). {ADVICE}") from None
    if header.format != FORMAT or header.format_version < 1:
        raise InputError("not a file of calib's models. Make one with `calib export`.")
    _refuse_newer(header.format_version)
    try:
        document = _decode_version(text, header.format_version)
    except (msgspec.DecodeError, LookupError, TypeError) as error:
        raise InputError(f"damaged: {error}. {ADVICE}") from None
    for index, labelled in enumerate(document.models):
        if field := _inconsistent_field(labelled.model):
            raise InputError(f"damaged: `$.models[{index}].model.{field}` doesn't suit the rest of the model. {ADVICE}")
        _add_shape_columns(labelled.model)
    for index, pool in enumerate(document.trace_models):
        if not _has_sound_calls(pool):
            raise InputError(f"damaged: `$.trace_models[{index}].calls` doesn't suit the rest of the model. {ADVICE}")
    return document


def _has_sound_calls(pool: TraceModel) -> bool:
    try:
        calls = pool.frame
    except (KeyError, TypeError, OverflowError, pl.exceptions.PolarsError):
        return False
    needed = (
        pl.col(name).is_not_null() | ~in_family(family)
        for name, column in DIMENSIONS.items()
        for family in column.families
        if column.default is None and not (column.optional or column.is_flag)
    )
    sound = pl.all_horizontal(
        pl.col("place").is_between(0, len(pool.places) - 1),
        pl.col("op").is_in(list(FAMILIES)) & ~in_family("collective"),
        pl.col("time_us", "calls") > 0,
        *needed,
    )
    return all(place.device in pool.devices for place in pool.places) and bool(
        calls.select(sound.fill_null(False).all()).item()
    )


def _inconsistent_field(model: CostModel) -> str | None:
    """The first field that breaks a rule which its type can't state."""
    terms = PHYSICS[model.family].terms
    rules: dict[str, Callable[[], bool]] = {
        "time_us": lambda: len(model.time_us) == len(model.calls) > 0,
        "shapes": lambda: _has_sound_shapes(model),
        "rates": lambda: not missing_rates(model.family, model.rates),
        "coefficients": lambda: model.coefficients.keys() == terms.keys(),
        "sharpness": lambda: model.sharpness > 1,
        "covariance": lambda: [len(row) for row in model.covariance] == [len(terms) + 1] * (len(terms) + 1),
        "lengths": lambda: model.lengths.keys() == set(length_names(model.family)),
    }
    return next((field for field, holds in rules.items() if not holds()), None)


def _has_sound_shapes(model: CostModel) -> bool:
    names = set(key_names(model.family))
    later = {name for name, column in DIMENSIONS.items() if column.since > 1}
    if not names - later <= model.shapes.keys() <= names:
        return False
    return all(
        len(column) == len(model.time_us) and all(_is_sound(name, cell, model.family) for cell in set(column))
        for name, column in model.shapes.items()
    )


def _is_sound(name: str, cell: object, family: Family) -> bool:
    if cell is None:
        return name == "operator" or (name in DIMENSIONS and DIMENSIONS[name].optional)
    if name in ("op", "operator"):
        return isinstance(cell, str) and (name == "operator" or FAMILIES.get(cell) == family)
    return isinstance(cell, bool) if DIMENSIONS[name].is_flag else type(cell) is int and 0 < cell < 2**63
