-- Events refer to their category and name by number, which makes them several times quicker to store.
create table if not exists _store.events (
    source_id integer not null, label_id uinteger not null, start_ns bigint, duration_ns bigint
);
alter table _store.events add column if not exists correlation bigint;  -- equal for a host call and what it caused

create table if not exists _store.event_labels (
    source_id integer not null,
    label_id uinteger not null,
    category varchar not null,
    name varchar not null,
    base_ns bigint not null  -- a trace may give its base time only after its events
);
alter table _store.event_labels add column if not exists pid varchar;
alter table _store.event_labels add column if not exists tid varchar;
-- operator, annotation, step, launch (any call of the runtime or driver), kernel, copy or other
alter table _store.event_labels add column if not exists role varchar;
alter table _store.event_labels add column if not exists step bigint;  -- of a step's marker

create or replace view events as
select source_id, category, name, base_ns + start_ns as start_ns, duration_ns
from _store.events join _store.event_labels using (source_id, label_id);

-- Each kernel, copy and memset. Its launch is the event with that label and start.
create table if not exists _store.kernels (
    source_id integer not null,
    label_id uinteger not null,
    operator varchar,
    op varchar,
    call_id bigint,
    step bigint,
    communication boolean not null,
    start_ns bigint,
    duration_ns bigint,
    launch_label_id uinteger,
    launch_ns bigint
);

-- The host call `correlation` waited for the work that `waited_stream` had been given by the call `record_correlation`.
-- Most traces don't record this.
create table if not exists _store.stream_waits (
    source_id integer not null, correlation bigint, waited_stream bigint, record_correlation bigint
);

-- The tables from here on are filled when a trace is read, and so outlast the pruning of its events.
create table if not exists _store.traces (
    source_id integer not null,
    timing varchar not null,  -- kernel or host
    traits varchar,  -- equal for the ranks of a job, but also for other runs of it; null for a process with no peers
    began_ns bigint not null,
    ended_ns bigint not null
);
-- False for a trace that was read before kernels were stored.
alter table _store.traces add column if not exists has_kernels boolean default false;
alter table _store.traces add column if not exists job_name varchar;  -- if the trace states one

alter table _store.measurements add column if not exists call_id bigint;  -- within a trace; its kernels have it too

create table if not exists _store.kernel_names (
    source_id integer not null,
    label_id uinteger not null,
    name varchar not null,
    kind varchar not null,  -- kernel, memcpy or memset
    device_index bigint,
    stream bigint,
    base_ns bigint not null
);

create table if not exists _store.kernel_totals (
    source_id integer not null,
    step bigint,
    label_id uinteger not null,
    operator varchar,
    op varchar,
    communication boolean not null,
    calls bigint not null,
    time_ns bigint not null
);

create or replace view kernels as
select source_id, name, operator, op, step, stream, base_ns + launch_ns as launch_ns, base_ns + start_ns as start_ns,
       duration_ns, call_id, kind, communication, device_index
from _store.kernels join _store.kernel_names using (source_id, label_id);

create or replace view kernel_totals as
select source_id, step, name, kind, operator, op, communication, sum(calls)::bigint as calls, sum(time_ns) / 1000 as time_us
from _store.kernel_totals join _store.kernel_names using (source_id, label_id) group by all;

create table if not exists _store.steps (
    source_id integer not null,
    step bigint,
    compute_us double not null,
    communication_us double not null,
    exposed_communication_us double not null,
    idle_us double
);
alter table _store.steps add column if not exists step_time_us double;  -- the length of its marker

