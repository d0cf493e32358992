"""Run tables: calib's own columns, and the headers that vTrain, the GH200 campaign and trackers give them."""

from dataclasses import replace

import polars as pl

from calib.ingest.reading import Reading
from calib.ingest.tables.cells import FLAGS
from calib.ingest.tables.fields import (
    COUNTS,
    END_TIMES,
    LABELS,
    PERCENT,
    SECONDS,
    TORCH_DEVICES,
    Field,
    Vocabulary,
    words,
)
from calib.ingest.tables.operations import only_value
from calib.ingest.tables.table import Table
from calib.warehouse.columns import LABEL_COLUMNS, MOMENT, conform
from calib.warehouse.errors import InputError
from calib.warehouse.runs import CAMPAIGN_RATES, MODERN_COLUMNS, RESULTS, RUN_COLUMNS

_PARAMETERS = ("parameters", "params", "num_params", "num_parameters")
_ACTIVE = ("active_params", "active_parameters")
_LENGTHS = ("seq_len", "seqlen", "sequence_length", "seq_length", "max_seq_len")
_SEQUENCES = dict.fromkeys(("sequences", "seqs", "samples"), 1.0)
_RATES = [f"{tokens}_per_{second}" for tokens in ("tokens", "tok", "t") for second in ("s", "sec", "second")]
_JOB_RATES = dict.fromkeys(_RATES, 1.0) | {"ktok_per_s": 1e3, "mtok_per_s": 1e6}
_GPU_RATES = [
    *(f"{rate}_per_{gpu}" for rate in _RATES for gpu in ("gpu", "device")),
    *(f"tokens_per_gpu_per_{second}" for second in ("s", "sec", "second")),
]
STEP_TIME_STEMS = (
    "step_time", "iteration_time", "iter_time", "time_per_step", "time_per_iteration", "step_duration",
    "time_metrics/end_to_end",
)  # fmt: skip
_NO_COUNT = r"[^\d\s.,]|[.,]\d*[1-9]"  # such as an epoch of 0.5, or a window of 7d


def _count(name: str, *aliases: str) -> Field:
    return Field(name, "whole", aliases)


def _degree(name: str, kind: str, *aliases: str) -> Field:
    endings = ("parallelism", "parallel", "parallel_size", "parallel_degree", "model_parallel_size")
    return _count(name, f"{name}_size", *(f"{kind}_{ending}" for ending in endings), *aliases)


def _sequences(name: str, *aliases: str) -> Field:
    spellings = (f"{name}_size", *aliases)
    return _count(name, *spellings, *(f"{each} ({unit})" for each in (name, *spellings) for unit in _SEQUENCES))


