"""Counting each measurement once, at the earliest date at which it was found. The caller holds the transaction."""

from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import datetime

import polars as pl

from calib.warehouse.columns import LABEL_COLUMNS
from calib.warehouse.devices import UNNAMED_PREFIX
from calib.warehouse.store import sightings, sources
from calib.warehouse.store.database import Connection, registered
from calib.warehouse.store.observations import SHAPE_SQL


@dataclass
class Overlap:
    """How the measurements of a source relate to those of the others."""

    counted: int = 0
    copies: int = 0  # that count in another source
    holder: int | None = None  # the source in which most of them do
    forgotten: int = 0
    forgotten_self: str | None = None  # the digest of the forgotten source that it has grown from
    replaces: list[int] = field(default_factory=list)


def count_once(connection: Connection, first_id: int, last_id: int, named: Collection[int]) -> dict[int, Overlap]:
    """Of each copied measurement in these sources, keep one row. Only the `named` bring back what was forgotten."""
    ids = {"first": first_id, "last": last_id}
    links = sightings.find_copies(connection, first_id, last_id)
    if links.is_empty():
        return {}
    with registered(connection, "links", links):
        connection.execute(
            "create or replace temp table forgotten_keys as select distinct earlier_key as measurement_key from links "
            "anti join _store.counted_sightings on earlier_key = measurement_key"
        )
        connection.execute(
            "update _store.sightings set measurement_key = earlier_key from links where measurement_key = key"
        )
    overlaps = {source_id: Overlap() for source_id in range(first_id, last_id + 1)}
    for source_id, digest in _grown_from_forgotten(connection, ids):
        if source_id not in named:
            overlaps[source_id].forgotten_self = digest
            sources.discard(connection, [source_id])
    for source_id, shorter_id in _continue_shorter_selves(connection, ids):
        overlaps[source_id].replaces.append(shorter_id)
    _delete_copies(connection, ids, named)
    for source_id, counted, copies, holder, forgotten in connection.execute(_TALLY, ids).fetchall():
        overlap = overlaps[source_id]
        overlap.counted, overlap.copies, overlap.holder, overlap.forgotten = counted, copies, holder, forgotten
    return {source_id: each for source_id, each in overlaps.items() if each != Overlap(counted=each.counted)}


_TALLY = """
select s.seen_in, count(*) filter (c.seen_in = s.seen_in), count(*) filter (c.seen_in <> s.seen_in),
       mode(c.seen_in) filter (c.seen_in <> s.seen_in), count(*) filter (c.seen_in is null)
from _store.sightings s left join _store.counted_sightings c using (measurement_key)
where s.seen_in between $first and $last group by all
"""


def _grown_from_forgotten(connection: Connection, ids: dict[str, int]) -> list[tuple[int, str]]:
    return connection.execute(
        """
        select source_id, any_value(forgotten.digest)
        from _store.sources join _store.forgotten using (path)
        join _store.sightings new on new.seen_in = source_id
        join _store.sightings old on old.seen_in = former_id and old.measurement_key = new.measurement_key
        where source_id between $first and $last and new.measurement_key in (from forgotten_keys) group by all
        """,
        ids,
    ).fetchall()


def _continue_shorter_selves(connection: Connection, ids: dict[str, int]) -> list[tuple[int, int]]:
    """Replace each source that a new one holds whole under the same name, perhaps rotated or compressed since."""
    pairs = connection.execute(
        """
        with named_alike as (
            select a.source_id as new_id, b.source_id as old_id from _store.sources a, _store.sources b
            where a.source_id between $first and $last and b.source_id < $first and starts_with(a.path, b.path)
        )
        select min(new_id), old_id from (
            select new_id, old_id from named_alike join _store.sightings old on old.seen_in = old_id
            left join _store.sightings new on new.seen_in = new_id and new.measurement_key = old.measurement_key
            group by all having count(new.seen_in) = count(*)
        ) group by old_id order by old_id desc
        """,
        ids,
    ).fetchall()
    if not pairs:
        return []
    labels = ", ".join(f"{column} = old.{column}" for column in LABEL_COLUMNS if column != "measured_at")
    with registered(connection, "pairs", pl.DataFrame(pairs, ["new_id", "old_id"], orient="row")):
        _inherit_labels(connection, "measurements")
        connection.execute(
            f"""
            update _store.measurements m set {labels}, measured_at = least(m.measured_at, old.measured_at)
            from pairs join _store.counted_sightings old on old.seen_in = old_id
            join _store.sightings new on new.seen_in = new_id and new.measurement_key = old.measurement_key
            where m.source_id = new_id and m.position = new.position
            """
        )
        connection.execute(
            "update _store.files set digest = a.digest from pairs join _store.sources a on a.source_id = new_id "
            "join _store.sources b on b.source_id = old_id where files.digest = b.digest"
        )
    sources.discard(connection, [old_id for _, old_id in pairs])
    return pairs


def continue_run_tables(connection: Connection, first_id: int) -> None:
    """Give a run table that was exported again to the same path the labels that it had."""
    connection.execute(
        """
        create or replace temp table pairs as
        select a.source_id as new_id, max(b.source_id) as old_id
        from _store.sources a join _store.sources b on b.source_id < a.source_id and starts_with(a.path, b.path)
        join _store.keyed_runs new on new.source_id = a.source_id
        join _store.keyed_runs old on old.source_id = b.source_id and old.run_key = new.run_key
        where a.source_id >= ? group by all
        """,
        [first_id],
    )
    _inherit_labels(connection, "runs")
    connection.execute("drop table pairs")


