"""A training step as lists of operations. A new part of a step, and any parameter of it, is added here alone."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from calib.forecast.step.config_arrays import Flags, Floats, Matrix, PlanArrays
from calib.forecast.step.op_costs import OperationCosts, uncalibrated
from calib.forecast.step.operation import Behind, Beside, Cost, Operation, Operations, Powers, Transfer
from calib.forecast.step.transfers import Fabric
from calib.warehouse.operations import ATTENTION_BACKWARD_FLOPS

# What whole runs may correct, with the width of each normal prior. Most are logarithms of scales.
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
    "fp8": 0.1,
    "fp4": 0.15,
    "casts": 0.5,
    "block_scaling": 0.3,
    "routed_step": 0.1,  # the whole step of a mixture of experts
    "experts": 0.3,
    "small_experts": 0.5,
    "permutation": 0.5,
    "all_to_all": 0.5,
    "expert_host": 0.4,
    "imbalance": 0.2,
    "tp_exposed": 1.0,  # these five are log odds
    "dp_exposed": 1.0,
    "send_exposed": 1.0,
    "head_exposed": 1.0,
    "traffic_exposed": 1.0,
}
USUAL_HEAD_SIZE = 128

# Chosen on the published runs of llm-foundry, vTrain and Megatron (A100 and H100, 2022-23).
LAUNCH_S, STEP_HOST_S = (1e-3, 1.5e-3), 5e-3  # the host's time for a layer's two passes, and between steps
FSDP_CONTENTION = Beside(0.5)  # its traffic shares the SMs and the memory system
COMPILED_TRAFFIC = 0.5  # what fusing leaves of the memory-bound work
# Bytes that memory-bound kernels move, forward and backward, for 2-byte elements.
BASE_ELEMENT_BYTES = 2
RESIDUAL_BYTES = (22.0, 34.0)  # a token and unit of d_model: norms, dropout, residual sums
SPLIT_BYTES = (4.0, 6.0)  # a token and unit of the widths that tp splits: activations, biases, transposes
SCORE_BYTES = (9.0, 11.0)  # a score of unfused attention: mask, softmax, dropout
LOGIT_BYTES = 24.0  # the loss, both ways, in 32 bits
GATED_WIDTHS = 2.5  # a gated MLP's traffic over a plain one's
ACCUMULATION_BYTES, OPTIMIZER_BYTES = 10.0, 40.0  # a parameter, whatever the precision

# Chosen on 408 runs that NVIDIA and SimuMax published in 2024-26 (H100 to GB300), nearly all of Megatron's kind.
CAST_BYTES = 3.0  # an element that a narrow GEMM takes in: read in 16 bits, and written narrow
BLOCK_SCALING = 1.5  # on the casts, since the transposes are scaled apart
EXPERT_SLOWDOWN = 1.3  # of a grouped GEMM over one dense GEMM of all its rows
SMALL_EXPERT_ROWS = 256.0  # the rows of one expert at which its GEMMs take twice that
PERMUTATION_BYTES = 6.0  # a pass, copy of a token and unit of d_model: sorting by expert, and back
EXPERT_LAUNCHES = 2.0  # the host's time for a layer's experts, over that for a dense layer
IMBALANCE = 1.5  # the tokens of the fullest rank over the mean, if routing is learned
TP_EXPOSED, DP_EXPOSED, TRAFFIC_EXPOSED = 0.3, 0.6, 0.2  # of overlapped traffic; the last is of all else that hides

FORWARD, BACKWARD = 0, 1
Recomputable = tuple[Operation, Flags]  # with the plans whose backward pass repeats it


def step_operations(plans: PlanArrays, costs: OperationCosts) -> Operations:
    """The operations of plans that share a device, a precision and a calibration."""
    step = _Step(plans, costs)
    forward, backward = step.layer(FORWARD), step.layer(BACKWARD)
    gathers, scatters = step.sharded("all_gather"), step.sharded("reduce_scatter")
    layer_s = _compute_s(each for each, _ in forward + backward)
    *head_forward, head_backward = step.head(layer_s)

    def beside(traffic: list[Operation], count: Flags | float = 1.0) -> list[Operation]:
        return [replace(each, overlap=FSDP_CONTENTION, name="sharded weights").times(count) for each in traffic]

    return {
        "start": [step.host(STEP_HOST_S, "data and bookkeeping")],
        "forward": [*(each for each, _ in forward), *step.launches(LAUNCH_S[FORWARD]), *beside(gathers)],
        # The first layer's gather has nothing to hide behind, nor has the last one's scatter.
        "head_forward": [step.embedding_gather().times(2), *gathers, *head_forward],
        "head_backward": [head_backward, *scatters],
        "backward": [
            *(_recomputed(each.times(again)) for each, again in forward),
            *(each for each, _ in backward),
            step.accumulation(),
            *step.launches(LAUNCH_S[BACKWARD] + plans.recomputes_all * LAUNCH_S[FORWARD]),
            *beside(scatters),
            *beside(gathers, plans.shards_weights),
        ],
        "send": [step.pipeline_send(layer_s)],
        "embedding": [step.embedding_send()],
        "update": step.update(plans.stage_layers * layer_s),
    }


def _recomputed(operation: Operation) -> Operation:
    """A forward operation, as the backward pass repeats it. Traffic stays under its own part."""
    if operation.stream != "compute":
        return operation
    return replace(operation, part="recomputation", scaled_by={**operation.scaled_by, "recomputation": 1}, name=None)


def _compute_s(operations: Iterable[Operation]) -> Floats:
    return np.asarray(sum(each.uncorrected[0] for each in operations if each.stream == "compute"))


def _stack(arrays: Iterable[Floats | float]) -> Floats:
    return np.stack(np.broadcast_arrays(*arrays))


class _Step:
    """Builds the operations of a step. A layer is the mean of the dense, routed and windowed ones."""

    def __init__(self, plans: PlanArrays, costs: OperationCosts) -> None:
        self.plans, self.costs, self.fabric = plans, costs, Fabric(plans, costs)
        self.fused = np.where(plans.compile, COMPILED_TRAFFIC, 1.0)
        self.activation_bytes = plans.element_bytes * plans.tokens * plans.d_model
        self.fullest = np.where(plans.learned_routing & (plans.ep > 1), IMBALANCE, 1.0)
        self.by_balance: Powers = {"imbalance": self.fullest > 1}
        self.expert_rows = np.ceil(self.fullest * plans.routed_tokens * plans.experts_per_token)
        groups = (plans.attention_matrices, plans.mlp_matrices, plans.shared_matrices, plans.expert_matrices)
        self.matrices = list(zip(groups, (plans.tokens,) * 3 + (self.expert_rows,), strict=True))
        self.gemms, self.attention = self._gemms(), self._attention()
        self.tp_all_reduce = self.fabric.ring("all_reduce", self.activation_bytes, plans.tp, 1.0)
        self.cp_exchange, self.ep_exchange = self._context_exchange(), self._token_exchange()

    def layer(self, way: int) -> list[Recomputable]:
        """A layer's pass, without the host's work and FSDP's."""
        plans, always = self.plans, self.plans.recomputes_all
        narrow: Powers = {"fp8": plans.fp8, "fp4": plans.fp4}
        by_head_size: Powers = {"attention": 1, "head_size_exponent": np.log(plans.head_dim / USUAL_HEAD_SIZE)}
        projections, mlp, shared, experts = (Operation("gemm", each[way], scaled_by=narrow) for each in self.gemms)
        attention = Operation("attention", self.attention[way], scaled_by=by_head_size)
        compute = [
            (projections, always),
            (attention, plans.recomputes_attention),
            (mlp, plans.recomputes_mlp),
            *((each, plans.recomputes_experts) for each in (shared, *self._experts(experts, way))),
            (self._moving("memory_bound", self.fused * self._layer_bytes(way)), always),
            (self._casts(way), always),
        ]
        behind_gemms = Behind(_compute_s((projections, mlp, shared)), plans.tp_overlap, TP_EXPOSED, "tp_exposed")
        # A ring sends the keys' gradients back beside the keys.
        context = self.cp_exchange * np.where(plans.cp_all_to_all, 1, 1 + way)
        behind_attention = _hidden(attention.uncorrected[0], plans.cp_ring)
        behind_layer = _hidden(_compute_s(each for each, _ in compute), plans.ep_overlap)
        by_tokens: Powers = {"all_to_all": 1, **self.by_balance}
        return [
            *compute,
            (Operation("tp_all_reduce", self.tp_all_reduce * 2, "tensor parallel", overlap=behind_gemms), always),
            (
                Operation("cp_exchange", context, "context parallel", overlap=behind_attention),
                plans.recomputes_attention,
            ),
            (
                Operation("ep_all_to_all", self.ep_exchange * 2, "expert parallel", by_tokens, behind_layer),
                plans.recomputes_experts,
            ),
        ]

    def _moving(self, part: str, size_bytes: Floats, scaled_by: Powers | None = None) -> Operation:
        return Operation(part, self.costs.moving("layer", size_bytes), scaled_by=scaled_by or {"memory_bound": 1})

    def _gemms(self) -> list[tuple[Cost, Cost]]:
        """Each group of matrices, both ways. Backward, a matrix gives the gradients of its input and its weights."""
        listed = [(rows, *matrix) for group, rows in self.matrices for matrix in group]
        m, n, k, shares = (_stack(column) for column in zip(*listed, strict=True))
        times = shares * self.costs.layer_gemm(m=_stack([m, m, n]), n=_stack([n, k, k]), k=_stack([k, n, m]))
        starts = np.cumsum([0, *(len(group) for group, _ in self.matrices[:-1])])
        sums = np.moveaxis(np.add.reduceat(times, starts, axis=2), 2, 0)
        return [(each[:, 0], each[:, 1] + each[:, 2]) for each in sums]

    def _experts(self, dense: Operation, way: int) -> Iterator[Operation]:
        """Routed experts, given one dense product of all their rows."""
        plans = self.plans
        grouped = replace(dense, part="experts", scaled_by={**dense.scaled_by, "experts": 1, **self.by_balance})
        rows_each = np.maximum(1, self.expert_rows * plans.ep / np.maximum(1, plans.n_experts))
        yield grouped.times(EXPERT_SLOWDOWN)
        small = replace(grouped, scaled_by={**grouped.scaled_by, "small_experts": 1})
        yield small.times(EXPERT_SLOWDOWN * SMALL_EXPERT_ROWS / np.maximum(rows_each, SMALL_EXPERT_ROWS / 4))
        hidden = plans.expert_width * np.where(plans.gated, GATED_WIDTHS, 1.0)
        row_bytes = (PERMUTATION_BYTES * plans.d_model + SPLIT_BYTES[way] * hidden) * plans.element_bytes
        moved = plans.routed_share * self.expert_rows * row_bytes / BASE_ELEMENT_BYTES
        yield self._moving("expert_routing", moved, {"permutation": 1, **self.by_balance})

    def _casts(self, way: int) -> Operation:
        """Narrowing each GEMM's input, and backward its output's gradient."""
        plans = self.plans

        def elements(matrix: Matrix) -> Floats:
            return np.asarray(
                matrix.share * (matrix.outputs * matrix.inputs > 0) * (matrix.outputs if way else matrix.inputs)
            )

        count = sum(rows * elements(matrix) for group, rows in self.matrices for matrix in group)
        apart = (plans.fp8 | plans.fp4) & (self.costs.narrow_share is None)  # a share of the 16-bit time holds them
        size = apart * self.fused * CAST_BYTES * np.where(plans.block_scaled, BLOCK_SCALING, 1.0) * count
        return self._moving("casts", size, {"casts": 1, "block_scaling": plans.block_scaled})

    def _attention(self) -> tuple[Cost, Cost]:
        plans, costs = self.plans, self.costs
        heads, length, size = plans.n_heads / plans.tp, plans.seq_len, plans.head_dim
        shape = {"heads": heads, "kv_heads": plans.rank_kv_heads, "seq_q": length, "seq_kv": length, "head_dim": size}
        windowed = (plans.window < length) * plans.n_window_layers / plans.all_layers

        def fused(op: str) -> Cost:
            batch = plans.micro_batch * ~plans.unfused
            near = costs.attention(op, batch=batch * (windowed > 0), window=plans.window, **shape)
            return windowed * near + (1 - windowed) * costs.attention(op, batch=batch, **shape)

        forward = fused("attention")
        measured = costs.is_calibrated("attention_backward")
        backward = fused("attention_backward") if measured else ATTENTION_BACKWARD_FLOPS * forward
        batch = plans.micro_batch * heads * plans.unfused
        products = costs.gemm(m=length, n=_stack([length, size]), k=_stack([size, length]), batch=batch).sum(axis=1)
        score_count = batch * length**2 * plans.element_bytes / BASE_ELEMENT_BYTES
        scores = [costs.moving("softmax", each * score_count) for each in SCORE_BYTES]
        return (forward + products + scores[0]) / plans.cp, (backward + 2 * products + scores[1]) / plans.cp

    def _layer_bytes(self, way: int) -> Floats:
        plans = self.plans
        residual = plans.d_model / np.where(plans.sequence_parallel, plans.tp, 1.0)
        split = (plans.mlp_width * np.where(plans.gated, GATED_WIDTHS, 1.0) + 2 * plans.attention_width) / plans.tp
        per_token = RESIDUAL_BYTES[way] * residual + SPLIT_BYTES[way] * split
        return np.asarray(plans.tokens * per_token * plans.element_bytes / BASE_ELEMENT_BYTES)

    def _context_exchange(self) -> Transfer:
        """Either all keys and values go round, or queries, keys, values and output change hands."""
        plans, by_heads = self.plans, self.plans.cp_all_to_all
        head_bytes = plans.element_bytes * plans.tokens * (plans.qk_head_dim + plans.v_head_dim)
        keys = ~by_heads * head_bytes * plans.rank_kv_heads * plans.cp
        ring = self.fabric.ring("all_gather", keys, plans.cp, plans.tp, one_port=plans.cp_ring)
        everything = by_heads * head_bytes * (plans.rank_kv_heads + plans.n_heads / plans.tp)
        return ring + self.fabric.all_to_all(everything, plans.cp, plans.tp)

    def _token_exchange(self) -> Transfer:
        """One dispatch or combine. Each token goes to its experts, and maybe only once to each domain of them."""
        plans, domains = self.plans, self.fabric.domains(self.plans.ep, 1.0)
        size = self.fullest * plans.routed_tokens * plans.d_model * plans.element_bytes
        copies = np.where(plans.gathers_tokens, plans.ep, plans.experts_per_token)
        visited = (domains - 1) * (1 - (1 - 1 / domains) ** copies)
        remote = np.where(plans.sends_once_a_domain, visited, copies * (1 - 1 / domains))
        return self.fabric.all_to_all(size * copies, plans.ep, 1.0, size * remote) * plans.routed_share

    def host(self, seconds: Floats | float, name: str, overlap: Beside | None = None) -> Operation:
        launched = np.full_like(self.plans.pp, not self.costs.host_timed)  # a CPU's times hold this already
        return Operation("host", uncalibrated(seconds * launched), "host", {"host": 1}, overlap, name)

    def launches(self, seconds: Floats | float) -> list[Operation]:
        layer = self.host(seconds, "launch", Beside())
        return [layer, replace(layer, scaled_by={"expert_host": 1}).times(EXPERT_LAUNCHES * self.plans.routed_share)]

    def head(self, layer_s: Floats) -> list[Operation]:
        """The head and the loss, and the head's backward pass. Each MTP layer goes through them again."""
        plans, passes = self.plans, 1 + self.plans.n_mtp_layers
        m, n, k = plans.tokens, plans.rank_vocabulary, plans.d_model
        times = passes * self.costs.gemm(m=_stack([m, m, n]), n=_stack([n, k, k]), k=_stack([k, n, m]))
        loss = self.costs.moving("softmax", passes * self.fused * LOGIT_BYTES * m * n)
        forward = Operation("head", times[:, 0], scaled_by={"head": 1})
        backward = replace(forward, cost=times[:, 1] + times[:, 2])
        head = [forward, Operation("head", loss, scaled_by={"memory_bound": 1}, name="loss"), backward]
        # With uneven stages the last has a layer fewer, and the head fills its gap to the mean stage.
        gap = plans.stage_layers % 1
        room = gap * layer_s / _compute_s(head)
        return [
            replace(each, overlap=Behind(room * each.uncorrected[0], gap > 0, TRAFFIC_EXPOSED, "head_exposed"))
            for each in head
        ]

    def _weights(self) -> list[tuple[Floats, Floats, Floats]]:
        """A layer's own weights and its experts': a rank's parameters, its shards, and the stride of their ranks."""
        plans = self.plans
        own = plans.layer_params, plans.shard_ranks, plans.tp
        return [own, (plans.expert_params, plans.expert_shard_ranks, plans.expert_split)]

    def _fsdp(self, op: str, params: Floats, ranks: Floats, stride: Floats) -> Operation:
        size = self.plans.fsdp * self.plans.element_bytes * params
        return Operation("fsdp", self.fabric.ring(op, size, ranks, stride), "data parallel")

    def sharded(self, op: str) -> list[Operation]:
        return [self._fsdp(op, *weights) for weights in self._weights()]

    def embedding_gather(self) -> Operation:
        return self._fsdp("all_gather", self.plans.embedding_params, self.plans.shard_ranks, self.plans.tp)

    def accumulation(self) -> Operation:
        held = sum(params / np.where(self.plans.fsdp, shards, 1.0) for params, shards, _ in self._weights())
        return self._moving("memory_bound", ACCUMULATION_BYTES * np.asarray(held))

    def pipeline_send(self, layer_s: Floats) -> Operation:
        """An interleaved schedule can send during the next chunk's pass."""
        plans = self.plans
        chunk_s = plans.stage_layers * layer_s / (2 * plans.pp_interleave)
        behind = Behind(chunk_s, plans.dp_overlap & (plans.pp_interleave > 1), TRAFFIC_EXPOSED, "send_exposed")
        return Operation("pipeline_send", self.fabric.send(self.activation_bytes, plans.tp), "pipeline", overlap=behind)

    def embedding_send(self) -> Operation:
        size = self.plans.tied_embeddings * self.plans.element_bytes * self.plans.embedding_params
        return Operation("pipeline_send", self.fabric.send(size, 1.0), "pipeline", name="tied embedding")

    def update(self, micro_batch_s: Floats) -> list[Operation]:
        """The gradients' all-reduce, among the replicas that FSDP doesn't shard over, and the optimizer."""
        plans, operations, optimized = self.plans, [], np.zeros_like(self.plans.pp)
        for (layer, shards, stride), has_embedding in zip(self._weights(), (True, False), strict=True):
            params = plans.stage_layers * layer + has_embedding * plans.embedding_params
            scattered = np.where(plans.fsdp, shards, 1.0)
            replicas = np.ceil(plans.n_gpus / plans.pp / stride / scattered)
            ring = self.fabric.ring(
                "all_reduce", plans.element_bytes * params / scattered, replicas, stride * scattered
            )
            behind = Behind(micro_batch_s, plans.dp_overlap, DP_EXPOSED, "dp_exposed")
            operations.append(Operation("gradient_all_reduce", ring, "data parallel", overlap=behind))
            optimized += params / np.where(plans.shards_optimizer, shards, 1.0)
        return [*operations, Operation("optimizer", self.costs.moving("optimizer", OPTIMIZER_BYTES * optimized))]


def _hidden(work_s: Floats, enabled: Flags) -> Behind:
    return Behind(work_s, enabled, TRAFFIC_EXPOSED, "traffic_exposed")
