"""Exported models, for use inside a simulator. Nothing here opens a warehouse."""

import os
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import polars as pl

from calib.calibrate.model_set import ModelSet
from calib.ingest.reading import ReadOptions
from calib.ingest.text import decode_text
from calib.table_input import Cell, Table, predict_request
from calib.warehouse.columns import SERIES, TEXT, WHOLE
from calib.warehouse.errors import CalibError, InputError

REMEMBERED_SHAPES = 100_000  # a simulator asks for the same few shapes again and again


@dataclass(frozen=True, slots=True)
class Cost:
    """One shape's predicted time, with its 90% interval."""

    predicted_us: float
    low_us: float
    high_us: float
    extrapolated: bool
    basis: str


class Models:
    """The operation models of one calibration."""

    def __init__(self, models: ModelSet) -> None:
        self._models = models
        self._remembered_cost = lru_cache(REMEMBERED_SHAPES)(self._cost)

    def __repr__(self) -> str:
        return f"<calib models of {len(self._models.series)} series>"

    def __reduce__(self) -> tuple[type["Models"], tuple[ModelSet]]:
        """A simulator may send its models to worker processes; the memory of shapes stays behind."""
        return Models, (self._models,)

    @property
    def series(self) -> pl.DataFrame:
        """What was measured: one row per series, with its number of `shapes`."""
        schema = {**dict.fromkeys(SERIES, TEXT), "shapes": WHOLE}
        return pl.DataFrame([[getattr(s, name) for name in schema] for s in self._models.series], schema, orient="row")

    def predict(self, table: Table | None = None, **columns: Cell) -> pl.DataFrame:
        """Operations' times with 90% intervals, as `Warehouse.predict` gives them.

        Args:
            table: An operation table, as a file or a frame. Without it, `columns` give one shape.
            columns: `op`, `device`, `dtype`, labels and shape columns. They fill what a table lacks or leaves empty.

        >>> shapes = pl.DataFrame({"m": [128, 256], "n": 2048, "k": 1024})
        >>> len(calib.load_models("models.json").predict(shapes, op="gemm", device="a100", dtype="bf16"))
        2
        """
        return predict_request(self._models, table, columns, ReadOptions())

    def cost(self, **shape: Cell) -> Cost:
        """One shape's time, which is remembered for the next call. Raises `CalibError` if no model covers it.

        Args:
            shape: `op`, `device`, `dtype`, labels and shape columns.

        >>> cost = calib.load_models("models.json").cost(op="gemm", device="a100", dtype="bf16", m=100, n=2048, k=1024)
        >>> cost.low_us < cost.predicted_us < cost.high_us
        True
        """
        return self._remembered_cost(**shape)

    def _cost(self, **shape: Cell) -> Cost:
        row = self.predict(None, **shape).select(Cost.__slots__).row(0, named=True)
        if row["predicted_us"] is None:
            raise CalibError(f"No prediction: {row['basis']}.")
        return Cost(**row)


def load_models(path: str | os.PathLike[str]) -> Models:
    """Read what `calib export` or `calib recalibrate` wrote. It predicts exactly as the warehouse does.

    Args:
        path: The JSON file.

    >>> "gemm" in calib.load_models("models.json").series["op"]
    True
    """
    try:
        return Models(ModelSet.from_json(decode_text(Path(path).expanduser().read_bytes())))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. `calib export PATH` writes such a file.") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
