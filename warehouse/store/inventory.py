"""What the warehouse holds, counted for the dashboard."""

import polars as pl

from calib.warehouse.store.database import Connection, query
from calib.warehouse.store.sources import LAST_SOURCE_ID

_DEVICES = """
select device, count(*) as rows
from (select device from _store.measurements union all select device from _store.runs)
where device is not null
group by device
"""

# A table may hold several devices, clusters and versions, so a source has a row for each device and cluster in it.
_SOURCES = """
with held as (
    select source_id, device, cluster, count(*) as rows, string_agg(distinct version, ', ' order by version) as version
    from (
        select source_id, device, cluster, version from _store.measurements
        union all select source_id, device, cluster, version from runs
    )
    group by source_id, device, cluster
)
select source_id, path, kind, measured_at, coalesce(rows, 0) as rows, coalesce(held.device, s.device) as device,
       coalesce(held.cluster, s.cluster) as cluster, coalesce(held.version, s.version) as version, message
from sources s left join held using (source_id)
order by path, device, cluster
"""

_EXCLUSIONS = f"""
select excluded as reason, op, m.dtype, m.device, m.cluster, count(*) as rows, min(path) as path
from (
    from _store.measurements_of($first_matched, {LAST_SOURCE_ID})
    union all by name
    from _store.measurements where source_id < $first_matched
) m join sources using (source_id)
where excluded is not null
group by excluded, op, m.dtype, m.device, m.cluster
order by rows desc, reason, op, m.dtype, m.device, m.cluster
"""


def devices(connection: Connection) -> pl.DataFrame:
    """Each `device`, and its `rows` of measurements and runs."""
    return query(connection, _DEVICES)


def sources(connection: Connection) -> pl.DataFrame:
    """The `rows` that each source gave, by device and cluster."""
    return query(connection, _SOURCES)


def exclusions(connection: Connection, first_matched: int) -> pl.DataFrame:
    """The measurements that are not fitted, counted by reason and series, with one `path` that holds some.

    Matching ranks is slow, so collectives that waited for another rank count only from the source `first_matched` on.
    """
    return query(connection, _EXCLUSIONS, {"first_matched": first_matched})


def refusals(connection: Connection) -> pl.DataFrame:
    """The files that were refused, then those that were skipped."""
    return query(connection, "select path, status, message from refusals order by status, path")
