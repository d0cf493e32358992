"""Why a row of a run table can't be forecast: conditions, each with its message."""

import re

import polars as pl

from calib.forecast.scenario.columns import (
    CHOICES,
    COUNTS,
    COUNTS_FROM_ZERO,
    DATA_RANKS,
    EXPERTS_UNKNOWN,
    LARGEST_COUNT,
    MODEL_PARALLEL,
    OTHER_LAYERS,
    RECIPE_PRECISION,
    REPLICA_BATCH,
    ROUTED,
    ZERO_SHARDING,
    ZERO_STAGES,
    bare,
)
from calib.warehouse.columns import REAL, TEXT

col = pl.col

_NEEDED = ("n_layers", "d_model", "n_heads", "seq_len", "n_gpus", "global_batch")
_OTHER_MODELS = r"[mjbz]amba|rwkv|nemotronh|nemotron3(?:nano|super|ultra)|qwen3next|falconh1|kimilinear|deepseekv4"
# A generous count for a dense model: no grouped keys, a gated MLP, and the largest vocabulary in use, untied.
_WIDTH = pl.max_horizontal(col("d_model"), col("n_heads") * col("head_dim")).cast(REAL)
_DENSE_PARAMS = col("d_model") * (
    col("n_layers") * (4 * _WIDTH + 3 * col("d_ff")) + 2 * col("vocab_size").clip(lower_bound=2**18)
)
_CHECKED_IF = {"routing": ROUTED, "dispatcher": ROUTED, "cp_comm": col("cp") > 1}


def gaps() -> list[tuple[pl.Expr, pl.Expr]]:
    """What a row may lack, as conditions and their messages."""
    names = [pl.when(col(name).is_null()).then(pl.lit(name)) for name in _NEEDED]
    lacking = pl.concat_str(names, separator=", ", ignore_nulls=True)
    return [
        (
            ~ROUTED & (col("n_active_params") < col("n_params")),
            pl.lit(f"n_active_params is below n_params, and {EXPERTS_UNKNOWN}"),
        ),
        (
            ~ROUTED & (col("n_params") > 2 * _DENSE_PARAMS),
            pl.lit(f"n_params is far more than a dense model of this shape has, and {EXPERTS_UNKNOWN}"),
        ),
        (col("device").is_null(), pl.lit("no gpu is named: add that column, or --set gpu=NAME")),
        (lacking != "", pl.format("no {}: add the column, or use --map or --set", lacking)),
    ]


def bad_numbers() -> list[tuple[pl.Expr, pl.Expr]]:
    """Numbers that no default may be derived from."""
    return [
        (
            ~col(name).is_between(0, LARGEST_COUNT, "both" if name in COUNTS_FROM_ZERO else "right"),
            pl.format(f"{name} is {{}}, which is out of range", name),
        )
        for name in (*COUNTS, *COUNTS_FROM_ZERO, "network_gbit_per_gpu")
    ]


