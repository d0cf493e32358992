"""Operations' times on one device: from its calibrated models, else from its datasheet."""

from collections.abc import Mapping
from functools import cached_property
from typing import Literal

import numpy as np
import polars as pl

from calib.calibrate.model_set import ModelSet
from calib.calibrate.models import datasheet_us
from calib.calibrate.prediction.selection import SeriesQuery, closest
from calib.calibrate.prediction.series import FittedSeries
from calib.forecast.scenario.defaults import STAND_INS
from calib.forecast.step.config_arrays import Floats
from calib.forecast.step.operation import Cost
from calib.warehouse.columns import REAL
from calib.warehouse.devices import Device
from calib.warehouse.operations import COLLECTIVES, MEMORY_BOUND

MemoryWork = Literal["layer", "softmax", "optimizer"]

MEMORY_EFFICIENCY = 0.8  # of the datasheet's bandwidth, for kernels that only move bytes
SECONDS_PER_US = 1e-6
BYTES_PER_GB = 1e9
LARGEST_DIMENSION = 2.0**62  # shapes are 64-bit integers
MEMORY_WORK: dict[MemoryWork, tuple[str, ...]] = {
    "layer": ("elementwise", "norm", "copy", "reduction", "triton"),
    "softmax": ("softmax", "loss"),
    "optimizer": ("optimizer",),
}


def uncalibrated(seconds: Floats) -> Cost:
    """A cost that no calibrated model had a part in."""
    return np.stack([seconds, np.zeros_like(seconds)])


def _labels_of(series: FittedSeries) -> str:
    return "/".join(filter(None, (series.cluster, series.framework)))


