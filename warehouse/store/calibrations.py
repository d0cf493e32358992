"""Storing calibrations, and reading them back."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, fields
from datetime import datetime
from typing import Literal

import polars as pl

from calib.warehouse.operations import MEMORY_BOUND
from calib.warehouse.store.database import Connection, insert, query
from calib.warehouse.store.observations import SHAPE_SQL, USABLE_SQL

ResultTable = Literal["accuracy", "held_out", "parameters", "generation_errors"]
LARGEST_ID = 2**31 - 1

_SOURCES = """
select source_id, digest, path, device, cluster, framework, version, measured_at, dated_by, ingested_at, revision
from _store.sources order by source_id
"""
_PERIOD = """
op, dtype, device, cluster, framework, timing, coalesce(version, '') as version,
date_trunc('week', measured_at)::date as week, source_id
"""
_SERIES_SOURCES = f"""
select periods.*, path, job, dated_by
from (select distinct {_PERIOD}, hosts from _store.measurements where excluded is null) as periods
join _store.sources using (source_id)
"""
_SHAPE_TIMES = f"""
select {_PERIOD}, case when list_contains($memory_bound, op) then operator end as operator,
       {SHAPE_SQL},
       median(time_us) as time_us, count(*) as calls
from _store.measurements_of(list_min($sources), list_max($sources))
where {USABLE_SQL} and source_id in (select unnest($sources::integer[]))
group by all
"""


@dataclass(frozen=True, slots=True, kw_only=True)
class Calibration:
    """A row of `_store.calibrations`."""

    calibration_id: int
    created_at: datetime
    seed: int
    calib_version: str
    inputs_digest: str
    source_ids: list[int]
    parts: list[str]
    corrections: str
    warnings: list[str]


_COLUMNS = ", ".join(field.name for field in fields(Calibration))


def labelled_sources(connection: Connection) -> pl.DataFrame:
    """All that is known of each source and could change a fit."""
    return query(connection, _SOURCES)


def accepted_suspects(connection: Connection) -> list[str]:
    """The changes whose acceptance brings some hosts' measurements back into the fit."""
    sql = "select change_id from _store.acceptances where verdict = 'suspect' order by all"
    return query(connection, sql)["change_id"].to_list()


def series_sources(connection: Connection) -> pl.DataFrame:
    """Which sources and hosts each series has in each period."""
    return query(connection, _SERIES_SOURCES)


def shape_times(connection: Connection, source_ids: Sequence[int]) -> pl.DataFrame:
    """Each shape's median time in each period of some sources."""
    return query(connection, _SHAPE_TIMES, {"memory_bound": list(MEMORY_BOUND), "sources": source_ids})


def find(connection: Connection, calibration_id: int | None = None) -> Calibration | None:
    """A calibration; the latest, if no id is given."""
    if calibration_id is not None and not 0 < calibration_id <= LARGEST_ID:
        return None
    rows = query(
        connection,
        f"select {_COLUMNS} from _store.calibrations "
        "where calibration_id = coalesce(?, (select max(calibration_id) from _store.calibrations))",
        [calibration_id],
    )
    return Calibration(**rows.row(0, named=True)) if len(rows) else None


def results(connection: Connection, table: ResultTable, parts: Sequence[str]) -> pl.DataFrame:
    """The rows that some parts have in a table."""
    wanted = "digest in (select unnest(?::varchar[]))"
    return query(connection, f"select * exclude (digest) from _store.{table} where {wanted} order by all", [parts])


def model_documents(connection: Connection, digests: Sequence[str]) -> dict[str, str]:
    """Those of some models that are stored, as JSON by digest."""
    sql = "select digest, document from _store.models where digest in (select unnest(?::varchar[]))"
    return dict(query(connection, sql, [digests]).iter_rows())


def store_parts(connection: Connection, parts: Mapping[str, Mapping[str, pl.DataFrame]]) -> None:
    """Add the parts that aren't there yet; each is its rows by table. Call it inside a transaction."""
    present = set(query(connection, "select distinct unnest(parts) as digest from _store.calibrations")["digest"])
    for table, frames in _by_table({digest: rows for digest, rows in parts.items() if digest not in present}):
        insert(connection, table, pl.concat(frames, how="vertical_relaxed"))


def _by_table(parts: Mapping[str, Mapping[str, pl.DataFrame]]) -> Iterable[tuple[str, list[pl.DataFrame]]]:
    frames: dict[str, list[pl.DataFrame]] = {}
    for digest, tables in parts.items():
        for table, rows in tables.items():
            if len(rows):
                frames.setdefault(table, []).append(rows.with_columns(digest=pl.lit(digest)))
    return frames.items()


def store(connection: Connection, calibration: Calibration) -> None:
    """Add a calibration, after its parts."""
    marks = ", ".join("?" for _ in fields(Calibration))
    connection.execute(f"insert into _store.calibrations ({_COLUMNS}) values ({marks})", astuple(calibration))
