"""A model in an engineer's terms. A figure is given only where some measured shapes reveal it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from calib.calibrate.models import CostModel
from calib.calibrate.models.physics import Array, Flags, kilobytes, megaflops
from calib.calibrate.models.traced import TracedSeries
from calib.warehouse.columns import REAL, SERIES, TEXT, WHOLE, Schema
from calib.warehouse.devices import Device

PARAMETER_COLUMNS: Schema = {
    **dict.fromkeys(SERIES, TEXT),
    "parameter": TEXT,
    "value": REAL,
    "unit": TEXT,
    "share_of_peak": REAL,
    **dict.fromkeys(("ranks", "nodes"), WHOLE),
}
END_SHARE = 0.1  # of the shapes that one resource limits, the largest or smallest this many set its figure


class Figure(NamedTuple):
    """One parameter. A collective's has the scale at which it was measured."""

    parameter: str
    value: float | None
    unit: str
    peak: float | None = None
    ranks: int | None = None
    nodes: int | None = None


def readable_parameters(model: CostModel | TracedSeries, shapes: pl.DataFrame, device: Device) -> list[dict[str, Any]]:
    """Overheads and achieved rates of one series, with each rate's percentage of the datasheet's peak."""
    figures = (_collective_figures if model.family == "collective" else _kernel_figures)(model, shapes, device)
    return [
        figure._asdict() | {"share_of_peak": 100 * figure.value / figure.peak if figure.peak else None}
        for figure in figures
        if figure.value is not None
    ]


def _at_the_end(values: Array, size: Array, limited: Flags) -> float | None:
    """The median over the largest of the shapes that a resource limits."""
    if not limited.any():
        return None
    return float(np.median(values[limited & (size >= np.quantile(size[limited], 1 - END_SHARE))]))


def _kernel_figures(model: CostModel | TracedSeries, shapes: pl.DataFrame, device: Device) -> Iterator[Figure]:
    (columns, base), time_us = model.explain(shapes), shapes["time_us"].to_numpy()
    limit = np.argmax([base.overhead_us, base.compute_us, base.memory_us], axis=0)
    yield Figure("launch_overhead", _at_the_end(time_us - base.busy_us, -base.busy_us, limit == 0), "us")
    if "flops" in columns:
        tflops = _at_the_end(megaflops(columns["flops"]) / time_us, columns["flops"], limit == 1)
        peak = device.peak(model.dtype)
        if model.dtype == "fp32" and tflops and peak and tflops > peak:  # PyTorch was allowed to use TF32
            peak = device.peak("tf32")
        yield Figure("compute_rate", tflops, "TFLOP/s", peak)
    moved = columns["memory_bytes" if "memory_bytes" in columns else "bytes"]
    gb_per_s = _at_the_end(kilobytes(moved) / time_us, moved, limit == 2)
    yield Figure("memory_bandwidth", gb_per_s, "GB/s", device.memory_gb_per_s)


def _collective_figures(model: CostModel | TracedSeries, shapes: pl.DataFrame, device: Device) -> Iterator[Figure]:
    """Inside a node, at the most ranks that were measured. Across nodes, at each scale."""
    (columns, base), time_us = model.explain(shapes), shapes["time_us"].to_numpy()
    carried, scales = columns["link_bytes"], shapes.select("ranks", "nodes").unique().sort("ranks", "nodes")
    idle, busy = base.busy_us < END_SHARE * time_us, base.busy_us > (1 - END_SHARE) / 2 * time_us
    for ranks, nodes in pl.concat([scales.filter(nodes=1).tail(1), scales.filter(pl.col("nodes") > 1)]).iter_rows():
        prefix, peak = ("network_", None) if nodes > 1 else ("", device.link_gb_per_s)
        here = (columns["ranks"] == ranks) & (columns["nodes"] == nodes)
        yield Figure(f"{prefix}latency", _at_the_end(time_us, -carried, here & idle), "us", None, ranks, nodes)
        # The base, which all scales share, may miss that one scale's network is slow.
        long = END_SHARE * time_us > time_us[here].min()
        gb_per_s = _at_the_end(kilobytes(carried) / time_us, carried, here & (busy | long))
        yield Figure(f"{prefix}bus_bandwidth", gb_per_s, "GB/s", peak, ranks, nodes)
