"""Rows of a run table with every default filled in, or the reason why they can't be forecast."""

import re
from collections.abc import Callable, Mapping
from functools import cache

import numpy as np
import polars as pl

from calib.warehouse.columns import FLAG, LABEL_COLUMNS, REAL, TEXT, WHOLE, conform
from calib.warehouse.devices import Catalogue, Device
from calib.warehouse.dtypes import DTYPES
from calib.warehouse.errors import InputError
from calib.warehouse.runs import MODERN_COLUMNS, RUN_COLUMNS

col = pl.col

DEFAULT_GPUS_PER_NODE = 8
DEFAULT_VOCABULARY = 50_257  # GPT-2's
DEFAULT_MLP_WIDTHS = 4  # d_ff over d_model
LARGEST_COUNT = 10**8  # of any dimension: beyond it, sizes in bytes overflow
LAST_200_GBIT_YEAR = 2021  # a DGX A100 has 200 Gb/s for each GPU, and a DGX H100 400
FIRST_OVERLAP_YEAR = 2022  # Transformer Engine, and with it overlapped traffic, came with the H100
OLD_NETWORK_GBIT, NEW_NETWORK_GBIT = 200.0, 400.0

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
_COUNTS = (
    "n_layers", "d_model", "n_heads", "n_kv_heads", "d_ff", "head_dim", "vocab_size", "seq_len", "micro_batch",
    "local_batch", "global_batch", "grad_accum", "n_gpus", "gpus_per_node", "dp", "tp", "pp", "cp", "pp_interleave",
    "ep", "qk_head_dim", "v_head_dim", "nvlink_domain", "fsdp_group",
)  # fmt: skip
_COUNTS_FROM_ZERO = (
    "n_experts", "experts_per_token", "d_ff_expert", "d_ff_shared", "n_dense_layers", "q_lora_rank", "kv_lora_rank",
    "window", "n_window_layers", "n_mtp_layers",
)  # fmt: skip
_TRUTHS = {"true": True, "false": False}
_NEEDED = ("n_layers", "d_model", "n_heads", "seq_len", "n_gpus", "global_batch")
# What tells two resolved plans of one device apart.
PLAN_KEY = (
    *(name for name in _COUNTS if name not in ("local_batch", "grad_accum")),
    *_COUNTS_FROM_ZERO,
    *CHOICES,
    *("ep_overlap", "tp_overlap", "dp_overlap", "recompute_modules"),
    *("tied_embeddings", "sequence_parallel", "compile", "network_gbit_per_gpu", "network_stated"),
)
PLAN_COLUMNS = {**RUN_COLUMNS, **LABEL_COLUMNS, **MODERN_COLUMNS, "device": TEXT}
EXPERTS_UNKNOWN = "a mixture of experts needs n_experts, experts_per_token and d_ff_expert"
# In a column's name or a config's key, and in a model's name: layers that the step model has no form for.
OTHER_LAYERS = (
    r"mamba|(?:^|_)ssm_|linear_attention|linear_attn|^linear_num_|recurrent|^conv$|conv_l_cache|hybrid_override"
    r"|^index_topk|sparse_attention"
)
_OTHER_MODELS = r"[mjbz]amba|rwkv|nemotronh|nemotron3(?:nano|super|ultra)|qwen3next|falconh1|kimilinear|deepseekv4"
NOT_MODELLED = "state-space, recurrent, linear- or sparse-attention layers, which aren't modelled"


def ceil_div(numerator: pl.Expr, denominator: pl.Expr) -> pl.Expr:
    """Whole division, rounded up."""
    return (numerator + denominator - 1) // denominator


def peak_tflops(device: Device, precision: str) -> float | None:
    """The dense peak that a precision is rated against."""
    dtypes = (precision,) if precision in NARROW else STAND_INS[precision]
    return next(filter(None, map(device.peak, dtypes)), None)


def default_network_gbit(device: Device) -> float:
    """The line rate of one GPU in the usual node of its generation."""
    old = device.year and device.year <= LAST_200_GBIT_YEAR
    return device.network_gbit_per_gpu or (OLD_NETWORK_GBIT if old else NEW_NETWORK_GBIT)


def _bare(text: pl.Expr) -> pl.Expr:
    return text.str.to_lowercase().str.replace_all(r"[\W_]", "")


