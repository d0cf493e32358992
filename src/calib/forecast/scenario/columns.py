"""The columns of a plan: their values, their spellings, and what follows from them."""

from collections.abc import Mapping

import polars as pl

from calib.warehouse.columns import LABEL_COLUMNS, TEXT
from calib.warehouse.devices import Device
from calib.warehouse.dtypes import DTYPES
from calib.warehouse.runs import MODERN_COLUMNS, RUN_COLUMNS

col = pl.col

LARGEST_COUNT = 10**8  # of any dimension: beyond it, sizes in bytes overflow
PRECISIONS = ("bf16", "fp16", "fp8", "fp4", "fp32", "tf32")
NARROW = ("fp8", "fp4")  # only the layers' GEMMs run in these
# The dtypes whose models and peaks serve a precision, in order.
STAND_INS = {
    "bf16": ("bf16", "fp16"),
    "fp16": ("fp16", "bf16"),
    **dict.fromkeys(NARROW, ("bf16", "fp16")),
    "fp32": ("fp32",),
    "tf32": ("tf32",),
}
BLOCK_RECIPES = {"mxfp8": "fp8", "blockwise": "fp8", "nvfp4": "fp4", "mxfp4": "fp4"}  # with their precisions
RECIPES = {**BLOCK_RECIPES, "tensorwise": "fp8"}
ZERO_STAGES = dict(enumerate(("none", "zero1", "shard_grad_op", "full_shard")))
# A setting, and another key that settles the same thing.
SETTLED_BY = {"sharding": "zero_stage", "pp_interleave": "pp_schedule"}
# For each setting, its values and their other spellings: lower case, without punctuation.
CHOICES: dict[str, Mapping[str, tuple[str, ...]]] = {
    "mlp": {"gelu": ("relu", "gelunew"), "swiglu": ("geglu", "glu", "gated")},
    "sharding": {
        "none": ("noshard", "ddp", "zero0", "false"),
        "zero1": ("distributedoptimizer",),
        "shard_grad_op": ("zero2",),
        "full_shard": ("zero3", "fsdp", "fsdp2"),
        "hybrid_shard": ("hsdp", "hybrid"),
    },
    "recompute": {"none": ("false", "no", "off"), "selective": (), "full": ("true", "yes", "on")},
    "precision": {name: (*DTYPES[name].spellings, f"{name}mixed") for name in PRECISIONS},
    "attention_kernel": {"flash": ("flashattention", "flashattention2", "fused", "sdpa"), "unfused": ("eager", "math")},
    "precision_recipe": {**dict.fromkeys(BLOCK_RECIPES, ()), "tensorwise": ("delayed", "current")},
    "routing": {"forced_balance": (), "token_drop": (), "padded_to_capacity": (), "learned": ("dropless",)},
    "dispatcher": {"alltoall": (), "deepep": ("flex",), "hybridep": (), "allgather": ()},
    "cp_comm": {"ring": ("p2p",), "a2a": ("alltoall", "ulysses"), "all_gather": ()},
}
COUNTS = (
    "n_layers", "d_model", "n_heads", "n_kv_heads", "d_ff", "head_dim", "vocab_size", "seq_len", "micro_batch",
    "local_batch", "global_batch", "grad_accum", "n_gpus", "gpus_per_node", "dp", "tp", "pp", "cp", "pp_interleave",
    "ep", "qk_head_dim", "v_head_dim", "nvlink_domain", "fsdp_group",
)  # fmt: skip
COUNTS_FROM_ZERO = (
    "n_experts", "experts_per_token", "d_ff_expert", "d_ff_shared", "n_dense_layers", "q_lora_rank", "kv_lora_rank",
    "window", "n_window_layers", "n_mtp_layers",
)  # fmt: skip
# What tells two resolved plans of one device apart.
PLAN_KEY = (
    *(name for name in COUNTS if name not in ("local_batch", "grad_accum")),
    *COUNTS_FROM_ZERO,
    *CHOICES,
    *("ep_overlap", "tp_overlap", "dp_overlap", "recompute_modules"),
    *("tied_embeddings", "sequence_parallel", "compile", "network_gbit_per_gpu", "network_stated"),
)
PLAN_COLUMNS = {**RUN_COLUMNS, **LABEL_COLUMNS, **MODERN_COLUMNS, "device": TEXT}
EXPERTS_UNKNOWN = "a mixture of experts needs n_experts, experts_per_token and d_ff_expert"
# In a column's name or a config's key: layers that the step model has no form for.
OTHER_LAYERS = (
    r"mamba|(?:^|_)ssm_|linear_attention|linear_attn|^linear_num_|recurrent|^conv$|conv_l_cache|hybrid_override"
    r"|^index_topk|sparse_attention|rwkv|xlstm|retnet|delta_?net|hyena"
)
NOT_MODELLED = "state-space, recurrent, linear- or sparse-attention layers, which aren't modelled"


def ceil_div(numerator: pl.Expr, denominator: pl.Expr) -> pl.Expr:
    """Whole division, rounded up."""
    return (numerator + denominator - 1) // denominator


def peak_tflops(device: Device, precision: str) -> float | None:
    """The dense peak that a precision is rated against."""
    dtypes = (precision,) if precision in NARROW else STAND_INS[precision]
    return next(filter(None, map(device.peak, dtypes)), None)


def bare(text: pl.Expr) -> pl.Expr:
    """Text in lower case, without punctuation."""
    return text.str.to_lowercase().str.replace_all(r"[\W_]", "")


MODEL_PARALLEL = col("tp") * col("pp") * col("cp")
DATA_RANKS = col("dp") * col("cp")  # that hold the same weights
REPLICA_BATCH = ceil_div(col("global_batch"), col("dp"))
ZERO_SHARDING = col("zero_stage").replace_strict(ZERO_STAGES, default=None, return_dtype=TEXT)
ROUTED = col("n_experts") > 0
RECIPE_PRECISION = col("precision_recipe").replace_strict(RECIPES, default=None, return_dtype=TEXT)
