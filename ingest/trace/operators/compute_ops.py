"""The shapes of operators that multiply: GEMMs, attention and convolutions.

Each function raises IndexError or ValueError if the recorded arguments don't fit the operator's schema.
"""

from math import prod
from typing import Any, NamedTuple

from calib.ingest.trace.operators.inputs import Call, Inputs, size_in_bytes

# The slot of the left matrix. The right one follows it.
GEMMS = {
    **dict.fromkeys(("aten::mm", "aten::bmm", "aten::mv", "aten::_scaled_mm", "aten::_scaled_mm_v2"), 0),
    **dict.fromkeys(("aten::_int_mm", "aten::_grouped_mm", "aten::_scaled_grouped_mm"), 0),
    **dict.fromkeys(("aten::addmm", "aten::addmm_", "aten::_addmm_activation", "aten::baddbmm", "aten::baddbmm_"), 1),
    **dict.fromkeys(("aten::addbmm", "aten::addmv", "aten::addmv_", "_C::cutlass_scaled_mm"), 1),
}


class AttentionSlots(NamedTuple):
    """Where an attention operator keeps its arguments. Keys follow the queries."""

    query: int
    causal: int
    heads_first: bool  # [batch, heads, seq, dim], or else [batch, seq, heads, dim]
    window: int | None = None


ATTENTION = {
    "aten::_scaled_dot_product_flash_attention": AttentionSlots(0, 4, True),
    "aten::_scaled_dot_product_flash_attention_backward": AttentionSlots(1, 11, True),
    "aten::_scaled_dot_product_flash_attention_for_cpu": AttentionSlots(0, 4, True),
    "aten::_scaled_dot_product_flash_attention_for_cpu_backward": AttentionSlots(1, 7, True),
    "aten::_scaled_dot_product_efficient_attention": AttentionSlots(0, 6, True),
    "aten::_scaled_dot_product_efficient_attention_backward": AttentionSlots(1, 11, True),
    "aten::_scaled_dot_product_cudnn_attention": AttentionSlots(0, 6, True),
    "aten::_scaled_dot_product_cudnn_attention_backward": AttentionSlots(1, 14, True),
    "aten::_scaled_dot_product_fused_attention_overrideable": AttentionSlots(0, 5, True),
    "aten::_scaled_dot_product_fused_attention_overrideable_backward": AttentionSlots(1, 13, True),
    "aten::_flash_attention_forward": AttentionSlots(0, 8, False, window=11),
    "aten::_flash_attention_backward": AttentionSlots(1, 11, False, window=15),
    "aten::_efficient_attention_forward": AttentionSlots(0, 9, False),
    "aten::_efficient_attention_backward": AttentionSlots(1, 14, False),
    "flash_attn::_flash_attn_forward": AttentionSlots(0, 5, False, window=6),
    "flash_attn::_flash_attn_backward": AttentionSlots(1, 11, False, window=12),
}


class ConvolutionSlots(NamedTuple):
    """Where a convolution keeps its arguments. A backward one has the output's gradient in place of the geometry."""

    input: int
    weight: int
    groups: int
    stride: int | None = None
    padding: int | None = None
    dilation: int | None = None
    transposed: int | None = None
    gradient: int | None = None
    wanted: int | None = None  # which of the input's, the weight's and the bias's gradients are computed


_GENERAL = ConvolutionSlots(0, 1, groups=8, stride=3, padding=4, dilation=5, transposed=6)
_WITH_BIAS = ConvolutionSlots(0, 1, groups=6, padding=3, stride=4, dilation=5)
_OLD_BACKWARD = ConvolutionSlots(0, 2, groups=6, gradient=1)
CONVOLUTIONS = {
    **dict.fromkeys(("aten::convolution", "aten::_convolution"), _GENERAL),
    **dict.fromkeys(("aten::miopen_convolution", "aten::miopen_depthwise_convolution"), _WITH_BIAS),
    "aten::mkldnn_convolution": _WITH_BIAS,
    "aten::cudnn_convolution": ConvolutionSlots(0, 1, groups=5, padding=2, stride=3, dilation=4),
    "aten::convolution_backward": ConvolutionSlots(1, 2, groups=9, transposed=7, gradient=0, wanted=10),
    **dict.fromkeys(("aten::cudnn_convolution_backward", "aten::miopen_convolution_backward"), _OLD_BACKWARD),
}


