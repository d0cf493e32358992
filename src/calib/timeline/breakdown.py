"""Where traced steps' time goes: to which operators, at what rates, and in waiting for which rank."""

from collections.abc import Callable

import polars as pl

from calib.warehouse.columns import REAL, SHAPE_KEY
from calib.warehouse.operations import FAMILIES, describe_shape, in_family
from calib.warehouse.traits import TRAITS

Predictor = Callable[[pl.DataFrame], pl.DataFrame]

_REQUEST = ("op", "dtype", "device", "cluster", "framework", "timing", *SHAPE_KEY, *TRAITS)
OUTSIDE_SHARE = 0.1  # of the kernel time, to be worth a warning when no step holds it
OVERRUN = 1.05  # kernels that take this many times their markers' length show that the host runs ahead

_time_us = pl.col("time_us")
_busy_us = pl.col("compute_us") + pl.col("exposed_communication_us")


def counted_steps(steps: pl.DataFrame) -> pl.DataFrame:
    """The marked steps, with `step_us`, and `idle_us` as all of it with no kernel. A trace with none is one step."""
    step = pl.col("step")
    marked = step.is_not_null()
    unmarked_only = ~(marked & (_busy_us > 0)).any() & (~marked).any()
    # The profiler stops just after its last step has begun, which leaves a marker with no work.
    cut_short = ((step > step.filter(_busy_us > 0).max()) & (step == step.max())).over("source_id").fill_null(False)
    step_us = pl.coalesce("step_time_us", _busy_us + pl.col("idle_us").fill_null(0))
    return steps.filter(marked != unmarked_only.over("source_id"), ~cut_short).with_columns(
        step_us=step_us, idle_us=(step_us - _busy_us).clip(lower_bound=0)
    )


def outside_share(steps: pl.DataFrame) -> float:
    """The share of the kernel time that no counted step launched, or 0 if it is too little to mislead."""
    inside_us, all_us = (frame.select(_busy_us.sum()).item() for frame in (counted_steps(steps), steps))
    return float(1 - inside_us / all_us) if all_us - inside_us > OUTSIDE_SHARE * all_us else 0.0


def host_runs_ahead(counted: pl.DataFrame) -> bool:
    """Whether steps' kernels outlast their markers, as when nothing synchronises. Markers then time only the host."""
    return bool(counted.select(_busy_us.sum() > OVERRUN * pl.col("step_us").sum()).item())


def shape_text() -> pl.Expr:
    """A row's dimensions, such as `m=512 n=4096 k=4096`; null if it has none."""
    text = pl.when(in_family("memory")).then(pl.format("bytes={}", "bytes")).otherwise(describe_shape())
    return pl.when(pl.col("op").is_in(FAMILIES), text != "").then(text.str.replace(" batch=1( |$)", "$1"))


def duration(time_us: float) -> str:
    """A time's size with a fitting unit, such as `7.4 ms`."""
    size = abs(time_us)
    value, unit = (size / 1e6, "s") if size >= 1e6 else (size / 1e3, "ms") if size >= 1e3 else (size, "us")
    return f"{value:,.0f} {unit}" if value >= 100 or unit == "us" else f"{value:.{2 if unit == 's' else 1}f} {unit}"


def with_predictions(calls: pl.DataFrame, predict: Predictor) -> pl.DataFrame:
    """Add `predicted_us`: the time of all of a row's `calls`, if a model covers its shape."""
    shapes = calls.filter(pl.col("sized_us").is_not_null()).select(_REQUEST).unique()
    if shapes.is_empty():
        return calls
    shapes = shapes.with_columns(predict(shapes)["predicted_us"])
    joined = calls.join(shapes, on=_REQUEST, how="left", nulls_equal=True)
    return joined.with_columns(pl.col("predicted_us") * pl.col("calls"))


def rank_operators(calls: pl.DataFrame) -> pl.DataFrame:
    """One row per source and name, the costliest first. Rates are over the time whose work is known."""
    if "predicted_us" not in calls.columns:
        calls = calls.with_columns(predicted_us=pl.lit(None, REAL))
    op, sized_us, predicted = pl.col("op").drop_nulls(), pl.col("sized_us").sum(), pl.col("predicted_us")

    def rate(amount: str, per_us: float) -> pl.Expr:
        return pl.when(pl.col(amount).sum() > 0, sized_us > 0).then(pl.col(amount).sum() / sized_us / per_us)

    has_prediction = (predicted.count() > 0) & (_time_us.sum() > 0)
    named = calls.group_by("source_id", "path", "rank", "device", "name").agg(
        op=pl.when(op.n_unique() == 1).then(op.first()),
        calls=pl.col("calls").sum(),
        time_us=_time_us.sum(),
        tflop_per_s=rate("flops", 1e6),
        gb_per_s=rate("memory_bytes", 1e3),
        predicted_us=pl.when(has_prediction).then(predicted.sum()),
        predicted_pct=pl.when(has_prediction).then(
            100 * _time_us.filter(predicted.is_not_null()).sum() / _time_us.sum()
        ),
    )
    share = (100 * _time_us / _time_us.sum().over("source_id")).fill_nan(None).alias("share_pct")
    named = named.insert_column(named.get_column_index("time_us") + 1, share)
    return named.sort("source_id", "time_us", "name", descending=(False, True, False))


def stragglers(waits: pl.DataFrame) -> pl.DataFrame:
    """Per job: its `straggler`, the time that the others waited for it, and that time's share of all waiting."""
    caused_us = pl.col("caused_us")
    totals = waits.filter(pl.col("waiting_us") > 0).group_by("job", straggler="waited_for")
    return (
        totals.agg(caused_us=pl.col("waiting_us").sum())
        .with_columns(caused_pct=100 * caused_us / caused_us.sum().over("job"))
        .sort(-caused_us, "straggler")
        .unique("job", keep="first", maintain_order=True)
    )
