"""A model in an engineer's terms. A figure is given only where some measured shapes reveal it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl

from calib.calibrate.models import CostModel
from calib.calibrate.models.physics import Array, Flags, kilobytes, megaflops
from calib.warehouse.columns import REAL, SERIES, TEXT, Schema
from calib.warehouse.devices import Device

PARAMETER_COLUMNS: Schema = {
    **dict.fromkeys(SERIES, TEXT),
    "parameter": TEXT,
    "value": REAL,
    "unit": TEXT,
    "share_of_peak": REAL,
}
END_SHARE = 0.1  # of the shapes that one resource limits, the largest or smallest this many set its figure

Figure = tuple[str, float | None, str, float | None]  # name, value, unit and the datasheet's peak


def readable_parameters(model: CostModel, shapes: pl.DataFrame, device: Device) -> list[dict[str, Any]]:
    """Overheads and achieved rates of one series, with each rate's percentage of the datasheet's peak."""
    figures = (_collective_figures if model.family == "collective" else _kernel_figures)(model, shapes, device)
    return [
        {"parameter": name, "value": value, "unit": unit, "share_of_peak": 100 * value / peak if peak else None}
        for name, value, unit, peak in figures
        if value is not None
    ]


def _at_the_end(values: Array, size: Array, limited: Flags) -> float | None:
    """The median over the largest of the shapes that a resource limits."""
    if not limited.any():
        return None
    return float(np.median(values[limited & (size >= np.quantile(size[limited], 1 - END_SHARE))]))


def _kernel_figures(model: CostModel, shapes: pl.DataFrame, device: Device) -> Iterator[Figure]:
    (columns, base), time_us = model.explain(shapes), shapes["time_us"].to_numpy()
    limit = np.argmax([base.overhead_us, base.compute_us, base.memory_us], axis=0)
    yield "launch_overhead", _at_the_end(time_us - base.busy_us, -base.busy_us, limit == 0), "us", None
    if "flops" in columns:
        tflops = _at_the_end(megaflops(columns["flops"]) / time_us, columns["flops"], limit == 1)
        peak = device.peak(model.dtype)
        if model.dtype == "fp32" and tflops and peak and tflops > peak:  # PyTorch was allowed to use TF32
            peak = device.peak("tf32")
        yield "compute_rate", tflops, "TFLOP/s", peak
    moved = columns["memory_bytes" if "memory_bytes" in columns else "bytes"]
    yield "memory_bandwidth", _at_the_end(kilobytes(moved) / time_us, moved, limit == 2), "GB/s", device.memory_gb_per_s


def _collective_figures(model: CostModel, shapes: pl.DataFrame, device: Device) -> Iterator[Figure]:
    """At the most ranks that were measured, inside a node and across nodes."""
    (columns, base), time_us = model.explain(shapes), shapes["time_us"].to_numpy()
    carried, across = columns["link_bytes"], columns["nodes"] > 1
    for prefix, span, peak in (("", ~across, device.link_gb_per_s), ("network_", across, None)):
        widest = span & (columns["ranks"] == columns["ranks"][span].max(initial=0))
        idle, busy = base.busy_us < END_SHARE * time_us, base.busy_us > (1 - END_SHARE) / 2 * time_us
        yield f"{prefix}latency", _at_the_end(time_us, -carried, widest & idle), "us", None
        yield f"{prefix}bus_bandwidth", _at_the_end(kilobytes(carried) / time_us, carried, widest & busy), "GB/s", peak
