"""Shapes as the arrays that a fit works on, and the rates of the device that they ran on."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import msgspec
import numpy as np
import polars as pl
from numpy.typing import NDArray

from calib.calibrate.models.attention import ATTENTION
from calib.calibrate.models.collectives import COLLECTIVE
from calib.calibrate.models.gemm import CONVOLUTION, GEMM
from calib.calibrate.models.memory import MEMORY
from calib.calibrate.models.physics import Array, Columns, Indices, Physics, Rate
from calib.calibrate.models.roofline import BaseValue, evaluate, part_membership
from calib.warehouse.devices import Count, Device, Positive
from calib.warehouse.operations import FAMILIES
from calib.warehouse.shapes import SHAPES, Family

PHYSICS: dict[Family, Physics] = {
    "gemm": GEMM,
    "attention": ATTENTION,
    "collective": COLLECTIVE,
    "convolution": CONVOLUTION,
    "memory": MEMORY,
}
SIZES: dict[Family, tuple[str, ...]] = {
    "gemm": ("flops", "memory_bytes"),
    "attention": ("flops", "memory_bytes"),
    "collective": ("link_bytes",),
    "convolution": ("flops",),
    "memory": (),
}
ASSUMED_SMS = 108  # it only shapes a feature, which the correction ignores if it explains nothing
RATE_QUANTILE = 0.9  # of the shapes' achieved rates: near the best, but not one mistimed call
# From a CPU's balance to a tensor core's. It bounds the rate that a series' shapes don't reveal.
TFLOPS_PER_GB_PER_S = (0.005, 0.3)
USUAL_RATES: dict[Rate, float] = {"tflops": 312, "memory_gb_per_s": 2039, "link_gb_per_s": 300}  # an A100's
TINY_CALL_KB = 256  # PCIe moves this much within one launch's time


class Rates(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a base divides work by: the datasheet's figures, or the best that was measured where it has none."""

    tflops: Positive | None = None
    memory_gb_per_s: Positive | None = None
    link_gb_per_s: Positive | None = None
    sms: Count = ASSUMED_SMS
    link: str | None = None
    l2_mib: Positive | None = None


def datasheet_rates(device: Device, dtype: str | None) -> Rates:
    """A device's figures for a dtype."""
    sms = device.sms or ASSUMED_SMS
    return Rates(device.peak(dtype), device.memory_gb_per_s, device.link_gb_per_s, sms, device.link, device.l2_mib)


def missing_rates(family: Family, rates: Rates) -> list[Rate]:
    """The rates that a family's base needs, and that aren't known."""
    needed = dict.fromkeys(term.rate for term in PHYSICS[family].terms.values() if term.rate)
    return [rate for rate in needed if getattr(rates, rate) is None]


def family_of(shapes: pl.DataFrame) -> Family:
    """The family of a frame's operations, which all share one."""
    return FAMILIES[shapes["op"][0]]


def numeric_columns(family: Family) -> list[str]:
    """A family's dimensions and sizes: the columns that have a measured range."""
    return [name for name in (*SHAPES[family], *SIZES[family]) if name != "operator"]


@dataclass(frozen=True, slots=True)
class Design:
    """One row per shape: its amount of each term, its features and its category."""

    family: Family
    amounts: Array
    features: Array
    categories: NDArray[Any]

    @property
    def physics(self) -> Physics:
        """The form of the family's model."""
        return PHYSICS[self.family]

    def __len__(self) -> int:
        return len(self.amounts)

    def take(self, rows: Indices | slice) -> "Design":
        """Some of the shapes."""
        return replace(self, amounts=self.amounts[rows], features=self.features[rows], categories=self.categories[rows])

    def terms_us(self, rates: Rates) -> Array:
        """Each term's time at a coefficient of 1."""
        divisors = [getattr(rates, term.rate) ** term.power if term.rate else 1 for term in self.physics.terms.values()]
        terms_us: Array = self.amounts / np.array(divisors, dtype=float)
        return terms_us

    def base(self, rates: Rates, parameters: Array) -> BaseValue:
        """The physical base at these shapes."""
        return evaluate(parameters, self.terms_us(rates), _membership(self.family))


@cache
def _membership(family: Family) -> Array:
    return part_membership(PHYSICS[family])


def design_of(columns: Columns, family: Family, sms: int) -> Design:
    """Apply a family's physics to shapes."""
    physics = PHYSICS[family]
    amounts, features = physics.amounts(columns, sms), physics.features(columns, sms)
    table = np.array([amounts[name] for name in physics.terms], dtype=float).T
    categories = columns[physics.category] if physics.category else np.full(len(table), "", dtype=object)
    return Design(family, table, np.array(list(features.values()), dtype=float).T, categories)


@cache
def feature_names(family: Family) -> tuple[str, ...]:
    """The columns of a design's features."""
    any_shape = {name: np.ones(1) for name in SHAPES[family]}
    return tuple(PHYSICS[family].features(any_shape, ASSUMED_SMS))


def usual_rates(rates: Rates, family: Family) -> Rates:
    """Stand in for each missing datasheet figure with an ordinary GPU's."""
    return msgspec.structs.replace(rates, **{rate: USUAL_RATES[rate] for rate in missing_rates(family, rates)})


def complete_rates(rates: Rates, design: Design, time_us: Array) -> Rates:
    """Stand in for each missing datasheet figure with about the best rate that the shapes achieved.

    Tiny calls take the same time at any rate, so if there are no others, the usual rates stand in.
    """
    moved_kb = design.amounts @ [term.part == "memory" for term in design.physics.terms.values()]
    if (moved_kb < TINY_CALL_KB).all():
        return usual_rates(rates, design.family)
    found: dict[str, float] = {}
    for rate in missing_rates(design.family, rates):
        weights = [term.start * (term.rate == rate and term.power == 1) for term in design.physics.terms.values()]
        found[rate] = float(np.quantile(design.amounts @ weights / time_us, RATE_QUANTILE)) or 1.0
    if {"tflops", "memory_gb_per_s"} <= found.keys():
        least, most = TFLOPS_PER_GB_PER_S
        found["tflops"] = max(found["tflops"], least * found["memory_gb_per_s"])
        found["memory_gb_per_s"] = max(found["memory_gb_per_s"], found["tflops"] / most)
    return msgspec.structs.replace(rates, **found)
