"""Memory-bound operators: which kind each is, and the bytes that it reads and writes.

Traces don't record outputs, so each kind has a rule for what it writes.
"""

import re
from collections.abc import Callable
from functools import lru_cache

from calib.ingest.trace.operators.inputs import Call, Inputs, Tensor, size_in_bytes

Rule = Callable[[Inputs], int]


def _touches_arguments(inputs: Inputs) -> int:
    return sum(tensor.bytes for tensor in inputs.tensors)


def _writes_largest(inputs: Inputs) -> int:
    sizes = [tensor.bytes for tensor in inputs.tensors]
    return sum(sizes) + max(sizes)


def _writes_as_much(inputs: Inputs) -> int:
    return 2 * _touches_arguments(inputs)


def _broadcast_elements(tensors: list[Tensor]) -> int:
    elements = 1
    for axis in range(1, max(len(tensor.dims) for tensor in tensors) + 1):
        sizes = [tensor.dims[-axis] for tensor in tensors if len(tensor.dims) >= axis]
        elements *= max(sizes) if all(sizes) else 0
    return elements


def _writes_broadcast(inputs: Inputs) -> int:
    return _touches_arguments(inputs) + size_in_bytes(_broadcast_elements(inputs.tensors), inputs.main_dtype())


def _writes_flags(inputs: Inputs) -> int:
    return _touches_arguments(inputs) + _broadcast_elements(inputs.tensors)


def _writes_first_list(inputs: Inputs) -> int:
    return _touches_arguments(inputs) + sum(tensor.bytes for tensor in inputs.slots[0])


def _updates_state(inputs: Inputs) -> int:
    """A fused optimizer reads everything, and writes back all but the gradients."""
    return 2 * _touches_arguments(inputs) - sum(tensor.bytes for tensor in inputs.slots[1])


def _looks_up_rows(inputs: Inputs) -> int:
    """Only the rows that are asked for are read, not the table."""
    table, indices = inputs.tensors[:2]
    axis = inputs.value(1)
    rows = table.dims[axis if type(axis) is int else 0]
    return indices.bytes + 2 * indices.elements * table.bytes // max(rows, 1)


def _moves_indexed(inputs: Inputs) -> int:
    """One element of the first tensor is read or written for each element of the largest other one."""
    table, *others = inputs.tensors
    return sum(other.bytes for other in others) + 2 * size_in_bytes(
        max(other.elements for other in others), table.dtype
    )


def _reads_indices(inputs: Inputs) -> int:
    """The rows' width is data, so only the indices can be counted. The work is in proportion to them."""
    return sum(tensor.bytes for tensor in inputs.tensors if tensor.dtype.startswith("int"))


def _reads_targets(inputs: Inputs) -> int:
    """Of each row of scores, only the target's is read."""
    scores, targets = inputs.tensors[:2]
    return targets.bytes + size_in_bytes(targets.elements, scores.dtype)


