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
select
    * replace (coalesce(run_key, (source_id::bigint << 32) + position) as run_key),
    (status is distinct from 'running', measured_at::date, source_id) as recency
from _store.runs;

-- A run that several exports hold counts once. It has its newest values, under the source and labels that it came with.
-- The columns after `extra` are stored in it.
create or replace view runs as
select * exclude (run_key), unnest(json_transform(extra, '{
    "n_active_params": "double", "n_experts": "bigint", "experts_per_token": "bigint", "d_ff_expert": "bigint",
    "d_ff_shared": "bigint", "n_dense_layers": "bigint", "head_dim": "bigint", "q_lora_rank": "bigint",
    "kv_lora_rank": "bigint", "qk_head_dim": "bigint", "v_head_dim": "bigint", "window": "bigint",
    "n_window_layers": "bigint", "n_mtp_layers": "bigint", "ep": "bigint", "fsdp_group": "bigint",
    "nvlink_domain": "bigint", "precision_recipe": "varchar", "routing": "varchar", "dispatcher": "varchar",
    "cp_comm": "varchar", "recompute_modules": "varchar", "ep_overlap": "boolean", "tp_overlap": "boolean",
    "dp_overlap": "boolean"
}')) from (
    select
        run_key,
        min(source_id) as source_id,
        arg_min(columns(['device', 'cluster', 'framework', 'version']), source_id),
        coalesce(min(measured_at) filter (json_exists(traits, 'measured_at')), min(measured_at)) as measured_at,
        arg_max(
            columns(* exclude (
                run_key, source_id, position, traits, device, cluster, framework, version, measured_at, extra, recency
            )),
            recency
        ),
        list_reduce(
            list(extra order by recency) filter (extra is not null),
            lambda older, newer: json_merge_patch(older, newer)::varchar
        ) as extra
    from _store.keyed_runs
    group by run_key
)
order by run_key;
