"""Sweeps as measurements, with the reason for each that isn't fit for modelling."""

import math
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import polars as pl

from calib.ingest.nccl.collective import UNMODELLED, name_collective, stored_dtype
from calib.ingest.nccl.placement import Placement, checked_placement, listed_placement
from calib.ingest.nccl.sweep import Half, Output, Row, Sweep, disagreement
from calib.ingest.reading import Reading, ReadOptions
from calib.ingest.sightings import SIGHTING_COLUMNS
from calib.warehouse.columns import MEASUREMENT_COLUMNS
from calib.warehouse.dtypes import DTYPES
from calib.warehouse.errors import InputError

MAX_DISAGREEMENT = 4.0  # beyond anything that rounding or an older bandwidth formula gives
MAX_WARNINGS = 10

_COLUMNS = (
    "op", "operator", "dtype", "device", "timing", "version", "measured_at", "bytes", "ranks", "nodes", "hosts",
    "in_place", "time_us", "excluded",
)  # fmt: skip
_SCHEMA = {name: MEASUREMENT_COLUMNS[name] for name in _COLUMNS}


def to_reading(output: Output, path: Path, options: ReadOptions) -> Reading:
    """The measurements of a file's sweeps."""
    timed = [replace(sweep, rows=[row for row in sweep.rows if row.halves]) for sweep in output.sweeps]
    if not (sweeps := [sweep for sweep in timed if sweep.rows]):
        causes = "".join(f" {warning[0].upper()}{warning[1:]}" for warning in output.warnings[:1])
        raise InputError(f"holds no timed row.{causes} Run the benchmark again, or remove the file.")
    records: list[tuple[object, ...]] = []
    sightings: list[tuple[object, ...]] = []
    warnings, placements = list(output.warnings), []
    for number, sweep in enumerate(sweeps, start=1):
        listed = listed_placement(sweep)
        collective = name_collective(sweep, listed.ranks, path, options.collective)
        placements.append(placement := checked_placement(listed, sweep, collective))
        records += _records(sweep, collective, placement)
        sightings += [(number, *_origin(sweep))] * (len(records) - len(sightings))
        warnings += (f"{sweep.place}: {caution}" for caution in _cautions(sweep, placement))
    columns = dict(zip(_COLUMNS, zip(*records, strict=True), strict=True))
    if len(warnings) > MAX_WARNINGS:
        warnings[MAX_WARNINGS:] = [f"... and {len(warnings) - MAX_WARNINGS} more warnings."]
    return Reading(
        kind="nccl_tests",
        tables={
            "measurements": pl.DataFrame(columns, schema=_SCHEMA),
            "sightings": pl.DataFrame(
                dict(zip(SIGHTING_COLUMNS, zip(*sightings, strict=True), strict=True)), SIGHTING_COLUMNS
            ),
        },
        device_name=next(filter(None, columns["device"]), None),
        world_size=max((placement.ranks for placement in placements if placement.ranks), default=None),
        hosts=",".join(sorted({member.host for sweep in sweeps for member in sweep.members})) or None,
        driver=output.driver,
        version=next(filter(None, columns["version"]), None),
        measured_at=next(filter(None, columns["measured_at"]), None),
        warnings=tuple(warnings),
    )


def _records(sweep: Sweep, collective: str, placement: Placement) -> Iterator[tuple[object, ...]]:
    op, unmodelled = UNMODELLED.get(collective, (collective, None))
    of_sweep = _sweep_exclusion(sweep, placement) or unmodelled
    device, hosts = " + ".join(placement.devices) or None, ",".join(placement.hosts) or None
    # One date for the run, so that a sweep across midnight on Sunday isn't split between two weeks.
    date = sweep.rows[0].measured_at or sweep.measured_at
    for row in sweep.rows:
        labels = (op, sweep.program, stored_dtype(row.dtype), device, "benchmark", sweep.version, date)
        shape = (row.size, placement.ranks, placement.nodes, hosts)
        for half in row.halves:
            time_us = round(half.time_us, 6) if math.isfinite(half.time_us) else None
            yield *labels, *shape, half.in_place, time_us, of_sweep or _half_exclusion(row, half)


def _origin(sweep: Sweep) -> tuple[str | None, datetime | None]:
    """What tells a sweep from another with the same times. Only one of a single size may have them by chance."""
    pid = sweep.members[0].pid if sweep.members else None
    date = (sweep.rows[0].measured_at or sweep.measured_at) if len(sweep.rows) == 1 else None
    return None if pid is None else f"pid {pid}", date


def _any_wrong(sweep: Sweep) -> bool:
    return any(half.wrong for row in sweep.rows for half in row.halves)


def _sweep_exclusion(sweep: Sweep, placement: Placement) -> str | None:
    reasons = {
        "one rank: nothing is communicated": placement.ranks == 1,
        "launch time, not a duration": sweep.launch_times,
        "unknown number of ranks": placement.ranks is None,
        "the run failed validation": sweep.failed_validation and not _any_wrong(sweep),
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def _half_exclusion(row: Row, half: Half) -> str | None:
    if row.size == 0:
        return "size 0: no data is moved"
    if half.wrong:
        return "wrong results"
    if not (half.time_us > 0 and math.isfinite(half.time_us)):
        return "no time"
    return "time and bandwidth disagree" if disagreement(row.size, half) > MAX_DISAGREEMENT else None


def _cautions(sweep: Sweep, placement: Placement) -> list[str]:
    """What the user should know about a sweep's rows."""
    damaged = not sweep.launch_times and any(
        disagreement(row.size, half) > MAX_DISAGREEMENT for row in sweep.rows for half in row.halves if row.size
    )
    strange_types = sorted(name for name in {row.dtype for row in sweep.rows} if stored_dtype(name) not in DTYPES)
    cautions = {
        f"the type {', '.join(strange_types)} is not one that calib knows, and keeps its own name.": strange_types,
        "several copies of one run are interleaved, as when a build without MPI is started by mpirun. Each counts as "
        "a job of its own; build with MPI=1 to measure them as one.": placement.interleaved,
        "validation failed, and the timings concerned are excluded.": sweep.failed_validation or _any_wrong(sweep),
        "`cputime` is the time to launch, so the rows are excluded. Run again without -C 1.": sweep.launch_times,
        "some times don't follow from their size and bandwidth, and are excluded as damaged.": damaged,
        "the number of ranks can't be told, so the rows are excluded. Keep the rank lines.": placement.ranks is None,
        f"several nodes print one host name, and their GPUs show {placement.nodes} nodes.": (
            0 < len(placement.hosts) < (placement.nodes or 0)
        ),
        "the number of nodes can't be told. Keep all rank lines, and give each node its own name.": placement.ranks
        and placement.nodes is None,
        "the ranks are on devices of different kinds, which count as one device of its own.": placement.devices[1:],
        f"timed with {' and '.join(dict.fromkeys(sweep.timing_modes))}. Give such runs their own --framework, to keep "
        "them apart from plain ones.": sweep.timing_modes,
    }
    return [caution for caution, applies in cautions.items() if applies]
