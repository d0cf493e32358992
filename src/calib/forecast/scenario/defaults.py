"""Rows of a run table with every default filled in, or the reason why they can't be forecast."""

from collections.abc import Callable, Mapping
from functools import cache

import numpy as np
import polars as pl

from calib.forecast.scenario.columns import (
    CHOICES,
    DATA_RANKS,
    MODEL_PARALLEL,
    NOT_MODELLED,
    PLAN_COLUMNS,
    RECIPE_PRECISION,
    RECIPES,
    REPLICA_BATCH,
    ROUTED,
    ZERO_SHARDING,
    bare,
    ceil_div,
)
from calib.forecast.scenario.refusals import bad_numbers, contradictions, first_reason, gaps, other_layers
from calib.warehouse.columns import FLAG, REAL, TEXT, WHOLE, conform
from calib.warehouse.devices import Catalogue, Device
from calib.warehouse.errors import InputError

col = pl.col

DEFAULT_GPUS_PER_NODE = 8
DEFAULT_VOCABULARY = 50_257  # GPT-2's
DEFAULT_MLP_WIDTHS = 4  # d_ff over d_model
LAST_200_GBIT_YEAR = 2021  # a DGX A100 has 200 Gb/s for each GPU, and a DGX H100 400
FIRST_OVERLAP_YEAR = 2022  # Transformer Engine, and with it overlapped traffic, came with the H100
OLD_NETWORK_GBIT, NEW_NETWORK_GBIT = 200.0, 400.0
LARGEST_SHARD_GROUP = 1024  # that is taken by default
_TRUTHS = {"true": True, "false": False}


def default_network_gbit(device: Device) -> float:
    """The line rate of one GPU in the usual node of its generation."""
    old = device.year and device.year <= LAST_200_GBIT_YEAR
    return device.network_gbit_per_gpu or (OLD_NETWORK_GBIT if old else NEW_NETWORK_GBIT)


def _chosen(name: str) -> pl.Expr:
    """A setting under its own name. An unknown value stays as it is, to be refused."""
    names = {word.replace("_", ""): value for value, others in CHOICES[name].items() for word in (value, *others)}
    return bare(col(name)).replace_strict(names, default=col(name), return_dtype=TEXT).alias(name)


