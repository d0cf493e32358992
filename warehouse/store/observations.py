"""Measurements reduced to one row per shape, source and week, which is all that fits and drift tests need."""

from collections.abc import Sequence
from datetime import date, timedelta

import polars as pl

from calib.warehouse.columns import MAD_TO_SD
from calib.warehouse.operations import MEMORY_BOUND
from calib.warehouse.plausible import PLAUSIBLE_TIME_US
from calib.warehouse.shapes import DIMENSIONS
from calib.warehouse.store.database import Connection, query

SHAPE_SQL = ", ".join(f'"{name}"' for name in DIMENSIONS)
USABLE_SQL = "excluded is null and time_us between {} and {}".format(*PLAUSIBLE_TIME_US)

_WEEK = "date_trunc('week', measured_at)::date"
# An undated row's date is that of its ingestion, and stays so when its file grows and is ingested again.
_ORIGIN = """
    source_id in (select source_id from _store.traces where not has_kernels) as old_reader,
    path, driver, dated_by = 'ingestion' as undated, digest as source_order,
    case when dated_by = 'ingestion' then rows.measured_at else ingested_at end as loaded_at
"""
_OBSERVATIONS = f"""
with rows as (
    select op, dtype, device, cluster, framework, timing, version, {_WEEK} as week, source_id, hosts,
           case when op in ({", ".join(map(repr, MEMORY_BOUND))}) then operator end as operator,
           {SHAPE_SQL},
           count(*) as calls, median(time_us) as time_us, min(measured_at) as measured_at,
           case when count(*) > 1 then {MAD_TO_SD} * mad(ln(time_us)) end as log_sd
    from _store.measurements_of($lowest, $highest)
    where {USABLE_SQL} and measured_at >= $first_week and measured_at < $end
        and ({_WEEK} > $first_week or source_id >= $first_source)
        and ({_WEEK} < $last_week or source_id <= $last_source)
    group by all
)
select rows.* exclude (measured_at), {_ORIGIN} from rows join _store.sources using (source_id)
"""


def source_weeks(connection: Connection) -> pl.DataFrame:
    """Each `week` and `source_id`: its `measurements`, `runs` and `kernel_rows`, and the source's `stamp`."""
    return query(
        connection,
        f"""
        with cells as (
            select {_WEEK} as week, source_id, count(*) as measurements from _store.measurements group by all
            union all by name
            select {_WEEK} as week, source_id, count(*) as runs from _store.runs group by all
            union all by name
            select {_WEEK} as week, source_id, 1 + count(calls) as kernel_rows
            from _store.traces join _store.sources using (source_id) left join _store.kernel_totals using (source_id)
            where has_kernels group by all
        ), job_sizes as (  -- a rank that comes late changes the collectives of those before it
            select source_id, count(*) over (partition by job) as job_size from _store.jobs
        )
        select week, source_id, coalesce(sum(columns(['measurements', 'runs', 'kernel_rows'])), 0)::bigint,
               [digest, device, cluster, framework, version, measured_at::text, dated_by, ingested_at::text,
                job_size::text, revision::text]::text as stamp
        from cells join _store.sources using (source_id) left join job_sizes using (source_id)
        group by all order by week, source_id
        """,
    )


def observations(connection: Connection, cells: pl.DataFrame) -> pl.DataFrame:
    """For consecutive rows of `source_weeks`: each shape's `calls`, their median `time_us` and their `log_sd`."""
    (first_week, first_source), (last_week, last_source) = (cells.select("week", "source_id").row(at) for at in (0, -1))
    bounds = {
        "first_week": first_week,
        "first_source": first_source,
        "last_week": last_week,
        "last_source": last_source,
        "end": last_week + timedelta(weeks=1),
        "lowest": cells["source_id"].min(),
        "highest": cells["source_id"].max(),
    }
    return query(connection, _OBSERVATIONS, bounds)


def traced_steps(connection: Connection, sources: Sequence[int]) -> tuple[pl.DataFrame, pl.DataFrame, pl.DataFrame]:
    """Some traces, their steps, and each step's totals by kernel (on a CPU, by operator)."""
    chosen = f"source_id between {min(sources)} and {max(sources)} and source_id in (select unnest($sources))"
    traces = f"""
        with rows as (select source_id, measured_at from _store.sources where {chosen})
        select source_id, date_trunc('week', rows.measured_at)::date as week, device, cluster, framework, version,
               hosts, world_size, job_name, coalesce(jobs.job, source_id) as run, {_ORIGIN}
        from rows join _store.sources using (source_id) join _store.traces using (source_id)
        left join _store.jobs using (source_id)
        where device is not null and source_id not in (
            select source_id from _store.measurements where {chosen} and excluded = 'dated in the future'
        )
        order by week, digest
    """
    steps = f"""
        with work as (select source_id, step, sum(flops) as flops from _store.measurements where {chosen} group by all)
        select steps.*, coalesce(flops, 0) as flops from (from _store.steps where {chosen}) as steps
        left join work on work.source_id = steps.source_id and work.step is not distinct from steps.step
    """
    work = f"""
        select source_id, step, name, operator, communication, calls, time_us from kernel_totals where {chosen}
        union all
        select source_id, step, null, operator, bool_or(ranks is not null), count(*), sum(time_us)
        from _store.measurements where {chosen} and timing = 'host' and time_us > 0 group by source_id, step, operator
    """
    first, second, third = (query(connection, sql, {"sources": list(sources)}) for sql in (traces, steps, work))
    return first, second, third


def dated_runs(connection: Connection) -> pl.DataFrame:
    """The `runs` view, with each run's week and where it came from."""
    return query(
        connection,
        f"with rows as (select *, {_WEEK} as week from runs) "
        f"select rows.*, {_ORIGIN} from rows join _store.sources using (source_id) order by digest, rows.run_id",
    )


def source_paths(connection: Connection) -> pl.DataFrame:
    """Each `source_id` and its `path`."""
    return query(connection, "select source_id::bigint as source_id, path from _store.sources")


def ingested_weeks(connection: Connection) -> list[date]:
    """The weeks in which something new was ingested."""
    weeks = connection.execute("select distinct date_trunc('week', ingested_at)::date from _store.sources").fetchall()
    return [week for (week,) in weeks]
