-- Tables in _store are calib's own, and may change with a migration. The views in main are public.
create schema if not exists _store;

create table if not exists _store.format (version integer not null);

create table if not exists _store.sources (
    source_id integer not null,  -- never used twice
    digest varchar not null,  -- of the decompressed content
    content_bytes bigint not null,
    path varchar not null,
    kind varchar not null,
    device_name varchar,
    device varchar,
    rank integer,
    world_size integer,
    hosts varchar,
    job varchar,  -- equal for the ranks of one traced job
    driver varchar,
    cluster varchar,
    framework varchar,
    version varchar,
    measured_at timestamp not null,
    dated_by varchar not null,  -- option, content, path or ingestion
    ingested_at timestamp not null,  -- equal for the sources that were loaded together
    message varchar,
    events_pruned boolean not null default false
);
alter table _store.sources add column if not exists read_options varchar;  -- as in files.tried_with
alter table _store.sources add column if not exists revision integer;  -- how often it was read again; null for never

-- The last outcome at each path, so that an unchanged file needn't be opened again.
create table if not exists _store.files (
    path varchar not null,
    stamp varchar not null,  -- size and times of change
    status varchar not null,  -- stored, skipped, refused or, for an archive, unpacked
    digest varchar,  -- of the source that holds its measurements
    message varchar,
    tried_with varchar,  -- the release and options that it was read with; null if it is always worth another try
    seen_at timestamp not null
);

create table if not exists _store.forgotten (former_id integer not null, digest varchar not null, path varchar not null);

create or replace view sources as select * exclude (digest, read_options, revision) from _store.sources;

create or replace view refusals as
select path, status, message, seen_at from _store.files where status in ('skipped', 'refused');
