"""Fused attention: forward and backward, full and windowed, prefill and decoding."""

import numpy as np

from calib.calibrate.models.physics import Array, Columns, Physics, Term, kilobytes, megaflops

QUERY_TILE = 128
USUAL_HEAD_DIM = 128
WIDE_HEAD_DIM = 512  # where a tile no longer fits in registers
USUAL_KEYS = 1024  # only a unit: the key loop's coefficient is the time for this many keys


def _reach(shape: Columns) -> Array:
    """The keys that one query can see."""
    reach: Array = np.fmin(shape["window"], shape["seq_kv"])
    return reach


def mean_head_dim(shape: Columns) -> Array:
    """The mean size of a key head and a value head. Values are as wide as keys, unless `value_dim` is given."""
    mean: Array = np.where(
        np.isnan(shape["value_dim"]), shape["head_dim"], (shape["head_dim"] + shape["value_dim"]) / 2
    )
    return mean


def _amounts(shape: Columns, sms: int) -> dict[str, Array]:
    head_dim = mean_head_dim(shape)
    batch, queries, width = shape["batch"], shape["seq_q"], head_dim / USUAL_HEAD_DIM
    decoding = queries == 1
    # A decoding kernel packs the query heads of a group into one tile, and splits a long cache among the SMs.
    tiles = batch * np.where(decoding, shape["kv_heads"], shape["heads"] * np.ceil(queries / QUERY_TILE))
    serial_keys = np.where(decoding, np.minimum(_reach(shape), QUERY_TILE), _reach(shape))
    query_vectors, key_vectors = shape["heads"] * queries, shape["kv_heads"] * shape["seq_kv"]
    vector_kb = kilobytes(shape["memory_bytes"]) / (query_vectors + key_vectors)
    keys_read = np.minimum(shape["seq_kv"], _reach(shape) + queries - 1)
    work = megaflops(shape["flops"])
    return {
        "launch": np.ones_like(work),
        "key_loop": serial_keys / USUAL_KEYS * width,
        "tile_launch": tiles / sms,
        "tile_setup": tiles / sms * width,
        "multiply": work,
        "softmax": work / width,
        "wide_heads": work * head_dim / WIDE_HEAD_DIM,
        "queries": vector_kb * query_vectors,
        "keys": vector_kb * shape["kv_heads"] * keys_read,
    }


def _features(shape: Columns, sms: int) -> dict[str, Array]:
    return {
        **{name: np.log2(shape[name]) for name in ("batch", "heads", "kv_heads", "seq_q")},
        "head_dim": 2 * np.log2(mean_head_dim(shape)),
        "cache": np.log2(shape["seq_kv"] / shape["seq_q"]),
        "all_heads": np.log2(shape["batch"] * shape["heads"]),
        "group": np.log2(shape["heads"] / shape["kv_heads"]),
        "ungrouped": shape["heads"] == shape["kv_heads"],
        "decoding": shape["seq_q"] == 1,
        "causal": 2 * shape["causal"],
        "windowed": np.isfinite(shape["window"]),
        "window": np.nan_to_num(np.log2(shape["window"])) / 4,
        "window_cut": np.log2(shape["seq_kv"] / _reach(shape)),
    }


# The starting values were fitted on AIConfigurator's A100, H100 and B200 tables of prefill.
# Stored models refer to these terms and features. To change one, add an upgrade in calibrate/prediction/document.py.
ATTENTION = Physics(
    terms={
        "launch": Term("overhead", 10.0),
        "key_loop": Term("overhead", 10.0),
        "tile_launch": Term("overhead", 0.3),
        "tile_setup": Term("overhead", 0.8),
        "multiply": Term("compute", 1.0, "tflops"),
        "softmax": Term("compute", 0.3, "tflops"),
        "wide_heads": Term("compute", 0.3, "tflops"),
        "queries": Term("memory", 1.5, "memory_gb_per_s"),
        "keys": Term("memory", 2.0, "memory_gb_per_s"),
    },
    amounts=_amounts,
    features=_features,
    start_sharpness=1.37,
)
