"""Operations' times on one device: from its calibrated models, else from its datasheet."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Literal

import numpy as np
import polars as pl

from calib.calibrate.model_set import ModelSet
from calib.calibrate.models import datasheet_us
from calib.calibrate.prediction.selection import SeriesQuery, closest
from calib.calibrate.prediction.series import FittedSeries
from calib.forecast.scenario.columns import NARROW, STAND_INS
from calib.forecast.step.config_arrays import Floats
from calib.forecast.step.operation import Cost
from calib.warehouse.columns import REAL, SHAPE_COLUMNS, conform
from calib.warehouse.devices import Device
from calib.warehouse.operations import COLLECTIVES, MEMORY_BOUND, flops

MemoryWork = Literal["layer", "softmax", "optimizer"]

MEMORY_EFFICIENCY = 0.8  # of the datasheet's bandwidth, for kernels that only move bytes
SECONDS_PER_US = 1e-6
BYTES_PER_GB = 1e9
FLOPS_PER_US_PER_TFLOPS = 1e6
LARGEST_DIMENSION = 2.0**62  # shapes are 64-bit integers
# A narrow GEMM's time over a 16-bit one's, where nothing better is known. AIConfigurator's tables for five Hopper and
# Blackwell parts give 0.50 to 0.66 in fp8, and 0.36 to 0.42 in fp4.
NARROW_GEMM_TIME = {"fp8": 0.6, "fp4": 0.4}
NARROW_DTYPES = {"fp8": ("fp8", "fp8_block", "fp8_e5m2"), "fp4": ("nvfp4", "fp4")}  # whose models serve, in order
# A GEMM's rate in training over the sustained rate of a benchmark, whose narrow GEMMs also pay for their casts.
# Chosen on 408 runs that NVIDIA and SimuMax published in 2024-26 (H100 to GB300).
TRAINING_RATES = {"bf16": 0.92, "fp8": 1.05, "fp4": 1.1}
LARGE_SIDE = 8192  # of the shapes that are taken to run at a device's sustained rates
_LARGE_ATTENTION = {"batch": 2, "heads": 32, "kv_heads": 8, "seq_q": LARGE_SIDE, "seq_kv": LARGE_SIDE}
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
        self,
        device: Device,
        precision: str,
        models: ModelSet | None,
        labels: tuple[str | None, str | None],
        *,
        peaks_only: bool = False,
    ) -> None:
        """`labels` are a cluster and a framework. With `peaks_only`, no sustained rate or narrow model is used."""
        self.device, self.precision = device, precision
        self.sustained: dict[str, float] = {}  # the device's sustained rates that were needed
        self.narrow_share: float | None = None  # of the 16-bit time, if nothing better timed the narrow GEMMs
        self._rates = {} if peaks_only else device.sustained_tflops
        self._narrow_dtypes = () if peaks_only else NARROW_DTYPES.get(precision, ())
        self.used: dict[str, str] = {}  # the calibrated operations that were needed, with their series' labels
        self.missing: dict[str, str] = {}  # those that can't be costed, with the datasheet figure that would do
        self._dtypes, self._labels = STAND_INS[precision], labels
        # A collective that was seen from one rank includes its wait for the others.
        series = models.series if models else []
        self._pool = [each for each in series if each.device == device.id and each.timing != "upper_bound"]

    def _series(self, op: str, dtype: str | None = None, *, across_nodes: bool = False) -> FittedSeries | None:
        """The operation's best series: with both of the labels if there is one, else with one of them, else any."""
        cluster, framework = self._labels
        # A network belongs to its cluster, so another's never stands in.
        on_nodes = [
            each
            for each in self._pool
            if (each.max_nodes > 1 and cluster in (None, each.cluster) if across_nodes else each.min_nodes == 1)
        ]
        for labels in ((cluster, framework), (cluster, None), (None, framework), (None, None)):
            request = SeriesQuery(op, dtype or self._dtypes[0], self.device.id, *labels)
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

    def layer_gemm(self, *, m: Floats, n: Floats, k: Floats) -> Cost:
        """Products of a layer's matrices: in fp8 or fp4 from a model, a sustained rate or else the 16-bit time."""
        if self.precision not in NARROW:
            return self.gemm(m=m, n=n, k=k)
        modelled = (dtype for dtype in self._narrow_dtypes if self._series("gemm", dtype))
        if dtype := next(modelled, self.precision if self.precision in self._rates else None):
            return self._cost("gemm", {"m": m, "n": n, "k": k, "batch": 1.0}, dtype)
        self.narrow_share = NARROW_GEMM_TIME[self.precision]
        return uncalibrated(self.narrow_share * self.gemm(m=m, n=n, k=k)[0])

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

    def _cost(
        self, op: str, shape: Mapping[str, Floats | float], narrow: str | None = None, *, across_nodes: bool = False
    ) -> Cost:
        dimensions = np.minimum(np.ceil(np.broadcast_arrays(*shape.values())), LARGEST_DIMENSION)
        runs = (dimensions > 0).all(axis=0)
        seconds, series = np.zeros(runs.shape), self._series(op, narrow, across_nodes=across_nodes)
        if runs.any():
            shapes = pl.DataFrame({name: sizes[runs] for name, sizes in zip(shape, dimensions, strict=True)})
            seconds[runs] = SECONDS_PER_US * self._times_us(op, narrow, series, shapes.cast(pl.Int64))
        return np.stack([seconds, seconds * (series is not None)])

    def _times_us(self, op: str, narrow: str | None, series: FittedSeries | None, shapes: pl.DataFrame) -> Floats:
        dtype = narrow or next((dtype for dtype in self._dtypes if self.device.peak(dtype)), self._dtypes[0])
        distinct = shapes.unique(maintain_order=True)
        request = distinct.with_columns(op=pl.lit(op), dtype=pl.lit(dtype), causal=True)
        if series is not None:
            self.used[f"{op} {narrow}" if narrow else op] = _labels_of(series)
            times_us = series.predict_us(request)
        else:
            times_us = self._datasheet_us(op, dtype, request)
            if np.isnan(times_us).any():
                self.missing[op] = "link_gb_per_s" if op in COLLECTIVES else f"peak_tflops.{dtype} and memory_gb_per_s"
        timed = shapes.join(distinct.with_columns(time_us=times_us), on=shapes.columns, maintain_order="left")
        return timed["time_us"].to_numpy()

    def _datasheet_us(self, op: str, dtype: str, request: pl.DataFrame) -> Floats:
        """The datasheet's times, scaled so that a large shape runs at the device's sustained rate, if it has one."""
        name = "bf16" if dtype == "fp16" else dtype
        heads = {int(key.partition("_")[2]): key for key in self._rates if re.fullmatch(r"attention_\d+", key)}
        if op == "gemm" and name in self._rates:
            keys, large = [name], [dict.fromkeys("mnk", LARGE_SIDE) | {"batch": 1}]
        elif op == "attention" and name == "bf16" and heads:
            keys = [heads[size] for size in sorted(heads)]
            large = [_LARGE_ATTENTION | {"head_dim": size} for size in sorted(heads)]
        else:
            return datasheet_us(request, self.device)
        self.sustained |= {key: self._rates[key] for key in keys}
        shapes = pl.DataFrame(large).with_columns(op=pl.lit(op), dtype=pl.lit(dtype), causal=True)
        times_us = datasheet_us(pl.concat([request, shapes], how="diagonal"), self.device)
        work = conform(shapes, SHAPE_COLUMNS).select(flops()).to_series().to_numpy()
        rates = [self._rates[key] * TRAINING_RATES.get(key, 1.0) for key in keys]
        factors = work / FLOPS_PER_US_PER_TFLOPS / rates / times_us[len(request) :]
        factor = factors[0] if op == "gemm" else np.interp(request["head_dim"], sorted(heads), factors)
        return np.asarray(times_us[: len(request)] * factor)

    def describe(self, calibrated_share: float) -> str:
        """Where a step's operation times came from."""
        rates = ", ".join(f"{name} {rate:g}" for name, rate in self.sustained.items())
        source = self.device.sustained_source or "the catalogue"
        rest = "the datasheet" + (f" at sustained TFLOP/s ({rates}; source: {source})" if rates else "")
        if self.narrow_share:
            rest += f", with {self.precision} GEMMs assumed to take {self.narrow_share} of their 16-bit time"
        if not self.used:
            return f"operations from {rest}"
        models = ", ".join(f"{op} of {labels}" if labels else op for op, labels in self.used.items())
        share = calibrated_share
        return f"operations {share:.0%} from calibrated models ({models}), {1 - share:.0%} from {rest}"

    def what_is_missing(self) -> str:
        """Why some cost is unknown, and what to do about it."""
        figures = " and ".join(dict.fromkeys(" and ".join(self.missing.values()).split(" and ")))
        return (
            f"{self.device.name} has no calibrated model of {', '.join(self.missing)}, and no datasheet to stand in: "
            f"ingest measurements and run `calib fit`, or give its {figures}"
        )
