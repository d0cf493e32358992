"""Knowing a measurement again in another file. The caller holds the transaction.

A sweep of a log is a copy of another when all of the shorter one recurs in it: logs are cut, but not edited. Rows of
two tables are copies when most of the smaller table recurs in the other. Equal rows within one file are repeats.
"""

from collections.abc import Iterable

import polars as pl

from calib.warehouse.store.database import Connection, query, registered

_COPIED_PARTS = """
with new as materialized (
    select seen_in, sweep, fingerprint, origin, stated_at, count(*) as n
    from _store.sightings where seen_in between $first and $last group by all
), old as (
    select seen_in, sweep, fingerprint, origin, stated_at, count(*) as n
    from _store.sightings semi join new using (fingerprint) where seen_in < $last group by all
), shared as materialized (
    select new.seen_in as source_id, new.sweep, old.seen_in as other_id, old.sweep as other_sweep,
           sum(least(new.n, old.n)) as shared, bool_and(old.origin is null) as is_of_format_1
    from new join old on new.fingerprint = old.fingerprint and old.seen_in < new.seen_in
    where coalesce(new.origin = old.origin, true) and coalesce(new.stated_at = old.stated_at, true)
    group by all
), sizes as materialized (
    select seen_in, sweep, count(*) as size from _store.sightings
    where seen_in in (select source_id from shared union select other_id from shared) group by all
), begun as (  -- A log of format 1 is stored as one sweep, and may end within a sweep of the log that it grew into.
    select new.seen_in as source_id, old.seen_in as other_id
    from _store.sightings new join _store.sightings old using (position, fingerprint)
    join sizes on sizes.seen_in = old.seen_in and sizes.sweep = old.sweep
    where new.seen_in between $first and $last and new.sweep > 0 and old.sweep = 0
    group by all having count(*) = max(size)
)
select s.source_id, other_id, list(distinct s.sweep), list(distinct other_sweep)
from shared s
join sizes ours on ours.seen_in = s.source_id and ours.sweep = s.sweep
join sizes theirs on theirs.seen_in = other_id and theirs.sweep = other_sweep
join _store.sources a on a.source_id = s.source_id
left join _store.sources b on b.source_id = other_id  -- which may be forgotten
where case when a.kind = 'op_table' and b.kind = 'op_table'
    then 2 * shared > least(ours.size, theirs.size) and (a.path = b.path or not coalesce(
        a.cluster <> b.cluster or a.framework <> b.framework or (is_of_format_1 and a.version <> b.version), false
    ))
    else shared >= least(ours.size, theirs.size) or (s.source_id, other_id) in (from begun) end
group by all
order by s.source_id, sum(shared) desc, other_id desc
"""


def next_key(connection: Connection) -> int:
    """A key that no measurement has."""
    [(last,)] = connection.execute("select coalesce(max(measurement_key), 0) from _store.sightings").fetchall()
    return int(last) + 1


def record(connection: Connection, sightings: pl.DataFrame, first_key: int) -> None:
    """Note the measurements just stored, given the `source_id`, `sweep`, `origin` and `stated_at` of each."""
    numbered = sightings.with_columns(
        position=pl.int_range(pl.len()).over("source_id"), measurement_key=pl.int_range(pl.len()) + first_key
    )
    with registered(connection, "seen", numbered):
        connection.execute(
            "insert into _store.sightings by name select seen.* rename (source_id as seen_in), fingerprint "
            "from seen join _store.fingerprints f using (source_id, position) where f.source_id between ? and ?",
            [sightings["source_id"].min(), sightings["source_id"].max()],
        )


def find_copies(connection: Connection, first_id: int, last_id: int) -> pl.DataFrame:
    """The `key` of each measurement of these sources that an earlier source holds, and its `earlier_key` there."""
    partners: dict[int, list[tuple[int, list[int], list[int]]]] = {}
    for source_id, *partner in connection.execute(_COPIED_PARTS, {"first": first_id, "last": last_id}).fetchall():
        partners.setdefault(source_id, []).append(tuple(partner))
    links = [pl.DataFrame(schema={"key": pl.Int64, "earlier_key": pl.Int64})]
    if not partners:
        return links[0]
    rows = _rows_of(connection, {*partners, *(other_id for its in partners.values() for other_id, *_ in its)})
    for source_id, its_partners in partners.items():
        waiting = rows[source_id]
        for other_id, sweeps, other_sweeps in its_partners:
            ours = waiting.filter(pl.col("sweep").is_in(sweeps))
            if ours.is_empty():
                continue
            theirs = rows[other_id].filter(pl.col("sweep").is_in(other_sweeps))
            pairs = _paired(ours.join(theirs, on="key", how="anti"), theirs.join(rows[source_id], on="key", how="anti"))
            links.append(pairs)
            rows[source_id] = rows[source_id].with_columns(pl.col("key").replace(pairs["key"], pairs["earlier_key"]))
            if (waiting := waiting.join(pairs, on="key", how="anti")).is_empty():
                break
    return pl.concat(links)


def _rows_of(connection: Connection, source_ids: Iterable[int]) -> dict[int, pl.DataFrame]:
    rows = query(
        connection,
        "select * rename (measurement_key as key) from _store.sightings where seen_in in (select unnest(?))",
        [list(source_ids)],
    )
    return {source_id: its for (source_id,), its in rows.partition_by("seen_in", as_dict=True).items()}


def _paired(ours: pl.DataFrame, theirs: pl.DataFrame) -> pl.DataFrame:
    """Equal measurements, one to one and in their files' order."""
    stated = (name for name in ("origin", "stated_at") if not (ours[name].has_nulls() or theirs[name].has_nulls()))
    identity = ["fingerprint", *stated]
    turn = pl.col("position").rank("ordinal").over(identity).alias("turn")
    earlier = theirs.select(*identity, turn, earlier_key="key")
    return ours.select(*identity, turn, "key").join(earlier, on=[*identity, "turn"]).select("key", "earlier_key")


def hand_over(connection: Connection, source_ids: list[int]) -> pl.DataFrame:
    """Move these sources' measurements to any other source that holds them. Returns each `heir` and its `rows`."""
    connection.execute(
        """
        create or replace temp table heirs as
        select own.seen_in as source_id, own.position, other.seen_in as heir, other.position as its_position
        from _store.counted_sightings own
        join _store.sightings other using (measurement_key)
        join _store.sources on source_id = other.seen_in
        where list_contains($ids, own.seen_in) and not list_contains($ids, other.seen_in)
        qualify row_number() over (partition by measurement_key order by sources.measured_at, other.seen_in) = 1
        """,
        {"ids": source_ids},
    )
    connection.execute(
        "update _store.measurements m set source_id = heir, position = its_position from heirs "
        "where m.source_id = heirs.source_id and m.position = heirs.position"
    )
    return query(connection, "select heir, count(*) as rows from heirs group by heir order by heir")
