"""Autograd functions that launch kernels themselves, as Transformer Engine's layers do.

One call of a linear layer holds several GEMMs, among norms and casts. Its backward pass records only the gradient, so
the shapes come from the forward call with the same sequence number.
"""

from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import polars as pl

from calib.ingest.operator_tables import AttentionRule, LinearRule, Rule
from calib.ingest.trace.nesting import enclosing
from calib.ingest.trace.operators.attention import describe_attention
from calib.ingest.trace.operators.calls import BACKWARD, Describer
from calib.ingest.trace.operators.gemms import Layer, describe_layer, rows_and_columns
from calib.ingest.trace.operators.inputs import Call, Inputs
from calib.ingest.trace.operators.precision import gemm_dtype
from calib.ingest.trace.timeline import Role
from calib.warehouse.columns import WHOLE

_SPLIT_K_SUM = "splitKreduce|PostGSU"  # finishes the GEMM before it
_WEIGHT_GRADIENT = "_NT[NT]$|_nt(?:_|$)|Ailk_Bjlk"  # in cuBLAS's and hipBLASLt's terms, only it is "NT"
_UNKNOWN_RANKS = 0

_BESIDE_GEMMS = Call("custom", excluded="the norms, casts and activations inside a layer, which have no recorded size")
_NO_FORWARD = Call("custom", excluded="a backward pass whose forward call the trace lacks", gap="unknown_work")
_UNMATCHED = Call("custom", excluded="its GEMM kernels don't match its weights one to one", gap="unknown_work")
_UNKNOWN_ROWS = Call("custom", excluded="it gathers its input from an unknown number of ranks", gap="unknown_work")


class _Kernel(NamedTuple):
    """What decides the description of one of a function's kernels."""

    label: int
    signature: int
    forward: int | None  # the signature of the forward call
    gemms: int  # the call's GEMM kernels
    place: int | None  # among those
    gemm_label: int | None
    weight_gradient: bool | None
    gathered: int | None  # the ranks of an all-gather inside the call