def _chosen(name: str) -> pl.Expr:
    """A setting under its own name. An unknown value stays as it is, to be refused."""
    names = {word.replace("_", ""): value for value, others in CHOICES[name].items() for word in (value, *others)}
    return _bare(col(name)).replace_strict(names, default=col(name), return_dtype=TEXT).alias(name)


def _in_one_domain() -> pl.Expr:
    """The most data-parallel ranks that one NVLink domain holds, if they are to form equal groups."""
    room = (col("nvlink_domain") // col("tp")).clip(1, _DATA_RANKS)
    return (_DATA_RANKS // ceil_div(_DATA_RANKS, room)).clip(lower_bound=1)


_MODEL_PARALLEL = col("tp") * col("pp") * col("cp")
_REPLICA_BATCH = ceil_div(col("global_batch"), col("dp"))
_STATED_MICRO_BATCH = pl.coalesce("micro_batch", ceil_div(_REPLICA_BATCH, col("grad_accum")))
_INTERLEAVED = _bare(col("pp_schedule")).str.contains("interleaved").fill_null(False)
_MODELLED_SCHEDULES = ("1f1b", "interleaved", "interleaved1f1b")
_ZERO_SHARDING = col("zero_stage").replace_strict(ZERO_STAGES, default=None, return_dtype=TEXT)
_ROUTED = col("n_experts") > 0
_DATA_RANKS = col("dp") * col("cp")
_HYBRID = col("sharding") == "hybrid_shard"
_RECIPE_PRECISION = col("precision_recipe").replace_strict(RECIPES, default=None, return_dtype=TEXT)

# Each group may use the groups before it. True marks a default that the forecast's basis names.
_DEFAULTS: tuple[dict[str, tuple[pl.Expr, bool]], ...] = (
    {"precision": (_RECIPE_PRECISION, False), "n_experts": (pl.lit(0), False)},
    {
        "n_kv_heads": (col("n_heads"), True),
        "d_ff": (DEFAULT_MLP_WIDTHS * col("d_model"), True),
        "head_dim": (col("d_model") // col("n_heads"), False),
        "mlp": (pl.lit("gelu"), True),
        "vocab_size": (pl.lit(DEFAULT_VOCABULARY), True),
        "tied_embeddings": (pl.lit(True), True),
        "precision": (pl.lit("bf16"), True),
        "attention_kernel": (pl.lit("flash"), True),
        "recompute": (pl.lit("none"), True),
        "sharding": (_ZERO_SHARDING, False),
        "pp_interleave": (pl.when(_INTERLEAVED).then(2).otherwise(1), False),
        **dict.fromkeys(("tp", "pp", "cp", "ep"), (pl.lit(1), False)),
        **dict.fromkeys(("sequence_parallel", "compile"), (pl.lit(False), False)),
        **dict.fromkeys(("d_ff_shared", "n_dense_layers", "n_mtp_layers"), (pl.lit(0), False)),
        **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "window"), (pl.lit(0), False)),
    },
    {
        "qk_head_dim": (col("head_dim"), False),
        "v_head_dim": (pl.coalesce("qk_head_dim", "head_dim"), True),
        "d_ff_expert": (_ROUTED * col("d_ff"), True),
        "experts_per_token": (pl.when(~_ROUTED).then(0), False),
        "n_window_layers": ((col("window") > 0) * col("n_layers"), True),
        "routing": (pl.lit("forced_balance"), True),
        "dispatcher": (pl.lit("deepep"), True),
        "cp_comm": (pl.lit("ring"), True),
        "ep_overlap": (pl.lit(False), True),
        "tp_overlap": (col("usually_overlaps") & col("sequence_parallel"), True),
    },
    {"n_gpus": (col("dp") * _MODEL_PARALLEL, False), "sharding": (pl.lit("none"), True)},
    {"dp": (col("n_gpus") // _MODEL_PARALLEL, False), "gpus_per_node": (col("usual_node"), True)},
    {"global_batch": (col("dp") * pl.coalesce("local_batch", col("micro_batch") * col("grad_accum")), False)},
    {"micro_batch": (_STATED_MICRO_BATCH, False)},
    {
        "micro_batch": (pl.when(col("pp") > 1).then(1).otherwise(_REPLICA_BATCH), True),
        "network_gbit_per_gpu": (col("usual_gbit"), True),
        "nvlink_domain": (pl.max_horizontal("usual_domain", "gpus_per_node"), True),
        "dp_overlap": (col("usually_overlaps"), True),
    },
    {"fsdp_group": (pl.when(_HYBRID).then(_in_one_domain()).otherwise(_DATA_RANKS), True)},
)
_MATTERS_IF = {
    "gpus_per_node": col("n_gpus") > 1,
    "network_gbit_per_gpu": col("n_gpus") > pl.coalesce("nvlink_domain", "usual_domain", "gpus_per_node"),
    "nvlink_domain": col("usual_domain") > col("gpus_per_node"),
    "v_head_dim": col("kv_lora_rank") > 0,
    **dict.fromkeys(("d_ff_expert", "routing"), _ROUTED),
    **dict.fromkeys(("dispatcher", "ep_overlap"), col("ep") > 1),
    "n_window_layers": col("window") > 0,
    "cp_comm": col("cp") > 1,
    "tp_overlap": col("tp") > 1,
    "dp_overlap": (_DATA_RANKS > 1) & ~col("sharding").is_in(["shard_grad_op", "full_shard"]),
    "fsdp_group": _HYBRID,
}


def _gaps() -> list[tuple[pl.Expr, pl.Expr]]:
    """What a row may lack, as conditions and their messages."""
    names = [pl.when(col(name).is_null()).then(pl.lit(name)) for name in _NEEDED]
    lacking = pl.concat_str(names, separator=", ", ignore_nulls=True)
    return [
        (col("other_layers").is_not_null(), pl.format(f"{{}} means {NOT_MODELLED}", "other_layers")),
        (
            ~_ROUTED & (col("n_active_params") < col("n_params")),
            pl.lit(f"n_active_params is below n_params, and {EXPERTS_UNKNOWN}"),
        ),
        (col("device").is_null(), pl.lit("no gpu is named: add that column, or --set gpu=NAME")),
        (lacking != "", pl.format("no {}: add the column, or use --map or --set", lacking)),
    ]


def _bad_numbers() -> list[tuple[pl.Expr, pl.Expr]]:
    """Numbers that no default may be derived from."""
    return [
        (
            ~col(name).is_between(0, LARGEST_COUNT, "both" if name in _COUNTS_FROM_ZERO else "right"),
            pl.format(f"{name} is {{}}, which is out of range", name),
        )
        for name in (*_COUNTS, *_COUNTS_FROM_ZERO, "network_gbit_per_gpu")
    ]


def _contradictions() -> list[tuple[pl.Expr, pl.Expr]]:
    """What may be wrong with a row once it has its defaults."""
    layout = pl.format("tp {} × pp {} × cp {}", "tp", "pp", "cp")
    return [
        *(
            (~col(name).is_in(list(values)), pl.format(f"{name} is '{{}}', not one of {', '.join(values)}", name))
            for name, values in CHOICES.items()
        ),
        (~col("zero_stage").is_in(list(ZERO_STAGES)), pl.format("zero_stage is {}, not 0, 1, 2 or 3", "zero_stage")),
        (
            (col("zero_stage") > 0) & (col("sharding") != _ZERO_SHARDING),
            pl.format("sharding is '{}', but zero_stage {} means '{}'", "sharding", "zero_stage", _ZERO_SHARDING),
        ),
        (col("n_gpus") % _MODEL_PARALLEL != 0, pl.format("{} GPUs are not a multiple of {}", "n_gpus", layout)),
        (col("dp") * _MODEL_PARALLEL != col("n_gpus"), pl.format("dp {} × {} is not {} GPUs", "dp", layout, "n_gpus")),
        (col("head_dim") == 0, pl.format("{} heads are more than d_model {}", "n_heads", "d_model")),
        (col("n_heads") % col("tp") != 0, pl.format("tp {} doesn't divide the {} heads", "tp", "n_heads")),
        (col("n_kv_heads") > col("n_heads"), pl.format("{} KV heads exceed the {} heads", "n_kv_heads", "n_heads")),
        (col("pp") > col("n_layers"), pl.format("pp {} is more than the {} layers", "pp", "n_layers")),
        (col("cp") > col("seq_len"), pl.format("cp {} is more than seq_len {}", "cp", "seq_len")),
        (
            col("micro_batch") > _REPLICA_BATCH,
            pl.format("dp {} × micro_batch {} is more than global_batch {}", "dp", "micro_batch", "global_batch"),
        ),
        (
            col("global_batch") < col("dp"),
            pl.format("global_batch {} leaves some of the {} replicas without a sequence", "global_batch", "dp"),
        ),
        (
            col("precision") != _RECIPE_PRECISION,
            pl.format("precision_recipe {} doesn't go with precision {}", "precision_recipe", "precision"),
        ),
        (col("n_window_layers") > col("n_layers"), pl.lit("n_window_layers is more than n_layers")),
        ((col("n_window_layers") > 0) & (col("window") == 0), pl.lit("n_window_layers needs a window")),
        (
            col("fsdp_group") > col("n_gpus"),
            pl.format("fsdp_group {} is more than the {} GPUs", "fsdp_group", "n_gpus"),
        ),
        *_expert_contradictions(),
    ]


def _expert_contradictions() -> list[tuple[pl.Expr, pl.Expr]]:
    stage_gpus, active = col("n_gpus") // col("pp"), col("experts_per_token").fill_null(0)
    return [
        (~_ROUTED & (col("ep") > 1), pl.format(f"ep is {{}}, and {EXPERTS_UNKNOWN}", "ep")),
        (_ROUTED & ((active == 0) | (col("d_ff_expert") == 0)), pl.lit(EXPERTS_UNKNOWN)),
        (
            _ROUTED & (active > col("n_experts")),
            pl.format("experts_per_token {} exceeds the {} experts", active, "n_experts"),
        ),
        (col("n_dense_layers") > col("n_layers"), pl.lit("n_dense_layers is more than n_layers")),
        (col("n_experts") % col("ep") != 0, pl.format("ep {} doesn't divide the {} experts", "ep", "n_experts")),
        (stage_gpus % col("ep") != 0, pl.format("ep {} doesn't divide the {} GPUs of a stage", "ep", stage_gpus)),
    ]


def _first(refusals: list[tuple[pl.Expr, pl.Expr]]) -> pl.Expr:
    return pl.coalesce(pl.when(condition).then(message) for condition, message in refusals)


def _with_devices(runs: pl.DataFrame, catalogue: Catalogue) -> pl.DataFrame:
    spelling = pl.coalesce("device", "gpu")
    devices = {name: catalogue.resolve(name) for name in runs.select(spelling).to_series().drop_nulls().unique()}
    facts: dict[str, tuple[Callable[[Device], object], type[pl.DataType]]] = {
        "device": (lambda device: device.id, TEXT),
        "usual_gbit": (default_network_gbit, REAL),
        "usual_node": (lambda device: device.gpus_per_node, WHOLE),
        "usual_domain": (lambda device: device.nvlink_domain, WHOLE),
        "usually_overlaps": (lambda device: (device.year or FIRST_OVERLAP_YEAR) >= FIRST_OVERLAP_YEAR, FLAG),
    }
    return runs.with_columns(
        spelling.replace_strict(list(devices), pl.Series(map(fact, devices.values()), dtype=dtype), default=None).alias(
            name
        )
        for name, (fact, dtype) in facts.items()
    ).with_columns(col("usual_node").fill_null(DEFAULT_GPUS_PER_NODE))


def _other_layers(runs: pl.DataFrame) -> pl.Series:
    """For each row, a column or a model's name that speaks of layers which aren't modelled."""
    signs: list[pl.Expr] = [
        pl.when(~col(name).cast(TEXT).str.to_lowercase().is_in(["", "0", "0.0", "false"])).then(pl.lit(name))
        for name in runs.columns
        if re.search(OTHER_LAYERS, name.lower()) and not runs.schema[name].is_nested()
    ]
    if runs.schema.get("extra") == TEXT:
        signs.append(col("extra").str.extract(rf'(?i)"(\w*(?:{OTHER_LAYERS})\w*)":\s*(?:[1-9t]|"[^"])'))
    if runs.schema.get("model") == TEXT:
        signs.append(pl.when(_bare(col("model")).str.contains(_OTHER_MODELS)).then(pl.format("model {}", "model")))
    return runs.with_columns(other_layers=pl.coalesce(*signs, pl.lit(None, TEXT)))["other_layers"]


def _typed(runs: pl.DataFrame) -> pl.DataFrame:
    """The columns of a plan, with their types. Files come typed, but a caller's frame may hold anything."""
    runs = runs.with_columns(col(name).cast(REAL) for name in ("head_dim", "n_active_params") if name in runs.columns)
    known = runs.select(
        col(name).str.to_lowercase().replace_strict(_TRUTHS) if (given, wanted) == (TEXT, FLAG) else col(name)
        for name, given in runs.schema.items()
        if (wanted := PLAN_COLUMNS.get(name))
    )
    # The index keeps the number of rows if none of the columns is known.
    index = pl.DataFrame({"row": np.arange(len(runs))})
    signs = _other_layers(runs) if runs.width else pl.Series("other_layers", [], TEXT)
    return conform(index.hstack(known), PLAN_COLUMNS).with_columns(signs)


def resolve_plans(runs: pl.DataFrame, catalogue: Catalogue) -> pl.DataFrame:
    """The runs with their defaults filled in, their number in `row`, and `micro_batches`.

    `assumed` names the defaults taken, `fault` what is wrong with a row, and `refusal` that or else what it lacks.
    """
    try:
        runs = _typed(runs)
    except pl.exceptions.PolarsError as error:
        raise InputError(f"A column of the runs has the wrong type: {str(error).splitlines()[0]}") from None
    plans = _with_devices(runs, catalogue)
    for columns in _steps():
        plans = plans.with_columns(columns)
    return plans


def _assuming(*remarks: pl.Expr) -> pl.Expr:
    return pl.concat_str("assumed", *remarks, separator=", ", ignore_nulls=True).replace("", None)


def _filling(defaults: Mapping[str, tuple[pl.Expr, bool]]) -> list[pl.Expr]:
    taken = [
        pl.when(col(name).is_null() & _MATTERS_IF.get(name, True)).then(pl.format(f"{name}={{}}", default))
        for name, (default, named) in defaults.items()
        if named
    ]
    filled = [col(name).fill_null(default.cast(PLAN_COLUMNS[name])) for name, (default, _) in defaults.items()]
    return [*filled, _assuming(*taken)] if taken else filled


@cache
def _steps() -> list[list[pl.Expr]]:
    """The columns to compute, a step at a time. Building them takes longer than applying them to a scenario."""
    # If the batch doesn't divide evenly, the replica with the most sets the pace.
    micro_batches = ceil_div(_REPLICA_BATCH, col("micro_batch"))
    # Interleaving fills the pipeline with pp micro-batches at a time.
    too_few = (col("pp_interleave") > 1) & (micro_batches < col("pp"))
    remark = pl.when(too_few).then(pl.lit("no interleaving with fewer micro-batches than stages"))
    unmodelled = (col("pp") > 1) & ~_bare(col("pp_schedule")).is_in(_MODELLED_SCHEDULES)
    stand_in = pl.when(unmodelled).then(pl.format("1F1B in place of the schedule '{}'", "pp_schedule"))
    # Megatron logs its defaults for these in a dense run too.
    sized = pl.sum_horizontal("experts_per_token", "d_ff_expert", "d_ff_shared") > 0
    dense = pl.when(~_ROUTED & sized).then(pl.lit("a dense model, since n_experts is not given"))
    modules = col("recompute_modules").str.to_lowercase()
    others = modules.str.replace_all(r"\b(?:moe|mlp|core_attn)\b", "").str.strip_chars(" ,;+[]'\"")
    untimed = (
        pl.when(modules.is_not_null() & (col("recompute") == "full"))
        .then(pl.format("full recomputation in place of '{}'", modules))
        .when(others != "")
        .then(pl.format("no cost or saving from recomputing '{}'", others))
    )
    return [
        [
            pl.coalesce("precision_recipe", pl.when(_bare(col("precision")).is_in(list(RECIPES))).then("precision")),
            _bare(col("precision")).replace_strict(RECIPES, default=col("precision"), return_dtype=TEXT),
            col("n_experts").replace(1, 0),
        ],
        [
            *(_chosen(name) for name in CHOICES),
            _first(_bad_numbers()).alias("fault"),
            col("network_gbit_per_gpu").is_not_null().alias("network_stated"),
            pl.lit(None, TEXT).alias("assumed"),
        ],
        # A table of several frameworks has both columns, and switches off the one that a run doesn't use.
        [pl.when(col("zero_stage") > 0).then(col("sharding").replace("none", None)).otherwise("sharding")],
        *map(_filling, _DEFAULTS),
        [
            micro_batches.alias("micro_batches"),
            pl.when(too_few | (col("pp") == 1)).then(1).otherwise("pp_interleave").alias("pp_interleave"),
            _assuming(remark, stand_in, untimed, dense),
            pl.coalesce("fault", _first(_contradictions())),
        ],
        [pl.coalesce("fault", _first(_gaps())).alias("refusal")],
    ]
