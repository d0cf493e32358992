"""The shape of a decoder, in the run tables' words, and those of well-known models."""

import re
from dataclasses import dataclass
from typing import Literal

Mlp = Literal["gelu", "swiglu"]

MLP_MATRICES: dict[Mlp, int] = {"gelu": 2, "swiglu": 3}  # any gated MLP, GeGLU included, counts as `swiglu`


@dataclass(frozen=True, slots=True, kw_only=True)
class Architecture:
    """A stack of transformer layers between an embedding and a head."""

    n_layers: int
    d_model: int
    n_heads: int
    n_kv_heads: int
    d_ff: int
    mlp: Mlp
    vocab_size: int
    tied_embeddings: bool
    head_dim: int | None = None  # where it isn't d_model / n_heads
    n_experts: int | None = None
    experts_per_token: int | None = None
    d_ff_expert: int | None = None
    d_ff_shared: int | None = None  # the summed width of the shared experts
    n_dense_layers: int | None = None  # of a mixture of experts: those with an MLP of width d_ff
    q_lora_rank: int | None = None
    kv_lora_rank: int | None = None
    qk_head_dim: int | None = None  # with its rotary part
    v_head_dim: int | None = None
    window: int | None = None
    n_window_layers: int | None = None
    n_mtp_layers: int | None = None

    @property
    def head_size(self) -> int:
        """The width of one attention head."""
        return self.head_dim or self.d_model // self.n_heads

    @property
    def _head_sizes(self) -> tuple[int, int]:
        """Of queries and keys, and of values."""
        return self.qk_head_dim or self.head_size, self.v_head_dim or self.qk_head_dim or self.head_size

    @property
    def _attention_params(self) -> int:
        (qk, v), width, latent = self._head_sizes, self.d_model, self.kv_lora_rank
        queries = (self.q_lora_rank or 0) * width + (self.q_lora_rank or width) * self.n_heads * qk
        # Latent attention shares one rotary key among the heads: the part of a key that is wider than a value.
        keys = (
            width * (latent + max(0, qk - v)) + latent * self.n_heads * (min(qk, v) + v)
            if latent
            else width * self.n_kv_heads * (qk + v)
        )
        return queries + keys + self.n_heads * v * width

    @property
    def layer_params(self) -> int:
        """The weights in one dense layer's matrices."""
        return self._attention_params + self._mlp_params(self.d_ff)

    def _mlp_params(self, width: int | None) -> int:
        return MLP_MATRICES[self.mlp] * self.d_model * (width or 0)

    @property
    def _routed_layers(self) -> int:
        return self.n_layers - (self.n_dense_layers or 0) if self.n_experts else 0

    def _last_layer_params(self, experts: int | None) -> int:
        if not self.n_experts:
            return self.layer_params
        mlps = (experts or 0) * self._mlp_params(self.d_ff_expert) + self._mlp_params(self.d_ff_shared)
        return self._attention_params + mlps + self.n_experts * self.d_model

    def _params(self, experts: int | None) -> int:
        routed = self._routed_layers
        layers = (self.n_layers - routed) * self.layer_params + routed * self._last_layer_params(experts)
        embeddings = (1 if self.tied_embeddings else 2) * self.vocab_size * self.d_model
        return layers + embeddings + (2 * self.n_layers + 1) * self.d_model

    @property
    def n_params(self) -> int:
        """All matrices and the weights of the norms. Biases, learnt positions and MTP layers are left out."""
        return self._params(self.n_experts)

    @property
    def n_active_params(self) -> int:
        """Those of `n_params` that are not in the experts that a token passes by."""
        return self._params(self.experts_per_token)

    @property
    def mtp_params(self) -> int:
        """The weights of the multi-token prediction layers."""
        return (self.n_mtp_layers or 0) * self._last_layer_params(self.n_experts)

    @property
    def mtp_active_params(self) -> int:
        """The weights that a token meets in those layers, each with its own pass through the head."""
        head = self.vocab_size * self.d_model
        return (self.n_mtp_layers or 0) * (self._last_layer_params(self.experts_per_token) + head)

    @property
    def expert_share(self) -> float:
        """The share of all weights, MTP layers included, that is in routed experts."""
        experts = (self._routed_layers + (self.n_mtp_layers or 0)) * (self.n_experts or 0)
        return experts * self._mlp_params(self.d_ff_expert) / (self.n_params + self.mtp_params)

    @property
    def active_mlp_params(self) -> tuple[int, int]:
        """The weights that a token meets in dense MLPs, and in experts, with those of the MTP layers."""
        layers = self.n_layers + (self.n_mtp_layers or 0)
        dense = layers if not self.n_experts else self.n_dense_layers or 0
        experts = (self.experts_per_token or 0) * (self.d_ff_expert or 0) + (self.d_ff_shared or 0)
        return dense * self._mlp_params(self.d_ff), (layers - dense) * self._mlp_params(experts)

    def score_products(self, seq_len: int) -> int:
        """A token's multiplications in attention's two products, with no causal halving."""
        windowed = (self.n_window_layers or 0) if self.window else 0
        full = self.n_layers + (self.n_mtp_layers or 0) - windowed
        return self.n_heads * sum(self._head_sizes) * (full * seq_len + windowed * min(seq_len, self.window or 0))


