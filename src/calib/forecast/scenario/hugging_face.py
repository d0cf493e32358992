"""A model from its Hugging Face `config.json`."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from calib.forecast.architecture import Architecture
from calib.forecast.scenario.columns import LARGEST_COUNT, NOT_MODELLED, OTHER_LAYERS
from calib.forecast.scenario.defaults import DEFAULT_MLP_WIDTHS
from calib.warehouse.errors import InputError

# What model families call each size, the commonest name first.
_NAMES = {
    "n_layers": ("num_hidden_layers", "n_layer", "n_layers", "num_layers"),
    "d_model": ("hidden_size", "n_embd", "d_model", "n_embed"),
    "n_heads": ("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads"),
    "n_kv_heads": ("num_key_value_heads", "multi_query_group_num", "num_kv_heads", "n_head_kv", "kv_n_heads"),
    "head_dim": ("head_dim", "kv_channels"),
    "d_ff": ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size"),
    "mlp_widths": ("expansion_ratio", "mlp_ratio"),
    "vocab_size": ("vocab_size", "padded_vocab_size"),
    "experts": ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"),
    "active_experts": (
        "num_experts_per_tok",
        "num_experts_per_token",
        "experts_per_token",
        "top_k_experts",
        "moe_top_k",
        "moe_topk",
        "moe_k",
    ),
    "expert_d_ff": ("moe_intermediate_size", "moe_ffn_hidden_size"),
    "shared_experts": ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts"),
    "shared_d_ff": (
        "shared_expert_intermediate_size",
        "shared_intermediate_size",
        "moe_shared_expert_intermediate_size",
    ),
    "dense_layers": ("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index"),
    "dense_d_ff": ("intermediate_size_mlp",),
    "routed_every": (
        "interleave_moe_layer_step",
        "expert_layer_period",
        "decoder_sparse_step",
        "moe_layer_freq",
        "moe_layer_interval",
    ),
    **{name: (name,) for name in ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")},
    "n_mtp_layers": ("num_nextn_predict_layers", "mtp_num_hidden_layers"),
    "window": ("sliding_window", "attention_chunk_size", "sliding_window_size"),
    "full_every": ("sliding_window_pattern", "_sliding_window_pattern"),
    "first_windowed": ("max_window_layers",),
}
_NESTED = ("attn_config", "ffn_config", "language_config", "llm_config", "text_config")  # later ones outrank earlier
_ACTIVATION_NAMES = ("hidden_act", "hidden_activation", "activation_function", "activation", "activation_type")
_GATED_ACTIVATIONS = ("silu", "swish", "swiglu", "geglu", "gegelu")
_GATED_FAMILIES = ("gemma", "chatglm", "dbrx", "qwen")  # whose configs name a plain activation, or none
_UNTIED_FAMILIES = (
    "llama",
    "mistral",
    "mixtral",
    "phi",
    "phi3",
    "qwen2",
    "qwen3",
    "qwen2_moe",
    "qwen3_moe",
    "deepseek_v2",
    "deepseek_v3",
    "gpt_oss",
    "gpt_neox",
    "gptj",
    "olmo",
)
_SHARED_EXPERT_FAMILIES = ("llama4",)  # whose configs don't mention their one shared expert
_EXPERT_COUNT = re.compile(r"(?:^|_)n(?:um)?_(?:\w+_)?experts$")
_EXPERT_SIZE = re.compile(r"(?:expert|moe)\w*_(?:hidden_size|intermediate_size|dim)$|(?:^|_)n(?:um)?_shared_experts?$")
_FULL_EVERY = {"gemma2": 2, "gemma3": 6, "gemma3_text": 6, "llama4": 4, "llama4_text": 4}  # where a config doesn't say
_NOT_DECODERS = ("bert", "roberta", "xlm-roberta", "distilbert", "albert", "electra", "deberta-v2", "modernbert", "vit")


def _size(config: Mapping[str, Any], size: str) -> int | None:
    name = next((name for name in _NAMES[size] if config.get(name)), None)
    if name is None:
        return None
    value = config[name]
    if not (isinstance(value, int | float) and 1 <= value <= LARGEST_COUNT and value == int(value)):
        raise InputError(f"{name} is {value!r}, not one whole number. Give the model's shape in [model] instead.")
    return int(value)


def _needed(config: Mapping[str, Any], size: str) -> int:
    value = _size(config, size)
    if value is None:
        raise InputError(f"it has no {_NAMES[size][0]}. Is it a transformer's config? Else give the shape in [model].")
    return value


def _flattened(text: str) -> dict[str, Any]:
    try:
        config = json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"line {error.lineno}: this is not valid JSON: {error.msg}.") from None
    if not isinstance(config, dict):
        raise InputError("it must hold one JSON object, as a model's config.json does.")
    for name in _NESTED:
        config |= config[name] if isinstance(config.get(name), dict) else {}
    return config


def read_config(text: str) -> Architecture:
    """The shape of a decoder."""
    config = _flattened(text)
    family = str(config.get("model_type", ""))
    if config.get("is_encoder_decoder") or family in _NOT_DECODERS:
        raise InputError(f"{family or 'this'} is not a decoder-only model. Give n_params for the 6·N·D figures.")
    _check_layers(config)
    _check_experts(config)
    d_model, n_heads = _needed(config, "d_model"), _needed(config, "n_heads")
    activations = {str(config.get(name)).lower() for name in _ACTIVATION_NAMES}
    one_kv_head = config.get("multi_query") and not config.get("new_decoder_architecture")
    d_ff = _size(config, "d_ff") or d_model * (_size(config, "mlp_widths") or DEFAULT_MLP_WIDTHS)
    shape = Architecture(
        n_layers=_needed(config, "n_layers"),
        d_model=d_model,
        n_heads=n_heads,
        n_kv_heads=1 if one_kv_head else _size(config, "n_kv_heads") or n_heads,
        head_dim=_size(config, "head_dim"),
        d_ff=d_ff // 2 if family == "qwen" else d_ff,  # the first Qwen counts the gate and the value together
        mlp="swiglu" if activations & set(_GATED_ACTIVATIONS) or family.startswith(_GATED_FAMILIES) else "gelu",
        vocab_size=_needed(config, "vocab_size"),
        tied_embeddings=bool(config.get("tie_word_embeddings", family not in _UNTIED_FAMILIES)),
        q_lora_rank=_size(config, "q_lora_rank"),
        kv_lora_rank=_size(config, "kv_lora_rank"),
        qk_head_dim=sum(_size(config, f"qk_{part}_head_dim") or 0 for part in ("nope", "rope")) or None,
        v_head_dim=_size(config, "v_head_dim"),
        n_mtp_layers=_size(config, "n_mtp_layers"),
    )
    if windowed := _windowed_layers(config, shape.n_layers):
        shape = replace(shape, window=_size(config, "window"), n_window_layers=windowed)
    return _experts(config, shape) if (_size(config, "experts") or 1) > 1 else shape


def _layer_kinds(config: Mapping[str, Any]) -> list[str]:
    lists = (config.get(name) for name in ("layer_types", "block_types", "layers_block_type"))
    return [str(kind) for kinds in lists if isinstance(kinds, list) for kind in kinds]


def _windowed_layers(config: Mapping[str, Any], n_layers: int) -> int:
    if not (config.get("use_sliding_window", True) and _size(config, "window")):
        return 0
    if kinds := _layer_kinds(config):
        return sum(kind.startswith(("sliding", "chunked")) for kind in kinds)
    if every := _size(config, "full_every") or _FULL_EVERY.get(str(config.get("model_type"))):
        return n_layers - n_layers // every
    return max(0, n_layers - (_size(config, "first_windowed") or 0))


def _check_layers(config: Mapping[str, Any]) -> None:
    words = (str(config.get("model_type")), *_layer_kinds(config), *(key for key, value in config.items() if value))
    sign = next((word for word in words if re.search(OTHER_LAYERS, word.lower())), None)
    if isinstance(kinds := config.get("attn_type_list"), list) and 0 in kinds:  # MiniMax's lightning attention
        sign = "a 0 in attn_type_list"
    if sign:
        raise InputError(f"{sign} means {NOT_MODELLED}. Give n_params in [model] for the 6·N·D figures.")
    if config.get("block_configs"):
        raise InputError("block_configs gives each layer a shape of its own. Give a mean layer in [model] instead.")


def _check_experts(config: Mapping[str, Any]) -> None:
    """Experts under an unknown key must not pass for a dense model, nor for experts of another size."""
    counts = (name for name, value in config.items() if _EXPERT_COUNT.search(name) and value not in (None, 0, 1))
    if _size(config, "experts") is None and (name := next(counts, None)):
        raise InputError(f"{name} suggests a mixture of experts. Give the shape in [model] instead.")
    known = {name for names in _NAMES.values() for name in names}
    sizes = (name for name, value in config.items() if value and name not in known and _EXPERT_SIZE.search(name))
    if _size(config, "experts") and (name := next(sizes, None)):
        raise InputError(f"{name} seems to size the experts, but is not a known key. Give the shape in [model].")


def _experts(config: Mapping[str, Any], dense: Architecture) -> Architecture:
    width = _size(config, "expert_d_ff") or dense.d_ff
    shared = _size(config, "shared_experts") or str(config.get("model_type")).startswith(_SHARED_EXPERT_FAMILIES)
    named_dense = config["mlp_only_layers"] if isinstance(config.get("mlp_only_layers"), list) else []
    others = max(0, dense.n_layers - (_size(config, "dense_layers") or 0) - len(named_dense))
    return replace(
        dense,
        n_experts=_needed(config, "experts"),
        experts_per_token=_needed(config, "active_experts"),
        d_ff_expert=width,
        d_ff_shared=_size(config, "shared_d_ff") or shared * width,
        n_dense_layers=dense.n_layers - others // (_size(config, "routed_every") or 1),
        d_ff=_size(config, "dense_d_ff") or dense.d_ff,
    )
