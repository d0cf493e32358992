"""What each part of a training step costs by itself, before any overlap or correction."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from calib.forecast.step.config_arrays import Floats, PlanArrays
from calib.forecast.step.op_costs import Cost, OperationCosts, uncalibrated
from calib.warehouse.operations import ATTENTION_BACKWARD_FLOPS

LINK_EFFICIENCY = 0.8  # of a link's or a network's line rate
HOP_LATENCY_S = 10e-6
BYTES_PER_GBIT = 1e9 / 8
FP8_GEMM_TIME = 0.6  # of the 16-bit time: half, and the casts and scaling
COMPILED_TRAFFIC = 0.5  # what fusing leaves of the memory-bound work

# Bytes that memory-bound kernels move, forward and backward, for 2-byte elements.
BASE_ELEMENT_BYTES = 2
RESIDUAL_BYTES = np.array([[22.0], [34.0]])  # a token and unit of d_model: norms, dropout, residual sums
SPLIT_BYTES = np.array([[4.0], [6.0]])  # a token and unit of the widths that tp splits: activations, biases, transposes
SCORE_BYTES = np.array([[9.0], [11.0]])  # a score of unfused attention: mask, softmax, dropout
LOGIT_BYTES = 24.0  # the loss, both ways, in 32 bits
ATTENTION_WIDTHS = 4  # queries, keys, values and output
GATED_WIDTHS = 2.5  # a gated MLP's traffic over a plain one's
# Bytes a parameter, whatever the precision.
ACCUMULATION_BYTES = 10.0
OPTIMIZER_BYTES = 40.0


@dataclass(frozen=True, slots=True)
class Transfer:
    """A transfer's time inside a node and between nodes. The two are pipelined, so the slower counts."""

    inside: Cost
    across: Cost

    def seconds(self, inside_scale: Floats, across_scale: Floats) -> Floats:
        """Its time, with each leg corrected."""
        return np.asarray(np.maximum(inside_scale * self.inside[0], across_scale * self.across[0]))

    @property
    def slower_leg(self) -> Cost:
        """Its uncorrected cost."""
        return np.where(self.inside[0] >= self.across[0], self.inside, self.across)


@dataclass(frozen=True, slots=True, kw_only=True)
class Parts:
    """The costs of plans' parts. Pairs are (forward, backward), for one layer and one micro-batch."""

    gemms: tuple[Cost, Cost]
    attention: tuple[Cost, Cost]
    memory_bound: tuple[Cost, Cost]
    accumulation: Cost
    head: tuple[Cost, Cost]
    loss: Cost
    optimizer: Cost
    tp_all_reduce: Transfer
    layer_gather: Transfer
    layer_scatter: Transfer
    embedding_gather: Transfer
    gradient_all_reduce: Transfer
    send: Transfer
    embedding_send: Transfer
    launches: bool  # whether a host launches the work; on a CPU the operations' times hold that already