-- All kernel time. Time that was not measured keeps its operator (or its kernel's name), annotation and step.
create table if not exists _store.coverage (
    source_id integer not null,
    reason varchar not null,
    operator varchar,
    annotation varchar,
    step bigint,
    calls bigint,
    time_us double not null
);

create or replace view coverage as
select source_id, reason, sum(calls)::bigint as calls, sum(time_us) as time_us,
       100 * sum(time_us) / nullif(sum(sum(time_us)) over (partition by source_id), 0) as share_pct
from _store.coverage group by source_id, reason;

-- The ranks of one run record at the same time. Hosts' clocks may be five seconds apart, unless a rank then turns up
-- twice: that shows runs in quick succession, and only traces that truly overlap belong together.
create or replace view _store.jobs as
with spaced as (
    select source_id, rank, began_ns, concat(traits, ':', cluster) as kin,
           began_ns::hugeint - max(ended_ns) over (
               partition by traits, cluster order by began_ns, source_id
               rows between unbounded preceding and 1 preceding
           ) as gap_ns
    from _store.traces join _store.sources using (source_id) where traits is not null
), numbered as (
    select *, count(*) filter (gap_ns > 5e9) over so_far as near, count(*) filter (gap_ns >= 0) over so_far as overlap
    from spaced window so_far as (partition by kin order by began_ns, source_id)
), repeated as (
    select *, count(*) over (partition by kin, near, rank) as copies from numbered
), runs as (
    select *, case when max(copies) over (partition by kin, near) > 1 then overlap end as run from repeated
), turns as (
    select *, row_number() over (partition by kin, near, run, rank order by began_ns, source_id) as turn from runs
)
select source_id, rank, min(source_id) over (partition by kin, near, run, turn) as job from turns;

-- A collective ends on all ranks together, so the rank that came last has the shortest time: the transfer itself.
-- A filter on a view would not reach this grouping, so the macros take a range of sources and group only their jobs.
create or replace macro _store.meetings(lowest, highest) as table
with job_ranks as materialized (
    from _store.jobs qualify bool_or(source_id between lowest and highest) over (partition by job)
)
select job, collective_id, count(*) as ranks_seen, count(*) = max(ranks) as complete,
       min(time_us) as transfer_us, arg_min(j.rank, (time_us, j.rank)) as last_rank,
       case when count(hosts) = count(*) then count(distinct hosts) end as hosts_seen
from _store.measurements join job_ranks j using (source_id)
where collective_id is not null
group by job, collective_id;

create or replace macro _store.measurements_of(lowest, highest) as table
select * exclude (position, collective_id) from _store.measurements
where collective_id is null and source_id between lowest and highest
union all
select m.* exclude (position, collective_id) replace (
    case when complete then t.timing else m.timing end as timing,
    -- Containers on several hosts may all print one name. No machine has more than 72 GPUs.
    greatest(case when complete and (hosts_seen > 1 or m.ranks <= 72) then hosts_seen end, m.nodes) as nodes,
    coalesce(m.excluded, case when complete and j.rank <> last_rank then 'waiting for rank ' || last_rank end) as excluded
)
from _store.measurements m
left join _store.traces t on t.source_id = m.source_id
left join _store.jobs j on j.source_id = m.source_id
left join _store.meetings(lowest, highest) g on g.job = j.job and g.collective_id = m.collective_id
where m.collective_id is not null and m.source_id between lowest and highest;

create or replace view measurements as from _store.measurements_of(0, 2147483647);

-- With some of its ranks missing, a collective's waiting is a lower bound and its transfer an upper one.
create or replace macro _store.collectives_of(lowest, highest) as table
select m.source_id, 'job-' || j.job as job, j.rank, step, op, bytes, ranks, ranks_seen, annotation, time_us,
       case when ranks_seen > 1 then transfer_us end as transfer_us,
       case when ranks_seen > 1 then time_us - transfer_us end as waiting_us,
       case when ranks_seen > 1 and j.rank <> last_rank then last_rank end as waited_for
from _store.measurements m
join _store.jobs j on j.source_id = m.source_id
join _store.meetings(lowest, highest) g on g.job = j.job and g.collective_id = m.collective_id
where ranks_seen <= ranks;

create or replace view collectives as from _store.collectives_of(0, 2147483647);

-- Some rank is always last. It is a step's straggler only if waiting for it takes 5% of the ranks' time.
-- The bottleneck is the largest of the three parts that make up a step.
create or replace macro _store.steps_of(lowest, highest) as table
with waits as materialized (
    select source_id, job, step, waited_for, min(ranks_seen) as ranks_seen,
           sum(transfer_us) as transfer_us, sum(waiting_us) as waiting_us
    from _store.collectives_of(lowest, highest) where waiting_us is not null group by all
), own_waits as (
    select source_id, step, sum(transfer_us) as transfer_us, sum(waiting_us) as waiting_us, min(ranks_seen) as ranks_seen,
           arg_min(waited_for, (-waiting_us, waited_for)) filter (waiting_us > 0) as waited_for
    from waits group by source_id, step
), ranks as (
    select *, sum(compute_us + exposed_communication_us + coalesce(idle_us, 0)) over (partition by job, step) as all_ranks_us
    from _store.steps left join (select source_id, 'job-' || job as job from _store.jobs) using (source_id)
), causes as (
    select job, step, waited_for as cause, sum(waiting_us) as caused_us from waits where waiting_us > 0
    group by job, step, cause
    qualify row_number() over (partition by job, step order by caused_us desc, cause) = 1
)
select r.source_id, path, device, r.job, rank, r.step, timing,
       compute_us, communication_us, exposed_communication_us, idle_us, transfer_us, waiting_us, ranks_seen, waited_for,
       case when caused_us >= 0.05 * all_ranks_us then cause end as straggler,
       case when greatest(compute_us, exposed_communication_us, idle_us) <= 0 then null
            when compute_us >= greatest(exposed_communication_us, idle_us) then 'compute'
            when exposed_communication_us < idle_us then 'idle'
            when waiting_us > communication_us / 2 then 'waiting'
            else 'communication' end as bottleneck,
       step_time_us
from ranks r join _store.sources using (source_id) join _store.traces using (source_id)
left join own_waits w on w.source_id = r.source_id and w.step is not distinct from r.step
left join causes c on c.job = r.job and c.step is not distinct from r.step
where r.source_id between lowest and highest;

create or replace view steps as from _store.steps_of(0, 2147483647);
