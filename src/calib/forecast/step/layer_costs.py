"""A training step as lists of operations. A new part of a step, and any parameter of it, is added here alone."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from calib.forecast.step.config_arrays import Floats, PlanArrays
from calib.forecast.step.op_costs import OperationCosts, uncalibrated
from calib.forecast.step.operation import Beside, Cost, Operation, Operations, Powers, Transfer
from calib.warehouse.operations import ATTENTION_BACKWARD_FLOPS

# What whole runs may correct, with the width of each normal prior. All but the last are logarithms of scales.
PRIOR_WIDTHS = {
    "step": 0.15,
    "attention": 0.7,
    "memory_bound": 0.3,
    "recomputation": 0.3,
    "head": 0.3,
    "host": 0.3,
    "inside_nodes": 0.7,
    "across_nodes": 0.7,
    "head_size_exponent": 0.3,
}
USUAL_HEAD_SIZE = 128

# These constants were chosen on the published runs of llm-foundry, vTrain and Megatron (A100 and H100, 2022-23).
FORWARD_LAUNCH_S, BACKWARD_LAUNCH_S, STEP_HOST_S = 1e-3, 1.5e-3, 5e-3  # the host's time for a layer, and between steps
FSDP_CONTENTION = Beside(0.5)  # its traffic shares the SMs and the memory system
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


def step_operations(plans: PlanArrays, costs: OperationCosts) -> Operations:
    """The operations of plans that share a device, a precision and a calibration."""
    gemms, head = _gemms(plans, costs)
    attention = _attention(plans, costs)
    rank_params = plans.stage_layers * plans.layer_params + plans.embedding_params
    activation_bytes = plans.element_bytes * plans.tokens * plans.d_model
    fused = np.where(plans.compile, COMPILED_TRAFFIC, 1.0)
    memory_bound = _pair(costs.moving("layer", fused * _layer_traffic(plans)))
    tp_all_reduce = _collective("all_reduce", activation_bytes, plans.tp, plans.gpus_per_node, plans, costs)
    by_head_size: Powers = {"attention": 1, "head_size_exponent": np.log(plans.head_dim / USUAL_HEAD_SIZE)}

    def layer(way: int) -> list[Operation]:
        return [
            Operation("gemm", gemms[way]),
            Operation("attention", attention[way], scaled_by=by_head_size),
            _memory_bound("memory_bound", memory_bound[way]),
            Operation("tp_all_reduce", tp_all_reduce * 2, "tensor parallel"),
        ]

    def host(seconds: Floats | float, name: str, overlap: Beside | None = None) -> Operation:
        launched = np.full_like(plans.pp, not costs.host_timed)  # on a CPU, the operations' times hold this already
        return Operation("host", uncalibrated(seconds * launched), "host", {"host": 1}, overlap, name)

    def over_replicas(part: str, op: str, params: Floats) -> Operation:
        on_node = np.maximum(1, plans.gpus_per_node // plans.tp)
        size = plans.element_bytes * params
        return Operation(part, _collective(op, size, plans.data_ranks, on_node, plans, costs), "data parallel")

    def beside(traffic: Operation) -> Operation:
        return replace(traffic, overlap=FSDP_CONTENTION, name="sharded weights")

    gather = over_replicas("fsdp", "all_gather", plans.fsdp * plans.layer_params)
    scatter = over_replicas("fsdp", "reduce_scatter", plans.fsdp * plans.layer_params)
    accumulated = ACCUMULATION_BYTES * plans.layer_params / np.where(plans.fsdp, plans.data_ranks, 1.0)
    optimized = OPTIMIZER_BYTES * rank_params / np.where(plans.shards_optimizer, plans.data_ranks, 1.0)
    tied_bytes = plans.tied_embeddings * plans.element_bytes * plans.embedding_params
    forward = layer(0)
    return {
        "start": [host(STEP_HOST_S, "data and bookkeeping")],
        "forward": [*forward, host(FORWARD_LAUNCH_S, "launch", Beside()), beside(gather)],
        "head_forward": [
            over_replicas("fsdp", "all_gather", plans.fsdp * plans.embedding_params).times(2),
            gather,  # the first layer's has nothing to hide behind, nor has the last one's scatter
            Operation("head", head[0], scaled_by={"head": 1}),
            _memory_bound(
                "head", costs.moving("softmax", fused * LOGIT_BYTES * plans.tokens * plans.rank_vocabulary), "loss"
            ),
        ],
        "head_backward": [Operation("head", head[1], scaled_by={"head": 1}), scatter],
        "backward": [
            *(_recomputed(each, plans) for each in forward),
            *layer(1),
            _memory_bound("memory_bound", costs.moving("layer", accumulated)),
            host(BACKWARD_LAUNCH_S + plans.recomputes_all * FORWARD_LAUNCH_S, "launch", Beside()),
            beside(scatter),
            beside(gather).times(plans.shards_weights),
        ],
        "send": [Operation("pipeline_send", _send(activation_bytes, plans.tp, plans, costs), "pipeline")],
        "embedding": [
            Operation("pipeline_send", _send(tied_bytes, 1.0, plans, costs), "pipeline", name="tied embedding")
        ],
        "update": [
            over_replicas("gradient_all_reduce", "all_reduce", ~plans.fsdp * rank_params),
            Operation("optimizer", costs.moving("optimizer", optimized)),
        ],
    }


def _memory_bound(part: str, cost: Cost, name: str | None = None) -> Operation:
    return Operation(part, cost, scaled_by={"memory_bound": 1}, name=name)


def _recomputed(operation: Operation, plans: PlanArrays) -> Operation:
    """What the backward pass repeats of a forward operation. Traffic stays under its own part."""
    again = operation.times(plans.recomputes_attention if operation.part == "attention" else plans.recomputes_all)
    if operation.stream != "compute":
        return again
    return replace(again, part="recomputation", scaled_by={**again.scaled_by, "recomputation": 1}, name=None)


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
