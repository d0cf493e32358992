"""A scenario: what is to be trained, how, where and at what price."""

import tomllib
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from pathlib import PurePath
from typing import Annotated, Any

import msgspec
import numpy as np

from calib.forecast.scenario.columns import LARGEST_COUNT
from calib.warehouse.devices import Device
from calib.warehouse.errors import InputError

SMALLEST, LARGEST = 1e-12, 1e24  # keep products of inputs finite; they refuse TOML's `inf` and `nan` too
Count = Annotated[int, msgspec.Meta(ge=1, le=LARGEST_COUNT)]
Size = Annotated[int, msgspec.Meta(ge=0, le=LARGEST_COUNT)]  # 0 switches a preset's off
Positive = Annotated[float, msgspec.Meta(ge=SMALLEST, le=LARGEST)]
Amount = Annotated[float, msgspec.Meta(ge=0, le=LARGEST)]
Fraction = Annotated[float, msgspec.Meta(ge=SMALLEST, le=1)]


class Model(msgspec.Struct, frozen=True, kw_only=True):
    """A preset, a Hugging Face config or a shape; or only a number of parameters."""

    preset: str | None = None
    hf_config: str | None = None
    n_params: Positive | None = None
    n_active_params: Positive | None = None
    n_layers: Count | None = None
    d_model: Count | None = None
    n_heads: Count | None = None
    n_kv_heads: Count | None = None
    head_dim: Count | None = None
    d_ff: Count | None = None
    mlp: str | None = None
    vocab_size: Count | None = None
    tied_embeddings: bool | None = None
    n_experts: Size | None = None
    experts_per_token: Count | None = None
    d_ff_expert: Count | None = None
    d_ff_shared: Size | None = None
    n_dense_layers: Size | None = None
    q_lora_rank: Size | None = None
    kv_lora_rank: Size | None = None
    qk_head_dim: Count | None = None
    v_head_dim: Count | None = None
    window: Size | None = None
    n_window_layers: Size | None = None
    n_mtp_layers: Size | None = None


class Training(msgspec.Struct, frozen=True, kw_only=True):
    """The work, and how each GPU does it."""

    tokens: Positive | None = None
    batch_tokens: Positive | None = None
    seq_len: Count | None = None
    global_batch: Count | None = None
    micro_batch: Count | None = None
    grad_accum: Count | None = None
    precision: str | None = None
    precision_recipe: str | None = None
    routing: str | None = None
    recompute: str | bool | None = None
    recompute_modules: str | None = None
    compile: bool | None = None
    attention_kernel: str | None = None
    state_bytes_per_param: Annotated[float, msgspec.Meta(ge=4, le=LARGEST)] = 16.0
    checkpoint_bytes_per_param: Positive = 14.0


class Layout(msgspec.Struct, frozen=True, kw_only=True):
    """How an island's GPUs share the model."""

    dp: Count | None = None
    tp: Count | None = None
    pp: Count | None = None
    cp: Count | None = None
    ep: Count | None = None
    pp_interleave: Count | None = None
    pp_schedule: str | None = None
    sequence_parallel: bool | None = None
    sharding: str | None = None
    zero_stage: Annotated[int, msgspec.Meta(ge=0, le=3)] | None = None
    fsdp_group: Count | None = None
    dispatcher: str | None = None
    cp_comm: str | None = None
    tp_overlap: bool | None = None
    dp_overlap: bool | None = None
    ep_overlap: bool | None = None


class IslandLayout(Layout, frozen=True, kw_only=True):
    """What one island does otherwise than `[layout]` and `[training]` say."""

    micro_batch: Count | None = None
    recompute: str | bool | None = None


class Island(msgspec.Struct, frozen=True, kw_only=True):
    """Equal nodes on one fast network."""

    gpu: str
    name: str | None = None
    nodes: Count | None = None
    n_gpus: Count | None = None
    gpus_per_node: Count | None = None
    nvlink_domain: Count | None = None
    network_gbit_per_gpu: Positive | None = None
    usd_per_node_hour: Amount | None = None
    usd_per_gpu_hour: Amount | None = None
    cluster: str | None = None
    framework: str | None = None
    version: str | None = None
    datasheet: dict[str, Any] | None = None
    layout: IslandLayout = IslandLayout()


class Assumed(msgspec.Struct, frozen=True, kw_only=True):
    """The efficiencies of the envelope."""

    mfu: Fraction = 1.0
    scaling_efficiency: Fraction = 1.0


