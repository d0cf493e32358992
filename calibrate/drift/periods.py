"""A series' periods: one version in one ISO week, with its measurements as arrays."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime
from enum import IntEnum
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray
from packaging.version import InvalidVersion, Version

from calib.warehouse.columns import MAD_TO_SD, SERIES, SHAPE_COLUMNS, SHAPE_KEY, TEXT
from calib.warehouse.operations import COLLECTIVES, in_family

Array = NDArray[np.float64]
Indices = NDArray[np.intp]
Records = NDArray[np.void]

JOB_TIMING = "step"  # of the series of a traced job
ABSENT = -1  # a dimension that the shape doesn't have
MEDIAN_VARIANCE = np.pi / 2  # of a normal sample's median, over that of its mean
ROUNDING_US = 0.5
ID_BYTES = 5
LEAST_CALL_SD = 0.03  # assumed, not fitted: the spread between repeats of a call

# A year of 200 series is 10,000 periods, and a frame operation for each step of each would take minutes.
# Shapes of one `group` share a kernel, so their errors are clustered.
SHAPE = np.dtype([("key", "u8"), ("group", "u8"), ("operator", "u8"), ("dims", "i8", len(SHAPE_COLUMNS))])
_TIMED = [("shape", SHAPE), ("time_us", "f8"), ("calls", "i8"), ("log_sd", "f8"), ("source_id", "i8")]
# A shape in one source. `source_order` breaks ties by the source's content, not by when it was ingested.
READING = np.dtype([*_TIMED, ("hosts", "u8"), ("source_order", "u8")])
# A shape in one period. `noise` is the variance of its log time.
MEDIAN = np.dtype([*_TIMED, ("noise", "f8"), ("sources", "i8")])
# A part, operator or kernel in a job's mean step. A kernel's `owner` is the key of its operator, or 0.
ROW = np.dtype(
    [("key", "u8"), ("kind", "u1"), ("owner", "u8"), ("communication", "?"), ("calls", "f8"), ("time_us", "f8")]
)


class Row(IntEnum):
    """The `kind` of a ROW record."""

    PART = 0
    OPERATOR = 1
    KERNEL = 2


class Series(NamedTuple):
    """The labels that identify a series: one row of the accuracy report."""

    op: str
    dtype: str | None
    device: str
    cluster: str | None
    framework: str | None
    timing: str

    @property
    def order(self) -> tuple[tuple[bool, str], ...]:
        """A sort key, with missing labels first."""
        return tuple((label is not None, label or "") for label in self)

    @property
    def is_collective(self) -> bool:
        """Whether it has scales: ranks and nodes."""
        return self.op in COLLECTIVES

    @property
    def is_sweep(self) -> bool:
        """Whether it is a benchmark of a collective."""
        return self.is_collective and self.timing == "benchmark"

    @property
    def pool(self) -> str:
        """A name for the series whose weeks are likely to vary about as much."""
        return f"{'collectives' if self.is_collective else 'others'} {self.timing}"


@dataclass(frozen=True, slots=True)
class Profile:
    """A traced job's step: ROW records by key, and their times in each traced step. `flops` is 0 without shapes."""

    name: str | None
    world_size: int
    flops: float
    rows: Records
    steps_us: Array
    runs: tuple[int, ...]  # equal for the ranks that were recorded together


@dataclass(frozen=True, slots=True, kw_only=True)
class Period:
    """`readings` are sorted by shape key, then time. Their operators and hosts are codes of the names given here."""

    series: Series
    week: date
    version: str | None
    readings: Records
    operators: Mapping[int, str]
    hosts: Mapping[int, frozenset[str]]
    drivers: frozenset[str]
    loads: frozenset[datetime]
    undated_loads: frozenset[datetime]
    paths: Mapping[int, str]  # by source
    profile: Profile | None = None
    old_reader: bool = False  # whether the first release read some of its traces

    @property
    def label(self) -> str:
        """Such as `2026-W02 1.3.0rc10`."""
        return week_label(self.week) + (f" {self.version}" if self.version else "")

    @property
    def change_id(self) -> str:
        """The id of this period's comparison with those before it."""
        return change_id(*self.series, self.week, self.version)

    @property
    def of_unknown_place(self) -> bool:
        """Whether nothing says where the series was measured."""
        return self.series.cluster is None and self.series.framework is None


def week_label(week: date) -> str:
    """Such as `2026-W02`."""
    return f"{week:%G-W%V}"


