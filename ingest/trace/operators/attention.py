"""The shapes of fused attention."""

from math import ceil

from calib.ingest.operator_tables import AttentionRule
from calib.ingest.trace.operators.inputs import Call, Inputs, Tensor

# Packed sequences are taken at their mean length if the longest is within this factor of it, which bounds the error.
EVEN_PACKING = 1.05
BOTTOM_RIGHT = 2  # the memory-efficient back end's `custom_mask_type`; 0 is no mask, and 1 top left

UNKNOWN_MASK = "the trace doesn't record whether attention is causal"
UNKNOWN_LENGTHS = "packed sequences, whose lengths are data"
UNKNOWN_KEYS = "the keys that each query sees depend on data"


def describe_attention(rule: AttentionRule, inputs: Inputs) -> Call:
    """Raises IndexError or ValueError if the arguments don't fit the rule."""
    if rule.query is None:
        query, key, value = [tensor for tensor in inputs.tensors if len(tensor.dims) > 2][:3]
    else:
        query, key, value = (inputs.tensor(rule.query + offset) for offset in range(3))
    offsets = inputs.given(rule.offsets)
    sequences = offsets.elements - 1 if offsets and offsets.elements > 1 else None
    (batch, seq_q, heads), (key_batch, seq_kv, kv_heads) = _axes(query, rule.layout), _axes(key, rule.layout)
    if key.dims[-1] != query.dims[-1] or (batch > 1 and sequences not in (None, batch)):
        raise ValueError("the queries don't fit the keys or the offsets")
    packed = len(query.dims) == 3 or (batch == 1 and (sequences or 1) > 1)
    shape: dict[str, int | None] = {
        "batch": sequences if packed else batch,
        "heads": heads,
        "kv_heads": kv_heads,
        "head_dim": query.dims[-1],
        "value_dim": value.dims[-1] if value.dims[-1] != query.dims[-1] else None,
    }

    def unknown(cause: str) -> Call:
        return Call(rule.op, query.dtype, shape, excluded=cause, gap="unknown_work")

    # Keys of other axes than the queries' are the pages of a cache.
    if any(map(inputs.is_set, rule.unknown_if)) or key_batch not in (1, batch) or len(key.dims) != len(query.dims):
        return unknown(UNKNOWN_KEYS)
    if packed:
        if not sequences or not _evenly_packed(rule, inputs, sequences, (seq_q, seq_kv)):
            return unknown(UNKNOWN_LENGTHS)
        seq_q, seq_kv = round(seq_q / sequences), round(seq_kv / sequences)
    shape |= {"seq_q": seq_q, "seq_kv": seq_kv}
    mask = rule.causal if isinstance(rule.causal, bool) else inputs.value(rule.causal)
    if mask is None:  # an operator with no flag can be given one in calib.toml
        return unknown(UNKNOWN_MASK)._replace(gap="unknown_operator" if rule.causal is None else "unknown_work")
    if not isinstance(mask, int) or mask not in (False, True, BOTTOM_RIGHT):
        raise ValueError("the slot holds no flag")
    left, right = (_reach(inputs, rule.window, side) for side in (0, 1))
    top_left = rule.top_left and mask != BOTTOM_RIGHT
    return Call(rule.op, query.dtype, shape | _masked(seq_q, seq_kv, left, 0 if mask else right, top_left))


def _axes(tensor: Tensor, layout: str) -> tuple[int, int, int]:
    """Its batch, positions and heads. Packed sequences are [positions, heads, dim]."""
    sizes = dict(zip("shd" if len(tensor.dims) == 3 else layout, tensor.dims, strict=True))
    return sizes.get("b", 1), sizes["s"], sizes["h"]


def _evenly_packed(rule: AttentionRule, inputs: Inputs, sequences: int, totals: tuple[int, int]) -> bool:
    longest = [None if rule.longest is None else inputs.value(rule.longest + side) for side in (0, 1)]
    return sequences == 1 or all(
        type(most) is int and total <= most * sequences <= EVEN_PACKING * total
        for most, total in zip(longest, totals, strict=True)
    )


def _reach(inputs: Inputs, window: int | None, side: int) -> int | None:
    """The keys that a query sees on one side of its own; None for all."""
    keys = None if window is None else inputs.value(window + side)
    return keys if type(keys) is int and keys >= 0 else None


def _masked(queries: int, keys: int, left: int | None, right: int | None, top_left: bool) -> dict[str, int | None]:
    """The shape that scores the same pairs as a mask. The stored form of a causal mask ends at the last key."""
    if right == 0:
        # From the top left, no query sees the keys past the last query. From the bottom right, the first see none.
        queries, keys = (queries, min(queries, keys)) if top_left else (min(queries, keys), keys)
        window = left + 1 if left is not None and left + 1 < keys else None
    else:
        unseen = _corner(queries, keys, left) + _corner(keys, queries, right)
        window = ceil(keys - unseen / queries) if unseen else None
    return {"seq_q": queries, "seq_kv": keys, "causal": right == 0, "window": window if window != keys else None}


def _corner(rows: int, columns: int, reach: int | None) -> int:
    """The pairs that lie over `reach` to the left of the diagonal that ends at the bottom right."""
    if reach is None:
        return 0
    side = max(columns - reach - 1, 0)
    cut = max(side - rows, 0)
    return (side * (side + 1) - cut * (cut + 1)) // 2
