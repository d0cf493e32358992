-- A step's time is the union of its markers' spans. They are among the events, unless those were pruned.
with markers as (
    select source_id, substr(name, len('ProfilerStep#') + 1)::bigint as step, start_ns, start_ns + duration_ns as end_ns
    from _store.events join _store.event_labels using (source_id, label_id)
    where category in ('user_annotation', 'cpu_op') and regexp_full_match(name, 'ProfilerStep#[0-9]{1,18}')
      and start_ns + duration_ns <> 0
), added as (
    select source_id, step, greatest(0, end_ns - greatest(start_ns, max(end_ns) over earlier)) as added_ns from markers
    window earlier as (partition by source_id, step order by start_ns rows between unbounded preceding and 1 preceding)
)
update _store.steps s set step_time_us = m.time_us
from (select source_id, step, sum(added_ns) / 1000 as time_us from added group by all) m
where m.source_id = s.source_id and m.step = s.step;
