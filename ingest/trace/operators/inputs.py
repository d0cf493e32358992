"""An operator's recorded arguments, and the description of a call that is made from them."""

from collections.abc import Mapping
from functools import lru_cache
from math import prod
from typing import Any, Literal, NamedTuple

from calib.ingest.trace.kineto.schema import Args, loaded, whole_number
from calib.warehouse.dtypes import canonical_dtype, describe_dtype

UNKNOWN_DTYPE = "unknown"
UNKNOWN_ELEMENT_BYTES = 4
_NOT_TENSORS = frozenset(
    ("Scalar", "ScalarList", "GenericList", "Int", "Double", "Bool", "String", "Device", "None", "")
)
_INDEX_DTYPES = ("int", "uint", "bool")


class Call(NamedTuple):
    """What one call did, in the warehouse's terms."""

    op: str
    dtype: str = UNKNOWN_DTYPE
    shape: Mapping[str, int | None] = {}  # by the names of `DIMENSIONS`
    excluded: str | None = None
    operator: str | None = None  # if the event's own name says less
    group: str | None = None  # a mark of a collective's process group
    sequence: int | None = None  # a collective's number within its group
    per_rank: bool = False  # `bytes` is one rank's share of a collective
    gap: Literal["unknown_operator", "unknown_work"] | None = None  # why its work isn't known

    @property
    def sized(self) -> bool:
        """Whether the amount of work is known."""
        return not self.gap and any(self.shape.get(size) is not None for size in ("bytes", "m", "heads"))

    @property
    def coverage(self) -> str:
        """Its `reason` in the account of a trace's time."""
        return "measured" if self.sized else self.gap or "no_sizes"


class Tensor(NamedTuple):
    """One tensor argument."""

    dims: list[int]
    dtype: str

    @property
    def elements(self) -> int:
        """The product of its dimensions."""
        return prod(self.dims)

    @property
    def bytes(self) -> int:
        """Its size, if it is dense."""
        return size_in_bytes(self.elements, self.dtype)


def size_in_bytes(elements: int, dtype: str) -> int:
    """The size of a number of elements."""
    if dtype == UNKNOWN_DTYPE:
        return elements * UNKNOWN_ELEMENT_BYTES
    return elements * _element_bits(dtype) // 8


@lru_cache(maxsize=256)
def _element_bits(dtype: str) -> int:
    return round(describe_dtype(dtype).element_bytes * 8)


@lru_cache(maxsize=256)
def _element_type(spelling: str) -> str | None:
    """A slot's dtype; None if it holds no tensor."""
    if spelling in _NOT_TENSORS:
        return None
    if spelling == "TensorList":
        return UNKNOWN_DTYPE
    return canonical_dtype(spelling)


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _dims(value: Any) -> list[int] | None:
    if not isinstance(value, list):
        return None
    sizes = [size for size in map(whole_number, value) if size is not None]
    return sizes if len(sizes) == len(value) else None


class Inputs:
    """Arguments by their slot in the operator's schema. Tensors after the first `input_slots` are left out."""

    def __init__(self, args: Args, input_slots: int | None = None) -> None:
        self._values = args.values
        types = _list(loaded(args.types))
        self.slots: list[list[Tensor]] = []  # each has no tensor, one, or those of a list
        for slot, dims in enumerate(_list(loaded(args.dims or args.early_dims))):
            if slot < len(types):
                dtype = _element_type(types[slot]) if isinstance(types[slot], str) else None
            else:
                dtype = UNKNOWN_DTYPE
            self.slots.append(_tensors(dims, dtype) if dtype else [])
        if input_slots and any(self.slots[:input_slots]):  # else only the output shows the size of a long list
            self.slots[input_slots:] = [[] for _ in self.slots[input_slots:]]
        self.tensors = [tensor for slot in self.slots for tensor in slot]

    def tensor(self, slot: int) -> Tensor:
        """The tensor in a slot. Raises IndexError if there is none."""
        return self.slots[slot][0]

    def given(self, slot: int | None) -> Tensor | None:
        """The tensor in a slot, if there is one."""
        return self.slots[slot][0] if slot is not None and slot < len(self.slots) and self.slots[slot] else None

    def is_set(self, slot: int) -> bool:
        """Whether an optional argument holds a tensor or a positive number."""
        tensor, value = self.given(slot), self.value(slot)
        return bool(tensor and tensor.dims and tensor.elements) or (type(value) is int and value > 0)

    def value(self, slot: int | None) -> Any:
        """A flag, number or list of numbers; None if the trace doesn't record it."""
        values = _list(loaded(self._values))
        text = values[slot] if slot is not None and slot < len(values) else None
        return loaded(text.lower().encode()) if isinstance(text, str) else None

    def main_dtype(self) -> str:
        """The dtype of the largest tensor, passing over indices and masks if there are real numbers."""
        real = [tensor for tensor in self.tensors if tensor.dims and not tensor.dtype.startswith(_INDEX_DTYPES)]
        return max(real or self.tensors, key=lambda tensor: tensor.bytes).dtype


def _tensors(dims: Any, dtype: str) -> list[Tensor]:
    if not dims:  # a typed slot holds a 0-d tensor; any other, a scalar or a list too long to record
        return [] if dtype == UNKNOWN_DTYPE else [Tensor([], dtype)]
    if sizes := _dims(dims):
        return [Tensor(sizes, dtype)]
    return [Tensor(member, dtype) for member in map(_dims, _list(dims)) if member is not None]
