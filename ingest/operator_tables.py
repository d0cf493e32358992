"""What each traced operator and kernel is: the tables of `operators.toml`, and the user's in `calib.toml`."""

import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from calib.warehouse.dtypes import DTYPES, canonical_dtype
from calib.warehouse.errors import InputError
from calib.warehouse.operations import COLLECTIVES, MEMORY_BOUND

Slot = Annotated[int, msgspec.Meta(ge=0)]  # an argument's place in the operator's schema

_compiled = cache(re.compile)  # several times quicker to look up than `re`'s own cache


class Rule(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Operators that do one `op`, and are sized by all their tensors. The whole name must match."""

    name: str  # a regular expression
    op: str

    def __post_init__(self) -> None:
        try:
            _compiled(self.name)
        except re.error as error:
            raise ValueError(f"`name` is not a regular expression ({error})") from None


class GemmRule(Rule, frozen=True, kw_only=True):
    """An operator that multiplies two of its arguments."""

    left: Slot = 0
    right: Slot | None = None  # else the slot after `left`
    layout: Literal["nn", "nt", "tn", "tt"] = "nn"  # whether each matrix is given transposed
    output: Slot | None = None  # if it is an argument, it settles the layout
    grouped: bool = False  # a list of offsets splits the matrices among experts
    dtype: str | None = None  # of matrices that are passed as plain bytes

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dtype is not None and canonical_dtype(self.dtype) not in DTYPES:
            raise ValueError(f"`dtype` must be one of {', '.join(DTYPES)}")


class LinearRule(Rule, frozen=True, kw_only=True):
    """An autograd function that launches a layer's GEMMs itself. Its weights are [outputs, inputs]."""

    weight_first: bool = False  # or else the input
    weights: Annotated[int, msgspec.Meta(ge=1)] = 1  # applied one after another
    grouped: bool = False  # a weight for each expert


class AttentionRule(Rule, frozen=True, kw_only=True):
    """Fused attention. Keys and values follow the queries."""

    query: Slot | None = None  # else the first tensor of three or more axes
    layout: Literal["bshd", "bhsd", "sbhd"] = "bshd"
    causal: bool | Slot | None = None  # the answer, or the flag's slot
    top_left: bool = False  # a causal mask starts at the first key, rather than ending at the last
    window: Slot | None = None  # the keys seen to the left; those to the right follow
    offsets: Slot | None = None  # where packed queries start
    longest: Slot | None = None  # the most queries of a packed sequence; the most keys follow
    unknown_if: tuple[Slot, ...] = ()  # arguments that, if given, make the work depend on data


class KernelRule(Rule, frozen=True, kw_only=True):
    """Kernels that do one `op`. Any part of the name may match."""

    library: bool = False  # a general library of collectives, whose times are fitted


COMMUNICATION = ("communication", *COLLECTIVES)
_OPERATOR_RULES: dict[str, type[Rule]] = {
    "gemm": GemmRule,
    "linear": LinearRule,
    "attention": AttentionRule,
    "attention_backward": AttentionRule,
    **dict.fromkeys((*COMMUNICATION, *MEMORY_BOUND), Rule),
}
_KERNEL_RULES = dict.fromkeys(("gemm", "attention", *COMMUNICATION, "other"), KernelRule)

AnyRule = TypeVar("AnyRule", bound=Rule)


@dataclass(frozen=True, slots=True)
class OperatorTables:
    """Rules, of which the first that fits wins."""

    operators: tuple[Rule, ...] = ()
    kernels: tuple[KernelRule, ...] = ()

    def before(self, others: "OperatorTables") -> "OperatorTables":
        """Both tables, with these rules first."""
        return OperatorTables(self.operators + others.operators, self.kernels + others.kernels)

    def for_operator(self, name: str) -> list[Rule]:
        """An operator's rules: one for each version of its schema."""
        return [rule for rule in self.operators if _compiled(rule.name).fullmatch(name)]

    def for_kernel(self, name: str) -> KernelRule | None:
        """A kernel's rule, if it has one."""
        return next((rule for rule in self.kernels if _compiled(rule.name).search(name)), None)


def read_tables(operators: Sequence[Mapping[str, Any]], kernels: Sequence[Mapping[str, Any]]) -> OperatorTables:
    """Check the entries of a TOML file's `[[operators]]` and `[[kernels]]`."""
    return OperatorTables(_rules("operators", operators, _OPERATOR_RULES), _rules("kernels", kernels, _KERNEL_RULES))


def _rules(table: str, entries: Sequence[Mapping[str, Any]], kinds: Mapping[str, type[AnyRule]]) -> tuple[AnyRule, ...]:
    rules = []
    for number, entry in enumerate(entries, 1):
        where = f"[[{table}]] entry {number}" + (f" ({entry['name']})" if "name" in entry else "")
        if (kind := kinds.get(str(entry.get("op")))) is None:
            raise InputError(f"{where}: `op` must be one of {', '.join(kinds)}")
        try:
            rules.append(msgspec.convert(entry, kind))
        except msgspec.ValidationError as error:
            keys = ", ".join(kind.__struct_fields__)
            raise InputError(f"{where}: {error}. With op = {entry['op']!r}, the keys are {keys}") from None
    return tuple(rules)


@cache
def built_in_tables() -> OperatorTables:
    """The operators and kernels that calib ships with."""
    return read_tables(**tomllib.loads(files("calib.ingest").joinpath("operators.toml").read_text(encoding="utf-8")))