def contradictions() -> list[tuple[pl.Expr, pl.Expr]]:
    """What may be wrong with a row once it has its defaults."""
    layout = pl.format("tp {} × pp {} × cp {}", "tp", "pp", "cp")
    return [
        *(
            (
                ~col(name).is_in(list(values)) & _CHECKED_IF.get(name, True),
                pl.format(f"{name} is '{{}}', not one of {', '.join(values)}", name),
            )
            for name, values in CHOICES.items()
        ),
        (~col("zero_stage").is_in(list(ZERO_STAGES)), pl.format("zero_stage is {}, not 0, 1, 2 or 3", "zero_stage")),
        (
            (col("zero_stage") > 0) & (col("sharding") != ZERO_SHARDING),
            pl.format("sharding is '{}', but zero_stage {} means '{}'", "sharding", "zero_stage", ZERO_SHARDING),
        ),
        (col("n_gpus") % MODEL_PARALLEL != 0, pl.format("{} GPUs are not a multiple of {}", "n_gpus", layout)),
        (col("dp") * MODEL_PARALLEL != col("n_gpus"), pl.format("dp {} × {} is not {} GPUs", "dp", layout, "n_gpus")),
        (col("head_dim") == 0, pl.format("{} heads are more than d_model {}", "n_heads", "d_model")),
        (col("n_heads") % col("tp") != 0, pl.format("tp {} doesn't divide the {} heads", "tp", "n_heads")),
        (col("n_kv_heads") > col("n_heads"), pl.format("{} KV heads exceed the {} heads", "n_kv_heads", "n_heads")),
        (col("pp") > col("n_layers"), pl.format("pp {} is more than the {} layers", "pp", "n_layers")),
        (col("cp") > col("seq_len"), pl.format("cp {} is more than seq_len {}", "cp", "seq_len")),
        (
            (col("cp_comm") == "a2a") & (col("n_heads") % (col("tp") * col("cp")) != 0),
            pl.format("cp_comm a2a shares out heads, but tp {} × cp {} doesn't divide the {}", "tp", "cp", "n_heads"),
        ),
        (
            col("micro_batch") > REPLICA_BATCH,
            pl.format("dp {} × micro_batch {} is more than global_batch {}", "dp", "micro_batch", "global_batch"),
        ),
        (
            col("global_batch") < col("dp"),
            pl.format("global_batch {} leaves some of the {} replicas without a sequence", "global_batch", "dp"),
        ),
        (
            col("precision") != RECIPE_PRECISION,
            pl.format("precision_recipe {} doesn't go with precision {}", "precision_recipe", "precision"),
        ),
        (col("n_window_layers") > col("n_layers"), pl.lit("n_window_layers is more than n_layers")),
        ((col("n_window_layers") > 0) & (col("window") == 0), pl.lit("n_window_layers needs a window")),
        (
            col("fsdp_group") > col("n_gpus"),
            pl.format("fsdp_group {} is more than the {} GPUs", "fsdp_group", "n_gpus"),
        ),
        (
            (col("sharding") != "none") & (col("fsdp_group") < DATA_RANKS) & (DATA_RANKS % col("fsdp_group") != 0),
            pl.format("fsdp_group {} doesn't divide the {} ranks of dp × cp", "fsdp_group", DATA_RANKS),
        ),
        *_expert_contradictions(),
    ]


def _expert_contradictions() -> list[tuple[pl.Expr, pl.Expr]]:
    stage_gpus, active = col("n_gpus") // col("pp"), col("experts_per_token").fill_null(0)
    return [
        (~ROUTED & (col("ep") > 1), pl.format(f"ep is {{}}, and {EXPERTS_UNKNOWN}", "ep")),
        (ROUTED & ((active == 0) | (col("d_ff_expert") == 0)), pl.lit(EXPERTS_UNKNOWN)),
        (
            ROUTED & (active > col("n_experts")),
            pl.format("experts_per_token {} exceeds the {} experts", active, "n_experts"),
        ),
        (col("n_dense_layers") > col("n_layers"), pl.lit("n_dense_layers is more than n_layers")),
        (col("n_experts") % col("ep") != 0, pl.format("ep {} doesn't divide the {} experts", "ep", "n_experts")),
        (stage_gpus % col("ep") != 0, pl.format("ep {} doesn't divide the {} GPUs of a stage", "ep", stage_gpus)),
    ]


def first_reason(refusals: list[tuple[pl.Expr, pl.Expr]]) -> pl.Expr:
    """The message of the first condition that holds."""
    return pl.coalesce(pl.when(condition).then(message) for condition, message in refusals)


def other_layers(runs: pl.DataFrame) -> pl.Series:
    """For each row, a column or a model's name that speaks of layers which aren't modelled."""
    signs: list[pl.Expr] = [
        pl.when(~col(name).cast(TEXT).str.to_lowercase().is_in(["", "0", "0.0", "false"])).then(pl.lit(name))
        for name in runs.columns
        if re.search(OTHER_LAYERS, name.lower()) and not runs.schema[name].is_nested()
    ]
    if runs.schema.get("extra") == TEXT:
        signs.append(col("extra").str.extract(rf'(?i)"(\w*(?:{OTHER_LAYERS})\w*)":\s*(?:[1-9t]|"[^"])'))
    if runs.schema.get("model") == TEXT:
        signs.append(pl.when(bare(col("model")).str.contains(_OTHER_MODELS)).then(pl.format("model {}", "model")))
    return runs.with_columns(other_layers=pl.coalesce(*signs, pl.lit(None, TEXT)))["other_layers"]
