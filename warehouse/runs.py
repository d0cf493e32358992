"""The columns of a training run."""

from calib.warehouse.columns import FLAG, REAL, TEXT, WHOLE, Schema

RUN_OP = "training_step"  # the `op` of a series of runs

RUN_COLUMNS: Schema = {
    "run_id": TEXT,
    "status": TEXT,
    "model": TEXT,
    **dict.fromkeys(("n_params", "n_layers", "d_model", "n_heads", "n_kv_heads", "d_ff"), WHOLE),
    "mlp": TEXT,
    "vocab_size": WHOLE,
    "tied_embeddings": FLAG,
    **dict.fromkeys(("seq_len", "micro_batch", "local_batch", "global_batch", "grad_accum"), WHOLE),
    "gpu": TEXT,
    **dict.fromkeys(("n_gpus", "gpus_per_node", "dp", "tp", "pp", "cp", "pp_interleave", "zero_stage"), WHOLE),
    **dict.fromkeys(("pp_schedule", "sharding", "recompute", "precision", "attention_kernel"), TEXT),
    **dict.fromkeys(("sequence_parallel", "compile"), FLAG),
    "network_gbit_per_gpu": REAL,
    **dict.fromkeys(("tokens_per_s", "tokens_per_s_per_gpu", "step_time_s", "mfu_pct", "hfu_pct"), REAL),
}

# These are stored among a run's `extra` columns, where the first release left them, and the `runs` view types them.
MODERN_COLUMNS: Schema = {
    "n_active_params": REAL,
    **dict.fromkeys(("n_experts", "experts_per_token", "d_ff_expert", "d_ff_shared", "n_dense_layers"), WHOLE),
    **dict.fromkeys(("head_dim", "q_lora_rank", "kv_lora_rank", "qk_head_dim", "v_head_dim"), WHOLE),
    **dict.fromkeys(("window", "n_window_layers", "n_mtp_layers", "ep", "fsdp_group", "nvlink_domain"), WHOLE),
    **dict.fromkeys(("precision_recipe", "routing", "dispatcher", "cp_comm", "recompute_modules"), TEXT),
    **dict.fromkeys(("ep_overlap", "tp_overlap", "dp_overlap"), FLAG),
}

# One measurement in five forms: none of them may be used to predict another.
RESULTS = ("tokens_per_s", "tokens_per_s_per_gpu", "step_time_s", "mfu_pct", "hfu_pct")

# The GH200 campaign's tokens/s: without compilation and evaluation, with compilation, and with both. Never pooled.
CAMPAIGN_RATES = ("steady", "training", "elapsed")