class Measured(msgspec.Struct, frozen=True, kw_only=True):
    """The job's real pace, in one of three forms."""

    tokens_per_s: Positive | None = None
    tokens_per_s_per_gpu: Positive | None = None
    step_time_s: Positive | None = None


class Reliability(msgspec.Struct, frozen=True, kw_only=True):
    """Failures and checkpoints, or just the share of the work that is done twice."""

    failures_per_gpu_day: Amount | None = None
    checkpoint_s: Positive | None = None
    storage_gb_per_s: Positive | None = None
    restart_s: Amount = 0.0
    replay_fraction: Amount | None = None


class Diloco(msgspec.Struct, frozen=True, kw_only=True):
    """How islands exchange the model in Streaming DiLoCo."""

    link_gbit: Positive
    stride_steps: Count
    fragments: Count = 1
    overlap_steps: Annotated[int, msgspec.Meta(ge=0)] = 0
    bytes_per_param: Positive = 2.0
    latency_ms: Amount = 0.0


class Search(msgspec.Struct, frozen=True, kw_only=True):
    """The bounds of `calib search`."""

    max_islands: Count = 10


class Scenario(msgspec.Struct, frozen=True, kw_only=True):
    """A scenario file's tables. Each is optional."""

    model: Model = Model()
    training: Training = Training()
    layout: Layout = Layout()
    island: tuple[Island, ...] = ()
    assumed: Assumed = Assumed()
    measured: Measured = Measured()
    reliability: Reliability = Reliability()
    diloco: Diloco | None = None
    search: Search = Search()


_KEYS: dict[str, tuple[str, ...]] = {
    "": Scenario.__struct_fields__,
    **{
        table.__name__.lower(): table.__struct_fields__
        for table in (Model, Training, Layout, Island, Assumed, Measured, Reliability, Diloco, Search)
    },
    "island.layout": IslandLayout.__struct_fields__,
    "island.datasheet": tuple(name for name in Device.__struct_fields__ if name not in ("id", "name", "aliases")),
}
_EITHER_OR = (
    ("model", "preset", "hf_config"),
    ("island", "usd_per_node_hour", "usd_per_gpu_hour"),
    ("measured", "tokens_per_s", "tokens_per_s_per_gpu", "step_time_s"),
    ("reliability", "checkpoint_s", "storage_gb_per_s", "replay_fraction"),
)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """The nearest known word as a question, or the whole list if none is near."""
    words = list(known)
    nearest = get_close_matches(word.lower(), words, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"The choices are {', '.join(words)}."


def parse_scenario(source: str | Mapping[str, Any]) -> Scenario:
    """A scenario from its TOML text, or from a dictionary of its tables."""
    try:
        # A no-break space comes with text that was pasted from a web page.
        document = (
            tomllib.loads(source.replace("\N{NO-BREAK SPACE}", " ")) if isinstance(source, str) else _plain(source)
        )
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"this is not valid TOML: {error}.") from None
    if isinstance(document.get("island"), dict):  # `[island]` for `[[island]]`
        document["island"] = [document["island"]]
    _check_keys(document, "")
    try:
        return msgspec.convert(document, Scenario, strict=False)  # so that 4e3 is a whole number
    except msgspec.ValidationError as error:
        raise InputError(f"{error}.") from None


def _plain(value: Any) -> Any:
    """A caller's value as TOML would give it: without NumPy's scalars, paths, or keys that are None."""
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items() if each is not None}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return value.item() if isinstance(value, np.generic) else str(value) if isinstance(value, PurePath) else value


def _check_keys(table: Mapping[str, Any], name: str) -> None:
    for key, value in table.items():
        if key not in _KEYS[name]:
            homes = [home for home, keys in _KEYS.items() if home and key in keys]
            advice = f"It belongs in [{homes[0]}]." if homes else did_you_mean(key, _KEYS[name])
            raise InputError(f"[{name}] has no key {key!r}. {advice}" if name else f"{key!r} is not a table. {advice}")
        inner = f"{name}.{key}".lstrip(".")
        for child in value if isinstance(value, list) else [value]:
            if inner in _KEYS and isinstance(child, dict):
                _check_keys(child, inner)
    for home, *rivals in _EITHER_OR:
        given = [key for key in rivals if home == name and key in table]
        if len(given) > 1:
            raise InputError(f"[{name}] has both {given[0]} and {given[1]}. Keep one of them.")
