create table if not exists _store.measurements (
    source_id integer not null,
    position integer not null,  -- within the source
    op varchar not null,
    operator varchar,
    dtype varchar,
    device varchar not null,
    cluster varchar,
    framework varchar,
    timing varchar not null,
    version varchar,
    measured_at timestamp not null,
    $first_shape_columns,
    in_place boolean,
    flops double,
    memory_bytes double,
    time_us double,
    excluded varchar,
    hosts varchar,
    step bigint,
    annotation varchar,
    collective_id varchar
);
$add_shape_columns_to_measurements

-- The traits of a traced call: see warehouse/traits.py.
alter table _store.measurements add column if not exists variant varchar;
alter table _store.measurements add column if not exists elements bigint;
alter table _store.measurements add column if not exists row_length bigint;
alter table _store.measurements add column if not exists tensors bigint;
alter table _store.measurements add column if not exists alignment_bytes bigint;
alter table _store.measurements add column if not exists broadcast_bytes bigint;
