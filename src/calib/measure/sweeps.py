"""Single operations timed in a loop, which gives far more shapes a minute than whole transformers do."""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch.nn import functional

from calib.measure.catalogue import ALIGNMENT, HEAD_SIZES, QUERIES_PER_KV_HEAD, SEQUENCE_ALIGNMENT
from calib.measure.machine import TORCH_DTYPES, Machine
from calib.measure.spread import between, halton, pick, rounded
from calib.measure.tables import Row
from calib.measure.transformer import causal_attention

Call = Callable[[], object]

GEMM_ROWS, GEMM_SIDES = (16, 32_768), (256, 32_768)
EXPERT_ROWS, EXPERT_SIDES, EXPERTS = (16, 8192), (256, 8192), (2, 4, 8, 16, 32)
ROW_ALIGNMENT = 16  # which fp8 and grouped kernels demand
ATTENTION_LENGTHS, ATTENTION_HEADS, ATTENTION_BATCHES = (128, 32_768), (4, 128), (1, 16)
ROW_COUNTS, ROW_LENGTHS = (16, 65_536), (256, 16_384)
FLOPS_PER_ELEMENT = 500  # what a device multiplies while it moves one element; it only keeps the largest shapes out
BYTES_PER_ELEMENT = 16  # of a shape's tensors: generous, for their gradients and workspace
TIMED_LOOPS, LOOP_S, MOST_CALLS = 3, 0.005, 100


@dataclass(frozen=True, slots=True)
class Trial:
    """One shape: its cells in an operation table, its size, and how to set up the call."""

    cells: Row
    flops: float
    elements: float
    prepare: Callable[[], Call]


def _random(machine: Machine, *shape: int) -> torch.Tensor:
    """Zeros would draw less power, and so run faster than real data does."""
    return torch.randn(shape, device=machine.device, dtype=TORCH_DTYPES[machine.dtype])


def _product(operator: str, m: int, n: int, k: int, batch: int, prepare: Callable[[], Call], **cells: str) -> Trial:
    shape: Row = {"op": "gemm", "operator": operator, "m": m, "n": n, "k": k, "batch": batch, **cells}
    return Trial(shape, 2.0 * batch * m * n * k, batch * (m * k + n * k + m * n), prepare)


def _gemm(machine: Machine, point: list[float], *, fp8: bool = False) -> Trial:
    m = rounded(between(GEMM_ROWS, point[0]), ROW_ALIGNMENT)
    n, k = (rounded(between(GEMM_SIDES, share), ALIGNMENT) for share in point[1:3])

    def prepare() -> Call:
        inputs, weights = _random(machine, m, k), _random(machine, n, k)
        if not fp8:
            return partial(torch.mm, inputs, weights.T)
        narrow, one = machine.fp8_type, torch.ones((), device=machine.device)
        scales = {"scale_a": one, "scale_b": one}
        return partial(torch._scaled_mm, inputs.to(narrow), weights.to(narrow).T, **scales, out_dtype=torch.bfloat16)

    if fp8:
        return _product("aten::_scaled_mm", m, n, k, 1, prepare, dtype="fp8")
    return _product("aten::mm", m, n, k, 1, prepare)


def _grouped_gemm(machine: Machine, point: list[float]) -> Trial:
    """Experts with equal shares of the tokens."""
    m, experts = rounded(between(EXPERT_ROWS, point[0]), ROW_ALIGNMENT), pick(EXPERTS, point[3])
    n, k = (rounded(between(EXPERT_SIDES, share), ALIGNMENT) for share in point[1:3])

    def prepare() -> Call:
        ends = m * torch.arange(1, experts + 1, device=machine.device, dtype=torch.int32)
        inputs, weights = _random(machine, experts * m, k), _random(machine, experts, n, k)
        return partial(torch._grouped_mm, inputs, weights.transpose(1, 2), offs=ends)

    return _product("aten::_grouped_mm", m, n, k, experts, prepare)


