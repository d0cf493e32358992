"""What a rank must hold in memory, and how much of the device's it can use."""

import numpy as np
import polars as pl

from calib.forecast.step.config_arrays import (
    ELEMENT_BYTES,
    EXPERT_SHARD_RANKS,
    EXPERT_SPLIT,
    FSDP,
    SHARD_RANKS,
    SHARDS_WEIGHTS,
    Floats,
    PlanArrays,
)
from calib.warehouse.devices import Device

BYTES_PER_GIB = 2**30
USABLE_SHARE = 0.95  # the rest goes to the driver, NCCL's buffers and fragmentation
GATHERED_LAYERS = 2  # FSDP holds the running layer whole, and the next one

# The tensors that a layer keeps for its backward pass, after Korthikanti et al. (arXiv:2205.05198), without dropout.
RESIDUAL_TENSORS = 4  # the inputs of two norms, of attention and of the MLP
SCORE_TENSORS = 2.5  # unfused attention: the softmax, its dropout's output, and a mask of bytes
LOGIT_TENSORS = 2  # the logits and their gradient

col = pl.col


def usable_gib(device: Device) -> float | None:
    """The memory that tensors can have."""
    return device.memory_gib and USABLE_SHARE * device.memory_gib


def state_gib(n_params: float | pl.Expr, bytes_per_param: float, expert_params: float | pl.Expr = 0.0) -> pl.Expr:
    """A resolved plan's weights, gradients and optimizer state on one rank. `n_params` includes the routed experts'."""

    def sharded(shards: pl.Expr) -> pl.Expr:
        weights = ELEMENT_BYTES / pl.when(SHARDS_WEIGHTS).then(shards).otherwise(1)
        gradients = ELEMENT_BYTES / pl.when(FSDP).then(shards).otherwise(1)
        optimizer_shards = pl.when(col("sharding") != "none").then(shards).otherwise(1)
        return weights + gradients + (bytes_per_param - 2 * ELEMENT_BYTES).clip(lower_bound=0) / optimizer_shards

    dense = sharded(SHARD_RANKS) / col("tp") * (n_params - expert_params)
    return (dense + sharded(EXPERT_SHARD_RANKS) / EXPERT_SPLIT * expert_params) / col("pp") / BYTES_PER_GIB


def activations_gib(plans: PlanArrays) -> Floats:
    """The peak of activations and of gathered weights, on the fuller of the first and the last stage."""
    residual = plans.d_model / np.where(plans.sequence_parallel, plans.tp, 1.0)
    attention = (plans.attention_width + plans.key_width + 2 * (plans.q_lora_rank + plans.kv_lora_rank)) / plans.tp
    dense = (2 + plans.gated) * (1 - plans.routed_share) * plans.d_ff / plans.tp
    copies = plans.experts_per_token * plans.routed_tokens / plans.tokens  # each keeps its input and its hidden units
    experts = plans.routed_share * (
        (2 + plans.gated) * (plans.d_ff_shared / plans.tp + copies * plans.expert_width) + copies * plans.d_model
    )
    scores = plans.unfused * SCORE_TENSORS * plans.n_heads * plans.seq_len / plans.tp
    whole_layer = RESIDUAL_TENSORS * residual + attention + dense + experts + scores
    dropped = plans.recomputes_attention * scores + plans.recomputes_mlp * dense + plans.recomputes_experts * experts
    kept = np.where(plans.recomputes_all, residual, whole_layer - dropped)
    micro_batch = np.ceil(plans.stage_layers) * kept

    # 1F1B starts pp micro-batches before the first comes back, and interleaving starts up to twice as many chunks.
    interleaved = plans.pp + (plans.pp_interleave > 1) * (plans.pp - 1) / plans.pp_interleave
    first_stage = np.minimum(plans.micro_batches, interleaved) * micro_batch + whole_layer - kept
    last_stage = micro_batch + (LOGIT_TENSORS + plans.n_mtp_layers) * plans.rank_vocabulary

    layers = np.where(plans.shards_weights, GATHERED_LAYERS + 1, 1)  # and one's gradients
    own = (plans.shard_ranks > 1) * (layers * plans.layer_params + plans.embedding_params)
    gathered = plans.fsdp * (own + (plans.expert_shard_ranks > 1) * layers * plans.expert_params)
    elements = plans.tokens * np.maximum(first_stage, last_stage) + gathered
    return np.asarray(elements * plans.element_bytes / BYTES_PER_GIB)
