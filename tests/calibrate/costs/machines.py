"""Synthetic machines with known costs. Their formulas are not calib's, so a model has something to learn."""

import numpy as np
import polars as pl

from calib.calibrate.model_set import ModelSet
from calib.calibrate.models import fit_and_validate
from calib.calibrate.prediction.series import LabelledModel
from calib.warehouse.devices import built_in_catalogue

CATALOGUE = built_in_catalogue()
H100 = CATALOGUE.resolve("h100_sxm")
# Dense bf16 TFLOP/s and memory GB/s, from the datasheets.
PEAKS = {"a100_sxm_80gb": (312, 2039), "h100_sxm": (989, 3350), "h200_sxm": (989, 4800), "b200_sxm": (2250, 7700)}


def noisy(shapes, time_us, noise, seed):
    return shapes.with_columns(
        time_us=time_us * np.exp(np.random.default_rng(seed + 1000).normal(0, noise, len(shapes)))
    )


def gemm_us(m, n, k, tflops=989, gb_per_s=3350, overhead_us=4.0):
    """70% of the peak rate and 80% of the bandwidth, overlapped."""
    compute, memory = 2.0 * m * n * k / (0.7 * tflops * 1e6), 2.0 * (m * k + n * k + m * n) / (0.8 * gb_per_s * 1e3)
    return overhead_us + (compute**3 + memory**3) ** (1 / 3)


def gemms(count, seed=0, noise=0.0, device="h100_sxm", octaves=(6, 14), dtype="bf16", **truth):
    m, n, k = 64 * np.round(2 ** np.random.default_rng(seed).uniform(*octaves, (3, count)) / 64).astype(int)
    shapes = pl.DataFrame({"op": "gemm", "dtype": dtype, "device": device, "m": m, "n": n, "k": k})
    rates = dict(zip(("tflops", "gb_per_s"), PEAKS.get(device, PEAKS["h100_sxm"]), strict=True))
    return noisy(shapes, gemm_us(m, n, k, **(rates | truth)), noise, seed).unique(["m", "n", "k"], maintain_order=True)


def attentions(count, seed=0, op="attention", decoding=False, windowed=False):
    rng = np.random.default_rng(seed)
    batch, heads, keys = (2 ** rng.integers(low, high, count) for low, high in ((0, 6), (3, 7), (7, 14)))
    queries, window = np.where(decoding, 1, keys), np.minimum(keys, 512) if windowed else keys
    pairs = window if decoding else window * (keys - window / 2)
    moved = 4.0 * 128 * batch * (heads * queries + heads / 4 * (window if decoding else keys))
    passes = 2.7 if op == "attention_backward" else 1
    time_us = 9 + passes * np.hypot(4.0 * 128 * batch * heads * pairs / 5e8, moved / 2.5e6)
    columns = {
        "batch": batch,
        "heads": heads,
        "kv_heads": heads // 4,
        "seq_q": queries,
        "seq_kv": keys,
        "head_dim": 128,
    }
    shapes = pl.DataFrame({"op": op, "dtype": "bf16", **columns, "causal": True, "window": 512 if windowed else None})
    return shapes.with_columns(time_us=time_us).unique(maintain_order=True)


def collectives(op="all_reduce", ranks=(2, 4, 8), octaves=range(10, 31, 2), gb_per_s=370, nodes=1, latency_us=12.0):
    size, group = (grid.ravel() for grid in np.meshgrid(2 ** np.array(octaves), ranks))
    factor = {"all_reduce": 2 * (group - 1) / group, "broadcast": 1, "reduce": 1, "send_recv": 1}
    time_us = latency_us + factor.get(op, (group - 1) / group) * size / (gb_per_s * 1e3)
    columns = {"bytes": size, "ranks": group, "nodes": nodes, "time_us": time_us}
    return pl.DataFrame({"op": op, "dtype": "fp16", "device": "h100_sxm", **columns})


def mape(predicted_us, shapes):
    return 100 * np.abs(np.asarray(predicted_us) / shapes["time_us"].to_numpy() - 1).mean()


def labelled(shapes, cluster=None, framework=None, timing="benchmark"):
    model, _ = fit_and_validate(shapes, CATALOGUE.resolve(shapes["device"][0]))
    return LabelledModel(device=shapes["device"][0], cluster=cluster, framework=framework, timing=timing, model=model)


def model_set(*models):
    return ModelSet([labelled(each) if isinstance(each, pl.DataFrame) else each for each in models], CATALOGUE)


def slower(shapes, factor):
    return shapes.with_columns(pl.col("time_us") * factor)
