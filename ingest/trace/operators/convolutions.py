"""The shapes of convolutions."""

from math import prod
from typing import Any, NamedTuple

from calib.ingest.trace.operators.inputs import Call, Inputs, size_in_bytes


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


def describe_convolution(name: str, inputs: Inputs) -> Call:
    """A convolution as its implicit GEMM. Raises IndexError or ValueError if the arguments don't fit."""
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
