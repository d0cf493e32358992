"""The stored timeline: each kernel, copy and memset with its launch and its call, and their totals by step."""

from collections.abc import Iterator

import polars as pl

from calib.ingest.spool import Spool, slices
from calib.ingest.trace.operators.calls import CALLEE
from calib.ingest.trace.timeline import DURATION_NS, Role, Timeline

_CALL = ("call", *CALLEE)
_TOTAL_KEY = ("step", "label_id", "operator", "op", "communication")


def kernel_rows(launched: pl.DataFrame, calls: pl.DataFrame, timeline: Timeline) -> pl.DataFrame:
    """One piece's rows of the `kernels` table."""
    rows = launched.join(calls.select(*_CALL, "call_id", "operator", "op"), on=_CALL, how="left")
    timed, has_launch = pl.col("end") != 0, pl.col("launch_end") != 0
    return rows.select(
        "step",
        "call_id",
        "op",
        label_id="kernel_label",
        operator=pl.coalesce("operator", pl.when("owned").then(timeline.label("name"))),
        communication="collective",
        start_ns=pl.when(timed).then("start"),
        duration_ns=pl.when(timed).then(DURATION_NS),
        launch_label_id="launch_label",
        launch_ns=pl.when(has_launch).then("asked_at"),
    )


def kernel_totals(kernels: Spool) -> Iterator[pl.DataFrame]:
    """The batches of the `kernel_totals` table."""
    parts = Spool(
        kernels.spill,
        (batch.group_by(_TOTAL_KEY).agg(calls=pl.len(), time_ns=pl.sum("duration_ns")) for batch in kernels),
    )
    for _, (rows,) in slices("step", parts):
        yield rows.group_by(_TOTAL_KEY).sum().sort(_TOTAL_KEY)


def kernel_names(timeline: Timeline, base_ns: int) -> pl.DataFrame:
    """The `kernel_names` table: each name on each stream."""
    labels = timeline.labels.with_row_index("label_id")
    on_device = labels.filter(pl.col("role").is_in([Role.KERNEL.value, Role.COPY.value]))
    # Early traces spell a stream "stream 7".
    number = pl.col("pid", "tid").str.extract("([0-9]{1,18})$").cast(pl.Int64)
    return on_device.with_columns(number).select(
        "label_id",
        "name",
        kind=pl.col("category").str.strip_prefix("gpu_"),
        device_index="pid",
        stream="tid",
        base_ns=pl.lit(base_ns, pl.Int64),
    )