def change_id(*names: object) -> str:
    """An id that depends on nothing but the names. The letter stops spreadsheets from reading `12e45` as a number."""
    text = "\0".join("\1" if name is None else str(name) for name in names)
    return "c" + hashlib.blake2b(text.encode(), digest_size=ID_BYTES).hexdigest()


def version_order(version: str | None) -> tuple[Any, ...]:
    """A sort key that puts 0.5.9 before 0.5.10, and a release candidate before its release."""
    if version is None:
        return (0,)
    try:
        return (1, Version(version), version)
    except InvalidVersion:
        parts = re.split(r"([0-9]+)", version)
        return (2, [int(part) if index % 2 else part for index, part in enumerate(parts)], version)


def runs_of_keys(readings: Records) -> tuple[Indices, Indices]:
    """Where each shape's readings start, and how many there are."""
    _, starts, counts = np.unique(readings["shape"]["key"], return_index=True, return_counts=True)
    return starts, counts


def shape_medians(readings: Records) -> Records:
    """Each shape's median over the sources that measured it."""
    starts, sources = runs_of_keys(readings)
    middle = readings.take(starts + (sources - 1) // 2)
    log_us = np.log(readings["time_us"])
    calls = np.add.reduceat(readings["calls"], starts)
    within = np.add.reduceat(np.nan_to_num(readings["log_sd"]) ** 2 * readings["calls"], starts) / calls
    centred = log_us - np.repeat(np.add.reduceat(log_us, starts) / sources, sources)
    between = np.add.reduceat(centred**2, starts) / np.maximum(sources - 1, 1)

    medians = np.empty(len(starts), MEDIAN)
    medians["shape"], medians["source_id"], medians["calls"] = middle["shape"], middle["source_id"], calls
    medians["sources"] = sources
    medians["time_us"] = (middle["time_us"] + readings["time_us"][starts + sources // 2]) / 2
    medians["log_sd"] = np.where(calls > 1, np.sqrt(within + between), np.nan)
    # Older profilers round to whole microseconds, and no number of calls averages that out of a median.
    rounding = np.where(middle["time_us"] % 1 == 0, ROUNDING_US / medians["time_us"], 0)
    medians["noise"] = MEDIAN_VARIANCE * (within / calls + between / sources) + rounding**2
    return medians


def match_shapes(ours: Records, theirs: Records) -> tuple[Indices, Indices]:
    """The positions, in each of two sets of records, of the shapes that they share."""
    _, here, there = np.intersect1d(ours["shape"]["key"], theirs["shape"]["key"], True, return_indices=True)
    return here, there


def dimension(shapes: Records, name: str) -> NDArray[np.int64]:
    """One shape column of SHAPE records."""
    return np.asarray(shapes["dims"][:, list(SHAPE_COLUMNS).index(name)])


def can_be_fitted(series: Series, shapes: Records) -> NDArray[np.bool_]:
    """All SHAPE records but collectives of unknown nodes, which a model would take for one node."""
    return np.asarray((dimension(shapes, "nodes") != ABSENT) | (not series.is_collective))


def robust_sd(values: Array) -> float:
    """The standard deviation that the median absolute deviation implies."""
    return MAD_TO_SD * float(np.median(np.abs(values - np.median(values))))


def shape_frame(shapes: Records, operators: Mapping[int, str]) -> pl.DataFrame:
    """SHAPE records as the columns of SHAPE_KEY."""
    return pl.DataFrame(_shape_columns(shapes, operators))


def series_frame(series: Series, shapes: Records, operators: Mapping[int, str], **more: NDArray[Any]) -> pl.DataFrame:
    """SHAPE records as a cost model takes them, with any more columns."""
    labels = [pl.Series(name, [getattr(series, name)] * len(shapes), TEXT) for name in ("op", "dtype")]
    return pl.DataFrame([*_shape_columns(shapes, operators), *labels, *(pl.Series(*its) for its in more.items())])


def _shape_columns(shapes: Records, operators: Mapping[int, str]) -> list[pl.Series]:
    """Built without expressions, whose planning would be a quarter of the cost of replaying a history."""
    codes, places = np.unique(shapes["operator"], return_inverse=True)
    columns = [pl.Series("operator", [operators.get(code) for code in codes.tolist()], TEXT).gather(places)]
    for (name, dtype), values in zip(SHAPE_COLUMNS.items(), np.ascontiguousarray(shapes["dims"].T), strict=True):
        columns.append(pl.Series(name, values).set(pl.Series(values == ABSENT), None).cast(dtype))
    return columns


def hash_probe() -> int:
    """Differs between builds of Polars whose shape keys would differ."""
    return int(pl.select(pl.struct(text=pl.lit("probe"), number=pl.lit(1)).hash()).item())


def split_periods(observed: pl.DataFrame) -> Iterator[Period]:
    """The periods in a frame, week by week. Each may be only a part, so `whole_periods` must finish them."""
    coded = observed.with_columns(_codes()).with_row_index("row")
    readings = _readings(coded)
    described = coded.group_by(*SERIES, "week", "version").agg(
        "row",
        pl.col("driver").drop_nulls().unique(),
        pl.col("old_reader").any(),
        operators=pl.struct("operator_code", "operator").filter(pl.col("operator").is_not_null()).unique(),
        hosts=pl.struct("hosts_code", "hosts").filter(pl.col("hosts").is_not_null()).unique(),
        paths=pl.struct("source_id", "path").unique(),
        loads=pl.col("loaded_at").unique(),
        undated_loads=pl.col("loaded_at").filter("undated").unique(),
    )
    ordered = described.sort("week")
    for row, members in zip(ordered.drop("row").iter_rows(named=True), ordered["row"], strict=True):
        yield _period(row, readings.take(members.to_numpy()))


def whole_periods(parts: Iterable[Period]) -> list[Period]:
    """Join the parts of one week's periods, and put each series' versions in order."""
    ordered = sorted(parts, key=lambda part: (part.series.order, version_order(part.version)))
    return [_joined(list(its)) for _, its in groupby(ordered, lambda part: (part.series, part.version))]


def _joined(parts: list[Period]) -> Period:
    readings = np.concatenate([part.readings for part in parts]) if len(parts) > 1 else parts[0].readings
    order = np.lexsort((readings["hosts"], readings["source_order"], readings["time_us"], readings["shape"]["key"]))
    return replace(joined_origins(parts), readings=readings.take(order))


def joined_origins(parts: Sequence[Period]) -> Period:
    """The first part, with the names, hosts and sources of them all."""
    return replace(
        parts[0],
        paths={source: path for part in parts for source, path in part.paths.items()},
        operators={code: name for part in parts for code, name in part.operators.items()},
        hosts={code: names for part in parts for code, names in part.hosts.items()},
        old_reader=any(part.old_reader for part in parts),
        drivers=frozenset().union(*(part.drivers for part in parts)),
        loads=frozenset().union(*(part.loads for part in parts)),
        undated_loads=frozenset().union(*(part.undated_loads for part in parts)),
    )


def _codes() -> list[pl.Expr]:
    key = pl.struct(SHAPE_KEY).hash()
    group = (
        pl.when(in_family("gemm"))
        .then(pl.struct("n", "k").hash())
        .when(in_family("attention"))
        .then(pl.struct("heads", "kv_heads", "head_dim", "window").hash())
        .otherwise(key)
    )
    return [
        pl.col("source_order").hash(),
        key.alias("key"),
        group.alias("group"),
        pl.col("operator").hash().alias("operator_code"),
        pl.col("hosts").hash().alias("hosts_code"),
    ]


def _readings(coded: pl.DataFrame) -> Records:
    readings = np.empty(len(coded), READING)
    for field, column in (("key", "key"), ("group", "group"), ("operator", "operator_code")):
        readings["shape"][field] = coded[column].to_numpy()
    readings["shape"]["dims"] = coded.select(pl.col(SHAPE_COLUMNS).cast(pl.Int64).fill_null(ABSENT)).to_numpy()
    for field in ("time_us", "calls", "log_sd", "source_id", "source_order"):
        readings[field] = coded[field].to_numpy()
    readings["hosts"] = coded["hosts_code"].to_numpy()
    return readings


def _period(row: dict[str, Any], readings: Records) -> Period:
    return Period(
        series=Series(*(row[name] for name in SERIES)),
        week=row["week"],
        version=row["version"],
        readings=readings,
        operators={its["operator_code"]: its["operator"] for its in row["operators"]},
        hosts={its["hosts_code"]: frozenset(its["hosts"].split(",")) for its in row["hosts"]},
        drivers=frozenset(row["driver"]),
        old_reader=row["old_reader"],
        paths={its["source_id"]: its["path"] for its in row["paths"]},
        loads=frozenset(row["loads"]),
        undated_loads=frozenset(row["undated_loads"]),
    )
