"""From an event's name and arguments to the description of its call."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import IntEnum
from functools import cached_property, lru_cache
from itertools import count

import polars as pl

from calib.ingest.operator_tables import (
    COMMUNICATION,
    AttentionRule,
    GemmRule,
    KernelRule,
    LinearRule,
    OperatorTables,
    Rule,
)
from calib.ingest.trace.kineto.envelope import Envelope
from calib.ingest.trace.kineto.schema import Args, decode_args
from calib.ingest.trace.operators.attention import describe_attention
from calib.ingest.trace.operators.collectives import describe_collective
from calib.ingest.trace.operators.convolutions import CONVOLUTIONS, describe_convolution
from calib.ingest.trace.operators.gemms import describe_gemm
from calib.ingest.trace.operators.inputs import Call, Inputs
from calib.ingest.trace.operators.memory_ops import describe_traffic, input_slots
from calib.ingest.trace.operators.traits import Traits, traits_of
from calib.ingest.trace.timeline import Role, Timeline
from calib.warehouse.columns import FLAG, SHAPE_COLUMNS, TEXT, TRAIT_COLUMNS, WHOLE
from calib.warehouse.operations import COLLECTIVES, MEMORY_BOUND

# Calls that agree in these have one description. See `WORK_COLUMNS`.
CALLEE = ("label", "signature", "collective", "multiplies", "stated")
MAX_SIZE = 2**50  # a petabyte; more is damage, and would overflow
BACKWARD = "Backward"  # ends the name of an autograd function's backward pass
REMEMBERED = 1 << 14  # names, and descriptions: the ranks of a job and the pieces of a long trace repeat them

UNKNOWN_OPERATOR = "it runs GEMM or attention kernels, and no entry of [[operators]] gives its shape"
_FIELDS = dict.fromkeys(("op", "dtype", "excluded", "operator", "group"), TEXT) | {"sequence": WHOLE, "per_rank": FLAG}


class Claim(IntEnum):
    """An operator's claim to the work of the operators inside it."""

    OWN_WORK = 1
    FUSED = 2  # attention or a convolution, with the copies that prepare it
    GEMM = 3


@lru_cache(maxsize=1)
def _lookups(tables: OperatorTables) -> tuple[Callable[[str], list[Rule]], Callable[[str], KernelRule | None]]:
    return lru_cache(REMEMBERED)(tables.for_operator), lru_cache(REMEMBERED)(tables.for_kernel)