def _in_one_domain() -> pl.Expr:
    """The most data-parallel ranks that one NVLink domain holds, if they are to form equal groups."""
    room = pl.when(_HYBRID).then(col("nvlink_domain") // col("tp")).clip(1, LARGEST_SHARD_GROUP)
    return room - (DATA_RANKS % pl.int_ranges(room, 0, -1)).list.arg_min()


_STATED_MICRO_BATCH = pl.coalesce("micro_batch", ceil_div(REPLICA_BATCH, col("grad_accum")))
_INTERLEAVED = bare(col("pp_schedule")).str.contains("interleaved").fill_null(False)
_MODELLED_SCHEDULES = ("1f1b", "interleaved", "interleaved1f1b")
_HYBRID = col("sharding") == "hybrid_shard"


# Each group may use the groups before it. True marks a default that the forecast's basis names.
_DEFAULTS: tuple[dict[str, tuple[pl.Expr, bool]], ...] = (
    {"precision": (RECIPE_PRECISION, False), "n_experts": (pl.lit(0), False)},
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
        "sharding": (ZERO_SHARDING, False),
        "pp_interleave": (pl.when(_INTERLEAVED).then(2).otherwise(1), False),
        **dict.fromkeys(("tp", "pp", "cp", "ep"), (pl.lit(1), False)),
        **dict.fromkeys(("sequence_parallel", "compile"), (pl.lit(False), False)),
        **dict.fromkeys(("d_ff_shared", "n_dense_layers", "n_mtp_layers"), (pl.lit(0), False)),
        **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "window"), (pl.lit(0), False)),
    },
    {
        "qk_head_dim": (col("head_dim"), False),
        "v_head_dim": (pl.coalesce("qk_head_dim", "head_dim"), True),
        "d_ff_expert": (ROUTED * col("d_ff"), True),
        "experts_per_token": (pl.when(~ROUTED).then(0), False),
        "n_window_layers": ((col("window") > 0) * col("n_layers"), True),
        "routing": (pl.lit("forced_balance"), True),
        "dispatcher": (pl.lit("deepep"), True),
        "cp_comm": (pl.lit("ring"), True),
        "ep_overlap": (pl.lit(False), True),
        "tp_overlap": (col("usually_overlaps") & col("sequence_parallel"), True),
    },
    {"n_gpus": (col("dp") * MODEL_PARALLEL, False), "sharding": (pl.lit("none"), True)},
    {"dp": (col("n_gpus") // MODEL_PARALLEL, False), "gpus_per_node": (col("usual_node"), True)},
    {"global_batch": (col("dp") * pl.coalesce("local_batch", col("micro_batch") * col("grad_accum")), False)},
    {"micro_batch": (_STATED_MICRO_BATCH, False)},
    {
        "micro_batch": (pl.when(col("pp") > 1).then(1).otherwise(REPLICA_BATCH), True),
        "network_gbit_per_gpu": (col("usual_gbit"), True),
        "nvlink_domain": (pl.max_horizontal("usual_domain", "gpus_per_node"), True),
        "dp_overlap": (col("usually_overlaps"), True),
    },
    {"fsdp_group": (pl.when(_HYBRID).then(_in_one_domain()).otherwise(DATA_RANKS), True)},
)
_MATTERS_IF = {
    "gpus_per_node": col("n_gpus") > 1,
    "network_gbit_per_gpu": col("n_gpus") > pl.coalesce("nvlink_domain", "usual_domain", "gpus_per_node"),
    "nvlink_domain": col("usual_domain") > col("gpus_per_node"),
    "v_head_dim": col("kv_lora_rank") > 0,
    **dict.fromkeys(("d_ff_expert", "routing"), ROUTED),
    **dict.fromkeys(("dispatcher", "ep_overlap"), col("ep") > 1),
    "n_window_layers": col("window") > 0,
    "cp_comm": col("cp") > 1,
    "tp_overlap": col("tp") > 1,
    "dp_overlap": (DATA_RANKS > 1) & ~col("sharding").is_in(["shard_grad_op", "full_shard"]),
    "fsdp_group": _HYBRID,
}


def _with_devices(runs: pl.DataFrame, catalogue: Catalogue) -> pl.DataFrame:
    spelling = pl.coalesce("device", "gpu")
    devices = {name: catalogue.resolve(name) for name in runs.select(spelling).to_series().drop_nulls().unique()}
    facts: dict[str, tuple[Callable[[Device], object], pl.DataType]] = {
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
    signs = other_layers(runs) if runs.width else pl.Series("other_layers", [], TEXT)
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
    micro_batches = ceil_div(REPLICA_BATCH, col("micro_batch"))
    # Interleaving fills the pipeline with pp micro-batches at a time.
    too_few = (col("pp_interleave") > 1) & (micro_batches < col("pp"))
    remark = pl.when(too_few).then(pl.lit("no interleaving with fewer micro-batches than stages"))
    unmodelled = (col("pp") > 1) & ~bare(col("pp_schedule")).is_in(_MODELLED_SCHEDULES)
    stand_in = pl.when(unmodelled).then(pl.format("1F1B in place of the schedule '{}'", "pp_schedule"))
    # Megatron logs its defaults for these in a dense run too.
    sized = pl.sum_horizontal("experts_per_token", "d_ff_expert", "d_ff_shared") > 0
    dense = pl.when(~ROUTED & sized).then(pl.lit("a dense model, since n_experts is not given"))
    unsharded = (col("sharding") == "none") & (col("fsdp_group") < DATA_RANKS)
    no_group = pl.when(unsharded).then(pl.lit("no effect of fsdp_group without sharding"))
    unmodelled_layers = pl.format(f"{{}} means {NOT_MODELLED}", "other_layers")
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
            pl.coalesce("precision_recipe", pl.when(bare(col("precision")).is_in(list(RECIPES))).then("precision")),
            bare(col("precision")).replace_strict(RECIPES, default=col("precision"), return_dtype=TEXT),
            col("n_experts").replace(1, 0),
        ],
        [
            *(_chosen(name) for name in CHOICES),
            first_reason(bad_numbers()).alias("fault"),
            col("network_gbit_per_gpu").is_not_null().alias("network_stated"),
            pl.lit(None, TEXT).alias("assumed"),
        ],
        # A table of several frameworks has both columns, and switches off the one that a run doesn't use.
        [pl.when(col("zero_stage") > 0).then(col("sharding").replace("none", None)).otherwise("sharding")],
        *map(_filling, _DEFAULTS),
        [
            micro_batches.alias("micro_batches"),
            pl.when(too_few | (col("pp") == 1)).then(1).otherwise("pp_interleave").alias("pp_interleave"),
            _assuming(remark, stand_in, untimed, dense, no_group),
            pl.coalesce("fault", first_reason(contradictions())),
        ],
        [pl.coalesce(unmodelled_layers, "fault", first_reason(gaps())).alias("refusal")],
    ]
