"""Synthetic inputs for the tests of the dashboard."""

import csv
import math

import polars as pl

from calib.dashboards.contents import Contents
from calib.warehouse.devices import built_in_catalogue

SCRIPT = "</script><script>window.hacked=1</script><img src=x onerror=window.hacked=1>"
TEX = r"$$\alpha$$ \(x\)"
FORMULA = "=1+1"
NOTE = "<b>new</b> $$driver$$"
ODD_SERIES = f"gemm bf16 on {SCRIPT} at {FORMULA}"
PLOT = """name => [...Bokeh.index].find(view => view.el.closest(`#chart-${name}`))"""
WEEKS = ("2026-03-02", "2026-03-09", "2026-03-16")
SERIES = {"op": "gemm", "dtype": "bf16", "device": "h100_sxm", "timing": "benchmark"}


def write_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, dict.fromkeys(name for row in rows for name in row))
        writer.writeheader()
        writer.writerows(rows)
    return path


def gemms(device, slowness=1.0, **labels):
    """24 shapes, off a smooth model by up to 3%."""
    shapes = [(128 * (1 + index), 1024 * (1 + index % 4), 1024 * (1 + index % 3)) for index in range(24)]
    return [
        {"op": "gemm", "dtype": "bf16", "device": device, "m": m, "n": n, "k": k, **labels}
        | {"time_us": round(slowness * (4 + m * n * k / 3e8) * (1 + 0.03 * math.sin(m)), 3)}
        for m, n, k in shapes
    ]


def all_reduces(device):
    return [
        {"op": "all_reduce", "dtype": "bf16", "device": device, "bytes": 2**power, "ranks": 8, "nodes": 1}
        | {"time_us": round(12 + 2**power / 2e5, 3)}
        for power in range(16, 28)
    ]


def contents(**frames):
    """Contents from rows given by hand."""
    loaders = {name: pl.DataFrame(rows, infer_schema_length=None).clone for name, rows in frames.items()}
    return Contents(loaders=loaders, catalogue=built_in_catalogue(), release="1.2.3")