class OperationCosts:
    """Costs arrays of shapes. A shape with a dimension of 0 isn't run, and costs nothing; NaN is a cost unknown."""

    def __init__(
        self, device: Device, precision: str, models: ModelSet | None, cluster: str | None, framework: str | None
    ) -> None:
        self.device = device
        self.used: dict[str, str] = {}  # the calibrated operations that were needed, with their series' labels
        self.missing: dict[str, str] = {}  # those that can't be costed, with the datasheet figure that would do
        self._dtypes, self._labels = STAND_INS[precision], (cluster, framework)
        # A collective that was seen from one rank includes its wait for the others.
        series = models.series if models else []
        self._pool = [each for each in series if each.device == device.id and each.timing != "upper_bound"]

    def _series(self, op: str, *, across_nodes: bool = False) -> FittedSeries | None:
        """The operation's best series: with both of the labels if there is one, else with one of them, else any."""
        cluster, framework = self._labels
        # A network belongs to its cluster, so another's never stands in.
        on_nodes = [
            each
            for each in self._pool
            if (each.max_nodes > 1 and cluster in (None, each.cluster) if across_nodes else each.min_nodes == 1)
        ]
        for labels in ((cluster, framework), (cluster, None), (None, framework), (None, None)):
            request = SeriesQuery(op, self._dtypes[0], self.device.id, *labels)
            if found := closest(request, [each for each in on_nodes if request.accepts_labels(each)]):
                return found[0]
        return None

    @cached_property
    def host_timed(self) -> bool:
        """Whether the device is a CPU, whose operations are timed by the host that runs them."""
        series = self._series("gemm")
        return series is not None and series.timing == "host"

    def is_calibrated(self, op: str) -> bool:
        """Whether the operation has a model on this device."""
        return self._series(op) is not None

    def is_calibrated_across_nodes(self, op: str) -> bool:
        """Whether a collective was measured on more than one node."""
        return self._series(op, across_nodes=True) is not None

    def gemm(self, *, m: Floats, n: Floats, k: Floats, batch: Floats | float = 1.0) -> Cost:
        """Matrix products."""
        return self._cost("gemm", {"m": m, "n": n, "k": k, "batch": batch})

    def attention(self, op: str, **shape: Floats) -> Cost:
        """Fused causal attention, forward or backward."""
        return self._cost(op, shape)

    def inside_node(self, op: str, size_bytes: Floats, ranks: Floats) -> Cost:
        """Collectives on one node, by the size of the whole buffer."""
        return self._cost(op, {"bytes": size_bytes * (ranks > 1), "ranks": ranks, "nodes": 1.0})

    def across_nodes(self, op: str, size_bytes: Floats, ranks: Floats, nodes: Floats) -> Cost:
        """Collectives on several nodes, where those are calibrated."""
        return self._cost(op, {"bytes": size_bytes, "ranks": ranks, "nodes": nodes}, across_nodes=True)

    def moving(self, work: MemoryWork, size_bytes: Floats) -> Cost:
        """Memory-bound work. With no bandwidth on the datasheet, it runs as fast as such operators did, all told."""
        if self.device.memory_gb_per_s:
            return uncalibrated(size_bytes / (MEMORY_EFFICIENCY * self.device.memory_gb_per_s * BYTES_PER_GB))
        for ops in (MEMORY_WORK[work], MEMORY_BOUND):
            if found := [series for series in map(self._series, ops) if series]:
                calls = pl.concat(series.model.measured.select("bytes", "time_us", "calls") for series in found)
                us_per_byte = calls.select(pl.col("time_us").dot("calls") / pl.col("bytes").cast(REAL).dot("calls"))
                self.used |= {series.op: _labels_of(series) for series in found}
                return np.stack([SECONDS_PER_US * us_per_byte.item() * size_bytes] * 2)
        self.missing["elementwise"] = "memory_gb_per_s"
        return uncalibrated(np.where(size_bytes > 0, np.nan, 0.0))

    def over_link(self, size_bytes: Floats) -> Floats:
        """Seconds at the full rate of the link inside a node."""
        if not self.device.link_gb_per_s and size_bytes.any():
            self.missing["send_recv"] = "link_gb_per_s"
        return np.where(size_bytes > 0, size_bytes / ((self.device.link_gb_per_s or np.nan) * BYTES_PER_GB), 0.0)

    def _cost(self, op: str, shape: Mapping[str, Floats | float], *, across_nodes: bool = False) -> Cost:
        dimensions = np.minimum(np.ceil(np.broadcast_arrays(*shape.values())), LARGEST_DIMENSION)
        runs = (dimensions > 0).all(axis=0)
        seconds, series = np.zeros(runs.shape), self._series(op, across_nodes=across_nodes)
        if runs.any():
            shapes = pl.DataFrame({name: sizes[runs] for name, sizes in zip(shape, dimensions, strict=True)})
            seconds[runs] = SECONDS_PER_US * self._times_us(op, series, shapes.cast(pl.Int64))
        return np.stack([seconds, seconds * (series is not None)])

    def _times_us(self, op: str, series: FittedSeries | None, shapes: pl.DataFrame) -> Floats:
        dtype = next((dtype for dtype in self._dtypes if self.device.peak(dtype)), self._dtypes[0])
        distinct = shapes.unique(maintain_order=True)
        request = distinct.with_columns(op=pl.lit(op), dtype=pl.lit(dtype), causal=True)
        if series is not None:
            self.used[op] = _labels_of(series)
            times_us = series.predict_us(request)
        else:
            times_us = datasheet_us(request, self.device)
            if np.isnan(times_us).any():
                self.missing[op] = "link_gb_per_s" if op in COLLECTIVES else f"peak_tflops.{dtype} and memory_gb_per_s"
        timed = shapes.join(distinct.with_columns(time_us=times_us), on=shapes.columns, maintain_order="left")
        return timed["time_us"].to_numpy()

    def what_is_missing(self) -> str:
        """Why some cost is unknown, and what to do about it."""
        figures = " and ".join(dict.fromkeys(" and ".join(self.missing.values()).split(" and ")))
        return (
            f"{self.device.name} has no calibrated model of {', '.join(self.missing)}, and no datasheet to stand in: "
            f"ingest measurements and run `calib fit`, or give its {figures}"
        )
