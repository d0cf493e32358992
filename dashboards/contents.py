"""What the page and the summaries are made from: frames of results that were computed elsewhere."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime

import polars as pl

from calib.warehouse.columns import FLAG, MOMENT, REAL, SERIES, SHAPE_COLUMNS, TEXT, WHOLE, Schema, conform
from calib.warehouse.devices import Catalogue


def _columns(text: str = "", real: str = "", whole: str = "", flag: str = "") -> dict[str, pl.DataType]:
    kinds = ((text, TEXT), (real, REAL), (whole, WHOLE), (flag, FLAG))
    return {name: dtype for names, dtype in kinds for name in names.split()}


_SERIES = _columns(text=" ".join(SERIES))
_ERRORS = _columns(real="mape mape_low mape_high median_error median_error_low median_error_high", whole="shapes")
_ACCEPTANCE = _columns(text="change_id summary note", flag="accepted gate")

FRAMES: Mapping[str, Schema] = {
    "devices": _columns(text="device", whole="rows"),  # the oldest generation first
    "accuracy": _SERIES | _ERRORS | _columns(
        text="note",
        real="bias p90_error linear_mape noise time_share_pct repeat_error",
        whole="calls held_out_shapes",
        flag="opaque",
    ),
    "held_out": _SERIES | dict(SHAPE_COLUMNS) | _columns(
        text="operator path", real="time_us predicted_us low_us high_us"
    ),
    "parameters": _SERIES | _columns(text="parameter unit", real="value share_of_peak", whole="ranks nodes"),
    "drift": _SERIES | _ACCEPTANCE | _columns(
        text="before after verdict direction affected changed_with moved_most to_settle cause_id method path",
        real="ratio ratio_low ratio_high affected_ratio delta_us",
        whole="shapes",
    ),
    "cost": _SERIES | _columns(
        text="week period version change_id verdict note summary hosts method",
        real="cost cost_low cost_high baseline_cost margin",
        whole="shapes",
        flag="undated",
    ),
    "prospective": _SERIES | _ERRORS | _columns(text="period"),
    "lost": _SERIES | _ACCEPTANCE | _columns(text="last_week"),
    "speedups": _SERIES | _columns(
        text="baseline_device baseline_cluster baseline_framework size caveat",
        real="speedup speedup_low speedup_high datasheet_speedup",
        whole="shapes",
    ),
    "transfers": _ERRORS | _columns(text="op dtype framework timing baseline_device device", real="bias"),
    "run_groups": _columns(
        text="by group metric device cluster", real="q1 median q3 median_low median_high", whole="runs unfinished"
    ),
    "runs": _columns(text="run model device cluster", real="tokens_per_s_per_gpu", whole="n_gpus"),
    "scaling": _columns(text="device cluster model", real="median", whole="n_gpus"),
    "forecasts": _columns(text="run device cluster", real="step_time_s predicted_step_time_s"),
    "steps": _columns(
        text="path job device cluster bottleneck",
        real="compute_us communication_us exposed_communication_us waiting_us idle_us",
        whole="source_id rank step waited_for straggler",
    ),
    "stragglers": _columns(text="job", real="caused_pct", whole="straggler"),
    "job_steps": _SERIES | _columns(
        text="period change_id", real="step_us compute_us exposed_communication_us idle_us"
    ),
    "diffs": _columns(
        text="change_id by name short_name status cause",
        real="before_us after_us delta_us delta_low_us delta_high_us before_calls after_calls",
        whole="rank",
    ),
    "headroom": _columns(
        text="change_id operator dtype shape basis hint",
        real="time_us peak_pct attainable_us recoverable_us",
        whole="source_id rank calls",
    ),
    "bandwidths": _columns(
        text="change_id", real="before_gb_per_s after_gb_per_s slowest_gb_per_s", whole="ranks nodes bytes"
    ),
    "operators": _columns(
        text="name op", real="time_us share_pct tflop_per_s gb_per_s", whole="source_id rank calls"
    ),
    "sources": {"measured_at": MOMENT} | _columns(
        text="path kind device cluster version message", whole="source_id rows"
    ),
    "coverage": _columns(text="path device cluster advice", real="covered_pct"),
    "exclusions": _columns(text="reason op dtype device cluster path", whole="rows"),
    "refusals": _columns(text="path status message"),
}  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Contents:
    """The frames of `FRAMES`, each fetched when it is first needed. One that has no loader is empty."""

    loaders: Mapping[str, Callable[[], pl.DataFrame]]
    catalogue: Catalogue
    release: str
    calibration_id: int | None = None
    calibrated_at: datetime | None = None
    _loaded: dict[str, pl.DataFrame] = field(default_factory=dict, init=False, repr=False)

    def __getitem__(self, name: str) -> pl.DataFrame:
        if name not in self._loaded:
            self._loaded[name] = _fitted_to(FRAMES[name], self.loaders.get(name, pl.DataFrame)())
        return self._loaded[name]


def _fitted_to(schema: Schema, frame: pl.DataFrame) -> pl.DataFrame:
    """The schema's columns, with null for the numbers that JSON and plots have no place for."""
    if frame.is_empty():
        return pl.DataFrame(schema=schema)
    return conform(frame, schema).select(*schema).with_columns(pl.when(pl.col(REAL).is_finite()).then(pl.col(REAL)))


def series_name() -> pl.Expr:
    """A row's series in words, such as `gemm bf16 on h100_sxm at site-a with vllm (kernel)`. Links use it too."""
    timing = pl.when(~pl.col("timing").is_in(["benchmark", "run", "step"])).then(pl.format("({})", "timing"))
    places = (
        pl.format(f"{word} {{}}", name) for word, name in (("on", "device"), ("at", "cluster"), ("with", "framework"))
    )
    return pl.concat_str("op", "dtype", *places, timing, separator=" ", ignore_nulls=True).alias("series")
