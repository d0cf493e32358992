"""Storing, replacing, relabelling and forgetting sources. The caller holds the transaction."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from calib.warehouse.columns import LABEL_COLUMNS
from calib.warehouse.store.database import Connection, insert, little_memory, query, registered
from calib.warehouse.store.runs import link_repeats

LAST_SOURCE_ID = 2**31 - 1
LABELLED_TABLES = ("measurements", "runs")


class StoredSource(NamedTuple):
    """What ingestion needs to know of a source that is there already."""

    source_id: int
    digest: str
    content_bytes: int
    path: str
    kind: str
    cluster: str | None
    framework: str | None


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
        "select greatest(0, (select max(source_id) from _store.sources), (select max(former_id) from _store.forgotten))"
    ).fetchall()
    return int(last) + 1


def add(
    connection: Connection, rows: Sequence[Mapping[str, Any]], tables: Sequence[Mapping[str, pl.DataFrame | Path]]
) -> None:
    """Store sources, each with its rows for the other tables. One insert a table is much quicker than one a source."""
    insert(connection, "sources", pl.from_dicts(rows, infer_schema_length=None))
    frames: dict[str, list[pl.DataFrame]] = defaultdict(list)
    for row, its_tables in zip(rows, tables, strict=True):
        for name, content in its_tables.items():
            if isinstance(content, Path):
                _insert_spilled(connection, name, content, row["source_id"])
            elif len(content):
                frames[name].append(content.with_columns(source_id=pl.lit(row["source_id"], pl.Int32)))
    for name, parts in frames.items():
        insert(connection, name, pl.concat(parts, how="diagonal_relaxed"))
    if "runs" in frames:
        link_repeats(connection, rows[0]["source_id"])
    connection.execute("delete from _store.forgotten where digest in (select digest from _store.sources)")


def _insert_spilled(connection: Connection, table: str, path: Path, source_id: int) -> None:
    import pyarrow.ipc

    with (
        little_memory(connection),
        pyarrow.OSFile(str(path)) as file,  # not mapped: mapped pages would count towards this process's memory
        registered(connection, "new_rows", pyarrow.ipc.open_stream(file)),
    ):
        connection.execute(f"insert into _store.{table} by name select *, ? as source_id from new_rows", [source_id])


def supersede(connection: Connection, old: StoredSource, new_id: int) -> None:
    """Remove a source that a longer one continues. The rows that both hold keep their labels and dates."""
    ids = {"old": old.source_id, "new": new_id}
    labels = ", ".join(f"{column} = old.{column}" for column in LABEL_COLUMNS)
    for table in LABELLED_TABLES:
        connection.execute(
            f"update _store.{table} as new set {labels} from _store.{table} as old "
            "where old.source_id = $old and new.source_id = $new and new.position = old.position",
            ids,
        )
    connection.execute(
        "update _store.files set digest = (select digest from _store.sources where source_id = ?) where digest = ?",
        [new_id, old.digest],
    )
    _delete(connection, [old.source_id])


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
    return changed > 0


def forget(connection: Connection, source_ids: Sequence[int]) -> None:
    """Remove sources, and remember not to ingest them again unless they are named."""
    connection.execute(
        "insert into _store.forgotten select source_id, digest, path from _store.sources "
        "where source_id in (select unnest(?))",
        [list(source_ids)],
    )
    _delete(connection, source_ids)


def _delete(connection: Connection, source_ids: Iterable[int]) -> None:
    tables = connection.execute(
        "select table_name from duckdb_tables() join duckdb_columns() using (database_name, schema_name, table_name) "
        "where database_name = current_database() and schema_name = '_store' and column_name = 'source_id'"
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
