"""A traced call as the pooled model sees it: four starting times, and the traits whose weights scale them.

The starting times and the choice of traits are from public traces of jobs on V100, A100, H100, B200 and MI300X.
Stored models refer to the traits by name. To change a time or a trait, add an upgrade in prediction/document.py.
"""

from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calib.calibrate.models.attention import ATTENTION, QUERY_TILE, USUAL_HEAD_DIM, mean_head_dim
from calib.calibrate.models.design import Rates
from calib.calibrate.models.gemm import SERIAL_DEPTH, SMALL_TILE, TILE
from calib.calibrate.models.physics import Array, Columns, Flags, kilobytes, megaflops, rounded_up
from calib.calibrate.models.shape_arrays import Shapes, sized_columns
from calib.warehouse.dtypes import describe_dtype
from calib.warehouse.operations import FAMILIES
from calib.warehouse.traits import OPAQUE_OPS, TRAIT_COUNTS, VARIANT_WORDS, WIDEST_LOAD_BYTES

PARTS = "FSCM"  # time = Floor + Serial + hypot(Compute, Memory)
CONSTANT, NAME = "constant", "operator="
BYTES_PER_MIB = 2**20
USUAL_ROW, LONGEST_SERIAL_ROW = 1024, 4096
LONGEST_CACHED_ROW = 1024  # PyTorch's softmax holds a row up to this long in registers, and reads a longer one again
KEY_TILE = 64
MISALIGNED_SLOWDOWN = 1.35  # an assumption: of a tensor-core kernel whose loads are a quarter of the widest
ELEMENT_US, VECTOR_ELEMENT_US = 0.15e-3, 0.05e-3  # of one SM


@dataclass(frozen=True, slots=True)
class AssumedDevice:
    """Where the fit starts for a figure that no datasheet gives."""

    tflops: dict[str, float]
    memory_gb_per_s: float
    l2_mib: float


ASSUMED = {
    # An A100, with the narrower types of later parts in proportion.
    "kernel": AssumedDevice(
        {"fp64": 19.5, "fp32": 19.5, "tf32": 156, "fp16": 312, "bf16": 312, "fp8": 624, "int8": 624, "fp4": 1248},
        2039,
        40,
    ),
    # A few cores of a server's CPU.
    "host": AssumedDevice({"fp64": 0.1, "fp32": 0.2, "tf32": 0.2, "fp16": 0.2, "bf16": 0.2}, 20, 32),
}


def group_of(op: str) -> str:
    """The operations that share a level in each job: a family, with opaque operators as one of their own."""
    return "opaque" if op in OPAQUE_OPS else FAMILIES[op]


@dataclass(slots=True)
class CallDesign:
    """Calls of one operation and dtype on one device."""

    columns: Columns
    start_us: Array = field(init=False)  # by call and part
    traits: dict[str, Array] = field(default_factory=dict)  # by part and name, as in `C gemm.bias`
    features: Array = field(init=False)  # in octaves: calls that lie close have much the same residual
    kinds: list[str] = field(init=False)  # calls of a kind run the same code

    def __len__(self) -> int:
        return len(self.start_us)

    def start(self, floor_us: float, serial_us: Array | float, compute_us: Array, memory_us: Array) -> None:
        """Set each part's time at weights of zero."""
        self.start_us = np.empty((len(memory_us), len(PARTS)))
        for part, time_us in enumerate((floor_us, serial_us, compute_us, memory_us)):
            self.start_us[:, part] = time_us

    def add(self, parts: str, name: str, values: NDArray[Any] | float = 1.0) -> None:
        """Let a trait scale some parts."""
        cells = np.zeros(len(self)) + values
        if np.count_nonzero(cells):
            for part in parts:
                self.traits[f"{part} {name}"] = cells

    def add_each(self, parts: str, name: str, labels: list[str], values: Array | float = 1.0) -> None:
        """Add a trait for each distinct label."""
        cells = np.array(labels)
        for label in dict.fromkeys(labels):
            self.add(parts, f"{name}{label}", (cells == label) * values)


def design_calls(shapes: Shapes, op: str, dtype: str | None, rates: Rates, timing: str) -> CallDesign:
    """Apply a family's physics to shapes. A trait that they lack takes its usual value."""
    family, assumed = FAMILIES[op], ASSUMED[timing]
    columns = {**sized_columns(shapes, family, dtype), **_trait_columns(shapes)}
    peak = describe_dtype(dtype).peak
    tflops = rates.tflops or assumed.tflops.get(peak, assumed.tflops["bf16"])
    moved = columns["bytes" if family == "memory" else "memory_bytes"]
    moved = np.fmax(moved - np.fmax(columns["broadcast_bytes"], 0), 1)
    design = CallDesign(columns)
    at_peak = _AtPeak(op, dtype or "", tflops, rates.memory_gb_per_s or assumed.memory_gb_per_s, rates.sms, moved)
    _FAMILIES[family](design, at_peak)
    design.add("FCM", CONSTANT)
    design.add(PARTS if family in ("gemm", "attention") else "FCM", group_of(op))
    design.add("M", "in_l2", 1 / (1 + (moved / BYTES_PER_MIB / (rates.l2_mib or assumed.l2_mib)) ** 2))
    return design


