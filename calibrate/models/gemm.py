"""Matrix products, and convolutions as the matrix products that they are computed as."""

import numpy as np

from calib.calibrate.models.physics import (
    Array,
    Columns,
    Physics,
    Term,
    kilobytes,
    megaflops,
    padding_octaves,
    rounded_up,
)

# These are floats, which NumPy applies to a short array sooner than it does whole numbers.
SMALL_TILE = 64.0  # the least that a tensor-core kernel computes of m and n
TILE = 128.0
ALIGNMENT = 8.0  # elements in one vector load
SERIAL_DEPTH = 4096.0  # a deeper product is split along k, so one tile's loop stops growing
PADDING_WEIGHT = 4.0  # padding is a fraction of an octave; this puts it on the scale of the other features


def _padded_megaflops(shape: Columns) -> Array:
    padded_outputs = rounded_up(shape["m"], SMALL_TILE) * rounded_up(shape["n"], SMALL_TILE)
    return megaflops(2 * shape["batch"] * padded_outputs * shape["k"])


def _gemm_amounts(shape: Columns, sms: int) -> dict[str, Array]:
    input_bytes = shape["batch"] * shape["element_bytes"] * (shape["m"] + shape["n"]) * shape["k"]
    return {
        "launch": np.ones(len(input_bytes)),
        "tile_loop": np.minimum(shape["k"], SERIAL_DEPTH) / SERIAL_DEPTH,
        "multiply": _padded_megaflops(shape),
        "read": kilobytes(input_bytes),
        "write": kilobytes(shape["memory_bytes"] - input_bytes),
    }


def _features(shape: Columns, sms: int) -> dict[str, Array]:
    m, n, k = shape["m"], shape["n"], shape["k"]
    tiles = shape["batch"] * np.ceil(m / TILE) * np.ceil(n / TILE)
    return {
        **{name: np.log2(shape[name]) for name in ("m", "n", "k", "batch")},
        "one_row": m == 1,
        "unaligned_m": m % ALIGNMENT != 0,
        "unaligned_weights": PADDING_WEIGHT * ((n % ALIGNMENT != 0) | (k % ALIGNMENT != 0)),
        "tile_padding": PADDING_WEIGHT * (m > SMALL_TILE) * padding_octaves(m, TILE),
        "wave_padding": PADDING_WEIGHT * (tiles > sms / 2) * padding_octaves(tiles, sms),
    }


def _convolution_amounts(shape: Columns, sms: int) -> dict[str, Array]:
    return {
        "launch": np.ones_like(shape["flops"]),
        "multiply": megaflops(shape["flops"]),
        "move": kilobytes(shape["bytes"]),
    }


def _convolution_features(shape: Columns, sms: int) -> dict[str, Array]:
    return {name: np.log2(shape[name]) for name in ("m", "n", "k", "batch", "bytes")}


# GEMM's starting values were fitted on AIConfigurator's A100, H100 and B200 tables; convolution's are assumed.
# Stored models refer to these terms and features. To change one, add an upgrade in calibrate/prediction/document.py.
GEMM = Physics(
    terms={
        "launch": Term("overhead", 2.5),
        "tile_loop": Term("overhead", 3.0),
        "multiply": Term("compute", 1.3, "tflops", prior_weight=2),
        "read": Term("memory", 1.1, "memory_gb_per_s", prior_weight=2),
        "write": Term("memory", 1.4, "memory_gb_per_s"),
    },
    amounts=_gemm_amounts,
    features=_features,
    start_sharpness=2.0,
)

CONVOLUTION = Physics(
    terms={
        "launch": Term("overhead", 10.0),
        "multiply": Term("compute", 2.0, "tflops"),
        "move": Term("memory", 2.0, "memory_gb_per_s"),
    },
    amounts=_convolution_amounts,
    features=_convolution_features,
    start_sharpness=2.0,
)
