"""The shape of a dense decoder, in the run tables' words, and those of well-known models."""

import re
from dataclasses import dataclass
from typing import Literal

Mlp = Literal["gelu", "swiglu"]

MLP_MATRICES: dict[Mlp, int] = {"gelu": 2, "swiglu": 3}  # any gated MLP, GeGLU included, counts as `swiglu`


@dataclass(frozen=True, slots=True, kw_only=True)
class Architecture:
    """A stack of equal transformer layers between an embedding and a head."""

    n_layers: int
    d_model: int
    n_heads: int
    n_kv_heads: int
    d_ff: int
    mlp: Mlp
    vocab_size: int
    tied_embeddings: bool
    head_dim: int | None = None  # where it isn't d_model / n_heads

    @property
    def head_size(self) -> int:
        """The width of one attention head."""
        return self.head_dim or self.d_model // self.n_heads

    @property
    def layer_params(self) -> int:
        """The weights in one layer's matrices."""
        attention = 2 * (self.n_heads + self.n_kv_heads) * self.head_size
        return self.d_model * (attention + MLP_MATRICES[self.mlp] * self.d_ff)

    @property
    def n_params(self) -> int:
        """All matrices and the weights of the norms. Biases and learnt positions are left out."""
        embeddings = (1 if self.tied_embeddings else 2) * self.vocab_size * self.d_model
        norms = (2 * self.n_layers + 1) * self.d_model
        return self.n_layers * self.layer_params + embeddings + norms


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
