"""Figures and names as a finding writes them."""

import math
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from textwrap import shorten

import numpy as np
import polars as pl

from calib.calibrate.drift.periods import Array, Period, Records, dimension, series_frame
from calib.warehouse.operations import describe_shape, link_bytes
from calib.warehouse.runs import RUN_OP

NAMED, NAMED_HOSTS = 3, 4
LONGEST_NAME = 80
SMALL_BYTES = 2**22
FACTOR_FROM = 2.0  # below it, a change reads better as a percentage


def direction(log_ratio: float) -> str:
    """`slower` or `faster`."""
    return "slower" if log_ratio > 0 else "faster"


def change(log_ratio: float) -> str:
    """Such as `19.2% slower` or `6.0× slower`."""
    factor = math.exp(abs(log_ratio))
    size = f"{factor:,.1f}×" if round(factor, 1) >= FACTOR_FROM else f"{abs(math.expm1(log_ratio)):.1%}"
    return f"{size} {direction(log_ratio)}"


def figure(value: float) -> str:
    """Three significant digits or more, with no exponent."""
    return f"{value:,.0f}" if value >= 99.95 else np.format_float_positional(value, 3, fractional=False, trim="-")


def _time_unit(time_us: float) -> tuple[float, str]:
    return (1e6, "s") if time_us >= 999_500 else (1e3, "ms") if time_us >= 999.5 else (1, "µs")


def added(delta_us: float) -> str:
    """Such as `+7.4 ms`."""
    scale, unit = _time_unit(abs(delta_us))
    return f"{'+' if delta_us >= 0 else '−'}{figure(abs(delta_us) / scale)} {unit}"


def times(before_us: float, after_us: float) -> str:
    """Such as `77.5 → 117 ms`."""
    scale, unit = _time_unit(min(before_us, after_us))
    return f"{figure(before_us / scale)} → {figure(after_us / scale)} {unit}"


def listed(noun: str, names: Iterable[str]) -> str:
    """Such as `hosts a, b, c, d and 60 more`."""
    ordered = sorted(names)
    more = f" and {len(ordered) - NAMED_HOSTS} more" if len(ordered) > NAMED_HOSTS else ""
    return f"{noun}{'s' * (len(ordered) > 1)} {', '.join(ordered[:NAMED_HOSTS])}{more}"


def first_few(texts: Sequence[str]) -> str:
    """Such as `a; b; c and 2 more`."""
    return "; ".join(texts[:NAMED]) + (f" and {len(texts) - NAMED} more" if len(texts) > NAMED else "")


def short_path(path: str) -> str:
    """A file with its folder, which often is its week."""
    return "/".join(PurePath(path).parts[-2:])


def _size(size_bytes: int) -> str:
    power = min(int(math.log2(max(size_bytes, 1))) // 10, 3)
    return f"{figure(size_bytes / 1024**power)} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def scale_and_sizes(shapes: Records) -> str:
    """Collectives of one scale in order of size, such as `128 ranks on 16 nodes, 64 MiB to 1 GiB`."""
    ranks, nodes, sizes = (dimension(shapes, name) for name in ("ranks", "nodes", "bytes"))
    on_nodes = f" on {nodes[0]} node{'s' * int(nodes[0] > 1)}" if nodes[0] > 0 else ""
    return f"{ranks[0]} ranks{on_nodes}, {' to '.join(dict.fromkeys(map(_size, sizes[[0, -1]].tolist())))}"


def bandwidths(period: Period, shapes: Records, before_us: Array, after_us: Array) -> str:
    """The bus bandwidth at the last of some sizes, and the times too for a small size."""
    carried = pl.when(link_bytes() > 0).then(link_bytes()).otherwise("bytes")
    size_bytes = series_frame(period.series, shapes[-1:], {}).select(carried).item() or 0
    before, after = (size_bytes / time_us[-1] / 1e3 for time_us in (before_us, after_us))
    latency = f", {times(before_us[-1], after_us[-1])}" if dimension(shapes, "bytes")[-1] <= SMALL_BYTES else ""
    return f"{figure(before)} → {figure(after)} GB/s{latency}"


def shape_names(period: Period, shapes: Records) -> list[str]:
    """Some of a period's shapes, as a person would write them."""
    if period.series.op == RUN_OP:
        names = [period.operators[code] for code in shapes["operator"].tolist()]
        return [shorten(name, LONGEST_NAME, placeholder="", break_on_hyphens=False) for name in names]
    return series_frame(period.series, shapes, period.operators).select(describe_shape()).to_series().to_list()
