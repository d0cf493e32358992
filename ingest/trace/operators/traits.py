"""The traits of a call, from its operator's name and inputs: layout, alignment and the length of its rows."""

import re
from collections.abc import Mapping
from itertools import pairwise, zip_longest
from math import gcd, prod
from typing import Any, NamedTuple

from calib.ingest.trace.kineto.schema import loaded
from calib.ingest.trace.operators.inputs import Call, Inputs, size_in_bytes
from calib.warehouse.traits import VARIANT_WORDS, WIDEST_LOAD_BYTES

FEW_CHANNELS = 8  # fewer don't fill a tensor core's vector
MAX_COUNT = 2**50

_FILLS = re.compile(r"aten::(?:fill|zero|arange|linspace)_?")
_ADDS_BIAS = re.compile(r"aten::_?b?add")
# The slot that names the axes along which an operator works. The first pattern that is found wins.
_AXES_SLOTS = (
    (re.compile(r"softmax_backward|linalg_vector_norm|::norm$|::topk"), 2),
    (re.compile(r"^aten::"), 1),
)


class Traits(NamedTuple):
    """The trait columns of one call. None is a trait that it lacks, or that its trace doesn't record."""

    variant: str | None = None
    elements: int | None = None
    row_length: int | None = None
    tensors: int | None = None
    alignment_bytes: int | None = None
    broadcast_bytes: int | None = None


class _Operand(NamedTuple):
    """A tensor of at least one axis. Traces record strides from PyTorch 2.4."""

    slot: int
    dims: list[int]
    dtype: str
    strides: list[int] | None
    elements: int
    steps: list[tuple[int, int, int]]

    @property
    def is_dense(self) -> bool:
        """Whether its elements fill one block of memory, in any order of the axes."""
        steps = self.steps
        return all(stride == prod(step[1] for step in steps[:at]) for at, (stride, _, _) in enumerate(steps))

    @property
    def innermost_axis(self) -> int | None:
        return next((axis for stride, _, axis in self.steps if stride), None)

    @property
    def broadcast_bytes(self) -> int:
        stored = prod(size for stride, size, _ in self.steps if stride)
        return size_in_bytes(max(self.elements - stored, 0), self.dtype)


def _steps(dims: list[int], strides: list[int] | None = None) -> list[tuple[int, int, int]]:
    """The stride, size and place from the end of each axis that is longer than 1, the innermost first."""
    strides = strides or [prod(dims[axis + 1 :]) for axis in range(len(dims))]
    return sorted([axis for axis in zip(strides, dims, range(-len(dims), 0), strict=True) if axis[1] > 1])


def traits_of(name: str, call: Call, inputs: Inputs, strides_json: Any) -> Traits:
    """The traits of a described call, given its event's `Input Strides`. It has none if its arguments are odd."""
    if call.excluded or call.op.startswith("attention") or not (operands := _operands(inputs, loaded(strides_json))):
        return Traits()
    try:
        if call.op == "gemm":
            return _of_gemm(name, call, operands)
        traits = (_of_convolution if call.op.startswith("convolution") else _of_memory_op)(name, call, operands, inputs)
    except (IndexError, ValueError, ZeroDivisionError):
        return Traits()
    return traits if all(count is None or count < MAX_COUNT for count in traits[1:]) else Traits()


def _operands(inputs: Inputs, recorded: Any) -> list[_Operand]:
    operands = []
    by_slot = recorded if isinstance(recorded, list) else []
    for slot, (tensors, its) in enumerate(zip_longest(inputs.slots, by_slot[: len(inputs.slots)])):
        listed = its if isinstance(its, list) and its and isinstance(its[0], list) else [its]
        for tensor, strides in zip_longest(tensors, listed[: len(tensors)]):
            fits = isinstance(strides, list) and len(strides) == len(tensor.dims)
            sound = fits and all(type(stride) is int and stride >= 0 for stride in strides)
            if dims := tensor.dims:
                known = strides if sound else None
                operands.append(_Operand(slot, dims, tensor.dtype, known, tensor.elements, _steps(dims, known)))
    return operands


def _variant(words: Mapping[str, object]) -> str | None:
    return " ".join(word for word in VARIANT_WORDS if words.get(word)) or None