def _attention(machine: Machine, point: list[float], *, backward: bool = False) -> Trial:
    length = rounded(between(ATTENTION_LENGTHS, point[0]), SEQUENCE_ALIGNMENT)
    heads, batch = rounded(between(ATTENTION_HEADS, point[1]), 2), round(between(ATTENTION_BATCHES, point[2]))
    size, kv_heads = pick(HEAD_SIZES, point[3]), heads // math.gcd(heads, pick(QUERIES_PER_KV_HEAD, point[4]))

    def prepare() -> Call:
        tensors = [_random(machine, batch, count, length, size) for count in (heads, kv_heads, kv_heads)]
        if not backward:
            return partial(causal_attention, *tensors)
        output = causal_attention(*(tensor.requires_grad_() for tensor in tensors))
        return partial(torch.autograd.grad, output, tensors, torch.randn_like(output), retain_graph=True)

    cells: Row = {"op": "attention_backward" if backward else "attention", "batch": batch, "heads": heads}
    cells |= {"kv_heads": kv_heads, "seq_q": length, "head_dim": size, "causal": "true"}
    vectors = batch * heads * length
    return Trial(cells, (5.0 if backward else 2.0) * vectors * length * size, 4 * vectors * size, prepare)


# By operator: its operation, the tensors that it reads and writes, and the call, given two inputs.
MEMORY_BOUND: dict[str, tuple[str, int, Callable[[torch.Tensor, torch.Tensor], object]]] = {
    "aten::add": ("elementwise", 3, torch.add),
    "aten::mul": ("elementwise", 3, torch.mul),
    "aten::gelu": ("elementwise", 2, lambda x, _: functional.gelu(x)),
    "aten::silu": ("elementwise", 2, lambda x, _: functional.silu(x)),
    "aten::layer_norm": ("norm", 2, lambda x, _: functional.layer_norm(x, x.shape[1:])),
    "aten::softmax": ("softmax", 2, lambda x, _: x.softmax(1)),
    "aten::sum": ("reduction", 1, lambda x, _: x.sum(1)),
    "aten::copy_": ("copy", 2, torch.Tensor.copy_),
}


def _memory_bound(machine: Machine, point: list[float]) -> Trial:
    operator = pick(list(MEMORY_BOUND), point[0])
    op, tensors, call = MEMORY_BOUND[operator]
    shape = round(between(ROW_COUNTS, point[1])), rounded(between(ROW_LENGTHS, point[2]), ALIGNMENT)
    elements = math.prod(shape)
    cells: Row = {"op": op, "operator": operator, "bytes": tensors * elements * TORCH_DTYPES[machine.dtype].itemsize}
    return Trial(
        cells,
        FLOPS_PER_ELEMENT * elements,
        3 * elements,
        lambda: partial(call, _random(machine, *shape), _random(machine, *shape)),
    )


SWEEPS: dict[str, Callable[[Machine, list[float]], Trial]] = {
    "gemm": _gemm,
    "gemm-fp8": partial(_gemm, fp8=True),
    "grouped-gemm": _grouped_gemm,
    "attention": _attention,
    "attention-backward": partial(_attention, backward=True),
    "memory-bound": _memory_bound,
}


def sweep_names(machine: Machine) -> list[str]:
    """The sweeps that this device and this PyTorch can run. A CPU only emulates fp8."""
    return [name for name in SWEEPS if (machine.on_gpu or name != "gemm-fp8") and _runs(name, machine)]


def _runs(name: str, machine: Machine) -> bool:
    try:
        SWEEPS[name](machine, next(halton(5))).prepare()()
    except (AttributeError, RuntimeError):
        return False
    return True


def trials(name: str, machine: Machine, *, memory_bytes: float, call_flops: float) -> Iterator[Trial]:
    """A sweep's shapes within two limits, always in the same order."""
    candidates = (SWEEPS[name](machine, point) for point in halton(5))
    return (
        trial
        for trial in candidates
        if trial.flops <= call_flops and BYTES_PER_ELEMENT * trial.elements <= memory_bytes
    )


def time_us(trial: Trial, machine: Machine) -> float:
    """The mean call of a loop, as the median of a few loops."""
    call = trial.prepare()

    def mean_s(calls: int) -> float:
        machine.synchronise()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        machine.synchronise()
        return (time.perf_counter() - start) / calls

    call()  # the first picks a kernel, and may compile it
    calls = min(math.ceil(LOOP_S / mean_s(1)), MOST_CALLS)
    return round(1e6 * statistics.median(mean_s(calls) for _ in range(TIMED_LOOPS)), 2)
