create table if not exists _store.runs (
    source_id integer not null,
    position integer not null,  -- within the source
    run_key bigint,  -- equal in every export that holds this run; null if no earlier source held it
    traits varchar,  -- what the file itself says of the run, as JSON, to know it by in a later export
    device varchar,
    cluster varchar,
    framework varchar,
    version varchar,
    measured_at timestamp not null,
    run_id varchar, status varchar, model varchar,
    n_params bigint, n_layers bigint, d_model bigint, n_heads bigint, n_kv_heads bigint, d_ff bigint,
    mlp varchar, vocab_size bigint, tied_embeddings boolean,
    seq_len bigint, micro_batch bigint, local_batch bigint, global_batch bigint, grad_accum bigint,
    gpu varchar, n_gpus bigint, gpus_per_node bigint,
    dp bigint, tp bigint, pp bigint, cp bigint, pp_interleave bigint, zero_stage bigint,
    pp_schedule varchar, sharding varchar, recompute varchar, precision varchar, attention_kernel varchar,
    sequence_parallel boolean, compile boolean, network_gbit_per_gpu double,
    tokens_per_s double, tokens_per_s_per_gpu double, step_time_s double, mfu_pct double, hfu_pct double,
    extra varchar  -- the file's other columns, as a JSON object
);

create or replace view _store.keyed_runs as
select * replace (coalesce(run_key, (source_id::bigint << 32) + position) as run_key) from _store.runs;

-- A run that several exports hold counts once. It has its newest values, under the source and labels that it came with.
create or replace view runs as
select * exclude (run_key) from (
    select
        run_key,
        min(source_id) as source_id,
        arg_min(columns(['device', 'cluster', 'framework', 'version']), source_id),
        coalesce(
            arg_min(measured_at, source_id) filter (json_exists(traits, 'measured_at')), arg_min(measured_at, source_id)
        ) as measured_at,
        arg_max(
            columns(* exclude (
                run_key, source_id, position, traits, device, cluster, framework, version, measured_at, extra
            )),
            source_id
        ),
        list_reduce(
            list(extra order by source_id) filter (extra is not null),
            lambda older, newer: json_merge_patch(older, newer)::varchar
        ) as extra
    from _store.keyed_runs
    group by run_key
)
order by run_key;
