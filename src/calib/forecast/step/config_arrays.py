"""Training plans as arrays, with the sizes that follow from their layouts."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from calib.forecast.scenario.columns import BLOCK_RECIPES, DATA_RANKS

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
col = pl.col

VOCABULARY_MULTIPLE = 128  # Megatron pads each rank's share of the vocabulary to this

ELEMENT_BYTES = pl.when(col("precision").is_in(["fp32", "tf32"])).then(4).otherwise(2)
FSDP = col("sharding").is_in(["shard_grad_op", "full_shard", "hybrid_shard"])
SHARDS_WEIGHTS = col("sharding").is_in(["full_shard", "hybrid_shard"])
# The ranks that one copy of the state is sharded over. Experts are split by ep if it is above 1, and else by tp.
SHARD_RANKS = col("fsdp_group").clip(upper_bound=DATA_RANKS)
EXPERT_SPLIT = pl.when(col("ep") > 1).then("ep").otherwise("tp")
EXPERT_SHARD_RANKS = (SHARD_RANKS * col("tp") // EXPERT_SPLIT).clip(lower_bound=1)


def _recomputes(module: str) -> pl.Expr:
    return col("recompute_modules").str.contains(rf"(?i)\b{module}\b").fill_null(False) | (col("recompute") == "full")


RECOMPUTED = {
    "recomputes_mlp": _recomputes("mlp"),
    "recomputes_experts": _recomputes("moe"),
    "recomputes_attention": _recomputes("core_attn")
    | ((col("recompute") == "selective") & col("recompute_modules").is_null()),
    "recomputes_all": col("recompute") == "full",
}
_DERIVED = {
    **RECOMPUTED,
    "gated": col("mlp") == "swiglu",
    "unfused": col("attention_kernel") == "unfused",
    "fp8": col("precision") == "fp8",
    "fp4": col("precision") == "fp4",
    "block_scaled": col("precision_recipe").is_in(list(BLOCK_RECIPES)).fill_null(False) | (col("precision") == "fp4"),
    "learned_routing": col("routing") == "learned",
    "sends_once_a_domain": col("dispatcher").is_in(["deepep", "hybridep"]),
    "gathers_tokens": col("dispatcher") == "allgather",
    "cp_ring": col("cp_comm") == "ring",
    "cp_all_to_all": col("cp_comm") == "a2a",
    "shard_ranks": SHARD_RANKS,
    "expert_split": EXPERT_SPLIT,
    "expert_shard_ranks": EXPERT_SHARD_RANKS,
    "element_bytes": ELEMENT_BYTES,
    "shards_optimizer": col("sharding") != "none",
    "fsdp": FSDP,
    "shards_weights": SHARDS_WEIGHTS,
}


class Matrix(NamedTuple):
    """A weight matrix, with the share of the layers that have it. One with a side of 0 isn't there."""

    outputs: Floats
    inputs: Floats
    share: Floats | float = 1.0


def _params(matrices: list[Matrix]) -> Floats:
    return np.asarray(sum(np.ceil(each.outputs) * np.ceil(each.inputs) * each.share for each in matrices))


