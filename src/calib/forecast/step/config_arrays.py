"""Training plans as arrays, with the sizes that follow from their layouts."""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
col = pl.col

VOCABULARY_MULTIPLE = 128  # Megatron pads each rank's share of the vocabulary to this

ELEMENT_BYTES = pl.when(col("precision").is_in(["fp32", "tf32"])).then(4).otherwise(2)
FSDP = col("sharding").is_in(["shard_grad_op", "full_shard"])
_DERIVED = {
    "gated": col("mlp") == "swiglu",
    "unfused": col("attention_kernel") == "unfused",
    "fp8": col("precision") == "fp8",
    "element_bytes": ELEMENT_BYTES,
    "recomputes_attention": col("recompute") != "none",
    "recomputes_all": col("recompute") == "full",
    "shards_optimizer": col("sharding") != "none",
    "fsdp": FSDP,
    "shards_weights": col("sharding") == "full_shard",
}


@dataclass(frozen=True, kw_only=True)
class PlanArrays:
    """Resolved plans as arrays, one element for each, so that thousands are scheduled at once."""

    n_layers: Floats
    d_model: Floats
    n_heads: Floats
    n_kv_heads: Floats
    head_dim: Floats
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
    pp_interleave: Floats
    network_gbit_per_gpu: Floats
    element_bytes: Floats  # of activations, and of the weights and gradients that travel
    network_stated: Flags
    gated: Flags
    tied_embeddings: Flags
    unfused: Flags
    fp8: Flags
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
    def data_ranks(self) -> Floats:
        """The ranks that hold the same weights."""
        return self.dp * self.cp

    @property
    def rank_vocabulary(self) -> Floats:
        """One rank's share of the vocabulary, padded."""
        return np.ceil(self.vocab_size / self.tp / VOCABULARY_MULTIPLE) * VOCABULARY_MULTIPLE

    @property
    def layer_matrices(self) -> tuple[Floats, Floats]:
        """The outputs and inputs (n and k) of one rank's four matrices in a layer."""
        qkv = (self.n_heads + 2 * self.n_kv_heads) * self.head_dim / self.tp
        attended, hidden = self.n_heads * self.head_dim / self.tp, self.d_ff / self.tp
        outputs = np.stack([qkv, self.d_model, hidden * (1 + self.gated), self.d_model])
        return np.ceil(outputs), np.ceil(np.stack([self.d_model, attended, self.d_model, hidden]))

    @property
    def layer_params(self) -> Floats:
        """One rank's share of a layer's parameters, before any sharding."""
        outputs, inputs = self.layer_matrices
        return np.asarray((outputs * inputs).sum(axis=0))

    @property
    def embedding_params(self) -> Floats:
        """One rank's share of the embedding, before any sharding."""
        return self.rank_vocabulary * self.d_model

    @property
    def stage_layers(self) -> Floats:
        """The layers of a mean pipeline stage."""
        return self.n_layers / self.pp
