-- One row for each measurement in each log or operation table. Copies share a key, and only one of them has a row in
-- `measurements`. Those of a forgotten source stay, so that its measurements are known if they turn up again.
create table if not exists _store.sightings (
    seen_in integer not null,  -- a source_id
    position integer not null,
    sweep integer not null,  -- of a log; 0 for a table, and for a whole log of format 1
    fingerprint ubigint not null,
    origin varchar,  -- the file's own word on it: a sweep's processes, or a row's labels; null if unknown
    stated_at timestamp,  -- its own date, where that tells it from an equal measurement
    measurement_key bigint not null
);

-- These are stored, so they must never change, and DuckDB's own hash may. Five digits of a time outlast a spreadsheet.
create or replace view _store.fingerprints as
select source_id, position, md5_number_lower(concat_ws(
    ' ', op, dtype, if(starts_with(device, 'unnamed-'), null, device), hosts, in_place,
    m, n, k, batch, heads, kv_heads, seq_q, seq_kv, head_dim, causal, "window", bytes, ranks,
    round(1e5 * ln(if(time_us > 0 and isfinite(time_us), time_us, null)))::bigint
)) as fingerprint
from _store.measurements;

create or replace view _store.counted_sightings as
select s.*, m.measured_at, m.cluster, m.framework, m.version, m.excluded
from _store.sightings s join _store.measurements m on m.source_id = s.seen_in and m.position = s.position;