def cost_parts(plans: PlanArrays, costs: OperationCosts) -> Parts:
    """Cost the parts of plans that share a device, a precision and a calibration."""
    gemms, head = _gemms(plans, costs)
    rank_params = plans.stage_layers * plans.layer_params + plans.embedding_params
    activation_bytes = plans.element_bytes * plans.tokens * plans.d_model
    fused = np.where(plans.compile, COMPILED_TRAFFIC, 1.0)
    logits = plans.tokens * plans.rank_vocabulary
    fsdp_shards = np.where(plans.fsdp, plans.data_ranks, 1.0)
    optimizer_shards = np.where(plans.shards_optimizer, plans.data_ranks, 1.0)

    def over_replicas(op: str, params: Floats) -> Transfer:
        on_node = np.maximum(1, plans.gpus_per_node // plans.tp)
        return _collective(op, plans.element_bytes * params, plans.data_ranks, on_node, plans, costs)

    return Parts(
        gemms=gemms,
        attention=_attention(plans, costs),
        memory_bound=_pair(costs.moving("layer", fused * _layer_traffic(plans))),
        accumulation=costs.moving("layer", ACCUMULATION_BYTES * plans.layer_params / fsdp_shards),
        head=head,
        loss=costs.moving("softmax", fused * LOGIT_BYTES * logits),
        optimizer=costs.moving("optimizer", OPTIMIZER_BYTES * rank_params / optimizer_shards),
        tp_all_reduce=_collective("all_reduce", activation_bytes, plans.tp, plans.gpus_per_node, plans, costs),
        layer_gather=over_replicas("all_gather", plans.fsdp * plans.layer_params),
        layer_scatter=over_replicas("reduce_scatter", plans.fsdp * plans.layer_params),
        embedding_gather=over_replicas("all_gather", plans.fsdp * plans.embedding_params),
        gradient_all_reduce=over_replicas("all_reduce", ~plans.fsdp * rank_params),
        send=_send(activation_bytes, plans.tp, plans, costs),
        embedding_send=_send(plans.tied_embeddings * plans.element_bytes * plans.embedding_params, 1.0, plans, costs),
        launches=not costs.host_timed,
    )


def _pair(both: Cost) -> tuple[Cost, Cost]:
    return both[:, 0], both[:, 1]


def _stack(arrays: Iterable[Floats]) -> Floats:
    return np.stack(np.broadcast_arrays(*arrays))


def _gemms(plans: PlanArrays, costs: OperationCosts) -> tuple[tuple[Cost, Cost], tuple[Cost, Cost]]:
    """The layer's GEMMs and the head's. Backward, each gives the gradients of its input and of its weights."""
    outputs, inputs = plans.layer_matrices
    n, k, tokens = np.vstack([outputs, plans.rank_vocabulary]), np.vstack([inputs, plans.d_model]), plans.tokens
    times = costs.gemm(m=_stack([tokens, tokens, n]), n=_stack([n, k, k]), k=_stack([k, n, tokens]))
    forward, backward = times[:, 0], times[:, 1] + times[:, 2]
    narrow = np.where(plans.fp8, FP8_GEMM_TIME, 1.0)
    layer = narrow * forward[:, :-1].sum(axis=1), narrow * backward[:, :-1].sum(axis=1)
    return layer, (forward[:, -1], backward[:, -1])


def _attention(plans: PlanArrays, costs: OperationCosts) -> tuple[Cost, Cost]:
    heads, length, size = plans.n_heads / plans.tp, plans.seq_len, plans.head_dim
    shape = {
        "batch": plans.micro_batch * ~plans.unfused,
        "heads": heads,
        "kv_heads": np.ceil(plans.n_kv_heads / plans.tp),
        "seq_q": length,
        "seq_kv": length,
        "head_dim": size,
    }
    forward = costs.attention("attention", **shape)
    measured = costs.is_calibrated("attention_backward")
    backward = costs.attention("attention_backward", **shape) if measured else ATTENTION_BACKWARD_FLOPS * forward

    batch = plans.micro_batch * heads * plans.unfused
    products = costs.gemm(m=length, n=_stack([length, size]), k=_stack([size, length]), batch=batch).sum(axis=1)
    score_bytes = SCORE_BYTES * batch * length**2 * plans.element_bytes / BASE_ELEMENT_BYTES
    scores = _pair(costs.moving("softmax", score_bytes))
    return (forward + products + scores[0]) / plans.cp, (backward + 2 * products + scores[1]) / plans.cp


def _layer_traffic(plans: PlanArrays) -> Floats:
    residual = plans.d_model / np.where(plans.sequence_parallel, plans.tp, 1.0)
    split = (plans.d_ff * np.where(plans.gated, GATED_WIDTHS, 1.0) + ATTENTION_WIDTHS * plans.d_model) / plans.tp
    per_token = RESIDUAL_BYTES * residual + SPLIT_BYTES * split
    return np.asarray(plans.tokens * per_token * plans.element_bytes / BASE_ELEMENT_BYTES)


def _collective(
    op: str, size: Floats, ranks: Floats, room: Floats, plans: PlanArrays, costs: OperationCosts
) -> Transfer:
    """A ring collective of `size` bytes among `ranks`, of which a node has room for `room`."""
    on_node = np.minimum(ranks, room)
    nodes = np.ceil(ranks / on_node)
    rounds = 2 if op == "all_reduce" else 1
    spans = (nodes > 1) & (size > 0)
    line_s = rounds * size * (ranks - 1) / ranks / (on_node * plans.network_gbit_per_gpu * BYTES_PER_GBIT)
    if costs.is_calibrated_across_nodes(op):
        measured = costs.across_nodes(op, size * spans, ranks, nodes)
        # The measurements may be of a faster network than the one that is asked about.
        floor = uncalibrated(line_s * spans * plans.network_stated)
        return Transfer(costs.inside_node(op, size * ~spans, ranks), np.where(measured[0] >= floor[0], measured, floor))
    across_s = spans * (line_s / LINK_EFFICIENCY + rounds * HOP_LATENCY_S * (nodes - 1))
    return Transfer(costs.inside_node(op, size, on_node), uncalibrated(across_s))


def _send(size: Floats, lanes: Floats | float, plans: PlanArrays, costs: OperationCosts) -> Transfer:
    """A send between pipeline stages. Between nodes it is split over the network ports of `lanes` ranks."""
    sent, spans = (plans.pp > 1) & (size > 0), plans.n_gpus > plans.gpus_per_node
    inside, across = sent & ~spans, sent & spans
    link_s = costs.over_link(size * inside)
    line_s = size / lanes / (plans.network_gbit_per_gpu * BYTES_PER_GBIT)
    return Transfer(
        uncalibrated(inside * (HOP_LATENCY_S + link_s / LINK_EFFICIENCY)),
        uncalibrated(across * (HOP_LATENCY_S + line_s / LINK_EFFICIENCY)),
    )


def calibrated_share(plans: PlanArrays, parts: Parts) -> Floats:
    """The share of a step's operation time, overlapped or not, that comes from calibrated models."""
    attention = parts.attention[0]
    forward = parts.gemms[0] + attention + parts.memory_bound[0] + 2 * parts.tp_all_reduce.slower_leg
    backward = parts.gemms[1] + parts.attention[1] + parts.memory_bound[1] + 2 * parts.tp_all_reduce.slower_leg
    again = np.where(plans.recomputes_all, forward, plans.recomputes_attention * attention)
    sharded = (1 + plans.shards_weights) * parts.layer_gather.slower_leg + parts.layer_scatter.slower_leg
    layers = plans.stage_layers * (forward + backward + again + parts.accumulation + sharded)
    ends = parts.head[0] + parts.head[1] + parts.loss + 2 * parts.embedding_gather.slower_leg
    once = parts.optimizer + parts.gradient_all_reduce.slower_leg + parts.embedding_send.slower_leg
    total, calibrated = plans.micro_batches * (layers + ends + 2 * plans.pp_interleave * parts.send.slower_leg) + once
    return np.asarray(calibrated / total)