def describe_gemm(name: str, inputs: Inputs) -> Call:
    """A product of [batch, m, k] and [batch, k, n]."""
    left, right = inputs.tensor(GEMMS[name]), inputs.tensor(GEMMS[name] + 1)
    *left_batch, m, k = left.dims
    *right_batch, inner, n = right.dims if len(right.dims) > 1 else (*right.dims, 1)
    if inner != k:
        raise ValueError("the matrices don't fit")
    batch = prod(left_batch or right_batch)
    # A grouped GEMM splits a plain matrix among the groups of a batched one; take the groups as equal.
    if batch and not left_batch:
        m = -(-m // batch)
    elif batch and not right_batch:
        n = -(-n // batch)
    return Call("gemm", left.dtype, {"m": m, "n": n, "k": k, "batch": batch})


def describe_attention(name: str, inputs: Inputs) -> Call:
    """Attention over sequences of one length."""
    slots = ATTENTION[name]
    query, key = inputs.tensor(slots.query), inputs.tensor(slots.query + 1)
    (batch, seq_q, heads, head_dim), (_, seq_kv, kv_heads, _) = query.dims, key.dims
    if slots.heads_first:
        seq_q, heads, seq_kv, kv_heads = heads, seq_q, kv_heads, seq_kv
    causal, reach = inputs.value(slots.causal), inputs.value(slots.window)
    window = reach + 1 if type(reach) is int and 0 <= reach < seq_kv - 1 else None
    return Call(
        "attention_backward" if name.endswith("backward") else "attention",
        query.dtype,
        {"batch": batch, "heads": heads, "kv_heads": kv_heads, "seq_q": seq_q, "seq_kv": seq_kv}
        | {"head_dim": head_dim, "causal": bool(causal), "window": window},
        excluded="the trace doesn't record whether attention is causal" if causal is None else None,
    )


def describe_convolution(name: str, inputs: Inputs) -> Call:
    """A convolution as its implicit GEMM."""
    slots = CONVOLUTIONS[name]
    source, weight = inputs.tensor(slots.input), inputs.tensor(slots.weight)
    (images, channels, *extent), (filters, group_channels, *window) = source.dims, weight.dims
    transposed = inputs.value(slots.transposed) is True
    groups = inputs.value(slots.groups)
    if type(groups) is not int or groups < 1:
        groups = max(channels // max(group_channels, 1), 1)
    n, k, moved = filters // groups, group_channels * prod(window), source.bytes + weight.bytes
    if slots.gradient is not None:
        output, wanted = inputs.tensor(slots.gradient), inputs.value(slots.wanted)
        mask = [flag is True for flag in wanted] if isinstance(wanted, list) else [True, True]
        m = images * prod(extent if transposed else output.dims[2:])
        moved += output.bytes + mask[0] * source.bytes + mask[1] * weight.bytes
        shape = {"m": m, "n": n, "k": k, "batch": groups * sum(mask[:2]), "bytes": moved}
        return Call("convolution_backward", source.dtype, shape)
    geometry = [_per_axis(inputs.value(slot), len(window)) for slot in (slots.stride, slots.padding, slots.dilation)]
    if not all(geometry) or min(geometry[0]) < 1:
        return Call("convolution", source.dtype, {"bytes": moved}, excluded="the trace doesn't record the stride")
    axes = list(zip(extent, window, *geometry, strict=True))
    if transposed:  # the same products as the convolution that maps its output to its input
        positions = prod(extent)
        written = groups * group_channels * prod((x - 1) * s - 2 * p + d * (w - 1) + 1 for x, w, s, p, d in axes)
    else:
        positions = prod((x + 2 * p - d * (w - 1) - 1) // s + 1 for x, w, s, p, d in axes)
        written = filters * positions
    moved += size_in_bytes(images * written, source.dtype)
    return Call("convolution", source.dtype, {"m": images * positions, "n": n, "k": k, "batch": groups, "bytes": moved})


def _per_axis(value: Any, axes: int) -> list[int]:
    if not isinstance(value, list) or not all(type(entry) is int for entry in value):
        return []
    return value * axes if len(value) == 1 else value
