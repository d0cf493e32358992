"""The distinct calls of some sources, told apart by their traits too, and how well each call's repeats agree."""

from collections.abc import Sequence

import polars as pl

from calib.warehouse.columns import MAD_TO_SD, SERIES
from calib.warehouse.operations import COLLECTIVES, MEMORY_BOUND
from calib.warehouse.shapes import DIMENSIONS
from calib.warehouse.store.database import Connection, query
from calib.warehouse.traits import TRAITS

_SHAPE = ", ".join(f'"{name}"' for name in (*SERIES, "operator", *DIMENSIONS))
_CALL = ", ".join([_SHAPE, *TRAITS])
# A traced collective's row depends on the other ranks', and has no position: its step puts it in order.
_DISTINCT_CALLS = f"""
with stored as (
    select *, position as turn from _store.measurements
    where source_id between list_min($sources) and list_max($sources)
        and (timing = 'benchmark' or not list_contains($collectives, op))
    union all by name
    select *, step as turn from _store.measurements_of(list_min($sources), list_max($sources))
    where timing <> 'benchmark' and list_contains($collectives, op)
), usable as (
    select * replace (case when list_contains($memory_bound, op) then operator end as operator),
           date_trunc('week', measured_at) as week
    from stored
    where source_id in (select unnest($sources::integer[])) and excluded is null and time_us between $least and $most
), halved as (
    select source_id, week, version, {_CALL}, time_us,
           median(time_us) over (partition by source_id, week, version, {_SHAPE}) as shape_us,
           2 * rank() over (repeats order by turn) <= count(*) over repeats as is_early
    from usable window repeats as (partition by source_id, week, version, {_CALL})
), calls as (
    select source_id, week, version, {_CALL}, shape_us, count(*) as calls, median(time_us) as time_us,
           case when count(*) > 1 then {MAD_TO_SD} * mad(ln(time_us)) end as log_sd,
           median(time_us) filter (is_early) * count(*) filter (not is_early) as expected_later_us,
           sum(time_us) filter (not is_early) as later_us
    from halved group by all
), jobs as (
    select source_id, min(digest) over (partition by coalesce(j.job, source_id)) as job,
           source_id in (select source_id from _store.traces) as is_trace
    from _store.sources left join _store.jobs j using (source_id)
)
select * exclude (version) replace (source_id::bigint as source_id) from calls join jobs using (source_id)
"""


def distinct_calls(connection: Connection, sources: Sequence[int], times_us: tuple[float, float]) -> pl.DataFrame:
    """Each source's calls with times in a range: their `calls`, median `time_us` and `log_sd`.

    `shape_us` is the median of the shape, whatever its traits. `later_us` is the time of the later half of the calls,
    and `expected_later_us` what the earlier half's median makes of it. `job` depends only on the files' content.
    """
    lists = {"sources": list(sources) or [0], "collectives": list(COLLECTIVES), "memory_bound": list(MEMORY_BOUND)}
    return query(connection, _DISTINCT_CALLS, lists | dict(zip(("least", "most"), times_us, strict=True)))
