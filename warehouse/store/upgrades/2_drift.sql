-- What format 1 reported stands. Whatever else today's tests find in its weeks doesn't hold the gate.
insert into _store.settled_weeks
select week, (select max(source_id) from _store.sources), count(*),
       case when week in (select week from _store.drift_weeks) then (select max(margin) from _store.drift_periods) end
from (
    select date_trunc('week', measured_at)::date as week from _store.measurements
    union all select date_trunc('week', measured_at)::date from _store.runs
) group by week;

insert into _store.settled_changes
select change_id, verdict,
       row_number() over (partition by op, dtype, device, cluster, framework, timing order by week desc, position desc) = 1
from _store.drift_periods where verdict in ('drift', 'local', 'suspect');

-- The states are computed again. Acceptances stay.
delete from _store.drift_memories;
