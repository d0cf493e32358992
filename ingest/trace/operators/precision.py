"""What the rest of a trace adds to the dtype that an operator recorded."""

import re

import polars as pl

from calib.ingest.trace.operators.inputs import UNKNOWN_DTYPE, UNKNOWN_ELEMENT_BYTES, Inputs
from calib.ingest.trace.timeline import Timeline
from calib.warehouse.columns import TEXT, WHOLE
from calib.warehouse.dtypes import DTYPES
from calib.warehouse.operations import FAMILIES

# `float` doesn't tell fp32 from tf32. CUTLASS's s1688 instructions on floats are tf32, and so is AMD's xf32.
TF32_KERNEL = r"(?i)tf32|xf32|tensorop_s168[48](?:gemm|fprop|dgrad|wgrad)|_S_MX_"
MULTIPLYING = [op for op, family in FAMILIES.items() if family in ("gemm", "attention", "convolution")]

_DTYPE_WORDS = {
    "BFloat16": "bf16", "Half": "fp16", "hgemm": "fp16", "float": "fp32", "sgemm": "fp32", "scudnn": "fp32",
    "double": "fp64", "dgemm": "fp64",
}  # fmt: skip
_ELEMENT_BYTES = {name: int(DTYPES[name].element_bytes) for name in _DTYPE_WORDS.values()}
_WIDTH = r"OpaqueType<([0-9]{1,2})"  # a copy is compiled once for all types of a width

# cuBLAS's nvjet kernels spell their two inputs first: h is fp16, t bf16, q and r fp8, and o fp4. The first match wins,
# since an fp4 kernel also names the fp8 type of its scales.
_GEMM_DTYPES = {
    "fp4": r"nvjet_(?:sm\d+_)?oo|(?i:e2m1|[x_]f4(?![0-9]))",
    "fp8": r"nvjet_(?:sm\d+_)?[qr]{2}|(?i:e4m3|e5m2)|^Cijk_\w{4}_\w{4}_[FB]8",
    "bf16": r"nvjet_(?:sm\d+_)?t|bf16|^Cijk_\w{4}_\w{4}_B",
    "fp16": r"nvjet_(?:sm\d+_)?h|_fp?16|^Cijk_\w{4}_\w{4}_H",
}


def gemm_dtype(kernel: str) -> str | None:
    """The type that a GEMM kernel multiplies, if its name tells. A layer may cast what it was given."""
    return next((dtype for dtype, pattern in _GEMM_DTYPES.items() if re.search(pattern, kernel)), None)


def refine_dtypes(calls: pl.DataFrame, timeline: Timeline) -> pl.DataFrame:
    """Tell tf32 from fp32, and type the tensors of lists and of early traces."""
    dtype = pl.col("dtype")
    if (calls["dtype"] == UNKNOWN_DTYPE).any():
        calls = _type_the_unknown(calls, timeline)
    is_tf32 = (dtype == "fp32") & pl.col("tf32") & pl.col("op").is_in(MULTIPLYING)
    return calls.with_columns(dtype=pl.when(is_tf32).then(pl.lit("tf32")).otherwise(dtype))


def _type_the_unknown(calls: pl.DataFrame, timeline: Timeline) -> pl.DataFrame:
    names = timeline.labels["name"]
    # A collective's kernel is named after the bytes that it moves, whatever they hold.
    unknown = (pl.col("dtype") == UNKNOWN_DTYPE) & ~pl.col("collective")
    kernel = pl.when(unknown).then("kernel_label")
    found = pl.coalesce(
        pl.lit(names.str.extract(f"({'|'.join(_DTYPE_WORDS)})").replace(_DTYPE_WORDS)).gather(kernel),
        pl.when(unknown, pl.col("op") == "optimizer").then(pl.lit(_parameter_dtype(timeline), TEXT)),
    )
    width = pl.coalesce(
        pl.lit(names.str.extract(_WIDTH).cast(WHOLE)).gather(kernel),
        found.replace_strict(_ELEMENT_BYTES, default=None, return_dtype=WHOLE),
    )
    return calls.with_columns(
        dtype=pl.coalesce(found, "dtype"),
        bytes=pl.coalesce(pl.col("bytes") // UNKNOWN_ELEMENT_BYTES * width, "bytes"),
    )


def _parameter_dtype(timeline: Timeline) -> str | None:
    """The dtype of the model's gradients, if they all have the same."""
    gradients = timeline.distinct_operators.filter(timeline.named("^torch::autograd::AccumulateGrad$"))
    signatures = gradients["signature"].unique()
    dtypes = {tensor.dtype for signature in signatures for tensor in Inputs(timeline.args(signature)).tensors}
    return dtypes.pop() if len(dtypes) == 1 else None
