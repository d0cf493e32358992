"""calib's own operation table."""

from collections.abc import Callable
from functools import cache

import polars as pl

from calib.ingest.reading import Reading
from calib.ingest.sightings import table_sightings
from calib.ingest.tables.fields import BYTES, LABELS, MICROSECONDS, TORCH_DEVICES, Field, Units, Vocabulary
from calib.ingest.tables.sheet import quoted
from calib.ingest.tables.table import Table
from calib.warehouse.columns import MEASUREMENT_COLUMNS, SHAPE_COLUMNS, TEXT, TIMINGS, conform
from calib.warehouse.dtypes import canonical_dtype
from calib.warehouse.errors import InputError
from calib.warehouse.operations import FAMILIES, canonical_op, in_family
from calib.warehouse.shapes import DIMENSIONS, SHAPES, Family, ShapeColumn

UNKNOWN_OP = "unknown"
TIME_STEMS = ("time", "latency", "duration", "kernel_time", "measured", "median_time", "median", "elapsed", "runtime")
# The shape columns whose headers may carry a unit: the stems of such headers, and the units.
_WITH_UNITS: dict[str, tuple[tuple[str, ...], Units]] = {
    "bytes": (("size", "message_size", "payload", "bytes"), BYTES),
    **{name: ((name,), {"tokens": 1}) for name in DIMENSIONS if name.startswith("seq_")},
}

VOCABULARY = Vocabulary(
    Field("op", "text", ("operation", "op_name", "op_type", "collective")),
    Field("device", "text", ("gpu", "device_name", "gpu_name", "gpu_type", "accelerator"), impostors=TORCH_DEVICES),
    Field("dtype", "text", ("data_type", "precision")),
    Field("time_us", "real", stems=TIME_STEMS, units=MICROSECONDS, is_result=True),
    *(
        Field(name, "flag" if column.is_flag else "whole", column.spellings, *_WITH_UNITS.get(name, ()))
        for name, column in DIMENSIONS.items()
    ),
    *LABELS,
    Field("timing", "word"),
    Field("operator", "text"),
    Field("in_place", "flag"),
    Field("excluded", "text"),
    Field("hosts", "text", ("host", "hostname")),
    Field("driver", "text", ("driver_version",)),
)


def read_operations(table: Table) -> Reading:
    """Every row as a measurement. One that can't be modelled says why in `excluded`."""
    table.require(("op", "dtype", "time_us"), "an operation table")
    rows = conform(shapes_of(table), MEASUREMENT_COLUMNS)
    if (unknown := ~rows["timing"].is_in(TIMINGS)).any():
        row = unknown.arg_true()[0]
        raise InputError(
            f"{table.sheet.place(row)}: {quoted(rows['timing'][row])} is not a timing. Use one of {', '.join(TIMINGS)}."
        )
    drivers = rows["driver"].drop_nulls().unique().sort().to_list() if "driver" in table else []
    rows = rows.with_columns(pl.col("timing").fill_null("benchmark"), hosts=respelt(rows["hosts"], _sorted_hosts))
    return measurements_reading(table, rows, driver=",".join(drivers) or None)


def measurements_reading(
    table: Table,
    rows: pl.DataFrame,
    *,
    driver: str | None = None,
) -> Reading:
    """What any operation table holds, with its incomplete rows excluded and counted in a warning."""
    rows = conform(rows, MEASUREMENT_COLUMNS)
    faults = rows.select(_fault()).to_series()
    if faults.count():
        row = faults.is_not_null().arg_true()[0]
        first = f"{table.sheet.place(row % len(table))}: {faults[row]}"  # a wide row gives several measurements
        if not faults.has_nulls():
            raise InputError(
                f"{first}, and no other row can be used either. Correct the table, or see --map and --set."
            )
        table.warnings.append(f"{faults.count():,} of {len(rows):,} rows are kept but excluded; the first is {first}.")
    rows = rows.with_columns(pl.col("op").fill_null(UNKNOWN_OP), pl.col("excluded").fill_null(faults))
    return Reading(
        kind="op_table",
        tables={"measurements": rows.select(*MEASUREMENT_COLUMNS), "sightings": table_sightings(rows)},
        device_name=only_value(rows["device"]),
        hosts=only_value(rows["hosts"]),
        driver=driver,
        warnings=tuple(table.warnings),
    )


