-- Everything here but the acceptances and what is settled is derived from the sources, and is computed again when they change.

-- A week's mark is a fingerprint of its own sources and those of all earlier weeks.
create table if not exists _store.drift_weeks (week date not null, mark varchar not null);

-- Each series' state at the end of the last few weeks, from which the next run carries on.
create table if not exists _store.drift_memories (week date not null, memory blob not null);

-- A period that was compared with nothing has no `before` and no verdict.
create table if not exists _store.drift_periods (
    op varchar not null, dtype varchar, device varchar not null, cluster varchar, framework varchar,
    timing varchar not null,
    change_id varchar not null,
    before varchar,
    after varchar not null,
    shapes bigint not null,
    ratio double, ratio_low double, ratio_high double,
    verdict varchar,
    direction varchar,
    week date not null,
    version varchar,
    baseline_periods bigint,
    method varchar,
    affected varchar,
    affected_ratio double,
    hosts varchar,
    changed_with varchar,
    moved_most varchar,
    to_settle varchar,
    summary varchar,
    margin double not null,
    baseline_cost double,
    undated boolean not null,
    position bigint not null,  -- within the week
    replay varchar
);
alter table _store.drift_periods add column if not exists cause_id varchar;
alter table _store.drift_periods add column if not exists delta_us double;
alter table _store.drift_periods add column if not exists path varchar;
alter table _store.drift_periods add column if not exists last_source bigint;
alter table _store.drift_periods add column if not exists parts_us double[];  -- of a job: its step, and the three parts
alter table _store.drift_periods add column if not exists traces bigint[];  -- of a job: its sources

create table if not exists _store.drift_replays (
    replay varchar not null,  -- a fingerprint of the shapes that were fitted and of those that were predicted
    shapes bigint not null,
    mape double, mape_low double, mape_high double,
    median_error double, median_error_low double, median_error_high double,
    bias double
);

create table if not exists _store.acceptances (
    change_id varchar not null,
    week date not null,
    verdict varchar not null,  -- when it was accepted
    note varchar,
    accepted_at timestamp not null
);

-- The weeks as they were before calib was upgraded or read its sources again, and the changes reported in them.
create table if not exists _store.settled_weeks (
    week date not null,
    last_source bigint not null,
    row_count bigint not null,  -- measurements and runs
    margin double  -- null if it had not been judged
);
create table if not exists _store.settled_changes (
    change_id varchar not null, verdict varchar not null, is_latest boolean not null
);

create or replace view drift as
select periods.* exclude (
           baseline_cost, undated, position, replay, cause_id, delta_us, path, last_source, parts_us, traces
       ),
       accepted_at is not null as accepted, note, accepted_at, cause_id, delta_us, path
from _store.drift_periods as periods
left join _store.acceptances as known
    on known.change_id = periods.change_id and (periods.verdict <> 'suspect' or known.verdict = 'suspect')
where before is not null;

create or replace view prospective_accuracy as
select op, dtype, device, cluster, framework, timing, week, version, after as period, replays.* exclude (replay)
from _store.drift_periods join _store.drift_replays as replays using (replay);