def _of_gemm(name: str, call: Call, operands: list[_Operand]) -> Traits:
    bias = bool(_ADDS_BIAS.match(name))
    for left, right in pairwise(operand for operand in operands if operand.slot >= bias):
        if (
            left.strides
            and right.strides
            and len(left.dims) > 1
            and [left.dims[-1]] == right.dims[-2:-1] == [call.shape["k"]]
        ):
            matrices = [(left.strides[-2:], left.dtype), (right.strides[-2:], right.dtype)]
            layout = "".join("n" if strides[1] == 1 else "t" for strides, _ in matrices)
            leading_bytes = [size_in_bytes(max(strides), dtype) for strides, dtype in matrices]
            alignment = gcd(WIDEST_LOAD_BYTES, *leading_bytes)
            return Traits(_variant({layout: True, "bias": bias}), alignment_bytes=alignment)
    return Traits(_variant({"bias": bias}))


def _of_convolution(name: str, call: Call, operands: list[_Operand], inputs: Inputs) -> Traits:
    backward = call.op.endswith("backward")
    source, weight = operands[name == "aten::convolution_backward"], operands[2 if backward else 1]
    (images, channels, *extent), (_, group_channels, *window) = source.dims, weight.dims
    words = {
        "bias": not backward and len(operands) > 2,
        "1x1": prod(window) == 1,
        "3x3": window == [3, 3],
        "downsampling": 2 * (call.shape["m"] or 0) <= images * prod(extent),
        "few_channels": group_channels < FEW_CHANNELS,
        "channels_last": source.strides and channels > 1 and source.strides[1] == 1 and prod(extent) > 1,
        "two_gradients": backward and (call.shape["batch"] or 0) > channels // group_channels,
    }
    return Traits(_variant(words))


def _of_memory_op(name: str, call: Call, operands: list[_Operand], inputs: Inputs) -> Traits:
    largest = max(operands, key=lambda operand: operand.elements)
    words: dict[str, object] = {}
    elements, row_length = largest.elements, None
    if call.op == "elementwise" or name == "aten::copy_":
        sizes = zip_longest(*(reversed(operand.dims) for operand in operands), fillvalue=1)
        elements, words = prod(map(max, sizes)), _elementwise_words(name, operands)
    elif call.op in ("copy", "optimizer") or "_foreach_" in name:
        elements = sum(operand.elements for operand in operands if operand.slot == operands[0].slot)
        words = {"strided": any(_is_not_contiguous(operand) for operand in operands)}
    elif call.op in ("reduction", "softmax", "norm") and (axes := _row_axes(name, call.op, largest, inputs)):
        row_length = prod(largest.dims[axis] for axis in axes)
        words = {"outer": largest.innermost_axis is not None and largest.innermost_axis not in axes}
    broadcast_bytes = sum(operand.broadcast_bytes for operand in operands)
    return Traits(_variant(words), elements or None, row_length or None, len(operands), None, broadcast_bytes or None)


def _is_not_contiguous(operand: _Operand) -> bool:
    return operand.steps != _steps(operand.dims)


def _elementwise_words(name: str, operands: list[_Operand]) -> dict[str, object]:
    """PyTorch vectorises a kernel only if all its operands have one dtype and one dense layout."""
    if _FILLS.fullmatch(name):
        return {"fill": True}
    first, copies = operands[0], name == "aten::copy_"
    # A mask has a type of its own, which needs no cast.
    casts = len({operand.dtype for operand in operands if copies or operand.dtype != "bool"}) > 1
    alike = first.is_dense and all(operand.steps == first.steps for operand in operands)
    # A plain copy is a memcpy, so one that ran a kernel was strided, even if its trace has no strides.
    plain = alike and not (copies and first.strides is None)
    most = max(operand.elements for operand in operands)
    full = [operand for operand in operands if operand.elements == most]
    return {
        "cast" if casts else "plain" if plain else "strided": True,
        "permuted": len({operand.innermost_axis for operand in full} - {None}) > 1,
        "narrowing": copies and size_in_bytes(8, first.dtype) < size_in_bytes(8, operands[-1].dtype),
    }


def _row_axes(name: str, op: str, operand: _Operand, inputs: Inputs) -> list[int]:
    """The axes that make up one row, counted from the end; none if the trace doesn't say."""
    rank = len(operand.dims)
    if op == "norm":
        if "batch_norm" in name:
            return [axis - rank for axis in range(rank) if axis != 1]
        return list(range(2 - rank, 0)) if re.search("group|instance", name) else [-1]
    slot = next((slot for pattern, slot in _AXES_SLOTS if pattern.search(name)), None)
    named = inputs.value(slot)
    axes = [axis % rank - rank for axis in (named if isinstance(named, list) else [named]) if type(axis) is int]
    if axes or op == "softmax":
        return sorted(set(axes)) or [-1]
    # With no axis named, everything is reduced. A slot that holds no recorded value could have named any.
    return list(range(-rank, 0)) if named == [] or len(inputs.slots) <= 2 else []
