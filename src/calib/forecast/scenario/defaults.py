"""Rows of a run table with every default filled in, or the reason why they can't be forecast."""

from collections.abc import Mapping
from functools import cache

import numpy as np
import polars as pl

from calib.warehouse.columns import FLAG, LABEL_COLUMNS, REAL, TEXT, WHOLE, conform
from calib.warehouse.devices import Catalogue, Device
from calib.warehouse.dtypes import DTYPES
from calib.warehouse.errors import InputError
from calib.warehouse.runs import RUN_COLUMNS

col = pl.col

DEFAULT_GPUS_PER_NODE = 8
DEFAULT_VOCABULARY = 50_257  # GPT-2's
DEFAULT_MLP_WIDTHS = 4  # d_ff over d_model
LARGEST_COUNT = 10**8  # of any dimension: beyond it, sizes in bytes overflow
LAST_200_GBIT_YEAR = 2021  # a DGX A100 has 200 Gb/s for each GPU, and a DGX H100 400
OLD_NETWORK_GBIT, NEW_NETWORK_GBIT = 200.0, 400.0

PRECISIONS = ("bf16", "fp16", "fp8", "fp32", "tf32")
# The dtypes whose models and peaks serve a precision, in order. In fp8, only the layers' GEMMs are narrow.
STAND_INS = {
    "bf16": ("bf16", "fp16"),
    "fp16": ("fp16", "bf16"),
    "fp8": ("bf16", "fp16"),
    "fp32": ("fp32",),
    "tf32": ("tf32",),
}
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
    },
    "recompute": {"none": ("false", "no", "off"), "selective": (), "full": ("true", "yes", "on")},
    "precision": {name: (*DTYPES[name].spellings, f"{name}mixed") for name in PRECISIONS},
    "attention_kernel": {"flash": ("flashattention", "flashattention2", "fused", "sdpa"), "unfused": ("eager", "math")},
}
_COUNTS = (
    "n_layers", "d_model", "n_heads", "n_kv_heads", "d_ff", "head_dim", "vocab_size", "seq_len", "micro_batch",
    "local_batch", "global_batch", "grad_accum", "n_gpus", "gpus_per_node", "dp", "tp", "pp", "cp", "pp_interleave",
)  # fmt: skip
_TRUTHS = {"true": True, "false": False}
_NEEDED = ("n_layers", "d_model", "n_heads", "seq_len", "n_gpus", "global_batch")
# What tells two resolved plans of one device apart.
PLAN_KEY = (
    *(name for name in _COUNTS if name not in ("local_batch", "grad_accum")),
    *CHOICES,
    *("tied_embeddings", "sequence_parallel", "compile", "network_gbit_per_gpu", "network_stated"),
)
# Run tables have no columns of their own for these, so the warehouse keeps them among their extras.
_EXTRAS = {"head_dim": WHOLE, "n_active_params": REAL}
PLAN_COLUMNS = {**RUN_COLUMNS, **LABEL_COLUMNS, **_EXTRAS, "device": TEXT}
NO_EXPERTS = "a mixture of experts isn't modelled"


def ceil_div(numerator: pl.Expr, denominator: pl.Expr) -> pl.Expr:
    """Whole division, rounded up."""
    return (numerator + denominator - 1) // denominator


def peak_tflops(device: Device, precision: str) -> float | None:
    """The dense peak that a precision is rated against."""
    dtypes = ("fp8",) if precision == "fp8" else STAND_INS[precision]
    return next(filter(None, map(device.peak, dtypes)), None)


def default_network_gbit(device: Device) -> float:
    """The line rate of one GPU in the usual node of its generation."""
    return OLD_NETWORK_GBIT if device.year and device.year <= LAST_200_GBIT_YEAR else NEW_NETWORK_GBIT


def _bare(text: pl.Expr) -> pl.Expr:
    return text.str.to_lowercase().str.replace_all(r"[\W_]", "")


def _chosen(name: str) -> pl.Expr:
    """A setting under its own name. An unknown value stays as it is, to be refused."""
    names = {word.replace("_", ""): value for value, others in CHOICES[name].items() for word in (value, *others)}
    return _bare(col(name)).replace_strict(names, default=col(name), return_dtype=TEXT).alias(name)


