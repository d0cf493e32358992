"""What a traced job would cost on another device, or with some of its kernels faster or slower."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Literal

import msgspec
import polars as pl

from calib.commands.context import Context
from calib.commands.outputs import safe_output
from calib.commands.steps import trace_ids
from calib.files import replace_atomically
from calib.options import PathLike
from calib.timeline.replay import PARTS, Rank, Replay, split_waiting
from calib.timeline.scaling import factors, with_call_times
from calib.warehouse.columns import REAL, TEXT, WHOLE, conform
from calib.warehouse.errors import CalibError
from calib.warehouse.store import timelines, traces
from calib.warehouse.store.database import Connection
from calib.warehouse.store.traces import Selection

MAX_FACTOR = 1_000_000
GROUPINGS = {"trace": (), "op": ("op", "dtype", "basis")}
STEP_COLUMNS = {
    "source_id": pl.Int32(),
    "rank": pl.Int32(),
    "step": WHOLE,
    **dict.fromkeys(("traced_us", "predicted_us", "low_us", "high_us", "speedup", "retimed_pct", "no_op_pct"), REAL),
    **{f"critical_{part}_pct": REAL for part in PARTS},
    **dict.fromkeys(("recorded_waits", "inferred_waits"), WHOLE),
    **dict.fromkeys(("path", "job", "device", "target_device"), TEXT),
}

Coster = Callable[[pl.DataFrame], pl.DataFrame]

log = logging.getLogger("calib")


def replay(
    context: Context,
    device: str | None = None,
    *,
    by: Literal["trace", "op", "step"] = "trace",
    source: int | Iterable[int] | None = None,
    step: int | None = None,
    cluster: str | None = None,
    framework: str | None = None,
    scale: Mapping[str, float] | None = None,
    trace: PathLike | None = None,
) -> pl.DataFrame:
    """The time that traces' calls would take on a device, or that their steps would take after a change."""
    if by not in (*GROUPINGS, "step"):
        raise CalibError(f"Can't replay by {by!r}. Choose trace, op or step.")
    if by != "step" and (scale or trace):
        raise CalibError("--scale and --trace retime steps, so they need --by step.")
    if device is None and (by != "step" or cluster or framework):
        raise CalibError("Name the device to cost the calls on with --device, or retime steps with --by step.")
    cost = None if device is None else _coster(context, device, cluster, framework)
    selection = Selection(trace_ids(context, source), step)
    if cost is None or by == "step":
        rows = _by_step(context, selection, _checked(scale or {}), cost, trace)
        return rows.with_columns(target_device=pl.lit(device and context.catalogue.resolve(device).id, TEXT))

    from calib.calibrate.replay import total_by

    return total_by(cost(context.read(traces.calls, "operator", selection, shapes=True)), *GROUPINGS[by])


def _coster(context: Context, device: str, cluster: str | None, framework: str | None) -> Coster:
    # Only a device needs the models, which are slow to import.
    from calib.calibrate.replay import cost_calls
    from calib.commands.calibration import models_of, required

    models, target = models_of(context, required(context, None)), context.catalogue.resolve(device).id
    known = sorted({*context.catalogue.devices, *(series.device for series in models.series)})
    if target not in known:
        raise CalibError(f"{device!r} has neither measurements nor a datasheet. Choose from {', '.join(known)}.")
    for name, label in {"cluster": cluster, "framework": framework}.items():
        labels = sorted({each for series in models.series if (each := getattr(series, name))})
        if label is not None and label not in labels:
            raise CalibError(f"No model has the {name} {label!r}. Those in use: {', '.join(labels) or 'none'}.")
    labelled = {"device": target, "cluster": cluster, "framework": framework}
    return partial(cost_calls, predict=models.predict, target=labelled)


def _checked(scale: Mapping[str, float]) -> Mapping[str, float]:
    for name, factor in scale.items():
        if not (name and isinstance(factor, int | float) and 0 <= factor <= MAX_FACTOR):
            raise CalibError(
                f"Can't scale {name!r} by {factor!r}. Give a name, and a factor from 0 to {MAX_FACTOR:,}: gemm=0.5."
            )
    return scale


