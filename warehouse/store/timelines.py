"""One trace's host calls and device work, as a replay needs them. Times are in ns, without the trace's base time."""

from collections.abc import Sequence

import polars as pl

from calib.warehouse.store.database import Connection, query
from calib.warehouse.store.traces import SHAPE

# A call's id is its place among the trace's events, which are stored in the order of the file.
_NUMBERED_EVENTS = """
select *, row_number() over (order by rowid) - 1 as call_id from _store.events where source_id = $source
"""


def ranks(connection: Connection, sources: Sequence[int] | None) -> pl.DataFrame:
    """The traces that have timed work: the `chosen` ones, and the other ranks of their jobs."""
    return query(
        connection,
        """
        select source_id, path, s.rank, device, timing, 'job-' || j.job as job, coalesce(j.job, source_id) as job_id,
               $sources::integer[] is null or source_id in (select unnest($sources::integer[])) as chosen
        from _store.traces join _store.sources s using (source_id) left join _store.jobs j using (source_id)
        where source_id in (select source_id from _store.steps)
        qualify bool_or(chosen) over (partition by job_id)
        order by job_id, s.rank, source_id
        """,
        {"sources": sources},
    )


def ingested_paths(connection: Connection) -> list[str]:
    """Every file that `ingest` stored, copies and archives included."""
    paths = "select path from _store.sources union select path from _store.files where status in ('stored', 'unpacked')"
    return query(connection, paths)["path"].to_list()


def host_events(connection: Connection, source_id: int) -> pl.DataFrame:
    """Runtime calls, step markers and the ranges of collectives, with what a call waited for if that was recorded.

    `own_stream` is the stream that a call synchronised, or told to wait.
    """
    return query(
        connection,
        """
        with timed as (
            select * from _store.events join _store.event_labels using (source_id, label_id)
            where source_id = $source and start_ns + duration_ns <> 0
        ), on_streams as (
            select correlation, min(try_cast(tid as bigint)) filter (tid <> '-1') as own_stream,
                   min(try_cast(pid as bigint)) as device_index
            from timed where category = 'cuda_sync' and correlation <> 0 group by correlation
        ), waits as (
            select w.correlation, min(waited_stream) as waited_stream, max(start_ns) as recorded_ns
            from _store.stream_waits w join timed t on t.correlation = w.record_correlation and role = 'launch'
            where w.source_id = $source group by w.correlation
        )
        select label_id, name, role, pid || ':' || tid as thread, step, start_ns, start_ns + duration_ns as end_ns,
               device_index, own_stream, waited_stream, recorded_ns
        from timed left join on_streams using (correlation) left join waits using (correlation)
        where role in ('launch', 'step') or (role = 'annotation' and starts_with(name, 'nccl:'))
        """,
        {"source": source_id},
    )


def host_span(connection: Connection, source_id: int) -> tuple[int, int | None, int | None]:
    """The trace's base time, and when its host's first event starts and its last ends."""
    [span] = connection.execute(
        """
        with labels as (select * from _store.event_labels where source_id = $source)
        select (select min(base_ns) from labels), min(start_ns), max(start_ns + duration_ns)
        from _store.events join labels using (source_id, label_id)
        where source_id = $source and role in ('operator', 'annotation', 'step', 'launch') and start_ns <> 0
        """,
        {"source": source_id},
    ).fetchall()
    return span


def device_work(connection: Connection, source_id: int) -> pl.DataFrame:
    """Each kernel, copy and memset that has a time."""
    return query(
        connection,
        """
        select name, kind, k.operator, k.op, k.step, communication, device_index, stream, launch_label_id, launch_ns,
               start_ns, start_ns + duration_ns as end_ns, call_id, collective_id, bytes, ranks
        from _store.kernels k join _store.kernel_names using (source_id, label_id)
        left join (from _store.measurements where source_id = $source) using (source_id, call_id)
        where source_id = $source and start_ns is not null order by start_ns, end_ns, launch_ns, label_id
        """,
        {"source": source_id},
    )


def cpu_work(connection: Connection, source_id: int) -> pl.DataFrame:
    """The measured calls of a trace that has no kernels."""
    return query(
        connection,
        f"""
        select name, 'kernel' as kind, operator, op, m.step, starts_with(name, 'gloo:') as communication,
               pid || ':' || tid as thread, start_ns, start_ns + duration_ns as end_ns,
               call_id, collective_id, bytes, ranks
        from ({_NUMBERED_EVENTS}) join _store.event_labels using (source_id, label_id)
        join _store.measurements m using (source_id, call_id)
        where source_id = $source and start_ns + duration_ns <> 0 order by start_ns, call_id
        """,
        {"source": source_id},
    )


def shaped_calls(connection: Connection, sources: Sequence[int]) -> pl.DataFrame:
    """Each call that a model can cost. A collective counts also on the ranks that waited in it."""
    return query(
        connection,
        f"""
        select source_id, call_id, op, {SHAPE}, 1 as calls, time_us as sized_us from _store.measurements_of(?, ?)
        where source_id in (select unnest(?)) and memory_bytes is not null
          and (excluded is null or starts_with(excluded, 'waiting for rank'))
        """,
        [min(sources), max(sources), sources],
    )
