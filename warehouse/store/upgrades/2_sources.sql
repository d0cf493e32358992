update _store.sources set read_options = (
    select arg_min(tried_with, (files.path <> sources.path, seen_at)) from _store.files
    where files.digest = sources.digest and status = 'stored'
);

-- Copies that format 1 stored twice stay apart until they are read again, so that an upgrade moves no verdict.
insert into _store.sightings by name
select source_id as seen_in, position, 0 as sweep, fingerprint, row_number() over () as measurement_key,
       if(kind = 'op_table' and dated_by = 'content', date_trunc('minute', m.measured_at), null) as stated_at
from _store.fingerprints join _store.measurements m using (source_id, position) join _store.sources using (source_id)
where kind in ('nccl_tests', 'op_table')
order by source_id, position;