def _by_step(
    context: Context, selection: Selection, scale: Mapping[str, float], cost: Coster | None, trace: PathLike | None
) -> pl.DataFrame:
    jobs = context.read(_replayable, selection.sources).partition_by("job_id", maintain_order=True)
    target = None if trace is None else _trace_path(context, trace, len(jobs))
    parts, matched = [pl.DataFrame(schema=STEP_COLUMNS)], set[str]()
    for job in context.progress(jobs, len(jobs), "Replaying"):
        ranks = [read_rank(context, row["source_id"], row["timing"], _lane(row)) for row in job.iter_rows(named=True)]
        traced = split_waiting(ranks)
        chosen = factors(scale, pl.concat(work.select("name", "operator", "op").unique() for work in traced))
        matched.update(chosen)
        scaled = math.prod(chosen.values(), start=pl.col("work_ns"))
        versions = _costed(context, job["source_id"].to_list(), traced, cost) if cost else {"predicted_us": traced}
        versions = {name: [work.with_columns(scaled) for work in works] for name, works in versions.items()}
        replays = {name: Replay(ranks, works) for name, works in versions.items()}
        numbers = job["chosen"].arg_true().to_list()
        for number in numbers:
            rows = _step_rows(replays, number, traced[number], versions["predicted_us"][number])
            rows = rows.join(job[number].select("source_id", "rank", "path", "job", "device"), how="cross")
            parts.append(conform(rows, STEP_COLUMNS).select(*STEP_COLUMNS))
        if target:
            document = replays["predicted_us"].chrome_trace(numbers, selection.step)
            if not document["traceEvents"]:
                raise CalibError(f"There is no step {selection.step} to write. `calib steps` lists the steps.")
            replace_atomically(target, msgspec.json.encode(document))
    for name in scale:
        if jobs and name not in matched:
            log.warning("No op, operator or kernel matches %r. `calib steps --by kernel` lists the kernels.", name)
    rows = pl.concat(parts)
    return rows if selection.step is None else rows.filter(step=selection.step)


def _replayable(connection: Connection, sources: Sequence[int] | None) -> pl.DataFrame:
    """The chosen traces and their peers. Those with no kernels stored are left out, unless they were asked for."""
    ranks, lacking = timelines.ranks(connection, sources), traces.without_kernels(connection)
    usable = ranks.filter(~pl.col("source_id").is_in(lacking))
    if sources is not None or usable.is_empty():
        traces.require_kernels(connection, ranks.filter("chosen")["source_id"].to_list())
    if left_out := len(ranks) - len(usable):
        log.warning(
            "Traces whose kernels aren't stored (%d) are left out. `calib ingest --reread` reads them.", left_out
        )
    return usable


def _trace_path(context: Context, name: PathLike, jobs: int) -> Path:
    if jobs > 1:
        raise CalibError(f"--trace writes one job, and {jobs} are chosen. Choose its ranks with --source.")
    return safe_output(context, name)


def _lane(row: Mapping[str, object]) -> str:
    return f"source {row['source_id']}" + ("" if row["rank"] is None else f", rank {row['rank']}")


def read_rank(context: Context, source_id: int, timing: str = "kernel", lane: str = "trace") -> Rank:
    """One trace's work and dependencies."""
    with context.database.reading() as connection:
        work = (timelines.cpu_work if timing == "host" else timelines.device_work)(connection, source_id)
        events, span = timelines.host_events(connection, source_id), timelines.host_span(connection, source_id)
    return Rank.of(lane, events, work, span)


def _costed(
    context: Context, sources: list[int], traced: list[pl.DataFrame], cost: Coster
) -> dict[str, list[pl.DataFrame]]:
    """The ranks' work with its predicted times, and with either end of their intervals."""
    calls = cost(context.read(timelines.shaped_calls, sources))
    return {
        name: [
            with_call_times(work, calls.filter(source_id=source_id).rename({name: "time_us"}))
            for source_id, work in zip(sources, traced, strict=True)
        ]
        for name in ("predicted_us", "low_us", "high_us")
    }


def _step_rows(replays: Mapping[str, Replay], number: int, traced: pl.DataFrame, work: pl.DataFrame) -> pl.DataFrame:
    traced_ns, kernel = pl.col("work_ns"), pl.col("kind") == "kernel"
    retimed = traced.with_columns(changed=traced["work_ns"] != work["work_ns"]).group_by("step")
    shares = retimed.agg(
        (100 * traced_ns.filter(which).sum() / traced_ns.sum()).fill_nan(None).alias(name)
        for name, which in (("retimed_pct", pl.col("changed")), ("no_op_pct", pl.col("op").is_null() & kernel))
    )
    steps = {name: each.steps(number) for name, each in replays.items()}
    rows = steps["predicted_us"].with_columns(**{name: each["predicted_us"] for name, each in steps.items()})
    return rows.join(shares, on="step", how="left", nulls_equal=True, maintain_order="left").with_columns(
        speedup=pl.when(pl.col("predicted_us") > 0).then(pl.col("traced_us") / pl.col("predicted_us"))
    )
