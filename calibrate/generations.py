"""What one device, or one cluster, gains over another on the shapes that both have measured."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, product
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy.special import ndtr, stdtrit

from calib.warehouse.columns import REAL, SERIES, SHAPE_KEY, TEXT, WHOLE, Schema
from calib.warehouse.devices import UNNAMED_PREFIX, Catalogue, Device
from calib.warehouse.operations import FAMILIES, flops, link_bytes, memory_bytes, work
from calib.warehouse.shapes import SHAPES, Family

SIZES = ("small", "medium", "large")
ALL_SIZES = "all"
MIN_SHAPES_FOR_INTERVAL = 5
MIN_SHAPES_FOR_SIZES = MIN_SHAPES_FOR_INTERVAL * len(SIZES)
MIN_FAMILIES = 10  # with fewer families of shapes, single shapes are resampled
MAX_BLOCKS = 400  # more are merged at random, which keeps a mean's variance and bounds the bootstrap's cost
MOST_BASELINES = 8  # for one place: all pairs of a hundred clusters would take minutes, and nobody would read them
RESAMPLES = 1000
CONFIDENCE = 0.95
FLOPS_PER_US_PER_TFLOPS = 1e6
BYTES_PER_US_PER_GB_PER_S = 1e3

COMPARISON_COLUMNS: Schema = {
    **dict.fromkeys(("op", "dtype", "timing", "baseline_device", "baseline_cluster", "baseline_framework"), TEXT),
    **dict.fromkeys(("device", "cluster", "framework", "size"), TEXT),
    "shapes": WHOLE,
    **dict.fromkeys(("speedup", "speedup_low", "speedup_high", "datasheet_speedup"), REAL),
    **dict.fromkeys(("baseline_share_of_peak", "share_of_peak", "work_from", "work_to"), REAL),
    "caveat": TEXT,
}
# Shapes that differ only in their tokens run the same kernels, so they are not independent evidence.
_FAMILY_COLUMNS = {"gemm": ("n", "k"), "attention": ("heads", "kv_heads", "head_dim", "window")}

Floats = NDArray[np.float64]


@dataclass(frozen=True, slots=True)
class _Side:
    """One series."""

    device: Device
    cluster: str | None
    framework: str | None
    shapes: pl.DataFrame

    def labels(self, prefix: str = "") -> dict[str, str | None]:
        names = {"device": self.device.id, "cluster": self.cluster, "framework": self.framework}
        return {prefix + name: value for name, value in names.items()}


def generation_order(device: Device) -> tuple[bool, int, float, float, str]:
    """A key that sorts devices from the oldest and slowest. Those of unknown age come last."""
    return device.year is None, device.year or 0, device.peak("fp16") or 0, device.memory_gb_per_s or 0, device.id


def compare(shapes: pl.DataFrame, catalogue: Catalogue, *, baseline: str | None = None, seed: int = 0) -> pl.DataFrame:
    """Speed-ups between devices, and between the clusters of a device, by operation and size.

    `shapes` has one row per series and shape. The older device is the baseline, unless one is named.
    """
    # A collective seen from one rank includes its wait for the others, and an unnamed device could be anything.
    comparable = shapes.lazy().filter(
        pl.col("timing") != "upper_bound", ~pl.col("device").str.starts_with(UNNAMED_PREFIX)
    )
    sized = comparable.select(*SERIES, *SHAPE_KEY, "time_us", work(), flops(), memory_bytes(), link_bytes())
    rows = [
        {"op": op, "dtype": dtype, "timing": timing, **row}
        for (op, dtype, timing), group in sized.collect().group_by("op", "dtype", "timing")
        for before, after in _pairs(_sides(group, op, dtype, catalogue), baseline)
        for row in _by_size(before, after, seed)
    ]
    return pl.DataFrame(rows, COMPARISON_COLUMNS).sort("op", "dtype", "timing", maintain_order=True)


def _sides(group: pl.DataFrame, op: str, dtype: str | None, catalogue: Catalogue) -> list[_Side]:
    """The series of one operation, dtype and timing, in the order of their generations."""
    if group.select("device", "cluster").n_unique() == 1:
        return []
    family = FAMILIES[op]
    numbered = group.select(
        *("device", "cluster", "framework", "nodes", "time_us", "work", "flops", "memory_bytes", "link_bytes"),
        shape_id=pl.struct(SHAPES[family]).rank("dense"),
        family_id=pl.struct(_FAMILY_COLUMNS.get(family, SHAPES[family])).rank("dense"),
    )
    sides = []
    for (name, cluster, framework), rows in numbered.partition_by(
        "device", "cluster", "framework", as_dict=True
    ).items():
        device = catalogue.resolve(name)
        kept = rows.select("shape_id", "family_id", "work", "time_us", ideal_us=_ideal_us(device, family, dtype))
        sides.append(_Side(device, cluster, framework, kept))
    return sorted(sides, key=lambda side: (generation_order(side.device), side.cluster or "", side.framework or ""))


def _ideal_us(device: Device, family: Family, dtype: str | None) -> pl.Expr:
    """A shape's time at the datasheet's peaks; null where the datasheet is silent, as it is on links between nodes."""

    def at_rate(amount: str, rate: float | None, per_us: float) -> pl.Expr:
        return pl.col(amount) / pl.lit(rate and rate * per_us, REAL)

    if family == "collective":
        link = at_rate("link_bytes", device.link_gb_per_s, BYTES_PER_US_PER_GB_PER_S)
        return pl.when(pl.col("nodes").fill_null(1) == 1, link > 0).then(link)
    memory = at_rate("memory_bytes", device.memory_gb_per_s, BYTES_PER_US_PER_GB_PER_S)
    if family == "memory":
        return memory
    compute = at_rate("flops", device.peak(dtype), FLOPS_PER_US_PER_TFLOPS)
    return pl.when(compute.is_not_null(), memory.is_not_null()).then(pl.max_horizontal(compute, memory))


def _pairs(sides: list[_Side], baseline: str | None) -> Iterator[tuple[_Side, _Side]]:
    """Each place, a device in a cluster, against the nearest of those before it that it shares shapes with."""
    places: dict[tuple[str, str | None], list[_Side]] = {}
    for side in sorted(sides, key=lambda side: side.device.id != baseline):
        places.setdefault((side.device.id, side.cluster), []).append(side)
    baselines: list[list[_Side]] = []
    for (device, _), newer in places.items():
        matches = filter(None, (_like_series(older, newer) for older in reversed(baselines)))
        for pairs in reversed(list(islice(matches, MOST_BASELINES))):
            yield from pairs
        if baseline in (None, device):
            baselines.append(newer)


def _like_series(older: list[_Side], newer: list[_Side]) -> list[tuple[_Side, _Side]]:
    """Two places' series of the same framework; failing those, the two that share most shapes."""
    sharing = [pair for pair in product(older, newer) if _shared_count(pair)]
    alike = [(before, after) for before, after in sharing if before.framework == after.framework]
    return alike or sorted(sharing, key=_shared_count, reverse=True)[:1]


