"""What the warehouse knows about traces' steps, calls and collectives. None of it needs their raw events."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Literal

import polars as pl

from calib.warehouse.columns import SHAPE_KEY
from calib.warehouse.errors import CalibError
from calib.warehouse.store.database import Connection, query
from calib.warehouse.store.sources import LAST_SOURCE_ID, by_id
from calib.warehouse.traits import TRAITS

Grouping = Literal["operator", "annotation"]

LOWEST = "coalesce(list_min($sources::integer[]), 0)"
HIGHEST = f"coalesce(list_max($sources::integer[]), {LAST_SOURCE_ID})"
# The range lets DuckDB pass over the rows of other traces without reading them.
CHOSEN = f"""
source_id between {LOWEST} and {HIGHEST}
and ($sources::integer[] is null or source_id in (select unnest($sources::integer[])))
and ($step::bigint is null or step = $step)
"""
_COLLECTIVES = f"_store.collectives_of({LOWEST}, {HIGHEST})"  # of the chosen traces' whole jobs, and maybe more
SHAPE = ", ".join(f'"{column}"' for column in ("dtype", "timing", *SHAPE_KEY, *TRAITS))
# The rows of `_store.coverage` that hold work which has no row in `measurements`.
UNMEASURED = "reason not in ('measured', 'no_sizes', 'unknown_operator', 'unknown_work', 'launch_times', 'overhead')"


@dataclass(frozen=True, slots=True)
class Selection:
    """Some sources, and one step; None for all."""

    sources: Sequence[int] | None = None
    step: int | None = None


def trace_ids(connection: Connection) -> list[int]:
    """The sources that are traces, in the order of their ingestion."""
    return query(connection, "select source_id from _store.traces order by source_id")["source_id"].to_list()


def step_rows(connection: Connection, selection: Selection) -> pl.DataFrame:
    """Rows of the `steps` view, with the ranks of a job together."""
    return query(
        connection,
        f"""
        select s.* from _store.steps_of({LOWEST}, {HIGHEST}) s left join _store.jobs j using (source_id)
        where {CHOSEN} order by coalesce(j.job, source_id), step nulls last, s.rank, source_id
        """,
        asdict(selection),
    )


def without_kernels(connection: Connection, sources: Sequence[int] | None = None, *, totals: bool = False) -> list[int]:
    """The traces that lack their kernels, or with `totals`, that lack even their kernels' totals."""
    lacking = query(
        connection,
        """
        select source_id from _store.traces join _store.sources using (source_id)
        where (not has_kernels or (events_pruned and not $totals))
          and ($sources::integer[] is null or source_id in (select unnest($sources::integer[]))) order by source_id
        """,
        {"sources": sources, "totals": totals},
    )
    return lacking["source_id"].to_list()


def require_kernels(connection: Connection, sources: Sequence[int] | None, *, totals: bool = False) -> None:
    """Stop a command that needs these traces' kernels, or only their `totals`, if one lacks them."""
    if lacking := without_kernels(connection, sources, totals=totals):
        first = by_id(connection, lacking[:1]).row(0, named=True)
        cause = "were pruned" if first["events_pruned"] else "weren't stored by the earlier calib that read it"
        others = f", and {len(lacking) - 1:,} more of the traces lack theirs" if len(lacking) > 1 else ""
        raise CalibError(f"{first['path']}: its kernels {cause}{others}. Run `calib ingest --reread` to read them.")


def waits(connection: Connection, sources: Sequence[int] | None) -> pl.DataFrame:
    """Per source, step and rank waited for: the totals of the collectives that were seen from several ranks.

    It covers every rank of these sources' jobs.
    """
    return query(
        connection,
        f"""
        select source_id, job, step, waited_for, min(ranks_seen) as ranks_seen,
               sum(transfer_us) as transfer_us, sum(waiting_us) as waiting_us
        from {_COLLECTIVES} where waiting_us is not null group by all
        """,
        {"sources": sources},
    )


def collectives(connection: Connection, selection: Selection) -> pl.DataFrame:
    """Every collective of a job's ranks, those with the longest waits first."""
    return query(
        connection,
        f"""
        select source_id, path, c.* exclude (source_id) from {_COLLECTIVES} c join _store.sources using (source_id)
        where {CHOSEN} order by waiting_us desc nulls last, time_us desc, source_id
        """,
        asdict(selection),
    )


def longest_waits(connection: Connection, sources: Sequence[int] | None) -> pl.DataFrame:
    """For each of these sources' jobs, the collective in which a rank waited longest."""
    return query(
        connection,
        f"""
        select unnest(arg_max(collective, (waiting_us, -source_id)))
        from {_COLLECTIVES} collective where waiting_us > 0 group by job
        """,
        {"sources": sources},
    )


def calls(connection: Connection, by: Grouping, selection: Selection, *, shapes: bool) -> pl.DataFrame:
    """All of each trace's work by `name` and op, and if asked by shape. Work that isn't a measurement has no op."""
    return query(
        connection,
        f"""
        with work as (
            select source_id, {by} as name, op, {SHAPE + "," if shapes else ""} count(*) as calls,
                   sum(time_us) as time_us, sum(flops) as flops, sum(memory_bytes) as memory_bytes,
                   sum(time_us) filter (memory_bytes is not null) as sized_us
            from _store.measurements_of({LOWEST}, {HIGHEST})
            where source_id in (select source_id from _store.steps) and {CHOSEN} group by all
            union all by name
            select source_id, {by} as name, sum(calls)::bigint as calls, sum(time_us) as time_us
            from _store.coverage
            where {UNMEASURED} and {CHOSEN} group by all
        )
        select path, rank, device, cluster, framework, work.* from work join _store.sources using (source_id)
        """,
        asdict(selection),
    )


def coverage(connection: Connection) -> pl.DataFrame:
    """Each trace's time, by the reason that it is or isn't measured."""
    return query(connection, "select * from coverage")
