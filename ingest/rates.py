"""Rates that no device reaches. A traced call that shows one did less than its arguments say, or was mistimed."""

import polars as pl

from calib.warehouse import operations
from calib.warehouse.columns import REAL, TEXT
from calib.warehouse.devices import Catalogue

MAX_BYTES_PER_US = 20e6  # 20 TB/s, which is beyond any memory
PEAK_MARGIN = 1.5  # clocks may be boosted past the datasheet's
WINOGRAD_SAVING = 4  # a convolution may take this many times fewer products than its implicit GEMM
FLOPS_PER_US_PER_TFLOPS = 1e6


def exclude_impossible_rates(calls: pl.DataFrame, catalogue: Catalogue) -> pl.DataFrame:
    """Takes one trace's measurements, with their `device`, `flops` and `memory_bytes`."""
    if calls.is_empty():
        return calls
    peaks = {dtype: _highest_peak(calls["device"][0], dtype, catalogue) for dtype in calls["dtype"].unique()}
    peak = pl.col("dtype").replace_strict(peaks, return_dtype=REAL) * FLOPS_PER_US_PER_TFLOPS
    margin = PEAK_MARGIN * pl.when(operations.in_family("convolution")).then(WINOGRAD_SAVING).otherwise(1)
    longest_us = pl.col("time_us") + 1  # a time rounded down to whole microseconds may be up to one too short
    cause = (
        pl.when(pl.col("flops") > margin * peak * longest_us)
        .then(pl.lit("an impossible rate: more FLOP/s than the device's peak", TEXT))
        .when(pl.col("memory_bytes") > MAX_BYTES_PER_US * longest_us)
        .then(pl.lit("an impossible rate: more bytes a second than any memory moves"))
    )
    return calls.with_columns(excluded=pl.coalesce("excluded", cause))


def _highest_peak(device_id: str, dtype: str, catalogue: Catalogue) -> float | None:
    """Floats may have run as tf32 under a kernel name that doesn't say so. With no datasheet, any device's peak."""
    dtypes = ("fp32", "tf32") if dtype == "fp32" else (dtype,)
    own = catalogue.resolve(device_id)
    devices = [own] if own.peak(dtype) else catalogue.devices.values()
    return max((peak for device in devices for its in dtypes if (peak := device.peak(its))), default=None)