# Layers, width, heads, KV heads, MLP width, MLP, vocabulary, and whether the head shares the embedding.
_SHAPES: dict[str, tuple[int, int, int, int, int, Mlp, int, bool]] = {
    "smollm-360m": (32, 960, 15, 5, 2560, "swiglu", 49_152, True),
    "llama-3.2-1b": (16, 2048, 32, 8, 8192, "swiglu", 128_256, True),
    "phi-1.5": (24, 2048, 32, 32, 8192, "gelu", 51_200, False),
    "gemma-2b": (18, 2048, 8, 1, 16_384, "swiglu", 256_000, True),
    "yi-6b": (32, 4096, 32, 4, 11_008, "swiglu", 64_000, False),
    "llama-3-8b": (32, 4096, 32, 8, 14_336, "swiglu", 128_256, False),
    "llama-3-70b": (80, 8192, 64, 8, 28_672, "swiglu", 128_256, False),
    "llama-3-405b": (126, 16_384, 128, 8, 53_248, "swiglu", 128_256, False),
    "qwen3-8b": (36, 4096, 32, 8, 12_288, "swiglu", 151_936, False),
    "qwen3-32b": (64, 5120, 64, 8, 25_600, "swiglu", 151_936, False),
    "qwen3-30b-a3b": (48, 2048, 32, 4, 6144, "swiglu", 151_936, False),
    "qwen3-235b-a22b": (94, 4096, 64, 4, 12_288, "swiglu", 151_936, False),
    "mixtral-8x7b": (32, 4096, 32, 8, 14_336, "swiglu", 32_000, False),
    "mixtral-8x22b": (56, 6144, 48, 8, 16_384, "swiglu", 32_000, False),
    "deepseek-v3": (61, 7168, 128, 128, 18_432, "swiglu", 129_280, False),
    "gpt-oss-20b": (24, 2880, 64, 8, 2880, "swiglu", 201_088, False),
    "gpt-oss-120b": (36, 2880, 64, 8, 2880, "swiglu", 201_088, False),
}
_QWEN3_EXPERTS = {"head_dim": 128, "n_experts": 128, "experts_per_token": 8}
_GPT_OSS = {"head_dim": 64, "experts_per_token": 4, "d_ff_expert": 2880, "window": 128}
_OTHER_SIZES = {
    "qwen3-32b": {"head_dim": 128},
    "qwen3-30b-a3b": {**_QWEN3_EXPERTS, "d_ff_expert": 768},
    "qwen3-235b-a22b": {**_QWEN3_EXPERTS, "d_ff_expert": 1536},
    "mixtral-8x7b": {"n_experts": 8, "experts_per_token": 2, "d_ff_expert": 14_336},
    "mixtral-8x22b": {"n_experts": 8, "experts_per_token": 2, "d_ff_expert": 16_384},
    "deepseek-v3": {
        "n_experts": 256,
        "experts_per_token": 8,
        "d_ff_expert": 2048,
        "d_ff_shared": 2048,
        "n_dense_layers": 3,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_head_dim": 192,
        "v_head_dim": 128,
        "n_mtp_layers": 1,
    },
    "gpt-oss-20b": {**_GPT_OSS, "n_experts": 32, "n_window_layers": 12},
    "gpt-oss-120b": {**_GPT_OSS, "n_experts": 128, "n_window_layers": 18},
}
PRESETS = {
    name: Architecture(
        n_layers=layers,
        d_model=width,
        n_heads=heads,
        n_kv_heads=kv_heads,
        d_ff=d_ff,
        mlp=mlp,
        vocab_size=vocabulary,
        tied_embeddings=tied,
        **_OTHER_SIZES.get(name, {}),
    )
    for name, (layers, width, heads, kv_heads, d_ff, mlp, vocabulary, tied) in _SHAPES.items()
}
_SAME_SHAPE = {
    "smollm2-360m": "smollm-360m",
    "llama-3.1-8b": "llama-3-8b",
    "llama-3.1-70b": "llama-3-70b",
    "llama-3.1-405b": "llama-3-405b",
}


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def find_preset(name: str) -> Architecture | None:
    """The preset of this name, whatever its case and punctuation."""
    spellings = {**{preset: preset for preset in PRESETS}, **_SAME_SHAPE}
    return next((PRESETS[preset] for spelling, preset in spellings.items() if _key(spelling) == _key(name)), None)