@cache
def _words(variant: str | None) -> Flags:
    return np.isin(VARIANT_WORDS, (variant or "").split())


def _trait_columns(shapes: Shapes) -> Columns:
    """Each count, NaN if it is absent, and a flag for each word of the variant."""
    words = np.array([_words(variant) for variant in shapes["variant"].tolist()]).T
    return {name: shapes[name] for name in TRAIT_COUNTS} | dict(zip(VARIANT_WORDS, words, strict=True))


@dataclass(frozen=True, slots=True)
class _AtPeak:
    """What some calls are, the bytes that they move, and their device's rates."""

    op: str
    dtype: str
    tflops: float
    gb_per_s: float
    sms: int
    moved_bytes: Array

    @property
    def memory_us(self) -> Array:
        return kilobytes(self.moved_bytes) / self.gb_per_s

    def compute_us(self, flops: Array) -> Array:
        return megaflops(flops) / self.tflops


def _misalignment(size_bytes: Array) -> Array:
    """0 for a whole number of the widest loads, and 1 for a quarter of that width."""
    width = np.gcd(np.ceil(size_bytes % WIDEST_LOAD_BYTES).astype(int), WIDEST_LOAD_BYTES)
    misalignment: Array = np.log2(WIDEST_LOAD_BYTES / width) / 2
    return misalignment


def _gemm(design: CallDesign, peak: _AtPeak) -> None:
    shape = design.columns
    m, n, k, batch, element_bytes = (shape[name] for name in ("m", "n", "k", "batch", "element_bytes"))
    vector = (m == 1) | (n == 1)
    outputs = np.where(vector, m * n, rounded_up(m, SMALL_TILE) * rounded_up(n, SMALL_TILE))
    serial_us = 1.5 * element_bytes * np.minimum(k, SERIAL_DEPTH) / SERIAL_DEPTH
    output_bytes = np.maximum(element_bytes, 2)
    inputs = _misalignment(np.where(np.isnan(shape["alignment_bytes"]), k * element_bytes, shape["alignment_bytes"]))
    output, left_transposed = _misalignment(n * output_bytes), shape["tn"] | shape["tt"]
    narrow_loads = MISALIGNED_SLOWDOWN ** (np.maximum(inputs, output) * (element_bytes <= 2) * ~vector)
    compute_us = 1.3 * narrow_loads * peak.compute_us(2 * batch * outputs * k)
    design.start(4, serial_us, compute_us, 1.2 * narrow_loads * peak.memory_us)

    tiles, sms = batch * np.ceil(m / TILE) * np.ceil(n / TILE), peak.sms
    design.add("C", f"gemm.dtype={peak.dtype}")
    design.add(PARTS, "gemm.misaligned_inputs", inputs)
    design.add(PARTS, "gemm.misaligned_output", output)
    design.add("FSM", "gemm.vector", vector)
    design.add("FCM", "gemm.batched", batch > 1)
    design.add("FM", "gemm.bias", shape["bias"])
    design.add("FC", "gemm.left_transposed", left_transposed)
    design.add("C", "gemm.shallow", 512 / (256 + k))
    design.add("M", "gemm.output_share", batch * output_bytes * m * n / shape["memory_bytes"])
    design.add("S", "gemm.depth", np.log(k / 1024) / 3)
    design.add("C", "gemm.wave_padding", (tiles > sms / 2) * np.log(rounded_up(tiles, sms) / tiles))
    design.add("C", "gemm.idle_sms", (np.log(sms / tiles) / 2).clip(0, 1.5))
    design.add("S", "gemm.split_k", np.log(np.minimum(tiles / sms, 1)) / 3)
    design.features = np.column_stack([*np.log2([m, n, k, batch]), 3 * inputs, 3 * output, 2 * left_transposed])
    design.kinds = [peak.dtype] * len(m)


def _convolution(design: CallDesign, peak: _AtPeak) -> None:
    shape = design.columns
    padded_flops = shape["flops"] * rounded_up(shape["n"], 32) / shape["n"]
    winograd = shape["3x3"] & ~shape["downsampling"] & (peak.dtype == "fp32")  # it needs about half the products
    design.start(10, 0, np.where(winograd, 1, 2) * peak.compute_us(padded_flops), 2 * peak.memory_us)
    geometry = [shape[word] for word in ("1x1", "downsampling", "few_channels")]
    design.add("FCM", f"convolution.op={peak.op}")
    for word in ("1x1", "downsampling", "few_channels"):
        design.add("FCM", f"convolution.{word}", shape[word])
    design.add("C", f"convolution.dtype={peak.dtype}")
    design.add("C", "convolution.winograd", winograd)
    design.add("FM", "convolution.bias", shape["bias"])
    design.add("FM", "convolution.channels_last", shape["channels_last"])
    design.add("F", "convolution.gradients", np.log(2) * shape["two_gradients"])
    sizes = np.log2([shape[name] for name in ("m", "n", "k", "batch")])
    design.features = np.column_stack([*sizes, *(2 * flag for flag in geometry)])
    design.kinds = [peak.dtype] * len(design)


