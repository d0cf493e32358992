"""From frames of observations to periods."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
import polars as pl

from calib.calibrate.drift.periods import ABSENT, READING, Period, Records, Series, version_order
from calib.warehouse.columns import SERIES, SHAPE_COLUMNS, SHAPE_KEY
from calib.warehouse.operations import in_family

_NAMES = (*SERIES, "week", "version")


def hash_probe() -> int:
    """Differs between builds of Polars whose shape keys would differ."""
    return int(pl.select(pl.struct(text=pl.lit("probe"), number=pl.lit(1)).hash()).item())


def split_periods(observed: pl.DataFrame) -> Iterator[Period]:
    """The periods in a frame, week by week. Each may be only a part, so `whole_periods` must finish them."""
    coded = observed.with_columns(_codes()).with_row_index("row")
    readings = _readings(coded)
    described = coded.group_by(_NAMES).agg(
        "row",
        pl.col("driver").drop_nulls().unique(),
        operators=pl.struct("operator_code", "operator").filter(pl.col("operator").is_not_null()).unique(),
        hosts=pl.struct("hosts_code", "hosts").filter(pl.col("hosts").is_not_null()).unique(),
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
    return replace(
        parts[0],
        readings=readings.take(order),
        operators={code: name for part in parts for code, name in part.operators.items()},
        hosts={code: names for part in parts for code, names in part.hosts.items()},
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
        loads=frozenset(row["loads"]),
        undated_loads=frozenset(row["undated_loads"]),
    )