def _inherit_labels(connection: Connection, table: str) -> None:
    """Where the new source of each of `pairs` has no cluster, framework or device's name, it takes the old one's."""
    for name in (table, "sources"):
        connection.execute(
            f"""
            update _store.{name} new
            set cluster = coalesce(new.cluster, old.cluster), framework = coalesce(new.framework, old.framework),
                device = if(starts_with(new.device, $unnamed), coalesce(old.device, new.device), new.device)
            from pairs join _store.sources old on old.source_id = old_id where new.source_id = new_id
            """,
            {"unnamed": UNNAMED_PREFIX},
        )


def _delete_copies(connection: Connection, ids: dict[str, int], named: Collection[int]) -> None:
    connection.execute(
        """
        delete from _store.measurements m using (
            select seen_in, position,
                   measurement_key in (from forgotten_keys) and seen_in not in $named::integer[] as unwanted
            from _store.counted_sightings
            semi join (from _store.sightings where seen_in between $first and $last) using (measurement_key)
            qualify unwanted or 1 < row_number() over (
                partition by measurement_key
                order by unwanted, excluded is not distinct from $future, measured_at, seen_in
            )
        ) as copies where m.source_id = seen_in and m.position = copies.position
        """,
        {**ids, "named": list(named), "future": sources.FUTURE},
    )


def traces_saved_again(connection: Connection, first_id: int) -> dict[int, str]:
    """For each new trace that is an earlier one in other bytes, the digest of that one."""
    alike = connection.execute(_TRACES_ALIKE, [first_id]).fetchall()
    copied: dict[int, str] = {}
    for new_id, old_id, digest, has_events, has_todays_rows in alike:
        evidence = [sql for sql, is_stored in ((_EVENTS, has_events), (_CALLS, has_todays_rows)) if is_stored]
        if new_id not in copied and all(
            connection.execute(sql, [new_id]).fetchall() == connection.execute(sql, [old_id]).fetchall()
            for sql in evidence
        ):
            copied[new_id] = copied.get(old_id, digest)
    return copied


# One process, from the same nanosecond to the same nanosecond.
_TRACES_ALIKE = """
with recordings as (
    select *, (rank, world_size, hosts, device_name) as process,
           if(dated_by = 'content', measured_at, null) as stated_at
    from _store.traces join _store.sources using (source_id)
)
select new.source_id, old.source_id, old.digest, not old.events_pruned, old.has_kernels
from recordings new join recordings old using (began_ns, ended_ns, timing)
where new.source_id >= ? and old.source_id < new.source_id and coalesce(new.stated_at = old.stated_at, true)
  and new.process is not distinct from old.process and coalesce(new.job_name = old.job_name, true)
order by 1, 2
"""
_EVENTS = "select sum(hash(name, start_ns, duration_ns)) from events where source_id = ?"
_CALLS = "select sum(fingerprint) from _store.fingerprints where source_id = ?"


def date_by_copy(connection: Connection, source_id: int, path: str, date: datetime, dated_by: str) -> bool:
    """Give a source the path and date of a copy of its file, if that is earlier. A path never outranks an option."""
    ids = {"id": source_id, "date": date}
    [(changed,)] = connection.execute(
        "update _store.sources set measured_at = $date, dated_by = $by, path = $path "
        "where source_id = $id and measured_at > $date and dated_by in ('ingestion', 'path', $by)",
        {**ids, "by": dated_by, "path": path},
    ).fetchall()
    if changed:
        sources.readmit_future(connection, source_id)
        for table in sources.LABELLED_TABLES:
            connection.execute(
                f"update _store.{table} set measured_at = $date where source_id = $id and measured_at > $date", ids
            )
        connection.execute(
            """
            update _store.measurements m set measured_at = $date
            from _store.sightings own join _store.sightings other using (measurement_key)
            where own.seen_in = $id and other.seen_in <> $id
                and m.source_id = other.seen_in and m.position = other.position and m.measured_at > $date
            """,
            ids,
        )
    return bool(changed)


def corrected_tables(connection: Connection, first_id: int) -> dict[int, int]:
    """For each new table that seems to correct the one that it overwrote, the id of that one.

    Most rows that it dropped have their shape, labels and day in a new row. With no dates to go by, it is enough that
    the rest of the table stayed.
    """
    overwritten = connection.execute(
        "select a.source_id, max(b.source_id) from _store.sources a join _store.sources b using (path, kind) "
        "where kind = 'op_table' and a.source_id >= ? and b.source_id < a.source_id group by all",
        [first_id],
    ).fetchall()
    return {new: old for new, old in overwritten if connection.execute(_CORRECTS, [new, old]).fetchall() == [(True,)]}


_CORRECTS = f"""
with kept as (select measurement_key from _store.sightings where seen_in = $1), rows as (
    select source_id, measurement_key in (from kept) as is_kept, stated_at, measured_at,
           hash(op, dtype, cluster, framework, version, if(starts_with(device, '{UNNAMED_PREFIX}'), null, device),
                {SHAPE_SQL}) as shape
    from _store.measurements m join _store.sightings s on s.seen_in = source_id and s.position = m.position
    where source_id in ($1, $2)
), dated as (
    select *, if(bool_or(is_kept and source_id = $2) over (), stated_at, measured_at)::date as day from rows
)
select avg((hash(shape, day) in (select hash(shape, day) from dated where source_id = $1))::integer) > 0.5
from dated where source_id = $2 and not is_kept
"""
