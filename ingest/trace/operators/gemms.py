"""The shapes of GEMMs. Each function raises IndexError or ValueError if the arguments don't fit the rule."""

from math import prod
from typing import NamedTuple

from calib.ingest.operator_tables import GemmRule, LinearRule
from calib.ingest.trace.operators.inputs import Call, Inputs, Tensor
from calib.warehouse.dtypes import canonical_dtype, describe_dtype

_RAW_BYTES = "uint8"


def gemm(dtype: str, m: int, n: int, k: int, batch: int = 1) -> Call:
    """A product of [batch, m, k] and [batch, k, n]."""
    return Call("gemm", dtype, {"m": m, "n": n, "k": k, "batch": batch})


def per_group(size: int, groups: int) -> int:
    """The groups' sizes are data, so they are taken as equal."""
    return -(-size // max(groups, 1))


def describe_gemm(rule: GemmRule, inputs: Inputs) -> Call:
    """A plain, batched or grouped GEMM."""
    left, right = inputs.tensor(rule.left), inputs.tensor(rule.left + 1 if rule.right is None else rule.right)
    dtype = canonical_dtype(rule.dtype) if rule.dtype and left.dtype == _RAW_BYTES else left.dtype
    packing = 2 if describe_dtype(dtype).element_bytes < 1 else 1  # two 4-bit values fill each element, along k
    if rule.output is not None:
        m, n = rows_and_columns(inputs.tensor(rule.output))
        k = left.elements // max(m, 1)
        if (m * k, n * k) != (left.elements, right.elements):
            raise ValueError("the matrices don't fit the output")
        return gemm(dtype, m, n, k * packing)

    *left_batch, m, k = left.dims
    *right_batch, inner, n = right.dims if len(right.dims) > 1 else (*right.dims, 1)
    m, k = (k, m) if rule.layout[0] == "t" else (m, k)
    inner, n = (n, inner) if rule.layout[1] == "t" else (inner, n)
    if inner != k:
        raise ValueError("the matrices don't fit")
    k *= packing
    if not rule.grouped and not right_batch:  # one weight for every row
        return gemm(dtype, prod(left_batch) * m, n, k)
    batch = prod(left_batch or right_batch)
    if not rule.grouped or (left_batch and right_batch):
        return gemm(dtype, m, n, k, batch)
    # A grouped GEMM splits each plain matrix among the groups: along k if both are plain, as for a weight's gradient.
    if right_batch:
        return gemm(dtype, per_group(m, batch), n, k, batch)
    if left_batch:
        return gemm(dtype, m, per_group(n, batch), k, batch)
    *_, offsets = (tensor for tensor in inputs.tensors if tensor.dtype.startswith("int") and len(tensor.dims) == 1)
    groups = offsets.elements
    return gemm(dtype, m, n, per_group(k, groups), groups)


def rows_and_columns(tensor: Tensor) -> tuple[int, int]:
    """A tensor as the matrix that a linear layer takes it for."""
    return prod(tensor.dims[:-1]), tensor.dims[-1]


class Layer(NamedTuple):
    """What the forward call of a linear layer was given."""

    dtype: str
    tokens: int
    weights: list[tuple[int, int]]  # outputs and inputs
    groups: int

    def forward(self) -> list[Call]:
        """Its GEMMs, in the order of their launches."""
        rows = per_group(self.tokens, self.groups)
        return [gemm(self.dtype, rows, outputs, inputs, self.groups) for outputs, inputs in self.weights]

    def backward(self) -> list[Call]:
        """From the last weight to the first: the gradient of its input, and then its own."""
        rows = per_group(self.tokens, self.groups)
        return [
            gemm(self.dtype, *shape, self.groups)
            for outputs, inputs in reversed(self.weights)
            for shape in ((rows, inputs, outputs), (outputs, inputs, rows))
        ]


def describe_layer(rule: LinearRule, inputs: Inputs) -> Layer:
    """An autograd function's slots move from version to version, so its matrices are found by their order."""
    first, *others = (tensor for tensor in inputs.tensors if len(tensor.dims) > 1)
    width = first.dims[-1]
    fitting = [tensor for tensor in others if tensor.dims[-1] == width]
    if rule.weight_first:  # a quantised copy of the weight may come before the input
        source, matrices = ([tensor for tensor in fitting if tensor.dims != first.dims] or fitting)[0], [first]
    else:
        source, matrices = first, [fitting[0], *others[others.index(fitting[0]) + 1 :]]
    groups = matrices.count(matrices[0]) if rule.grouped else 1
    if len(matrices) > rule.weights:  # leave out such copies; later weights lead back to the input's width
        matrices = [matrices[0], *(matrix for matrix in matrices[1:] if matrix.dims[0] == width)][: rule.weights]
    weights = [(outputs, features) for outputs, features in (matrix.dims for matrix in matrices)]
    if len(weights) < rule.weights:
        raise ValueError("too few weights")
    return Layer(source.dtype, rows_and_columns(source)[0], weights, groups)