@dataclass(frozen=True, kw_only=True)
class PlanArrays:
    """Resolved plans as arrays, one element for each, so that thousands are scheduled at once."""

    n_layers: Floats
    d_model: Floats
    n_heads: Floats
    n_kv_heads: Floats
    qk_head_dim: Floats
    v_head_dim: Floats
    q_lora_rank: Floats
    kv_lora_rank: Floats
    window: Floats
    n_window_layers: Floats
    n_mtp_layers: Floats
    n_experts: Floats
    experts_per_token: Floats
    d_ff_expert: Floats
    d_ff_shared: Floats
    n_dense_layers: Floats
    d_ff: Floats
    vocab_size: Floats
    seq_len: Floats
    micro_batch: Floats
    micro_batches: Floats
    n_gpus: Floats
    gpus_per_node: Floats
    dp: Floats
    tp: Floats
    pp: Floats
    cp: Floats
    ep: Floats
    expert_split: Floats
    shard_ranks: Floats
    expert_shard_ranks: Floats
    nvlink_domain: Floats
    pp_interleave: Floats
    network_gbit_per_gpu: Floats
    element_bytes: Floats  # of activations, and of the weights and gradients that travel
    network_stated: Flags
    gated: Flags
    tied_embeddings: Flags
    unfused: Flags
    fp8: Flags
    fp4: Flags
    block_scaled: Flags
    learned_routing: Flags
    sends_once_a_domain: Flags
    gathers_tokens: Flags
    cp_ring: Flags
    cp_all_to_all: Flags
    tp_overlap: Flags
    dp_overlap: Flags
    ep_overlap: Flags
    recomputes_mlp: Flags
    recomputes_experts: Flags
    compile: Flags
    sequence_parallel: Flags
    recomputes_attention: Flags
    recomputes_all: Flags
    shards_optimizer: Flags
    fsdp: Flags
    shards_weights: Flags

    @classmethod
    def of(cls, plans: pl.DataFrame) -> Self:
        """The arrays of resolved plans, none of them refused."""
        frame = plans.with_columns(**_DERIVED).with_columns(col(pl.Int32, pl.Int64).cast(pl.Float64))
        return cls(**{field.name: frame[field.name].to_numpy() for field in fields(cls)})

    @property
    def tokens(self) -> Floats:
        """The tokens of one micro-batch on one rank."""
        return np.ceil(self.micro_batch * self.seq_len / self.cp)

    @property
    def rank_vocabulary(self) -> Floats:
        """One rank's share of the vocabulary, padded."""
        return np.ceil(self.vocab_size / self.tp / VOCABULARY_MULTIPLE) * VOCABULARY_MULTIPLE

    @property
    def head_dim(self) -> Floats:
        """The head size at which equal queries and values would take as many FLOPs."""
        return (self.qk_head_dim + self.v_head_dim) / 2

    @property
    def all_layers(self) -> Floats:
        """The layers, with those of multi-token prediction."""
        return self.n_layers + self.n_mtp_layers

    @property
    def routed(self) -> Flags:
        """Whether the model is a mixture of experts."""
        return self.n_experts > 0

    @property
    def routed_share(self) -> Floats:
        """The share of the layers that have experts."""
        return self.routed * (1 - self.n_dense_layers / self.all_layers)

    @property
    def routed_tokens(self) -> Floats:
        """The tokens of a micro-batch that one rank routes. With ep, each tp rank takes its share of them."""
        return self.routed * self.tokens / np.where(self.ep > 1, self.tp, 1.0)

    @property
    def expert_width(self) -> Floats:
        """One rank's share of an expert's width."""
        return self.d_ff_expert / np.where(self.ep > 1, 1.0, self.tp)

    @cached_property
    def attention_matrices(self) -> list[Matrix]:
        """One rank's projections. Latent attention's two compressions are whole, on the rank's share of the tokens."""
        qk, v, heads, latent = self.qk_head_dim, self.v_head_dim, self.n_heads / self.tp, self.kv_lora_rank > 0
        direct = (self.q_lora_rank == 0) * heads * qk + ~latent * self.n_kv_heads * (qk + v) / self.tp
        compressed = self.q_lora_rank + self.kv_lora_rank + latent * np.maximum(0, qk - v)
        return [
            Matrix(direct, self.d_model),
            Matrix(compressed / self.tp, self.d_model),
            Matrix(heads * qk, self.q_lora_rank),
            Matrix(heads * (np.minimum(qk, v) + v), self.kv_lora_rank),
            Matrix(self.d_model, heads * v),
        ]

    def _mlp(self, width: Floats, share: Floats) -> list[Matrix]:
        width = width * (share > 0)
        return [Matrix(width * (1 + self.gated), self.d_model, share), Matrix(self.d_model, width, share)]

    @cached_property
    def mlp_matrices(self) -> list[Matrix]:
        """One rank's share of a dense layer's MLP."""
        return self._mlp(self.d_ff / self.tp, 1 - self.routed_share)

    @cached_property
    def shared_matrices(self) -> list[Matrix]:
        """One rank's share of the shared experts and the router."""
        router = Matrix(self.n_experts / self.tp, self.d_model, self.routed_share)
        return [*self._mlp(self.d_ff_shared / self.tp, self.routed_share), router]

    @cached_property
    def expert_matrices(self) -> list[Matrix]:
        """One rank's share of one routed expert."""
        return self._mlp(self.expert_width, self.routed_share)

    @cached_property
    def layer_params(self) -> Floats:
        """One rank's share of the mean layer's parameters, without routed experts and before any sharding."""
        return _params([*self.attention_matrices, *self.mlp_matrices, *self.shared_matrices])

    @cached_property
    def expert_params(self) -> Floats:
        """One rank's share of the mean layer's routed experts, before any sharding."""
        return self.n_experts / self.ep * _params(self.expert_matrices)

    @property
    def mlp_width(self) -> Floats:
        """The hidden units of the mean layer's dense MLP or shared experts."""
        return (1 - self.routed_share) * self.d_ff + self.routed_share * self.d_ff_shared

    @property
    def attention_width(self) -> Floats:
        """The widths of a token's queries and its output."""
        return self.n_heads * (self.qk_head_dim + self.v_head_dim)

    @property
    def key_width(self) -> Floats:
        """The widths of a token's keys and values."""
        return np.where(self.kv_lora_rank > 0, self.n_heads, self.n_kv_heads) * (self.qk_head_dim + self.v_head_dim)

    @property
    def rank_kv_heads(self) -> Floats:
        """One rank's heads of keys and values. If there are fewer than tp, each rank needs a whole one."""
        return np.ceil(self.key_width / (self.qk_head_dim + self.v_head_dim) / self.tp)

    @property
    def embedding_params(self) -> Floats:
        """One rank's share of the embedding, before any sharding."""
        return self.rank_vocabulary * self.d_model

    @property
    def stage_layers(self) -> Floats:
        """The layers of a mean pipeline stage."""
        return self.all_layers / self.pp
