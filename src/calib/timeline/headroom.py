"""What is left to gain: each traced shape's time beside what its device can attain, with a hint at the cause."""

from statistics import median

import polars as pl

from calib.warehouse.columns import REAL, SHAPE_COLUMNS, TEXT, WHOLE, conform
from calib.warehouse.devices import Catalogue, Device, built_in_catalogue
from calib.warehouse.dtypes import DTYPES, describe_dtype
from calib.warehouse.operations import FAMILIES, element_bytes, in_family
from calib.warehouse.traits import OPAQUE_OPS, WIDEST_LOAD_BYTES

SHAPE = ("source_id", "operator", "op", "dtype", *SHAPE_COLUMNS)

# Assumed, not fitted: what a streaming kernel reaches of the datasheet's bandwidth, and the least that a kernel takes.
MEMORY_SHARE = 0.8
MEMORY_FLOOR_US, COMPUTE_FLOOR_US = 2.0, 4.0
LAUNCH_US = 10.0  # about what PyTorch takes to dispatch an operator, so shorter kernels leave the device waiting
HINTED_SHARE = 0.2  # a shape with less of its time to recover needs no hint

# The instruction set that a generation's own kernels are built for. Ada runs Ampere's.
_ARCHITECTURES = {"maxwell": 50, "pascal": 60, "volta": 70, "turing": 75, "ampere": 80, "ada": 80, "hopper": 90}
_ARCHITECTURES |= {"blackwell": 100, "blackwell ultra": 100}

_RATES = {
    "device": TEXT,
    "op": TEXT,
    "dtype": TEXT,
    "head_dim": WHOLE,
    "peak_tflops": REAL,
    "tflops": REAL,
    "rate_basis": TEXT,
    "tf32": pl.Boolean(),
    "gb_per_s": REAL,
    "architecture": WHOLE,
}
_time_us, _calls, _op, _dtype = pl.col("time_us"), pl.col("calls"), pl.col("op"), pl.col("dtype")


def merge_shapes(calls: pl.DataFrame, kernels: pl.DataFrame) -> pl.DataFrame:
    """One row per trace and shape, with the traits of its costliest calls and its costliest `kernel`."""
    summed = ("calls", "time_us", "sound_calls", "sound_us", "flops", "memory_bytes")
    shapes = calls.group_by(SHAPE).agg(
        pl.exclude(summed).get(_time_us.arg_max()),
        *(pl.when(pl.col(name).count() > 0).then(pl.col(name).sum()) for name in summed),
    )
    costliest = kernels.group_by(SHAPE).agg(kernel=pl.col("name").get(_time_us.arg_max()))
    return shapes.join(costliest, on=SHAPE, how="left", nulls_equal=True)