FIELDS = (
    Field("run_id", "text", ("id", "run_uuid", "name", "run_name", "run", "tags.mlflow.runName")),
    Field("status", "word", ("state",)),
    Field("model", "text", ("model_name",)),
    Field("n_params", "whole", _PARAMETERS, (*_PARAMETERS, "n_params"), COUNTS),
    _count("n_layers", "layers", "num_layers", "n_layer", "num_hidden_layers"),
    _count("d_model", "hidden_size", "hidden_dim", "n_embd"),
    _count("n_heads", "attention_heads", "num_attention_heads", "num_heads", "n_head"),
    _count("n_kv_heads", "kv_heads", "num_key_value_heads", "num_kv_heads", "n_kv_head", "num_query_groups"),
    _count("d_ff", "intermediate_size", "ffn_hidden_size"),
    Field("mlp", "word"),
    _count("vocab_size"),
    Field("tied_embeddings", "flag", ("tie_word_embeddings",)),
    _count("seq_len", *_LENGTHS, *(f"{name} ({unit})" for name in _LENGTHS for unit in ("t", "tokens"))),
    _sequences("micro_batch", "per_device_train_batch_size", "device_train_microbatch_size"),
    _sequences("local_batch"),
    _sequences("global_batch", "global_train_batch_size"),
    _count("grad_accum", "gradient_accumulation_steps", "grad_accum_steps"),
    Field("gpu", "text", ("gpu_type", "gpu_name", "device", "accelerator"), impostors=TORCH_DEVICES),
    _count("n_gpus", "gpus", "num_gpus", "gpu_count", "world_size"),
    _count("gpus_per_node"),
    _degree("dp", "data"),
    _degree("tp", "tensor"),
    _degree("pp", "pipeline"),
    _degree("cp", "context"),
    _count("pp_interleave"),
    _count("zero_stage"),
    *(Field(name, "word") for name in ("pp_schedule", "sharding", "precision", "attention_kernel")),
    Field("recompute", "word", ("activation_checkpointing",)),
    Field("sequence_parallel", "flag"),
    Field("compile", "flag"),
    Field("network_gbit_per_gpu", "real"),
    Field("n_active_params", "real", _ACTIVE, ("n_active_params", *_ACTIVE), COUNTS),
    _count("n_experts", "num_experts", "num_local_experts", "n_routed_experts", "num_moe_experts"),
    _count("experts_per_token", "num_experts_per_tok", "moe_router_topk", "moe_top_k"),
    _count("d_ff_expert", "moe_intermediate_size", "moe_ffn_hidden_size"),
    _count("d_ff_shared", "shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"),
    _count("n_dense_layers", "first_k_dense_replace"),
    _count("head_dim", "kv_channels"),
    _count("n_mtp_layers", "num_nextn_predict_layers", "mtp_num_layers"),
    *map(_count, ("q_lora_rank", "kv_lora_rank", "qk_head_dim", "v_head_dim", "n_window_layers")),
    *map(_count, ("fsdp_group", "nvlink_domain")),
    Field("window", "whole", impostors=_NO_COUNT),
    replace(_degree("ep", "expert"), impostors=_NO_COUNT),
    *(Field(name, "word") for name in ("precision_recipe", "routing", "recompute_modules")),
    Field("dispatcher", "word", ("moe_token_dispatcher_type",)),
    Field("cp_comm", "word"),
    Field("ep_overlap", "flag", ("overlap_moe_expert_parallel_comm",)),
    Field("tp_overlap", "flag", ("tp_comm_overlap", "async_tp")),
    Field("dp_overlap", "flag", ("overlap_grad_reduce",)),
    # Composer's `throughput/` is the whole job's. Its `throughput/device/` is one GPU's, as is torchtitan's `tps`.
    Field("tokens_per_s", "real", (*_RATES[:6], "throughput/tokens_per_sec"), ("throughput", "tps"), _JOB_RATES,
          choices=RESULTS[:2], is_result=True),
    Field(
        "tokens_per_s_per_gpu",
        "real",
        (*_GPU_RATES, "throughput/device/tokens_per_sec", "throughput(tps)"),
        ("throughput",),
        dict.fromkeys(_GPU_RATES, 1.0),
        is_result=True,
    ),
    Field("step_time_s", "real", ("seconds_per_step", "s_per_step"), STEP_TIME_STEMS, SECONDS, is_result=True),
    Field("mfu_pct", "real", stems=("mfu",), units=PERCENT, is_result=True),
    Field("hfu_pct", "real", stems=("hfu",), units=PERCENT, is_result=True),
    *LABELS,
)  # fmt: skip
VOCABULARY = Vocabulary(*FIELDS)
# `steady` means tokens/s only beside the campaign's other two rates.
CAMPAIGN_VOCABULARY = Vocabulary(
    *(each for each in FIELDS if each.name != "tokens_per_s"),
    Field("tokens_per_s", "real", CAMPAIGN_RATES[:1], is_result=True),
)

_SPELLINGS = {
    "status": {
        **dict.fromkeys(("finished", "completed", "complete", "success", "succeeded", "done"), "ok"),
        **dict.fromkeys(("crashed", "killed", "error", "oom", "fail"), "failed"),
    },
    "recompute": {"true": "full", "yes": "full", "false": "none", "no": "none"},
}
_SWITCHED = {
    "group_query_attention": ("n_kv_heads",),
    "multi_latent_attention": ("q_lora_rank", "kv_lora_rank", "qk_head_dim", "v_head_dim"),
}


def run_vocabulary(headers: list[str]) -> Vocabulary:
    """The vocabulary that a run table with these headers is read in."""
    return CAMPAIGN_VOCABULARY if set(CAMPAIGN_RATES) <= set(map(words, headers)) else VOCABULARY


def runs_of(table: Table) -> pl.DataFrame:
    """Every column of a run, with each form of its speed filled in from the others where the sizes allow."""
    runs = _with_megatrons_switches(conform(table.known(), {**RUN_COLUMNS, **LABEL_COLUMNS}), table)
    rate, gpu_rate, step_s = (_positive(name) for name in ("tokens_per_s", "tokens_per_s_per_gpu", "step_time_s"))
    step_tokens, gpus = _positive("global_batch") * _positive("seq_len"), _positive("n_gpus")
    rate = pl.coalesce(rate, step_tokens / step_s, gpu_rate * gpus)
    return runs.with_columns(
        *(pl.col(name).replace(spellings) for name, spellings in _SPELLINGS.items()),
        tokens_per_s=pl.coalesce("tokens_per_s", rate),
        tokens_per_s_per_gpu=pl.coalesce("tokens_per_s_per_gpu", rate / gpus),
        step_time_s=pl.coalesce("step_time_s", step_tokens / rate),
    )