_MODEL_PARALLEL = col("tp") * col("pp") * col("cp")
_REPLICA_BATCH = ceil_div(col("global_batch"), col("dp"))
_STATED_MICRO_BATCH = pl.coalesce("micro_batch", ceil_div(_REPLICA_BATCH, col("grad_accum")))
_INTERLEAVED = _bare(col("pp_schedule")).str.contains("interleaved").fill_null(False)
_MODELLED_SCHEDULES = ("1f1b", "interleaved", "interleaved1f1b")
_ZERO_SHARDING = col("zero_stage").replace_strict(ZERO_STAGES, default=None, return_dtype=TEXT)

# Each group may use the groups before it. True marks a default that the forecast's basis names.
_DEFAULTS: tuple[dict[str, tuple[pl.Expr, bool]], ...] = (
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
        **dict.fromkeys(("tp", "pp", "cp"), (pl.lit(1), False)),
        **dict.fromkeys(("sequence_parallel", "compile"), (pl.lit(False), False)),
    },
    {"n_gpus": (col("dp") * _MODEL_PARALLEL, False), "sharding": (pl.lit("none"), True)},
    {"dp": (col("n_gpus") // _MODEL_PARALLEL, False), "gpus_per_node": (pl.lit(DEFAULT_GPUS_PER_NODE), True)},
    {"global_batch": (col("dp") * pl.coalesce("local_batch", col("micro_batch") * col("grad_accum")), False)},
    {"micro_batch": (_STATED_MICRO_BATCH, False)},
    {
        "micro_batch": (pl.when(col("pp") > 1).then(1).otherwise(_REPLICA_BATCH), True),
        "network_gbit_per_gpu": (col("usual_gbit"), True),
    },
)
_MATTERS_IF = {"gpus_per_node": col("n_gpus") > 1, "network_gbit_per_gpu": col("n_gpus") > col("gpus_per_node")}


def _gaps() -> list[tuple[pl.Expr, pl.Expr]]:
    """What a row may lack, as conditions and their messages."""
    names = [pl.when(col(name).is_null()).then(pl.lit(name)) for name in _NEEDED]
    lacking = pl.concat_str(names, separator=", ", ignore_nulls=True)
    return [
        (col("n_active_params") < col("n_params"), pl.lit(f"{NO_EXPERTS}, and n_active_params is below n_params")),
        (col("device").is_null(), pl.lit("no gpu is named: add that column, or --set gpu=NAME")),
        (lacking != "", pl.format("no {}: add the column, or use --map or --set", lacking)),
    ]


def _bad_numbers() -> list[tuple[pl.Expr, pl.Expr]]:
    """Numbers that no default may be derived from."""
    return [
        (~col(name).is_between(0, LARGEST_COUNT, "right"), pl.format(f"{name} is {{}}, which is out of range", name))
        for name in (*_COUNTS, "network_gbit_per_gpu")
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
    ]


def _first(refusals: list[tuple[pl.Expr, pl.Expr]]) -> pl.Expr:
    return pl.coalesce(pl.when(condition).then(message) for condition, message in refusals)


def _with_devices(runs: pl.DataFrame, catalogue: Catalogue) -> pl.DataFrame:
    spelling = pl.coalesce("device", "gpu")
    devices = {name: catalogue.resolve(name) for name in runs.select(spelling).to_series().drop_nulls().unique()}
    rates = {name: default_network_gbit(device) for name, device in devices.items()}
    return runs.with_columns(
        device=spelling.replace_strict(
            {name: each.id for name, each in devices.items()}, default=None, return_dtype=TEXT
        ),
        usual_gbit=spelling.replace_strict(rates, default=None, return_dtype=pl.Float64),
    )


def _typed(runs: pl.DataFrame) -> pl.DataFrame:
    """The columns of a plan, with their types. Files come typed, but a caller's frame may hold anything."""
    runs = runs.with_columns(
        (col(name) if name in runs.columns else col("extra").str.json_path_match(f"$.{name}"))
        .cast(REAL, strict=False)
        .cast(dtype, strict=False)
        .alias(name)
        for name, dtype in _EXTRAS.items()
        if name in runs.columns or runs.schema.get("extra") == TEXT
    )
    known = runs.select(
        col(name).str.to_lowercase().replace_strict(_TRUTHS) if (given, wanted) == (TEXT, FLAG) else col(name)
        for name, given in runs.schema.items()
        if (wanted := PLAN_COLUMNS.get(name))
    )
    # The index keeps the number of rows if none of the columns is known.
    return conform(pl.DataFrame({"row": np.arange(len(runs))}).hstack(known), PLAN_COLUMNS)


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
    return [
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
            _assuming(remark, stand_in),
            pl.coalesce("fault", _first(_contradictions())),
        ],
        [pl.coalesce("fault", _first(_gaps())).alias("refusal")],
    ]