class Describer:
    """Describes the calls of one trace."""

    def __init__(self, timeline: Timeline, envelope: Envelope, tables: OperatorTables) -> None:
        self.timeline, self.envelope = timeline, envelope
        self.names: list[str] = timeline.labels["name"].to_list()
        self.rules, self._kernel_rule = _lookups(tables)
        self._numbers: defaultdict[str, int] = defaultdict(count(1).__next__)
        self._stated: dict[int, Call] = {}

    @cached_property
    def _kinds(self) -> pl.DataFrame:
        roles = self.timeline.labels["role"].to_list()
        schema: dict[str, pl.DataType] = {"rule_op": TEXT, "claim": pl.Int8(), "library": FLAG}
        return pl.DataFrame(map(self._kind, self.names, roles), schema, orient="row")

    def _kind(self, name: str, role: int) -> tuple[str, int, bool]:
        if role == Role.KERNEL and (kernel := self._kernel_rule(name)):
            return kernel.op, 0, kernel.library
        if role not in (Role.OPERATOR, Role.ANNOTATION):
            return "", 0, False
        op = next((rule.op for rule in self.rules(name)), "")
        # An autograd function has no namespace. It may wrap an operator that knows more, so it claims nothing.
        fused = name in CONVOLUTIONS or (op.startswith("attention") and "::" in name)
        claim = Claim.FUSED if fused else Claim.GEMM if op == "gemm" and "::" in name else Claim.OWN_WORK
        return op, int(claim), False

    def kind(self, column: str) -> pl.Expr:
        """For each row's label: the `rule_op` of its rule, an operator's `claim`, or a kernel's `library`."""
        return pl.lit(self._kinds[column]).gather(pl.col("label")).alias(column)

    def communicates(self) -> pl.Expr:
        """Whether the tables call a row's label communication."""
        return pl.lit(self._kinds["rule_op"].is_in(COMMUNICATION)).gather(pl.col("label"))

    def state(self, call: Call, part: int = 0) -> int:
        """The `stated` number of a description that was worked out from several events.

        The parts of one operator get different numbers, even if they do the same work.
        """
        number = self._numbers[repr((call, part))]
        self._stated[number] = call
        return number

    def collective(self, label: int, signature: int) -> Call | None:
        """What one event says about the collective that it is part of."""
        name = self.names[label]
        op = next((rule.op for rule in self.rules(name) if rule.op in COLLECTIVES), None)
        return describe_collective(name, self.timeline.args(signature), self.envelope, op)

    def callees(self, rows: pl.DataFrame) -> pl.DataFrame:
        """The distinct `CALLEE`s among some rows, with their `Call`, traits and `coverage` reason.

        Those with no recorded arguments are left out.
        """
        schema = {column: rows.schema[column] for column in CALLEE} | {"coverage": TEXT}
        return pl.DataFrame(
            self._described(rows), {**schema, **_FIELDS, **SHAPE_COLUMNS, **TRAIT_COLUMNS}, orient="row"
        )

    def _described(self, rows: pl.DataFrame) -> Iterator[tuple[object, ...]]:
        for callee in rows.select(CALLEE).unique().iter_rows():
            label, signature, collective, multiplies, stated = callee
            name, fields = self.names[label], None
            if call := self._stated.get(stated):
                fields = _fields(name, call, Traits())
            elif not collective:
                fields = _compute_fields(name, self.timeline.signatures[signature], tuple(self.rules(name)), multiplies)
            elif call := self.collective(label, signature) or _unknown_collective(name, self.timeline.args(signature)):
                fields = _fields(name, call, Traits())
            if fields:
                yield (*callee, *fields)


def _fields(name: str, call: Call, traits: Traits) -> tuple[object, ...]:
    call = _in_range(call)
    call = call._replace(operator=call.operator or name)
    return call.coverage, *(getattr(call, field) for field in _FIELDS), *map(call.shape.get, SHAPE_COLUMNS), *traits


@lru_cache(REMEMBERED)
def _compute_fields(
    name: str, signature: bytes, rules: tuple[Rule, ...], multiplies: bool
) -> tuple[object, ...] | None:
    if not (args := decode_args(signature)).has_shapes:
        return None
    inputs = Inputs(args, input_slots(name))
    call = _in_range(_describe_compute(name, inputs, rules, multiplies))
    return _fields(name, call, traits_of(name, call, inputs, args.strides))


def _describe_compute(name: str, inputs: Inputs, rules: tuple[Rule, ...], multiplies: bool) -> Call:
    for rule in rules:
        if rule.op in MEMORY_BOUND:
            return describe_traffic(name, inputs)._replace(op=rule.op)
        with suppress(IndexError, ValueError):
            if isinstance(rule, GemmRule):
                return describe_gemm(rule, inputs)
            if isinstance(rule, AttentionRule):
                return describe_attention(rule, inputs)
    if name in CONVOLUTIONS:
        with suppress(IndexError, ValueError):
            return describe_convolution(name, inputs)
    traffic = describe_traffic(name, inputs)
    if name in CONVOLUTIONS or any(isinstance(rule, GemmRule | AttentionRule | LinearRule) for rule in rules):
        cause = "its arguments are not those of the schema that calib knows"
        return Call("custom", traffic.dtype, excluded=cause, gap="unknown_operator")
    return Call("custom", traffic.dtype, excluded=UNKNOWN_OPERATOR, gap="unknown_operator") if multiplies else traffic


def _unknown_collective(name: str, args: Args) -> Call | None:
    if (args.collective or name).endswith("barrier"):
        return Call("custom", shape={"bytes": 0}, excluded="a barrier moves no data")
    known = args.has_shapes or args.collective
    return Call("custom", excluded="a collective of no known kind", gap="unknown_work") if known else None


def _in_range(call: Call) -> Call:
    if any(value is not None and abs(value) > MAX_SIZE for value in (*call.shape.values(), call.sequence)):
        return Call(call.op, call.dtype, excluded="impossibly large tensors")
    return call