def headroom(shapes: pl.DataFrame, catalogue: Catalogue) -> pl.DataFrame:
    """Each shape's share of peak, and its attainable and recoverable time, the most to recover first.

    Where a shape has `benchmark_us` for one call, with its `benchmark`, that is what is attainable.
    """
    kinds = shapes.select("device", "op", "dtype", "head_dim").unique()
    rates = [(*kind, *_rates(catalogue.resolve(kind[0] or ""), *kind[1:])) for kind in kinds.iter_rows()]
    rows = conform(shapes, {"benchmark_us": REAL, "benchmark": TEXT}).join(
        pl.DataFrame(rates, _RATES, orient="row"), on=kinds.columns, nulls_equal=True
    )
    calls, sound_us = pl.col("sound_calls"), pl.col("sound_us")  # the others are taken to have nothing to recover
    flops, moved = pl.col("flops"), pl.col("memory_bytes") - calls * pl.col("broadcast_bytes").fill_null(0)
    streams = in_family("memory") & ~_op.is_in(OPAQUE_OPS)
    at_bandwidth_us = moved / pl.col("gb_per_s") / 1e3
    compute_us, memory_us = flops / pl.col("tflops") / 1e6, at_bandwidth_us / MEMORY_SHARE
    by_compute = compute_us >= memory_us.fill_null(0)
    work_us = pl.when(by_compute).then(compute_us).when(streams | compute_us.is_not_null()).then(memory_us)
    floor_us = calls * pl.when(streams).then(MEMORY_FLOOR_US).otherwise(COMPUTE_FLOOR_US)
    roofline_basis = (
        pl.when(work_us < floor_us)
        .then(pl.lit("the shortest kernel"))
        .when(by_compute)
        .then("rate_basis")
        .when(work_us.is_not_null())
        .then(pl.lit(f"{MEMORY_SHARE:.0%} of the memory bandwidth"))
    )
    benchmark_us = pl.when(~pl.col("tf32"), calls > 0).then(calls * pl.col("benchmark_us"))
    at_peak_us = pl.when(streams).then(at_bandwidth_us).otherwise(flops / pl.col("peak_tflops") / 1e6)
    rows = rows.with_columns(
        share_pct=(100 * _time_us / _time_us.sum().over("source_id")).fill_nan(None),
        peak_pct=pl.when(sound_us > 0).then(100 * at_peak_us / sound_us),
        attainable_us=pl.coalesce(benchmark_us, floor_us + work_us) + (_time_us - sound_us),
        basis=pl.when(benchmark_us.is_not_null()).then("benchmark").otherwise(roofline_basis),
        launch_bound=(work_us < floor_us) & (sound_us < LAUNCH_US * calls),
    ).with_columns(recoverable_us=(_time_us - pl.col("attainable_us")).clip(lower_bound=0))
    return rows.select(
        *("source_id", "path", "rank", "device", *SHAPE[1:], "calls", "time_us", "share_pct", "peak_pct"),
        *("attainable_us", "basis", "recoverable_us", _hint(), "kernel"),
    ).sort("source_id", -pl.col("recoverable_us"), -_time_us, *SHAPE[1:], nulls_last=True)


def _rates(device: Device, op: str | None, dtype: str | None, head_dim: int | None) -> tuple[object, ...]:
    """The columns of `_RATES` after `head_dim`."""
    family = FAMILIES.get(op or "")
    architecture = _ARCHITECTURES.get((device.generation or "").lower())
    typed = dtype is not None and describe_dtype(dtype) is DTYPES.get(dtype.partition("_kv_")[0])
    if family not in ("gemm", "convolution", "attention") or not typed or (peak := device.peak(dtype)) is None:
        return None, None, None, False, device.memory_gb_per_s, architecture
    tf32 = dtype == "fp32" and family != "attention" and (device.peak("tf32") or 0) > peak
    runs_as = "tf32" if tf32 else describe_dtype(dtype).peak
    if family == "attention":
        key = "attention_64" if (head_dim or 0) <= 64 else "attention_128"
    else:
        key = runs_as if runs_as in ("fp8", "fp4") else "bf16"
    share, measured = _sustained_share(device, key)
    tflops = share * device.peak_tflops[runs_as]
    if measured and (runs_as == key or runs_as in ("bf16", "fp16")):
        basis = f"sustained {tflops:,.0f} TFLOP/s"
    else:
        basis = f"{share:.0%} of the {runs_as} peak, as {'bf16 sustains' if measured else 'other devices sustain'}"
    return peak, tflops, basis, tf32, device.memory_gb_per_s, architecture


def _sustained_share(device: Device, key: str) -> tuple[float, bool]:
    """The share of its peak that a device sustains, and whether that was measured on it and not on its like."""

    def shares(*devices: Device) -> list[float]:
        peak = "bf16" if key.startswith("attention") else key
        known = (each for each in devices if key in each.sustained_tflops and peak in each.peak_tflops)
        return [each.sustained_tflops[key] / each.peak_tflops[peak] for each in known]

    if own := shares(device):
        return own[0], True
    others = built_in_catalogue().devices.values()
    return median(shares(*(each for each in others if each.generation == device.generation)) or shares(*others)), False


