"""Traces' work by step, shape and kernel, for headroom and for comparing traces."""

from dataclasses import asdict

import polars as pl

from calib.warehouse.columns import SHAPE_KEY
from calib.warehouse.store.database import Connection, query
from calib.warehouse.store.traces import CHOSEN, HIGHEST, LOWEST, UNMEASURED, Selection
from calib.warehouse.traits import TRAITS

_SHAPE = ", ".join(f'"{column}"' for column in ("op", "dtype", *SHAPE_KEY))
_SOUND = "excluded is null or ranks is not null"  # a collective that only waited still has its true size


def _traced(*, by_step: bool) -> str:
    """Steps are compared as they were stored. A shape's headroom needs the nodes that its job's other ranks show."""
    table = "_store.measurements" if by_step else f"_store.measurements_of({LOWEST}, {HIGHEST})"
    return f"from {table} semi join _store.traces using (source_id) where {CHOSEN}"


def trace_files(connection: Connection) -> pl.DataFrame:
    """Each trace's `source_id` and `job`, once for each `path` at which it was found."""
    return query(
        connection,
        """
        with paths as (
            select source_id, path from _store.sources
            union select source_id, f.path from _store.files f join _store.sources using (digest)
        )
        select source_id, path, 'job-' || j.job as job
        from paths semi join _store.traces using (source_id) left join _store.jobs j using (source_id)
        order by source_id, path
        """,
    )


def calls(connection: Connection, selection: Selection, *, by_step: bool) -> pl.DataFrame:
    """All of each trace's work by operator, shape and traits. Work that isn't a measurement has only its operator.

    The FLOPs and bytes are those of the sound calls, whose shapes and times can be trusted.
    """
    keys = "source_id, step" if by_step else "source_id"
    return query(
        connection,
        f"""
        with work as (
            select {keys}, {_SHAPE}, {", ".join(TRAITS)}, count(*) as calls, sum(time_us) as time_us,
                   count(*) filter ({_SOUND}) as sound_calls, sum(time_us) filter ({_SOUND}) as sound_us,
                   sum(flops) filter ({_SOUND}) as flops, sum(memory_bytes) filter ({_SOUND}) as memory_bytes
            {_traced(by_step=by_step)} group by all
            union all by name
            select {keys}, operator, sum(calls)::bigint as calls, sum(time_us) as time_us
            from _store.coverage where {UNMEASURED} and {CHOSEN} group by all
        )
        select path, rank, device, cluster, work.* from work join _store.sources using (source_id)
        """,
        asdict(selection),
    )


def kernel_totals(connection: Connection, selection: Selection) -> pl.DataFrame:
    """Rows of the `kernel_totals` view, with each trace's `path`, `rank` and `device`."""
    return query(
        connection,
        f"select path, rank, device, k.* from kernel_totals k join _store.sources using (source_id) where {CHOSEN}",
        asdict(selection),
    )


def kernels_by_shape(connection: Connection, selection: Selection, *, by_step: bool) -> pl.DataFrame:
    """Each kernel's totals in each shape of call. A pruned trace has none."""
    keys = "source_id, step" if by_step else "source_id"
    return query(
        connection,
        f"""
        select m.* exclude (call_id), name, kind, count(*) as calls, coalesce(sum(duration_ns), 0) / 1000 as time_us
        from (select {keys}, call_id, {_SHAPE} {_traced(by_step=by_step)}) m
        join (select source_id, call_id, name, kind, duration_ns from kernels where {CHOSEN}) using (source_id, call_id)
        group by all
        """,
        asdict(selection),
    )
