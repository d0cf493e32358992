import json
from dataclasses import asdict

import pytest

from calib.forecast.architecture import PRESETS, find_preset
from calib.forecast.scenario.hugging_face import read_config
from calib.warehouse.errors import InputError
from tests.forecast.builders import plans

# The sizes of the published checkpoints. Phi-1.5 has biases, which the count leaves out.
PUBLISHED = {
    "smollm-360m": 361_821_120,
    "llama-3.2-1b": 1_235_814_400,
    "phi-1.5": pytest.approx(1_418_270_720, rel=5e-4),
    "gemma-2b": 2_506_172_416,
    "yi-6b": 6_061_035_520,
    "llama-3-8b": 8_030_261_248,
    "llama-3-70b": 70_553_706_496,
    "llama-3-405b": 405_853_388_800,
    "qwen3-8b": pytest.approx(8.2e9, abs=0.05e9),
    "qwen3-32b": pytest.approx(32.8e9, abs=0.05e9),
}
# Total and active, from the model cards, in billions. GPT-OSS's active count leaves out the input embedding.
PUBLISHED_EXPERTS = {
    "mixtral-8x7b": (46.7, 12.9),
    "mixtral-8x22b": (141, 39),
    "qwen3-30b-a3b": (30.5, 3.3),
    "qwen3-235b-a22b": (235, 22),
    "deepseek-v3": (671, 37),
    "gpt-oss-20b": (20.91, 3.61),
    "gpt-oss-120b": (116.83, 5.13),
}
DEEPSEEK_V3 = {
    "model_type": "deepseek_v3",
    "hidden_act": "silu",
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "vocab_size": 129280,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "n_shared_experts": 1,
    "moe_intermediate_size": 2048,
    "first_k_dense_replace": 3,
    "moe_layer_freq": 1,
    "num_nextn_predict_layers": 1,
    "v_head_dim": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
}
LLAMA = {
    "model_type": "llama",
    "hidden_act": "silu",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 32,
    "vocab_size": 128256,
}
GPT2 = {"model_type": "gpt2", "n_embd": 768, "n_head": 12, "n_layer": 12, "n_inner": None, "vocab_size": 50257}
GEMMA_7B = {
    "model_type": "gemma",
    "hidden_act": "gelu",
    "hidden_size": 3072,
    "head_dim": 256,
    "intermediate_size": 24576,
    "num_attention_heads": 16,
    "num_hidden_layers": 28,
    "vocab_size": 256000,
}
FALCON_7B = {
    "model_type": "falcon",
    "hidden_size": 4544,
    "num_attention_heads": 71,
    "num_hidden_layers": 32,
    "multi_query": True,
    "vocab_size": 65024,
}


@pytest.mark.parametrize("name", sorted(PRESETS.keys() - PUBLISHED_EXPERTS.keys()))
def test_a_preset_has_its_published_number_of_parameters(name):
    assert PRESETS[name].n_params == PUBLISHED[name]


@pytest.mark.parametrize("name", PUBLISHED_EXPERTS)
def test_a_mixture_of_experts_has_its_published_total_and_active_parameters(name):
    shape, (total, active) = PRESETS[name], PUBLISHED_EXPERTS[name]
    uncounted = shape.vocab_size * shape.d_model * name.startswith("gpt-oss")
    assert shape.n_params == pytest.approx(1e9 * total, rel=0.003)
    assert shape.n_active_params - uncounted == pytest.approx(1e9 * active, rel=0.02)


@pytest.mark.parametrize("name", PRESETS)
def test_the_steps_matrices_hold_all_of_a_presets_parameters(name):
    shape = PRESETS[name]
    arrays, embeddings = plans(**asdict(shape)), (2 - shape.tied_embeddings) * shape.vocab_size * shape.d_model
    in_layers = arrays.all_layers * (arrays.layer_params + arrays.expert_params)
    assert in_layers.item() + embeddings == pytest.approx(shape.n_params + shape.mtp_params, rel=2e-4)


def test_deepseeks_config_is_its_preset():
    assert read_config(json.dumps(DEEPSEEK_V3)) == PRESETS["deepseek-v3"]