def _shared_count(pair: tuple[_Side, _Side]) -> int:
    before, after = (side.shapes["shape_id"].to_numpy() for side in pair)
    return int(np.isin(before, after).sum())


def _by_size(before: _Side, after: _Side, seed: int) -> Iterator[dict[str, Any]]:
    """A row for all shared shapes, then one for each third of them. Thirds are by work, which favours neither side."""
    shared = after.shapes.join(before.shapes, on="shape_id", suffix="_before").sort("work", "shape_id")
    columns = {name: shared[name].to_numpy() for name in shared.columns}
    everything = np.arange(len(shared))
    bands = {ALL_SIZES: everything}
    if len(shared) >= MIN_SHAPES_FOR_SIZES:
        bands |= dict(zip(SIZES, np.array_split(everything, len(SIZES)), strict=True))
    labels = before.labels("baseline_") | after.labels() | {"caveat": _caveat(before, after)}
    for size, members in bands.items():
        yield {**labels, "size": size, **_statistics({name: cells[members] for name, cells in columns.items()}, seed)}


def _caveat(before: _Side, after: _Side) -> str | None:
    if before.framework == after.framework:
        return None
    return f"frameworks differ: {before.framework or 'none named'} and {after.framework or 'none named'}"


def _statistics(shared: dict[str, NDArray[Any]], seed: int) -> dict[str, float | None]:
    log_speedups = np.log(shared["time_us_before"] / shared["time_us"])
    low, high = speedup_interval(log_speedups, shared["family_id"], seed)
    return {
        "shapes": len(log_speedups),
        "speedup": float(np.exp(log_speedups.mean())),
        "speedup_low": low,
        "speedup_high": high,
        "datasheet_speedup": _geometric_mean(shared["ideal_us_before"] / shared["ideal_us"]),
        "baseline_share_of_peak": _geometric_mean(100 * shared["ideal_us_before"] / shared["time_us_before"]),
        "share_of_peak": _geometric_mean(100 * shared["ideal_us"] / shared["time_us"]),
        "work_from": float(shared["work"][0]),
        "work_to": float(shared["work"][-1]),
    }


def _geometric_mean(ratios: Floats) -> float | None:
    """None unless every shape has a figure: a mean over some of them would not describe the row."""
    return float(np.exp(np.log(ratios).mean())) if np.all(ratios > 0) else None


def speedup_interval(logs: Floats, families: NDArray[Any], seed: int) -> tuple[float | None, float | None]:
    """The bootstrap interval of exp(mean), resampling whole families of shapes."""
    if len(logs) < MIN_SHAPES_FOR_INTERVAL:
        return None, None
    generator = np.random.default_rng(seed)
    distinct, members = np.unique(families, return_inverse=True)
    if len(distinct) < MIN_FAMILIES:
        members = np.arange(len(logs))
    blocks = (generator.permutation(members.max() + 1) % MAX_BLOCKS)[members]
    sums, counts = np.bincount(blocks, logs), np.bincount(blocks)
    drawn = generator.integers(len(sums), size=(RESAMPLES, len(sums)))
    tail = _expanded_tail(len(sums))
    low, high = np.exp(np.quantile(sums[drawn].sum(axis=1) / counts[drawn].sum(axis=1), [tail, 1 - tail]))
    return float(low), float(high)


def _expanded_tail(units: int) -> float:
    """Plain percentiles are too narrow in small samples. Hesterberg's expansion gives them a t interval's width."""
    return float(ndtr(np.sqrt(units / (units - 1)) * stdtrit(units - 1, (1 - CONFIDENCE) / 2)))