def _with_megatrons_switches(runs: pl.DataFrame, table: Table) -> pl.DataFrame:
    """Megatron logs every argument, and some of them hold only where a switch is on."""
    cells = {words(each.name.rpartition(".")[2]): each.cells for each in table.columns}

    def switch(name: str) -> pl.Expr:
        text = pl.lit(cells.get(name)).cast(pl.String).str.strip_chars().str.to_lowercase()
        return text.replace_strict(FLAGS, default=None, return_dtype=pl.Boolean)

    rotary = pl.lit(cells.get("qk_pos_emb_head_dim")).cast(pl.Float64, strict=False).cast(pl.Int64, strict=False)
    gated = switch("swiglu").replace_strict({True: "swiglu", False: "gelu"}, default=None)
    return runs.with_columns(
        pl.col("mlp").fill_null(gated),
        pl.col("^qk_head_dim$") + rotary.fill_null(0),  # Megatron's leaves the rotary part out
    ).with_columns(
        pl.when(switch(name).fill_null(True)).then(column).alias(column)
        for name, columns in _SWITCHED.items()
        for column in columns
        if column in runs.columns
    )


def _positive(name: str) -> pl.Expr:
    return pl.when(pl.col(name) > 0).then(pl.col(name).cast(pl.Float64))


def read_run_table(table: Table) -> Reading:
    """Every row as a run. The modern columns, and those that calib doesn't know, go into `extra`."""
    runs, others = runs_of(table), table.others(with_aliases=True)
    _check_results(table, runs)
    modern = runs.select(name for name in runs.columns if name in MODERN_COLUMNS)
    extra = _as_json(pl.DataFrame([*modern, *others]))
    return Reading(
        kind="run_table",
        tables={
            "runs": runs.drop(modern.columns).with_columns(extra=extra, traits=_as_json(_traits(table, runs, others)))
        },
        device_name=only_value(runs["gpu"]),
        warnings=tuple(table.warnings),
    )


def _as_json(columns: pl.DataFrame) -> pl.Series | pl.Expr:
    return columns.to_struct().struct.json_encode() if columns.width else pl.lit(None, pl.String)


def _traits(table: Table, runs: pl.DataFrame, others: pl.DataFrame) -> pl.DataFrame:
    """What the file itself says of each run, in a form that saving it again leaves alone."""
    constants = {words(name) for name in table.options.constants}
    aliases = table.headers_of_fields()
    stated = {name: runs[name] for name, header in aliases.items() if header not in table.options.constants}
    added = {words(each.name): each for each in others if each.name not in aliases.values()}
    traits = {name: each for name, each in added.items() if name not in {*constants, *runs.columns}} | stated
    if words(aliases.get("measured_at", "")) in END_TIMES and "measured_at" in traits:  # it moves while a run goes on
        traits["end_time"] = traits.pop("measured_at")
    to_the_minute = pl.col(pl.Datetime, pl.Date).cast(MOMENT).dt.truncate("1m")  # spreadsheets drop the seconds
    return pl.DataFrame(traits).with_columns(to_the_minute)


def _check_results(table: Table, runs: pl.DataFrame) -> None:
    stated = [name for name in RESULTS if name in table]
    for name in RESULTS:
        if name in table.unitless and not stated:
            raise InputError(table.unit_advice(name))
    table.warnings.extend(table.unit_advice(name) for name in table.unitless if name not in table)
    if not stated:
        table.warnings.append(
            "no column is known to be a throughput or a step time, so these runs can be summarised but not fitted. "
            "If one is, forget this source and ingest it with --map THEIRS=tokens_per_s."
        )
        return
    unusable = runs.select(
        ~pl.any_horizontal(pl.col(stated) > 0).fill_null(False) & pl.col("status").fill_null("ok").eq("ok")
    )
    if rows := unusable.to_series().arg_true().to_list():
        table.warnings.append(
            f"{len(rows):,} of {len(runs):,} runs are kept but have no result above zero; "
            f"the first is on {table.sheet.place(rows[0])}."
        )