def _hint() -> pl.Expr:
    """The known causes that fit a row."""
    multiplies, kernel, variant = pl.col("flops").is_not_null(), pl.col("kernel"), pl.col("variant")
    built_for = pl.coalesce(
        kernel.str.extract(r"(?:cutlass_|(?:\b|_)[Ss]m)(\d{2,3})(?:\D|$)").cast(WHOLE),
        kernel.str.extract("(maxwell|volta|turing|ampere)_").replace_strict(_ARCHITECTURES, default=None),
        pl.when(kernel.str.contains(r"::flash_(?:fwd|bwd)_\w*kernel<")).then(80),  # FlashAttention 2
    )
    older = multiplies & (_dtype != "fp32") & (built_for < pl.col("architecture"))
    strided = pl.when(_op == "copy").then(pl.lit("a strided copy")).otherwise(pl.lit("strided or broadcast operands"))
    causes = (
        _unaligned(),
        pl.when(older).then(pl.format("an older generation's kernel (sm{})", built_for)),
        pl.when("tf32").then(pl.lit("fp32 without TF32")),
        pl.when(variant.str.contains("strided")).then(strided),
        pl.when(in_family("collective"), pl.col("basis").is_not_null()).then(pl.lit("may be waiting for other ranks")),
    )
    worthwhile = (pl.col("recoverable_us") >= HINTED_SHARE * _time_us).fill_null(True)
    found = pl.concat_str(causes, separator="; ", ignore_nulls=True)
    launch_bound = pl.lit("launch-bound (fuse it, or use a graph)")
    return pl.when("launch_bound").then(launch_bound).when(worthwhile, found != "").then(found).alias("hint")


def _unaligned() -> pl.Expr:
    """Tensor cores load 16 bytes at once. A dimension matters only if it is some matrix's leading one."""
    multiple = pl.when(element_bytes() < 2).then(WIDEST_LOAD_BYTES).otherwise(8)
    inputs_aligned = (pl.col("alignment_bytes") >= WIDEST_LOAD_BYTES).fill_null(False)

    def odd(name: str) -> pl.Expr:
        return (pl.col(name) % multiple != 0) & (pl.col(name) > 1)

    first = pl.coalesce(
        pl.when(odd(name), name == "n" or ~inputs_aligned).then(pl.format(f"{name}={{}}", name)) for name in "knm"
    )
    on_tensor_cores = in_family("gemm") & ~_dtype.is_in(["fp32", "fp64", "unknown"])
    return pl.when(on_tensor_cores).then(pl.format("{} is not a multiple of {}", first, multiple))


def rank_kernels(totals: pl.DataFrame, by_shapes: pl.DataFrame, shapes: pl.DataFrame) -> pl.DataFrame:
    """One row per trace and kernel, the costliest first. A kernel takes its share of its shapes' recoverable time."""
    own = ("source_id", "name")
    recoverable = shapes.select(*SHAPE, "hint", share=(pl.col("recoverable_us") / _time_us).fill_nan(None))
    recoverable_us = _time_us * pl.col("share")
    gains = (
        by_shapes.join(recoverable.drop_nulls("share"), on=SHAPE, nulls_equal=True)
        .group_by(own)
        .agg(recoverable_us=recoverable_us.sum(), hint=pl.col("hint").get(recoverable_us.arg_max()))
    )
    rows = totals.group_by("source_id", "path", "rank", "device", "name").agg(
        pl.col("kind", "operator", "op").sort_by(-_time_us, "operator").first(), _calls.sum(), _time_us.sum()
    )
    rows = rows.with_columns(share_pct=(100 * _time_us / _time_us.sum().over("source_id")).fill_nan(None))
    return rows.join(gains, on=own, how="left").sort("source_id", -_time_us, "name")
