"""The traits of a traced call: what decides its kernel's path, though its shape doesn't show it.

They are no part of a shape's identity, and each may be empty, as they are in tables and in old warehouses.
"""

# `variant` is some of these words, in this order, with spaces between them.
VARIANT_WORDS = (
    *("plain", "strided", "cast", "fill"),  # an elementwise operator or a copy; `cat` may be strided too
    "permuted",  # its operands differ in their innermost axis
    "narrowing",  # a cast to a smaller type
    "outer",  # it reduces or normalises along an axis that isn't the innermost
    *("nn", "nt", "tn", "tt"),  # whether a GEMM's left and right matrices are row-major, or transposed
    "bias",
    *("1x1", "3x3", "downsampling", "few_channels", "channels_last", "two_gradients"),  # a convolution
)
TRAIT_COUNTS = (
    "elements",  # that the kernel steps through
    "row_length",  # the elements that are reduced or normalised together
    "tensors",
    "alignment_bytes",  # of a GEMM's leading dimensions, up to 16
    "broadcast_bytes",  # the part of `bytes` that axes of stride 0 only seem to hold
)
TRAITS = ("variant", *TRAIT_COUNTS)
WIDEST_LOAD_BYTES = 16
TRACED_TIMINGS = ("kernel", "host", "upper_bound")
KERNEL_TIMED_BENCHMARKS = ("vidur",)  # frameworks whose tables a profiler timed, though no job ran them

# The work of these is decided by their data or their code, so no shape or trait predicts a new call well.
OPAQUE_OPS = ("custom", "embedding", "indexing", "triton")
