"""Replacing a source's rows with those of a new reading. The caller holds the transaction."""

from collections.abc import Mapping
from typing import Any

from calib.warehouse.columns import LABEL_COLUMNS
from calib.warehouse.errors import InputError
from calib.warehouse.store import sightings
from calib.warehouse.store.database import Connection
from calib.warehouse.store.sources import FUTURE, Tables, delete_rows, insert_rows

_FROM_READER = ("kind", "device_name", "device", "rank", "world_size", "hosts", "job", "driver", "message")
_OLD_LABELS = ", ".join(f"{column} = old.{column}" for column in LABEL_COLUMNS)


def replace_rows(connection: Connection, source_id: int, row: Mapping[str, Any], tables: Tables) -> None:
    """Give a source the rows of a new reading. Each keeps its labels and date, and a copy stays a copy."""
    first_key, this = sightings.next_key(connection), {"id": source_id}
    labels = ", ".join(LABEL_COLUMNS)
    connection.execute(
        f"create or replace temp table old_runs as select position, run_key, {labels} from _store.runs "
        "where source_id = $id",
        this,
    )
    connection.execute(
        f"create or replace temp table old_sightings as select s.*, c.seen_in is not null as is_counted, {labels}, "
        f"excluded = '{FUTURE}' as is_future "
        "from _store.sightings s left join _store.counted_sightings c using (seen_in, position) where seen_in = $id",
        this,
    )
    [(was_future,)] = connection.execute(
        "select count(*) > 0 from _store.measurements join _store.sources using (source_id) "
        "where source_id = ? and excluded = ? and dated_by = 'ingestion'",
        [source_id, FUTURE],
    ).fetchall()
    delete_rows(connection, [source_id], but="sources")
    connection.execute("delete from _store.sightings where seen_in = $id", this)
    insert_rows(connection, [source_id], [tables], first_key)
    if "sightings" in tables:
        _restore_measurements(connection, source_id)
    _restore_runs(connection, source_id)
    if was_future:  # it was read under the date that it was given instead
        connection.execute(
            "update _store.measurements set excluded = coalesce(excluded, ?) where source_id = ?", [FUTURE, source_id]
        )
    columns = [*_FROM_READER, "read_options"]
    connection.execute(
        f"update _store.sources set {', '.join(f'{column} = ${column}' for column in columns)}, "
        "revision = coalesce(revision, 0) + 1, events_pruned = false where source_id = $id",
        this | {column: row[column] for column in columns},
    )


def _restore_measurements(connection: Connection, source_id: int) -> None:
    """Rows are known by their place, or if today's reader finds another number of them, by their values."""
    this = {"id": source_id}
    connection.execute(
        """
        create or replace temp table restored as
        with new as (from _store.sightings where seen_in = $id), numbered as (
            select *, row_number() over (partition by is_old, fingerprint order by position) as turn,
                   2 * count(is_old) over () = count(*) over () as same_count
            from (from new union all by name select *, true as is_old from old_sightings)
        ), placed as (
            select *, if(same_count, (0::ubigint, position::bigint), (fingerprint, turn)) as place from numbered
        )
        select old.* replace (new.position as position) from placed old join placed new using (place)
        where old.is_old and new.is_old is null
        """,
        this,
    )
    connection.execute(
        "update _store.sightings s set measurement_key = old.measurement_key from restored old "
        "where s.seen_in = $id and s.position = old.position",
        this,
    )
    connection.execute(
        "merge into _store.measurements m using restored old on m.source_id = $id and m.position = old.position "
        f"when matched and is_counted then update set {_OLD_LABELS}, "
        f"excluded = coalesce(m.excluded, if(is_future, '{FUTURE}', null)) when matched then delete",
        this,
    )


def _restore_runs(connection: Connection, source_id: int) -> None:
    [(before, now)] = connection.execute(
        "select (select count(*) from old_runs), count(*) from _store.runs where source_id = ?", [source_id]
    ).fetchall()
    if before != now:  # later exports refer to a run by its place
        raise InputError(f"now gives {now:,} runs, not {before:,}. `calib forget {source_id}`, and name the file.")
    connection.execute(
        f"update _store.runs r set run_key = old.run_key, {_OLD_LABELS} from old_runs old "
        "where r.source_id = ? and r.position = old.position",
        [source_id],
    )
