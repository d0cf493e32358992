"""The shape of a dense decoder, in the run tables' words."""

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
