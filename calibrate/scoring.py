"""The accuracy of someone else's predictions, by the statistics that calib reports for its own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from difflib import get_close_matches

import polars as pl

from calib.calibrate.accuracy import Accuracy, summarise
from calib.calibrate.prediction.requests import stored_names
from calib.warehouse.columns import REAL, SERIES, SHAPE_KEY, TEXT, WHOLE
from calib.warehouse.devices import Catalogue
from calib.warehouse.errors import InputError
from calib.warehouse.operations import FAMILIES

KNOWN_OPS = (*FAMILIES, "training_step")
MOST_NAMED = 5
RESPELT = ("op", "dtype", "device")
FIGURES = {"shapes": WHOLE, "calls": WHOLE, **{field.name: REAL for field in fields(Accuracy)}}


@dataclass(frozen=True, slots=True)
class _Kind:
    measured: str
    predicted: str
    groups: tuple[str, ...]
    shape: tuple[str, ...]  # rows that agree in these columns are repeats


KINDS = (
    _Kind("time_us", "predicted_us", SERIES, (*SERIES, *SHAPE_KEY)),
    _Kind("step_time_s", "predicted_step_time_s", ("device", "gpu", "cluster", "framework"), ()),
)


@dataclass(frozen=True, slots=True)
class Scores:
    """One row per group, and what is doubtful about the table."""

    frame: pl.DataFrame
    warnings: list[str]


def score_predictions(table: pl.DataFrame, by: Sequence[str] | None, catalogue: Catalogue, *, seed: int) -> Scores:
    """Group by `by`, or by the series' columns that the table has."""
    kind = next((kind for kind in KINDS if {kind.measured, kind.predicted} <= set(table.columns)), None)
    if kind is None:
        raise InputError("it needs time_us and predicted_us, or step_time_s and predicted_step_time_s. Try --map.")
    filled = [name for name in table.columns if table[name].null_count() < len(table)]
    groups = [name for name in kind.groups if name in filled] if by is None else list(dict.fromkeys(by))
    _check_groups(groups, table, kind)
    names = [pl.Series(name, stored_names(table[name], name, catalogue), TEXT) for name in RESPELT if name in filled]
    numbers = table.with_columns(*names, _numbers(table, kind.measured), _numbers(table, kind.predicted))
    usable = numbers.filter(pl.col(kind.measured, kind.predicted).is_finite(), pl.col(kind.measured) > 0)
    if usable.is_empty():
        raise InputError(f"no row has both a positive {kind.measured} and a {kind.predicted}.")
    shapes = _per_shape(usable, kind, groups, filled)
    parts = shapes.sort(groups, nulls_last=True, maintain_order=True).partition_by(groups) if groups else [shapes]
    scores = pl.concat(_score(part, kind, groups, seed) for part in parts)
    return Scores(scores, list(_warnings(scores, len(table) - len(usable))))


def _warnings(scores: pl.DataFrame, unscored_rows: int) -> Iterator[str]:
    if unscored_rows:
        yield f"Rows left out for lack of a prediction or of a positive time: {unscored_rows:,}."
    ops = scores["op"].drop_nulls().unique(maintain_order=True).to_list() if "op" in scores.columns else []
    if unknown := [op for op in ops if op not in KNOWN_OPS]:
        named = [_with_likeliest(op) for op in unknown[:MOST_NAMED]] + ["…"] * (len(unknown) > MOST_NAMED)
        yield f"Operations that calib doesn't know are scored apart, as spelt: {', '.join(named)}."


def _with_likeliest(op: str) -> str:
    return repr(op) + "".join(f" (did you mean {near}?)" for near in get_close_matches(op.lower(), KNOWN_OPS, n=1))


def _check_groups(groups: list[str], table: pl.DataFrame, kind: _Kind) -> None:
    usable = [name for name in table.columns if name not in (*FIGURES, kind.measured, kind.predicted)]
    for name in groups:
        if name not in usable:
            raise InputError(f"can't group by {name!r}. Choose from {', '.join(usable) or 'no columns'}.")


def _numbers(table: pl.DataFrame, name: str) -> pl.Series:
    try:
        return table[name].cast(REAL)
    except pl.exceptions.PolarsError:
        raise InputError(f"column {name!r} must hold numbers.") from None


def _per_shape(rows: pl.DataFrame, kind: _Kind, groups: list[str], filled: list[str]) -> pl.DataFrame:
    """Repeats become their median. Rows with different predictions are different shapes, whatever the columns say."""
    shape = [name for name in kind.shape if name in filled]
    if not set(shape) & set(SHAPE_KEY):
        return rows.select(*groups, kind.measured, kind.predicted, calls=1)
    keys = dict.fromkeys([*groups, *shape, kind.predicted])
    return rows.group_by(*keys, maintain_order=True).agg(pl.col(kind.measured).median(), calls=pl.len())


def _score(shapes: pl.DataFrame, kind: _Kind, groups: list[str], seed: int) -> pl.DataFrame:
    accuracy = summarise(shapes[kind.predicted], shapes[kind.measured], seed=seed, calls=shapes["calls"])
    figures = pl.from_dicts([{"shapes": len(shapes), "calls": shapes["calls"].sum(), **accuracy.as_row()}], FIGURES)
    return shapes.head(1).select(groups).hstack(figures) if groups else figures
