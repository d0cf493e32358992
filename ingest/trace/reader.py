"""Reads a trace into the warehouse's tables."""

from pathlib import Path

import polars as pl

from calib.ingest.content import Content
from calib.ingest.operator_tables import built_in_tables
from calib.ingest.reading import Reading, ReadOptions
from calib.ingest.spool import SpillStore, Spool, Table, table_of
from calib.ingest.trace import origin
from calib.ingest.trace.analysis import Analysis, analyse
from calib.ingest.trace.integrity import refuse_merged_ranks
from calib.ingest.trace.kernels import kernel_names, kernel_totals
from calib.ingest.trace.kineto.parser import parse
from calib.ingest.trace.kineto.recognition import lookalike, starts_like_a_trace
from calib.ingest.trace.operators.calls import Describer
from calib.ingest.trace.timeline import Role, Timeline


def recognises(content: Content) -> bool:
    """Whether the file starts like a trace, or like a file that people mistake for one."""
    return starts_like_a_trace(content) or lookalike(content) is not None


def read(content: Content, options: ReadOptions, scratch: Path) -> Reading:
    """Read a trace in one pass."""
    with SpillStore(scratch) as spill:
        return _read(content, options, spill)


def _read(content: Content, options: ReadOptions, spill: SpillStore) -> Reading:
    timeline, envelope, repairs = parse(content, spill)
    refuse_merged_ranks(timeline)
    events = spill.thread.submit(table_of, timeline.events, spill.scratch)
    analysis = analyse(Describer(timeline, envelope, options.operators.before(built_in_tables())))

    name, (first_ns, last_ns) = origin.device_name(timeline, envelope), origin.time_span(timeline)
    traits = origin.job_traits(timeline, envelope, name)
    job = traits and origin.job_mark(traits, envelope.base_ns + first_ns)
    mark = job or content.identity()[0][:8]
    if analysis.timing == "host":
        device = origin.cpu_spelling(envelope, options.device, mark)
    else:
        device = origin.device_spelling(name, options.device, mark)
    summary = {
        "timing": analysis.timing,
        "traits": traits,
        "job_name": envelope.job_name,
        "began_ns": envelope.base_ns + first_ns,
        "ended_ns": envelope.base_ns + last_ns,
        "has_kernels": True,
    }
    return Reading(
        kind="pytorch_trace",
        tables=analysis.tables
        | {
            "measurements": table_of(analysis.measurements(device), spill.scratch),
            "events": events.result(),
            **_timeline_tables(timeline, analysis.kernels, envelope.base_ns),
            "traces": pl.DataFrame([summary], schema_overrides={"traits": pl.String, "job_name": pl.String}),
        },
        device_name=name,
        rank=envelope.rank,
        world_size=envelope.world_size,
        hosts=envelope.host,
        job=job,
        driver=envelope.driver,
        version=envelope.version,
        measured_at=envelope.moment(first_ns),
        warnings=(*repairs, *_warnings(timeline, analysis), *envelope.warnings),
    )


def _timeline_tables(timeline: Timeline, kernels: Spool, base_ns: int) -> dict[str, Table]:
    scratch = timeline.spill.scratch
    roles = pl.col("role").replace_strict({role.value: role.name.lower() for role in Role}, return_dtype=pl.String)
    labels = timeline.labels.select("category", "name", "pid", "tid", "step", roles, base_ns=base_ns)
    tables: dict[str, Table] = {"event_labels": labels.with_row_index("label_id")}
    if not kernels.rows:
        return tables
    return tables | {
        "kernels": table_of(kernels, scratch),
        "kernel_totals": table_of(kernel_totals(kernels), scratch),
        "kernel_names": kernel_names(timeline, base_ns),
        "stream_waits": table_of(timeline.stream_waits, scratch),
    }


def _warnings(timeline: Timeline, analysis: Analysis) -> list[str]:
    warnings = []
    if timeline.timeless_events:
        warnings.append(f"Events with no usable ts or dur ({timeline.timeless_events:,}) are counted, but not timed.")
    if untimed := analysis.untimed_kernels:
        warnings.append(f"Kernels with no time ({untimed:,}) are counted, but never fitted.")
    if overruns := analysis.overrunning_kernels:
        warnings.append(
            f"Kernels that run far past the next one on their stream ({overruns:,}) are cut there, and not fitted."
        )
    if analysis.launch_times:
        warnings.append("A job on an accelerator, but with no kernels: its times are launch times, and aren't fitted.")
    return warnings
