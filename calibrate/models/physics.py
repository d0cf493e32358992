"""The form of a physical model: which amounts of work a shape holds, and which rate each one runs at."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Indices = NDArray[np.intp]
Flags = NDArray[np.bool_]
Columns = Mapping[str, NDArray[Any]]

Part = Literal["overhead", "compute", "memory"]
PARTS: tuple[Part, ...] = ("overhead", "compute", "memory")
Rate = Literal["tflops", "memory_gb_per_s", "link_gb_per_s"]

# Work is counted in these units, so that work over its rate is in microseconds.
FLOPS_PER_US_PER_TFLOPS = 1e6
BYTES_PER_US_PER_GB_PER_S = 1e3


@dataclass(frozen=True, slots=True)
class Term:
    """One cause of time: coefficient × amount / rate^power, in microseconds."""

    part: Part
    start: float  # the coefficient before any measurement
    rate: Rate | None = None
    power: float = 1.0
    prior_weight: float = 1.0  # how firmly the coefficient is held at its start


@dataclass(frozen=True, slots=True)
class Physics:
    """A family's base, overhead + (compute^p + memory^p)^(1/p), and the features that its correction may use."""

    terms: Mapping[str, Term]
    amounts: Callable[[Columns, int], Mapping[str, Array]]  # of the shapes and the device's SMs, by term
    features: Callable[[Columns, int], Mapping[str, Array]]
    start_sharpness: float  # p
    category: str | None = None  # a column of names that the correction tells apart


def rounded_up(values: Array, multiple: float) -> Array:
    """The next multiples."""
    return np.ceil(values / multiple) * multiple


def padding_octaves(values: Array, multiple: float) -> Array:
    """The log2 of the work that is paid for over the work that is asked for, when it comes in whole multiples."""
    return np.log2(rounded_up(values, multiple) / values)


def kilobytes(size_bytes: Array) -> Array:
    """Bytes in the unit that a rate in GB/s turns into microseconds."""
    return size_bytes / BYTES_PER_US_PER_GB_PER_S


def megaflops(flops: Array) -> Array:
    """FLOPs in the unit that a rate in TFLOP/s turns into microseconds."""
    return flops / FLOPS_PER_US_PER_TFLOPS
