"""The ways to hand calib a table: a file, a frame, or one row by keywords."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import polars as pl

from calib.calibrate.model_set import ModelSet
from calib.ingest.reading import ReadOptions
from calib.warehouse.columns import SERIES, SHAPE_KEY
from calib.warehouse.errors import CalibError, InputError
from calib.warehouse.traits import TRAITS

Table = str | os.PathLike[str] | pl.DataFrame
Cell = str | int | bool | None

KEYWORDS = (*SERIES, *SHAPE_KEY, *TRAITS)


def as_frame(table: Table, read: Callable[[Path, ReadOptions], pl.DataFrame], options: ReadOptions) -> pl.DataFrame:
    """Read a file, or give a frame the renamed and added columns that a file would get."""
    if isinstance(table, str | os.PathLike):
        return read(Path(table).expanduser(), options)
    if not isinstance(table, pl.DataFrame):
        raise CalibError(f"The table must be a path or a Polars frame, not a {type(table).__name__}.")
    try:
        renamed = table.rename(dict(options.renames))
    except pl.exceptions.PolarsError as error:
        raise CalibError(f"Can't rename the table's columns: {str(error).splitlines()[0]}") from None
    absent = {name: pl.lit(value) for name, value in options.constants.items() if name not in renamed.columns}
    return renamed.with_columns(**absent)


def predict_request(
    models: ModelSet, table: Table | None, keywords: Mapping[str, Cell], options: ReadOptions
) -> pl.DataFrame:
    """Predict a table, whose gaps the keywords fill, or the one shape that they give."""
    if table is None:
        return models.predict(pl.DataFrame([_one_cell(name, value) for name, value in one_shape(keywords).items()]))
    given = _given(keywords)
    rows = as_frame(table, _shapes_reader(given), options)
    return models.predict(rows.with_columns(_filled(rows, name, value) for name, value in given.items()))


def one_shape(keywords: Mapping[str, Cell]) -> dict[str, Cell]:
    """The cells of a shape that is given by keywords."""
    given = _given(keywords)
    if not {"op", "device"} <= given.keys():
        raise CalibError("Give a table, or one shape: its op, device, dtype and dimensions.")
    for name, value in given.items():
        if isinstance(value, tuple | list):
            raise InputError(f"{name} is {value!r}. Give one plain value, or a table of shapes.")
    return given


def _given(keywords: Mapping[str, Cell]) -> dict[str, Cell]:
    if unknown := keywords.keys() - set(KEYWORDS):
        raise CalibError(f"{min(unknown)!r} is not a column of an operation table. They are {', '.join(KEYWORDS)}.")
    return {name: value for name, value in keywords.items() if value is not None}


def _one_cell(name: str, value: Cell) -> pl.Series:
    too_large = isinstance(value, int) and value.bit_length() >= 64
    return pl.Series(name, [str(value) if too_large else value])


def _filled(rows: pl.DataFrame, name: str, value: Cell) -> pl.Expr:
    cell = pl.lit(_one_cell(name, value)).first()
    return pl.coalesce(name, cell) if name in rows.columns else cell


def _shapes_reader(given: Mapping[str, Cell]) -> Callable[[Path, ReadOptions], pl.DataFrame]:
    def read(path: Path, options: ReadOptions) -> pl.DataFrame:
        from calib.ingest.tables import read_shapes

        # The reader checks each row's operation and fills in default dimensions, so it must know these beforehand.
        early = {name: str(value) for name, value in given.items() if name in ("op", *SHAPE_KEY)}
        return read_shapes(path, replace(options, constants={**options.constants, **early}))

    return read
