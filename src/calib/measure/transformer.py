"""A plain decoder, built from the operators that training code commonly calls."""

import torch
from torch import nn
from torch.nn import functional

from calib.measure.catalogue import Decoder

EMBEDDING_DEVIATION = 0.02  # wider logits give denormal probabilities, which are slow on a CPU


def causal_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """Of tensors laid out as batch, heads, positions and head size, with as many key heads or fewer."""
    sharing, attend = query.shape[1] // key.shape[1], functional.scaled_dot_product_attention
    if "enable_gqa" in str(attend.__doc__):  # vendors' builds of 2.5 may lack it, so the version doesn't tell
        return attend(query, key, value, is_causal=True, enable_gqa=sharing > 1)
    if sharing > 1:
        key, value = key.repeat_interleave(sharing, dim=1), value.repeat_interleave(sharing, dim=1)
    return attend(query, key, value, is_causal=True)


def _norm(model: Decoder) -> nn.Module:
    """GPT's kind of model has LayerNorm, and Llama's has RMSNorm."""
    return nn.LayerNorm(model.d_model) if model.mlp == "gelu" else nn.RMSNorm(model.d_model)


class Layer(nn.Module):  # type: ignore[misc]
    """Causal attention and an MLP, each after a norm and around a residual connection."""

    def __init__(self, model: Decoder) -> None:
        super().__init__()
        self.gated = model.mlp == "swiglu"
        self.heads = (model.n_heads, model.n_kv_heads, model.n_kv_heads)
        self.attention_norm, self.mlp_norm = _norm(model), _norm(model)
        self.qkv = nn.Linear(model.d_model, sum(self.heads) * model.head_size, bias=False)
        self.out = nn.Linear(model.n_heads * model.head_size, model.d_model, bias=False)
        self.up = nn.Linear(model.d_model, (2 if self.gated else 1) * model.d_ff, bias=False)
        self.down = nn.Linear(model.d_ff, model.d_model, bias=False)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        hidden = hidden + self.attend(self.attention_norm(hidden))
        return hidden + self.down(self.activate(self.up(self.mlp_norm(hidden))))

    def attend(self, hidden: torch.Tensor) -> torch.Tensor:
        by_head = self.qkv(hidden).unflatten(-1, (sum(self.heads), -1))
        query, key, value = (part.transpose(1, 2) for part in by_head.split(self.heads, dim=2))
        return self.out(causal_attention(query, key, value).transpose(1, 2).flatten(2))

    def activate(self, wide: torch.Tensor) -> torch.Tensor:
        if not self.gated:
            return functional.gelu(wide)
        gate, values = wide.chunk(2, dim=-1)
        return functional.silu(gate) * values


class Transformer(nn.Module):  # type: ignore[misc]
    """Tokens and their targets in, the loss out."""

    def __init__(self, model: Decoder) -> None:
        super().__init__()
        self.embedding = nn.Embedding(model.vocab_size, model.d_model)
        nn.init.normal_(self.embedding.weight, std=EMBEDDING_DEVIATION)
        self.layers = nn.Sequential(*(Layer(model) for _ in range(model.n_layers)))
        self.norm = _norm(model)

    def forward(self, tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        hidden = self.norm(self.layers(self.embedding(tokens)))
        logits = functional.linear(hidden, self.embedding.weight)
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
