"""The columns of the frames that pass between packages."""

from collections.abc import Mapping
from functools import cache

import polars as pl

from calib.warehouse.shapes import DIMENSIONS
from calib.warehouse.traits import TRAIT_COUNTS

Schema = Mapping[str, pl.DataType]

TEXT, WHOLE, REAL, FLAG = pl.String(), pl.Int64(), pl.Float64(), pl.Boolean()
MOMENT = pl.Datetime("us")  # always UTC

SERIES = ("op", "dtype", "device", "cluster", "framework", "timing")
TIMINGS = ("kernel", "benchmark", "host", "upper_bound")
MAD_TO_SD = 1.4826  # a `log_sd`, like every robust spread, is this many median absolute deviations

LABEL_COLUMNS: Schema = {"cluster": TEXT, "framework": TEXT, "version": TEXT, "measured_at": MOMENT}
SHAPE_COLUMNS: Schema = {name: FLAG if column.is_flag else WHOLE for name, column in DIMENSIONS.items()}
# What tells two shapes of a series apart. In aggregated frames `operator` is null unless the op is memory-bound.
SHAPE_KEY = ("operator", *SHAPE_COLUMNS)
TRAIT_COLUMNS: Schema = {"variant": TEXT, **dict.fromkeys(TRAIT_COUNTS, WHOLE)}

MEASUREMENT_COLUMNS: Schema = {
    "op": TEXT,
    "operator": TEXT,
    "dtype": TEXT,
    "device": TEXT,
    "timing": TEXT,
    **LABEL_COLUMNS,
    **SHAPE_COLUMNS,
    "in_place": FLAG,
    "time_us": REAL,
    "excluded": TEXT,
    "hosts": TEXT,  # sorted and comma-separated
    "step": WHOLE,
    "annotation": TEXT,  # the user's innermost annotated range around the call
    "collective_id": TEXT,  # equal on every rank of a job that took part in one collective
    **TRAIT_COLUMNS,
}


@cache  # built for every file
def _nulls(name: str, dtype: pl.DataType) -> pl.Expr:
    return pl.lit(None, dtype).alias(name)


def conform(frame: pl.DataFrame, schema: Schema) -> pl.DataFrame:
    """Give a frame the schema's types, and null columns for those that it lacks. Other columns stay."""
    present = frame.schema
    return frame.with_columns(
        pl.col(name).cast(dtype) if name in present else _nulls(name, dtype)
        for name, dtype in schema.items()
        if present.get(name) != dtype
    )