def shapes_of(table: Table) -> pl.DataFrame:
    """The table's fields with stored names and defaults. Shape cells that don't apply to a row's op are emptied."""
    table.require(("op",), "an operation table")
    rows = conform(table.known(), {"device": TEXT, "dtype": TEXT, **SHAPE_COLUMNS})
    rows = rows.with_columns(
        op=respelt(rows["op"], lambda op: canonical_op(op) or op), dtype=respelt(rows["dtype"], canonical_dtype)
    )
    for op in sorted(set(rows["op"].unique()) & FAMILIES.keys()):
        table.require(_required(FAMILIES[op]), f"a table of {op}")
    completed = rows.with_columns(_completed(column) for column in DIMENSIONS.values())
    if "nodes" in table and "timing" in table:  # a trace leaves `nodes` empty where it can't tell
        unknown = rows["nodes"].is_null() & (rows["timing"] != "benchmark").fill_null(False)
        completed = completed.with_columns(nodes=pl.when(~unknown).then("nodes"))
    return completed


def respelt(cells: pl.Series, spell: Callable[[str], str]) -> pl.Series:
    """Text cells through a function, which is called once for each distinct value."""
    spellings = {cell: spell(cell) for cell in cells.drop_nulls().unique()}
    return cells.replace(spellings) if spellings else cells


def only_value(cells: pl.Series) -> str | None:
    """What all of a text column says, if it says one thing."""
    distinct = cells.drop_nulls().unique()
    return str(distinct[0]) if len(distinct) == 1 else None


def _sorted_hosts(hosts: str) -> str:
    return ",".join(sorted(set(hosts.replace(",", " ").replace(";", " ").split())))


def _required(family: Family) -> list[str]:
    columns = (DIMENSIONS[name] for name in SHAPES[family] if name in DIMENSIONS)
    return [column.name for column in columns if not column.optional and _default(column, family) is None]


def _default(column: ShapeColumn, family: Family) -> int | str | None:
    # A benchmark of attention that leaves out its batch is more likely broken than run on one sequence.
    return None if (column.name, family) == ("batch", "attention") else column.default


@cache
def _completed(column: ShapeColumn) -> pl.Expr:
    """A shape column with its default filled in, and empty for the operations that don't have it."""
    cells = pl.col(column.name)
    given = pl.when(cells > 0).then(cells) if column.optional else cells
    by_family = (pl.when(in_family(each)).then(pl.coalesce(given, _default(column, each))) for each in column.families)
    return pl.coalesce(by_family).alias(column.name)


@cache
def _fault() -> pl.Expr:
    """Why a row is unfit for modelling; null if it is fit."""
    op = pl.col("op")
    sizes = [name for name, dtype in SHAPE_COLUMNS.items() if dtype.is_integer()]
    needed = {name: [each for each, family in FAMILIES.items() if name in _required(family)] for name in SHAPE_COLUMNS}
    faults = {
        "no op": op.is_null(),
        "unknown operation": ~op.is_in(list(FAMILIES)),
        "no time": pl.col("time_us").is_null(),
        "no dtype": pl.col("dtype").is_null(),
        **{f"no {name}": op.is_in(ops) & pl.col(name).is_null() for name, ops in needed.items() if ops},
        "negative dimension": pl.min_horizontal(sizes) < 0,
    }
    return pl.coalesce(pl.when(found).then(pl.lit(reason)) for reason, found in faults.items())
