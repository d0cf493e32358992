"""A plain decoder, built from the operators that training code commonly calls."""

import torch
from torch import nn
from torch.nn import functional

from calib.forecast.architecture import Architecture

EMBEDDING_DEVIATION = 0.02  # wider logits give denormal probabilities, which are slow on a CPU


def _norm(model: Architecture) -> nn.Module:
    """GPT's kind of model has LayerNorm, and Llama's has RMSNorm."""
    return nn.LayerNorm(model.d_model) if model.mlp == "gelu" else nn.RMSNorm(model.d_model)


class Layer(nn.Module):  # type: ignore[misc]
    """Causal attention and an MLP, each after a norm and around a residual connection."""

    def __init__(self, model: Architecture) -> None:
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
        shared = self.heads[0] != self.heads[1]
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=shared)
        return self.out(mixed.transpose(1, 2).flatten(2))

    def activate(self, wide: torch.Tensor) -> torch.Tensor:
        if not self.gated:
            return functional.gelu(wide)
        gate, values = wide.chunk(2, dim=-1)
        return functional.silu(gate) * values


class Transformer(nn.Module):  # type: ignore[misc]
    """Tokens and their targets in, the loss out."""

    def __init__(self, model: Architecture) -> None:
        super().__init__()
        self.embedding = nn.Embedding(model.vocab_size, model.d_model)
        nn.init.normal_(self.embedding.weight, std=EMBEDDING_DEVIATION)
        self.layers = nn.Sequential(*(Layer(model) for _ in range(model.n_layers)))
        self.norm = _norm(model)
        self.head = None if model.tied_embeddings else nn.Linear(model.d_model, model.vocab_size, bias=False)

    def forward(self, tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        hidden = self.norm(self.layers(self.embedding(tokens)))
        logits = functional.linear(hidden, (self.head or self.embedding).weight)
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
