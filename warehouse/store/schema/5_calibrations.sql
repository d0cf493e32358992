-- Nothing here is ever changed. A calibration is a list of parts, each named by a digest of all that it was made from,
-- so that the calibrations which fitted the same shapes share one copy of the model and of its results.
create table if not exists _store.calibrations (
    calibration_id integer not null,
    created_at timestamp not null,
    seed bigint not null,
    calib_version varchar not null,
    inputs_digest varchar not null,  -- also names the part that holds the rows which belong to no one model
    source_ids integer[] not null,
    parts varchar[] not null,
    corrections varchar not null,  -- those learnt from whole runs, as a JSON array
    warnings varchar[] not null
);

create table if not exists _store.models (digest varchar not null, document varchar not null);  -- JSON, as in an export

create table if not exists _store.accuracy (
    digest varchar not null,
    op varchar not null, dtype varchar, device varchar, cluster varchar, framework varchar, timing varchar,
    shapes bigint, calls bigint,
    mape double, mape_low double, mape_high double,
    median_error double, median_error_low double, median_error_high double,
    bias double, weighted_error double, p90_error double, linear_mape double, noise double,
    held_out_shapes bigint, measured_time_s double, version varchar, note varchar
);
alter table _store.accuracy add column if not exists repeat_error double;

create table if not exists _store.held_out (
    digest varchar not null,
    op varchar not null, dtype varchar, device varchar, cluster varchar, framework varchar, timing varchar,
    operator varchar, $first_shape_columns,
    time_us double, predicted_us double, low_us double, high_us double, calls bigint, path varchar
);
$add_shape_columns_to_held_out

create table if not exists _store.parameters (
    digest varchar not null,
    op varchar not null, dtype varchar, device varchar, cluster varchar, framework varchar, timing varchar,
    parameter varchar not null, value double, unit varchar, share_of_peak double
);
alter table _store.parameters add column if not exists ranks bigint;
alter table _store.parameters add column if not exists nodes bigint;

create table if not exists _store.generation_errors (
    digest varchar not null,
    op varchar not null, dtype varchar, framework varchar, timing varchar,
    from_device varchar, to_device varchar, shapes bigint,
    mape double, mape_low double, mape_high double,
    median_error double, median_error_low double, median_error_high double, bias double
);

create or replace view calibrations as
select calibration_id, created_at, seed, calib_version, inputs_digest, source_ids from _store.calibrations;

create or replace view accuracy as
select calibration_id, created_at, results.* exclude (digest)
from (select calibration_id, created_at, unnest(parts) as digest from _store.calibrations)
join _store.accuracy as results using (digest);
