"""Where the time of traced steps went."""

import logging
from collections.abc import Iterable
from typing import Literal

import polars as pl

from calib.calibrate.steps_coverage import summarise_coverage
from calib.commands.calibration import find_models
from calib.commands.context import Context
from calib.timeline.breakdown import rank_operators, stragglers, with_predictions
from calib.timeline.headroom import headroom, merge_shapes, rank_kernels
from calib.warehouse.columns import SHAPE_COLUMNS
from calib.warehouse.errors import CalibError
from calib.warehouse.operations import in_family
from calib.warehouse.store import breakdown, traces
from calib.warehouse.store.traces import Grouping, Selection

log = logging.getLogger(__name__)


def steps(
    context: Context,
    by: Literal["step", "operator", "annotation", "collective", "kernel", "shape"] = "step",
    *,
    source: int | Iterable[int] | None = None,
    step: int | None = None,
) -> pl.DataFrame:
    """Where each trace's device time went, in all steps or in one."""
    selection = Selection(trace_ids(context, source), step)
    match by:
        case "step":
            return by_step(context, selection)
        case "operator" | "annotation":
            return by_operator(context, by, selection, predict=True)
        case "collective":
            return context.read(traces.collectives, selection)
        case "kernel":
            return by_kernel(context, selection)
        case "shape":
            return by_shape(context, selection)
    raise CalibError(f"Can't list steps by {by!r}. Choose step, operator, annotation, collective, kernel or shape.")


def trace_ids(context: Context, source: int | Iterable[int] | None) -> list[int] | None:
    """The chosen traces' ids, checked; None stands for all."""
    if source is None:
        return None
    wanted = [source] if isinstance(source, int) else list(source)
    known = set(context.read(traces.trace_ids))
    if unknown := [source_id for source_id in wanted if source_id not in known]:
        raise CalibError(f"No trace has the source id {unknown[0]!r}. `calib sources` lists them.")
    return wanted


def by_step(context: Context, selection: Selection) -> pl.DataFrame:
    """Each step's compute, communication and idle time."""
    return context.read(traces.step_rows, selection)


def by_operator(context: Context, by: Grouping, selection: Selection, *, predict: bool = False) -> pl.DataFrame:
    """Time and achieved rates by operator or annotation and, with `predict`, the latest calibration's times."""
    models = find_models(context) if predict else None
    calls = context.read(traces.calls, by, selection, shapes=models is not None)
    return rank_operators(with_predictions(calls, models.predict) if models else calls)


def by_shape(context: Context, selection: Selection) -> pl.DataFrame:
    """Each shape's time beside what its device can attain."""
    return _headroom(context, selection, context.read(breakdown.kernels_by_shape, selection, by_step=False))


def by_kernel(context: Context, selection: Selection) -> pl.DataFrame:
    """Each kernel's time, and its share of its shapes' headroom."""
    with context.database.reading() as connection:
        totals = breakdown.kernel_totals(connection, selection)
        if selection.sources is not None or totals.is_empty():
            traces.require_kernels(connection, selection.sources, totals=True)
        elif lacking := traces.without_kernels(connection, totals=True):
            log.warning("%d of the traces have no stored kernels. `calib ingest --reread` reads them.", len(lacking))
        kernels = breakdown.kernels_by_shape(connection, selection, by_step=False)
    return rank_kernels(totals, kernels, _headroom(context, selection, kernels))


def _headroom(context: Context, selection: Selection, kernels: pl.DataFrame) -> pl.DataFrame:
    shapes = merge_shapes(context.read(breakdown.calls, selection, by_step=False), kernels)
    if models := find_models(context):
        # A collective's time depends on its network, so only the same cluster's logs say what it could be.
        placed = in_family("collective") & pl.col("nodes").is_not_null()
        shapes = shapes.with_columns(network=pl.when(placed).then("cluster"))
        request = ("op", "dtype", "device", "network", *SHAPE_COLUMNS)
        asked = shapes.filter(in_family("gemm") | in_family("attention") | placed).select(request).unique()
        if len(asked):
            answers = models.predict_from_benchmarks(asked.rename({"network": "cluster"}))
            known = asked.with_columns(benchmark_us=answers["predicted_us"], benchmark=answers["basis"])
            shapes = shapes.join(known.filter(~answers["extrapolated"]), on=request, how="left", nulls_equal=True)
    return headroom(shapes, context.catalogue)


def name_stragglers(context: Context, source: int | Iterable[int] | None) -> pl.DataFrame:
    """For the job of each source, or of all: its straggler, and the collective with the longest wait."""
    sources = trace_ids(context, source)
    with context.database.reading() as connection:
        waits, longest = traces.waits(connection, sources), traces.longest_waits(connection, sources)
    return stragglers(waits).join(longest, on="job", maintain_order="left")


def coverage(context: Context) -> pl.DataFrame:
    """The share of each trace's time that is measured, and what would raise it."""
    return summarise_coverage(context.read(traces.coverage))