def test_ernies_names_for_shared_experts_and_dense_layers_are_read():
    keys = {"moe_num_experts": 64, "moe_k": 6, "moe_intermediate_size": 1536, "moe_num_shared_experts": 2}
    shape = read_config(json.dumps(LLAMA | keys | {"moe_layer_start_index": 1}))
    assert (shape.d_ff_shared, shape.n_dense_layers) == (3072, 1)


def test_a_preset_is_found_whatever_its_spelling():
    assert find_preset("Llama 3.1 8B") is find_preset("llama3_8b") is PRESETS["llama-3-8b"]


@pytest.mark.parametrize(
    ("config", "count"),
    [
        (LLAMA, 8_030_261_248),
        ({"model_type": "llava", "text_config": LLAMA}, 8_030_261_248),
        (LLAMA | {"attn_type_list": [1] * 32}, 8_030_261_248),
        (GEMMA_7B, 8_537_680_896),
        (GPT2, pytest.approx(124.4e6, rel=0.01)),
        (FALCON_7B, pytest.approx(6.92e9, rel=0.001)),
    ],
)
def test_a_config_gives_its_models_size(config, count):
    assert read_config(json.dumps(config)).n_params == count


def test_mixtral_has_its_published_total_and_active_parameters():
    config = LLAMA | {"model_type": "mixtral", "vocab_size": 32000, "num_local_experts": 8, "num_experts_per_tok": 2}
    experts = read_config(json.dumps(config))
    assert (experts.n_params, experts.n_active_params) == pytest.approx((46.7e9, 12.9e9), rel=0.002)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{\n nope", "line 2"),
        ("[]", "one JSON object"),
        ('{"model_type": "other", "hidden_size": 8}', "no num_attention_heads"),
        (json.dumps(LLAMA | {"mamba_d_state": 16}), "mamba_d_state means state-space"),
        (json.dumps(LLAMA | {"layer_types": ["linear_attention", "full_attention"]}), "linear_attention means"),
        (json.dumps(LLAMA | {"model_type": "xlstm"}), "xlstm means"),
        (json.dumps(LLAMA | {"attn_type_list": [0, 1] * 16}), "attn_type_list means"),
        (json.dumps(LLAMA | {"block_configs": [{"ffn": {"ffn_mult": 2.6}}]}), "a shape of its own"),
        (json.dumps(DEEPSEEK_V3 | {"expert_ffn_hidden_size": 512}), "expert_ffn_hidden_size seems to size"),
        (json.dumps(LLAMA | {"is_encoder_decoder": True}), "not a decoder-only"),
        (json.dumps(LLAMA | {"moe_num_primary_experts": 32}), "suggests a mixture of experts"),
        (json.dumps(LLAMA | {"intermediate_size": [1, 2]}), "intermediate_size is"),
    ],
)
def test_a_config_that_cannot_be_modelled_says_why(text, cause):
    with pytest.raises(InputError, match=cause):
        read_config(text)


@pytest.mark.parametrize(("experts", "every", "published"), [(16, 1, 109e9), (128, 2, 400e9)])
def test_llama_4_has_its_published_parameters_with_its_shared_expert_and_dense_layers(experts, every, published):
    sizes = {"num_hidden_layers": 48, "hidden_size": 5120, "num_attention_heads": 40, "vocab_size": 202_048}
    routing = {"num_local_experts": experts, "num_experts_per_tok": 1, "interleave_moe_layer_step": every}
    mlps = {"model_type": "llama4_text", "intermediate_size": 8192, "intermediate_size_mlp": 16_384}
    counts = read_config(json.dumps(LLAMA | sizes | routing | mlps | {"tie_word_embeddings": False}))
    assert (counts.n_params, counts.n_active_params) == pytest.approx((published, 17e9), rel=0.02)


@pytest.mark.parametrize(
    ("keys", "windowed"),
    [
        ({}, 32),
        ({"layer_types": ["sliding_attention", "full_attention"] * 16}, 16),
        ({"use_sliding_window": False, "max_window_layers": 28}, None),
        ({"use_sliding_window": True, "max_window_layers": 28}, 4),
        ({"sliding_window_pattern": 4}, 24),
    ],
)
def test_a_config_says_which_layers_have_a_window(keys, windowed):
    assert read_config(json.dumps(LLAMA | {"sliding_window": 128} | keys)).n_window_layers == windowed
