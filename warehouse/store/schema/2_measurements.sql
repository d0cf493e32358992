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
