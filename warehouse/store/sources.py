"""Storing, relabelling and forgetting sources. The caller holds the transaction."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from calib.warehouse.columns import LABEL_COLUMNS
from calib.warehouse.store import sightings
from calib.warehouse.store.database import Connection, insert, little_memory, query
from calib.warehouse.store.runs import link_repeats

LAST_SOURCE_ID = 2**31 - 1
INSERT_BYTES = 32 << 20  # of a table that waits in scratch: enough rows for several of DuckDB's threads
ROW_GROUP_ROWS = 122_880  # DuckDB's
LABELLED_TABLES = ("measurements", "runs")
FUTURE = "dated in the future"
CLOCK_TOLERANCE = timedelta(days=2)  # for time zones, and a folder named after the day that a job should end

Tables = Mapping[str, pl.DataFrame | Path]


class StoredSource(NamedTuple):
    """What ingestion needs to know of a source that is there already."""

    source_id: int
    digest: str
    path: str
    kind: str
    device: str | None
    cluster: str | None
    framework: str | None
    version: str | None
    measured_at: datetime
    dated_by: str
    ingested_at: datetime
    read_options: str | None


def by_digest(connection: Connection, digests: Sequence[str] | None = None) -> dict[str, StoredSource]:
    """The stored sources with these digests, or all of them."""
    rows = connection.execute(
        f"select {', '.join(StoredSource._fields)} from _store.sources "
        "where $all or digest in (select unnest(string_split($digests, ',')))",
        {"all": digests is None, "digests": ",".join(digests or ())},
    ).fetchall()
    return {source.digest: source for source in map(StoredSource._make, rows)}


def by_id(connection: Connection, source_ids: Sequence[int]) -> pl.DataFrame:
    """Some rows of the `sources` view."""
    return query(connection, "select * from sources where source_id in (select unnest(?)) order by 1", [source_ids])


def forgotten_digests(connection: Connection) -> set[str]:
    """The content that was forgotten, and is not to come back by itself."""
    return {digest for (digest,) in connection.execute("select digest from _store.forgotten").fetchall()}


def next_id(connection: Connection) -> int:
    """An id that no source has had."""
    [(last,)] = connection.execute(
        "select greatest(0, (select max(source_id) from _store.sources), (select max(former_id) from _store.forgotten),"
        " (select max(seen_in) from _store.sightings))"
    ).fetchall()
    return int(last) + 1


def add(connection: Connection, rows: Sequence[Mapping[str, Any]], tables: Sequence[Tables]) -> None:
    """Store sources, each with its rows for the other tables."""
    insert(connection, "sources", pl.from_dicts(rows, infer_schema_length=None))
    insert_rows(connection, [row["source_id"] for row in rows], tables, sightings.next_key(connection))
    if any("runs" in its_tables for its_tables in tables):
        link_repeats(connection, rows[0]["source_id"])
    connection.execute("delete from _store.forgotten where digest in (select digest from _store.sources)")


def insert_rows(connection: Connection, source_ids: Sequence[int], tables: Sequence[Tables], first_key: int) -> None:
    """Add the rows of some sources. One insert a table is much quicker than one a source."""
    frames: dict[str, list[pl.DataFrame]] = defaultdict(list)
    for source_id, its_tables in zip(source_ids, tables, strict=True):
        for name, content in its_tables.items():
            if isinstance(content, Path):
                _insert_spilled(connection, name, content, source_id)
            elif len(content):
                frames[name].append(content.with_columns(source_id=pl.lit(source_id, pl.Int32)))
    seen = frames.pop("sightings", None)
    for name, parts in frames.items():
        insert(connection, name, pl.concat(parts, how="diagonal_relaxed"))
    if seen:
        sightings.record(connection, pl.concat(seen), first_key)


def _insert_spilled(connection: Connection, table: str, folder: Path, source_id: int) -> None:
    """Insert whole row groups at a time, since DuckDB would rewrite partial ones when it commits."""
    rows = pl.DataFrame()
    with little_memory(connection):
        for part in sorted(folder.iterdir()):
            rows = rows.vstack(pl.read_ipc_stream(part).with_columns(source_id=pl.lit(source_id, pl.Int32)))
            if rows.estimated_size() >= INSERT_BYTES:
                whole = len(rows) - len(rows) % ROW_GROUP_ROWS
                insert(connection, table, rows[:whole].rechunk())
                rows = rows[whole:]
        insert(connection, table, rows)


def exclude_future(connection: Connection, first_id: int, last_id: int) -> dict[int, datetime]:
    """Exclude the measurements that a file or path dates after their ingestion, and return each source's latest date.

    Such rows, runs too, take the source's last possible date, since one wrong year would make all else look overdue.
    """
    connection.execute(
        """
        create or replace temp table future as
        select source_id, max(dates.measured_at) as latest, any_value(ingested_at + $tolerance) as horizon,
               max(dates.measured_at) filter (dates.measured_at <= ingested_at + $tolerance) as possible,
               any_value(ingested_at) as ingested
        from (
            select source_id, measured_at from _store.measurements
            union all select source_id, measured_at from _store.runs
            union all select source_id, measured_at from _store.sources
        ) dates join _store.sources using (source_id)
        where dates.source_id between $first and $last and dated_by <> 'option' group by all having latest > horizon
        """,
        {"first": first_id, "last": last_id, "tolerance": CLOCK_TOLERANCE},
    )
    found = dict(connection.execute("select source_id, latest from future").fetchall())
    marks = {
        "measurements": f", excluded = coalesce(excluded, '{FUTURE}')",
        "runs": "",
        "sources": ", dated_by = if(possible is null, 'ingestion', dated_by)",
    }
    for table, mark in marks.items() if found else ():
        connection.execute(
            f"update _store.{table} t set measured_at = coalesce(possible, ingested){mark} from future "
            "where t.source_id = future.source_id and measured_at > horizon"
        )
    return found


def readmit_future(connection: Connection, source_id: int) -> None:
    """Undo `exclude_future` for a source that has been given a true date."""
    connection.execute(
        "update _store.measurements set excluded = null where source_id = ? and excluded = ?", [source_id, FUTURE]
    )


def add_message(connection: Connection, source_id: int, message: str) -> None:
    """Add to what is said of a source."""
    connection.execute(
        "update _store.sources set message = concat_ws(' ', message, ?) where source_id = ?", [message, source_id]
    )


def relabel(connection: Connection, source_id: int, labels: Mapping[str, Any]) -> bool:
    """Give a source and its rows these labels, and say whether any changed."""
    columns = [column for column in LABEL_COLUMNS if column in labels]
    assignments = ", ".join(f"{column} = ${column}" for column in columns)
    differs = " or ".join(f"{column} is distinct from ${column}" for column in columns)
    changed = 0
    for table in ("sources", *LABELLED_TABLES):
        [(count,)] = connection.execute(
            f"update _store.{table} set {assignments} where source_id = $id and ({differs})",
            {"id": source_id, **labels},
        ).fetchall()
        changed += count
    if "measured_at" in labels:
        connection.execute("update _store.sources set dated_by = 'option' where source_id = ?", [source_id])
        readmit_future(connection, source_id)
    return changed > 0


def forget(connection: Connection, source_ids: list[int]) -> pl.DataFrame:
    """Remove sources, and remember not to ingest them again unless they are named.

    Returns each `heir`, a source that holds some of their measurements too, and the `rows` that now count in it.
    """
    heirs = sightings.hand_over(connection, source_ids)
    connection.execute(
        "insert into _store.forgotten select source_id, digest, path from _store.sources "
        "where source_id in (select unnest(?))",
        [source_ids],
    )
    delete_rows(connection, source_ids)
    return heirs


def discard(connection: Connection, source_ids: list[int]) -> None:
    """Remove sources that add nothing to the others, and keep no trace of them."""
    connection.execute("delete from _store.sightings where seen_in in (select unnest(?))", [source_ids])
    delete_rows(connection, source_ids)


def delete_rows(connection: Connection, source_ids: Iterable[int], but: str = "") -> None:
    """Empty every table of these sources, `but` one."""
    tables = connection.execute(
        "select table_name from duckdb_tables() join duckdb_columns() using (database_name, schema_name, table_name) "
        "where database_name = current_database() and schema_name = '_store' and column_name = 'source_id' "
        "and table_name <> ?",
        [but],
    ).fetchall()
    for (table,) in tables:
        connection.execute(f"delete from _store.{table} where source_id in (select unnest(?))", [list(source_ids)])


def prune_events(connection: Connection, before: datetime) -> pl.DataFrame:
    """Delete the raw events of traces measured before a moment, and list those traces."""
    pruned = query(
        connection,
        "select source_id, path, measured_at, count(*) as events from _store.sources join _store.events "
        "using (source_id) where measured_at < ? group by all order by source_id",
        [before],
    )
    ids = [pruned["source_id"].to_list()]
    if len(pruned):
        for table in ("events", "event_labels", "kernels", "stream_waits"):
            connection.execute(f"delete from _store.{table} where source_id in (select unnest(?))", ids)
        connection.execute("update _store.sources set events_pruned = true where source_id in (select unnest(?))", ids)
    return pruned


def listing(connection: Connection) -> pl.DataFrame:
    """The `sources` view, with how many rows each source gave."""
    return query(
        connection,
        """
        select sources.*, coalesce(measurements, 0) as measurements, coalesce(excluded, 0) as excluded,
               coalesce(runs, 0) as runs
        from sources
        left join (select source_id, count(*) as measurements, count(excluded) as excluded from measurements group by 1)
            using (source_id)
        left join (select source_id, count(*) as runs from runs group by 1) using (source_id)
        order by source_id
        """,
    )