class Layers:
    """Describes the kernels that the tables' autograd functions launch in one trace."""

    def __init__(self, describer: Describer) -> None:
        self._describer = describer
        timeline = describer.timeline
        operators = (timeline.labels["role"] == Role.OPERATOR.value).arg_true()
        names = {label: describer.names[label] for label in operators if "::" not in describer.names[label]}
        self._labels = [label for label, name in names.items() if self._rules(name)] if timeline.has_shapes else []
        functions = {names[label].removesuffix(BACKWARD) for label in self._labels}
        self._forward_labels = [label for label, name in names.items() if name in functions]

    @cached_property
    def _forward_calls(self) -> pl.DataFrame:
        """Of the whole trace, since a backward pass may lie in another piece."""
        is_forward = pl.col("label").is_in(self._forward_labels)
        return self._describer.timeline.spans[Role.OPERATOR].collect(lambda spans: spans.filter(is_forward))

    def _is_layer(self) -> pl.Expr:
        return pl.col("label").is_in(self._labels)

    def _rules(self, name: str) -> list[Rule]:
        """A backward pass goes by the rules of its forward one, unless it has its own."""
        own = self._describer.rules(name)
        if own or not name.endswith(BACKWARD):
            return [rule for rule in own if isinstance(rule, LinearRule)]
        forward = self._describer.rules(name.removesuffix(BACKWARD))
        return [rule for rule in forward if isinstance(rule, LinearRule | AttentionRule)]

    def split(self, rows: pl.DataFrame, ranges: pl.DataFrame) -> pl.DataFrame:
        """Give each of a layer's kernels its `stated` description. `rows` still have their launches' times."""
        if not self._labels:
            return rows
        own = rows.filter(self._is_layer(), pl.col("call") >= 0, ~pl.col("collective"), ~pl.col("copy"))
        kernels = self._numbered(own).join(self._forwards(ranges), on="range", how="left")
        kernels = kernels.join(self._gathers(rows, ranges), on="range", how="left")
        distinct = kernels.select(_Kernel._fields).unique()
        stated = [self._describer.state(*self._describe(_Kernel(*kernel))) for kernel in distinct.iter_rows()]
        distinct = distinct.with_columns(stated=pl.Series(stated, dtype=pl.UInt32))
        found = kernels.drop("stated").join(distinct, on=_Kernel._fields, nulls_equal=True)
        return rows.with_columns(rows["stated"].clone().scatter(found["kernel"], found["stated"]))

    def _numbered(self, own: pl.DataFrame) -> pl.DataFrame:
        names = pl.lit(self._describer.timeline.labels["name"]).gather(pl.col("kernel_label"))
        finishes = names.str.contains(_SPLIT_K_SUM)
        own = own.sort("start", "event").with_columns(main=(pl.col("rule_op") == "gemm") & ~finishes, finishes=finishes)
        main, counted = pl.col("main"), pl.col("main") | pl.col("finishes")
        own = own.with_columns(gemms=main.sum().over("range"), place=main.cast(WHOLE).cum_sum().over("range") - 1)
        return own.with_columns(
            place=pl.when(counted, pl.col("place") >= 0).then("place"),
            gemm_label=pl.when(counted).then(pl.when(main).then("kernel_label").forward_fill().over("range")),
            weight_gradient=pl.when(main).then(names.str.contains(_WEIGHT_GRADIENT)).forward_fill().over("range"),
        )

    def _forwards(self, ranges: pl.DataFrame) -> pl.DataFrame:
        """Each range's `forward`. Threads number their calls apart, so the latest with the number is the one."""
        name = self._describer.timeline.label("name")
        function = name.str.strip_suffix(BACKWARD).alias("function")
        forwards = self._forward_calls.filter(pl.col("node") >= 0)
        forwards = forwards.select("start", "node", function, forward="signature").sort("start")
        calls = ranges.with_row_index("range").filter(self._is_layer()).select("range", "start", "node", function)
        linked = calls.sort("start").join_asof(forwards, on="start", by=("function", "node"), check_sortedness=False)
        return linked.select("range", "forward")

    def _gathers(self, rows: pl.DataFrame, ranges: pl.DataFrame) -> pl.DataFrame:
        """With sequence parallelism a layer is given its rank's share of the tokens, and gathers the rest itself."""
        layers, sends = ranges.with_row_index("layer").filter(self._is_layer()), rows.filter("collective")
        pairs = enclosing(layers.select("layer", "thread", "start", "end"), sends)
        events = sends.select("label", "signature")[pairs["point"]].rows()
        ranks = {event: self._gathering_ranks(self._describer.collective(*event)) for event in set(events)}
        gathers = pairs.select(range="layer", gathered=pl.Series([ranks[event] for event in events], dtype=WHOLE))
        return gathers.group_by("range").agg(pl.min("gathered"))

    @staticmethod
    def _gathering_ranks(call: Call | None) -> int | None:
        if call is None:
            return _UNKNOWN_RANKS
        return (call.shape.get("ranks") or _UNKNOWN_RANKS) if call.op == "all_gather" else None

    def _describe(self, kernel: _Kernel) -> tuple[Call, int]:
        """A kernel's description, and the part of the call that it belongs to."""
        name = self._describer.names[kernel.label]
        rules, backward = self._rules(name), name.endswith(BACKWARD)
        if isinstance(rules[0], AttentionRule):
            return self._attention_backward(rules, kernel.forward), 0
        if kernel.place is None or kernel.gemm_label is None:
            return _BESIDE_GEMMS, 0
        gradient = self._gradient(kernel.signature) if backward else None
        layer = self._forward_of(name, kernel.forward, gradient) if backward else self._layer(name, kernel.signature)
        if layer is None:
            return _NO_FORWARD if backward else _UNMATCHED, 0
        if gradient and gradient[0] != layer.tokens:  # one side was gathered, and the other shows it
            layer = layer._replace(tokens=max(gradient[0], layer.tokens))
        elif kernel.gathered == _UNKNOWN_RANKS:
            return _UNKNOWN_ROWS, 0
        elif kernel.gathered:
            layer = layer._replace(tokens=layer.tokens * kernel.gathered)
        layer = layer._replace(dtype=gemm_dtype(self._describer.names[kernel.gemm_label]) or layer.dtype)
        part = _part(kernel, kernel.place, layer, backward)
        return (_UNMATCHED, 0) if part is None else ((layer.backward() if backward else layer.forward())[part], part)

    def _inputs(self, signature: int) -> Inputs:
        return Inputs(self._describer.timeline.args(signature))

    def _gradient(self, signature: int) -> tuple[int, int] | None:
        return next((rows_and_columns(tensor) for tensor in self._inputs(signature).tensors if tensor.dims), None)

    def _layer(self, name: str, signature: int) -> Layer | None:
        for rule in self._rules(name):
            with suppress(IndexError, ValueError):
                if isinstance(rule, LinearRule):
                    return describe_layer(rule, self._inputs(signature))
        return None

    def _forward_of(self, name: str, forward: int | None, gradient: tuple[int, int] | None) -> Layer | None:
        """The linked forward call. Failing that, the only layer of the trace that the gradient fits."""
        is_forward = self._describer.timeline.label("name") == name.removesuffix(BACKWARD)
        signatures = [forward] if forward else self._forward_calls.filter(is_forward)["signature"].unique().to_list()
        layers = [layer for signature in signatures if (layer := self._layer(name, signature))]
        fitting = [layer for layer in layers if gradient is None or layer.weights[-1][0] == gradient[1]]
        return fitting[0] if fitting and fitting.count(fitting[0]) == len(fitting) else None

    def _attention_backward(self, rules: list[Rule], forward: int | None) -> Call:
        for rule in rules:
            with suppress(IndexError, ValueError):
                if forward and isinstance(rule, AttentionRule):
                    return describe_attention(rule, self._inputs(forward))._replace(op="attention_backward")
        return _NO_FORWARD


def _part(kernel: _Kernel, place: int, layer: Layer, backward: bool) -> int | None:
    """Which of a pass's GEMMs a kernel does; None if that can't be told."""
    weights = len(layer.weights)
    if layer.groups > 1:  # one kernel for all experts, or one for each that has tokens
        if not backward:
            return 0 if kernel.gemms <= layer.groups else None
        if kernel.gemms > layer.groups or kernel.gemms == 2 < layer.groups:
            return 2 * place // kernel.gemms if kernel.gemms % 2 == 0 and kernel.gemms <= 2 * layer.groups else None
        return int(bool(kernel.weight_gradient))
    if kernel.gemms == weights * (1 + backward):
        return place
    # A frozen weight has no gradient, and nor has the first layer's input.
    return 2 * place + bool(kernel.weight_gradient) if backward and kernel.gemms == weights else None
