"""From a timeline to the warehouse's tables, a piece of the trace at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import polars as pl

from calib.ingest.spool import Spool
from calib.ingest.trace.attribution import kernel_work
from calib.ingest.trace.coverage import coverage, time_by_reason
from calib.ingest.trace.host import drives_a_device, host_work
from calib.ingest.trace.kernels import kernel_rows
from calib.ingest.trace.measurements import gather_calls, too_fast_for_a_cpu
from calib.ingest.trace.operators.calls import Describer
from calib.ingest.trace.operators.collectives import settle_collectives
from calib.ingest.trace.steps import busy_intervals, step_figures
from calib.ingest.trace.timeline import Role
from calib.warehouse import operations
from calib.warehouse.columns import MEASUREMENT_COLUMNS

LAUNCH_TIME = "a launch time: the job ran on a device whose kernels the trace lacks"


@dataclass(frozen=True, kw_only=True)
class Analysis:
    """What a trace's device did."""

    timing: Literal["kernel", "host"]
    calls: Spool
    kernels: Spool  # with no batch, if the trace has neither kernels nor copies
    tables: dict[str, pl.DataFrame]  # the short ones
    launch_times: bool  # a GPU job recorded without its kernels
    untimed_kernels: int
    overrunning_kernels: int

    def measurements(self, device: str) -> Iterator[pl.DataFrame]:
        """The batches of the measurements table."""
        excluded = pl.lit(LAUNCH_TIME) if self.launch_times else pl.col("excluded")
        return (batch.with_columns(excluded=excluded, device=pl.lit(device)) for batch in self.calls)


def analyse(describer: Describer) -> Analysis:
    """Measure a trace's kernels, or if it has none, its operators."""
    timeline = describer.timeline
    timing: Literal["kernel", "host"] = "kernel" if timeline.spans[Role.KERNEL].rows else "host"
    measured, busy, collectives, times = Spool(timeline.spill), Spool(timeline.spill), [], []
    kernels = Spool(timeline.spill)
    overhead_ns = untimed = overruns = 0
    launch_times = timing == "host" and drives_a_device(timeline)
    for work in timeline.spill.one_ahead((kernel_work if timing == "kernel" else host_work)(describer)):
        callees = describer.callees(work.rows.filter(pl.col("call").is_not_null()))
        calls = gather_calls(work, callees, timeline).with_columns(timing=pl.lit(timing))
        if work.launched is not None:
            kernels.append(kernel_rows(work.launched, calls, timeline))
        # Collectives are numbered across the whole trace, so they wait for its end.
        collectives.append(calls.filter(operations.in_family("collective")))
        measured.append(_stored(calls.filter(~operations.in_family("collective"))))
        times.append(time_by_reason(work, callees, timeline))
        busy.append(busy_intervals(work))
        overhead_ns += work.overhead_ns
        untimed += int((work.rows["reason"] == "no_time").sum())
        overruns += int(work.rows["overran"].sum())
        launch_times = launch_times or (timing == "host" and too_fast_for_a_cpu(calls))
    if timing == "host" and timeline.spans[Role.COPY].rows:  # copies without kernels, which belong to no call
        copies = (work.launched for work in kernel_work(describer) if work.launched is not None)
        kernels = Spool(timeline.spill, (kernel_rows(rows, calls, timeline) for rows in copies))
    if len(waiting := pl.concat(collectives)):
        measured.append(_stored(settle_collectives(waiting, describer.envelope)))

    tables = {"coverage": coverage(pl.concat(times), timeline, overhead_ns=overhead_ns, launch_times=launch_times)}
    if not launch_times:
        tables["steps"] = step_figures(busy, timeline)
    return Analysis(
        timing=timing,
        calls=measured,
        kernels=kernels,
        tables=tables,
        launch_times=launch_times,
        untimed_kernels=untimed,
        overrunning_kernels=overruns,
    )


def _stored(calls: pl.DataFrame) -> pl.DataFrame:
    return calls.select(column for column in calls.columns if column in MEASUREMENT_COLUMNS or column == "call_id")
