"""What the warehouse holds, in a few counts that are quick at any size."""

from collections.abc import Sequence

import polars as pl

from calib.warehouse.store.database import Connection, query

_COUNTS = """
with latest as (select unnest($parts::varchar[]) as digest), timed as (
    select source_id, has_kernels and not events_pruned as is_whole, has_kernels and timing = 'kernel' as has_totals
    from _store.traces join _store.sources using (source_id) semi join _store.steps using (source_id)
)
select (select count(*) from _store.sources) as sources,
       (select count(*) from timed) as traces,
       (select count(*) from timed where has_totals) as traces_with_kernels,
       (select coalesce(list(source_id order by source_id), []) from timed where is_whole) as replayable_ids,
       (select count(*) from _store.accuracy semi join latest using (digest)) as series,
       (select count(*) from _store.parameters semi join latest using (digest)) as parameters,
       (select count(*) from _store.held_out semi join latest using (digest)) as held_out_shapes
"""
_HAS_FIT_INPUTS = """
select exists (from _store.measurements where excluded is null)
    or exists (
        from _store.runs
        where status is distinct from 'failed'
          and coalesce(step_time_s, tokens_per_s, tokens_per_s_per_gpu, mfu_pct, hfu_pct) is not null
    )
"""


def counts(connection: Connection, parts: Sequence[str]) -> pl.DataFrame:
    """One row, about the sources and the calibration that has these parts."""
    return query(connection, _COUNTS, {"parts": parts})


def has_fit_inputs(connection: Connection) -> bool:
    """Whether there is a measurement that isn't excluded, or a run with a result."""
    return bool(query(connection, _HAS_FIT_INPUTS).item())