_UNARY = (
    "neg|abs|sgn|sign|sqrt|rsqrt|square|reciprocal|exp|exp2|expm1|log|log2|log10|log1p|logit|sin|cos|tan|tanh|atan|"
    "erf|erfinv|floor|ceil|round|trunc|frac|sigmoid|log_sigmoid|relu6?|gelu|silu|elu|selu|mish|glu|leaky_relu|"
    "softplus|hard[a-z]+|threshold|nan_to_num|triu|tril|bitwise_not|(?:native_|_fused_)?dropout"
)
_BINARY = (
    "add|sub|rsub|mul|div|true_divide|floor_divide|remainder|fmod|pow|atan2|prelu|clamp_min|clamp_max|minimum|maximum|"
    "bitwise_[a-z_]+|_*(?:and|or|xor)_*|_masked_scale|polar|complex"
)
_TERNARY = "clamp|clip|where|lerp|addcmul|addcdiv|masked_fill"
_COMPARISONS = "eq|ne|lt|le|gt|ge|isnan|isinf|isfinite|logical_[a-z]+"
# The slots that can hold inputs. A tensor in a later one is `out`, whose bytes the operator's rule counts already.
_INPUT_SLOTS = (
    (f"{_UNARY}|logical_not|_?cat|stack|cum[a-z]+|_(?:log_)?softmax", 1),
    (f"{_BINARY}|{_COMPARISONS}", 2),
    (_TERNARY, 3),
)
_REDUCTIONS = (
    "sum|nansum|mean|prod|min|max|amin|amax|aminmax|argmin|argmax|all|any|std|var|std_mean|var_mean|norm|"
    "linalg_vector_norm|logsumexp|count_nonzero|median|dot|_foreach_norm|topk"
)
# The first pattern that matches the whole name wins. ATen's names are matched without `aten::` and a final `_`.
_ATEN: tuple[tuple[str, str, Rule], ...] = (
    (f"(?:{_UNARY}|{_BINARY}|{_TERNARY})(?:_forward|_backward)?", "elementwise", _writes_broadcast),
    (_COMPARISONS, "elementwise", _writes_flags),
    ("fill|zero|arange|linspace|normal|uniform|random|bernoulli|exponential", "elementwise", _touches_arguments),
    (_REDUCTIONS, "reduction", _touches_arguments),
    ("cum[a-z]+|sort", "reduction", _writes_largest),
    ("copy|_foreach_copy|_foreach_zero", "copy", _touches_arguments),
    (
        "_?cat|stack|clone|_to_copy|repeat|flip|roll|.*pad(?:_nd|[123]d).*|(?:slice|select)_backward",
        "copy",
        _writes_as_much,
    ),
    (".*softmax.*", "softmax", _writes_largest),
    (".*(?:layer|batch|group|instance|rms)_norm.*", "norm", _writes_largest),
    ("embedding|_?embedding_bag(?:_forward_only)?|index_select", "embedding", _looks_up_rows),
    ("_?embedding.*backward", "embedding", _writes_largest),
    ("gather|scatter.*|_?index_(?:put|add|copy|fill).*|take|put", "indexing", _moves_indexed),
    (
        ".*index.*|nonzero|masked_s.*|bucketize|searchsorted|repeat_interleave|_?unique.*",
        "indexing",
        _touches_arguments,
    ),
    ("_fused_(?:adam|adamw|sgd|adagrad)", "optimizer", _updates_state),
    ("_(?:amp_)?foreach_.*", "optimizer", _writes_first_list),
    (".*(?:pool|upsample).*", "pooling", _touches_arguments),
    ("nll_loss(?:2d)?_forward", "loss", _reads_targets),
    (".*(?:loss|cross_entropy).*", "loss", _touches_arguments),
)
_OTHERS: tuple[tuple[str, str, Rule], ...] = (
    ("triton_.*", "triton", _touches_arguments),  # its outputs are among its arguments
    (".*embedding_codegen_lookup.*", "embedding", _reads_indices),
    (".*(?:rms|layer|group)_?norm.*", "norm", _writes_largest),
)


@lru_cache(maxsize=4096)
def _classify(name: str) -> tuple[str, Rule]:
    bare = name.removeprefix("aten::").removesuffix("_")
    for pattern, op, rule in _ATEN if name.startswith("aten::") else _OTHERS:
        if re.fullmatch(pattern, bare):
            return op, rule
    return "custom", _touches_arguments


@lru_cache(maxsize=4096)
def input_slots(name: str) -> int | None:
    """How many of an operator's slots come before its `out` argument; None if that isn't known."""
    return next((slots for pattern, slots in _INPUT_SLOTS if re.fullmatch(f"aten::(?:{pattern})", name)), None)


def describe_traffic(name: str, inputs: Inputs) -> Call:
    """Any operator, as the bytes that it moves."""
    op, rule = _classify(name)
    if not inputs.tensors:
        return Call(op, excluded="the trace doesn't record the sizes of its tensors")
    try:
        moved = rule(inputs)
    except (IndexError, ValueError):
        moved = _touches_arguments(inputs)
    return Call(op, inputs.main_dtype(), {"bytes": moved})