def _attention(design: CallDesign, peak: _AtPeak) -> None:
    shape, amounts = design.columns, ATTENTION.amounts(design.columns, peak.sms)
    queries, keys, head_dim = shape["seq_q"], shape["seq_kv"], mean_head_dim(shape)
    packed = shape["heads"] / shape["kv_heads"]  # a decoding kernel puts a group's heads in one tile
    query_padding = np.where(queries == 1, rounded_up(packed, 16) / packed, rounded_up(queries, QUERY_TILE) / queries)
    # A causal mask leaves half of each tile on the diagonal unused.
    key_padding = rounded_up(keys, KEY_TILE) / keys * (1 + shape["causal"] * np.minimum(queries, QUERY_TILE) / keys)
    compute_us = 1.3 * (1 + 32 / head_dim) * peak.compute_us(shape["flops"] * query_padding * key_padding)
    design.start(6, 10 * amounts["key_loop"], compute_us, 1.2 * (amounts["queries"] + amounts["keys"]) / peak.gb_per_s)
    design.add(PARTS, f"attention.op={peak.op}")
    design.add("C", f"attention.dtype={peak.dtype}")
    design.add("FC", "attention.causal", shape["causal"])
    design.add("C", "attention.wide_heads", (np.log2(head_dim / USUAL_HEAD_DIM) / 2).clip(0))
    sizes = np.log2([shape["batch"] * shape["heads"], packed, queries, np.fmin(shape["window"], keys), head_dim**2])
    design.features = np.column_stack([*sizes, 2 * shape["causal"]])
    design.kinds = [peak.dtype] * len(design)


def _classes(shape: Columns, op: str) -> list[str]:
    """The op, but elementwise operators and copies go by their kernel's path, whatever they compute."""
    classes = np.full(len(shape["operator"]), "plain" if op == "elementwise" else op, dtype=object)
    classes[shape["operator"] == "aten::copy_"] = "strided"
    has_path = classes != op
    for path in ("plain", "fill", "cast", "strided"):
        classes[has_path & shape[path]] = path
    return list(classes)


def _memory_op(design: CallDesign, peak: _AtPeak) -> None:
    shape, op, moved = design.columns, peak.op, peak.moved_bytes
    classes, along_rows = _classes(shape, op), op in ("reduction", "softmax", "norm")
    tensors = 1 if op == "reduction" else 2
    usual_elements = shape["bytes"] / describe_dtype(peak.dtype).element_bytes / tensors
    elements = np.fmax(np.where(np.isnan(shape["elements"]), usual_elements, shape["elements"]), 1)
    row = np.where(np.isnan(shape["row_length"]), np.minimum(elements, USUAL_ROW), shape["row_length"])
    element_us = np.array([VECTOR_ELEMENT_US if name in ("plain", "fill") else ELEMENT_US for name in classes])
    reads = 1 + (op == "softmax") * (row > LONGEST_CACHED_ROW)
    serial_us = 0.05 * along_rows * np.sqrt(np.minimum(row, LONGEST_SERIAL_ROW))
    design.start(2.2, serial_us, element_us * elements / peak.sms, 1.2 * reads * peak.memory_us)

    size = (np.log2(kilobytes(moved)) / 10).clip(0, 1)
    design.add_each("FCM", "memory.class=", classes)
    design.add("CM", "memory.permuted", shape["permuted"] | (shape["strided"] & (np.array(classes) == op)))
    design.add("C", "memory.narrowing", shape["narrowing"])
    design.add("FCM", "memory.outer", shape["outer"])
    design.add("CM", "memory.few_rows", along_rows * (np.log(peak.sms * row / elements) / 3).clip(0, 1))
    design.add("S", f"memory.op={op}", along_rows)
    design.add("F", "memory.integer", peak.dtype.startswith(("int", "uint")))
    design.add("F", "memory.tensors", np.log(np.where(np.isnan(shape["tensors"]), tensors, shape["tensors"])) / 2)
    design.add("F", "memory.size", size)
    design.add_each("F", "memory.size_of=", classes, size)
    if op in OPAQUE_OPS:
        design.add_each("FCM", NAME, shape["operator"].tolist())
    octaves = np.log2([moved, np.sqrt(elements), np.sqrt(row) if along_rows else np.ones(len(row))])
    design.features = np.column_stack([*octaves, 2 * shape["permuted"], 2 * shape["outer"]])
    design.kinds = [f"{operator} {name}" for operator, name in zip(shape["operator"], classes, strict=True)]


_FAMILIES = {"gemm": _gemm, "convolution": _convolution, "attention": _attention, "memory": _memory_op}
