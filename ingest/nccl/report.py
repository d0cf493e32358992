"""The JSON report of nccl-tests (`-J`). Its `env` is the whole environment, secrets included, and is never kept."""

import re
from pathlib import PurePosixPath
from typing import Annotated, Any

import msgspec

from calib.ingest.nccl.json_text import Scanner, convert
from calib.ingest.nccl.sweep import (
    REDUCTIONS,
    Half,
    Member,
    Output,
    Row,
    Sweep,
    command_modes,
    library_version,
    moment,
    timing_modes,
)
from calib.warehouse.errors import InputError

Size = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Count = Annotated[int, msgspec.Meta(ge=1, le=2**20)]

_OPENING = re.compile(rb'[^{]{0,500}\{\s*"')  # perhaps after a comment or a code fence
PLACEMENTS = 2
NAN = float("nan")


class _Process(msgspec.Struct):
    hostname: str
    device_info: str
    group: int = 0
    pid: int | None = None
    device: int | str = ""
    device_hex: int | str = ""

    def member(self, first_rank: int, ranks: int) -> Member:
        slot = f"{self.device} {self.device_hex}".strip()
        return Member(first_rank, self.group, self.hostname, self.device_info, ranks, self.pid, slot)


class _Config(msgspec.Struct):
    nthreads: Count = 1
    ngpus: Count = 1
    aggregated_iterations: int = 1
    graph: int = 0
    blocking_collectives: bool = False
    devices: list[_Process] = []


class _Timing(msgspec.Struct):
    time: float | None = None
    cpu_time: float | None = None
    alg_bw: float | None = None
    bus_bw: float | None = None
    nwrong: float | None = None


class _Result(msgspec.Struct):
    size: Size
    count: Size
    type: str
    redop: str = ""
    root: str | int = -1
    out_of_place: _Timing | None = None
    in_place: _Timing | None = None


class _Validation(msgspec.Struct):
    okay: bool = True


class _Report(msgspec.Struct):
    start_time: str = ""
    args: list[str] = []
    nccl_version: Size = 0
    config: _Config = msgspec.field(default_factory=_Config)
    results: list[_Result] = []
    out_of_bounds: _Validation = msgspec.field(default_factory=_Validation)


def recognises(head: bytes) -> bool:
    """Whether some text opens a report, however early it breaks off."""
    if not _OPENING.match(head):
        return False
    return b'"alg_bw"' in head or all(key in head for key in (b'"start_time"', b'"args"', b'"env"', b"_perf"))


def parse(text: str) -> Output:
    """The one run of a report."""
    scanner = Scanner(text, start=text.find("{"))
    report = convert(_fields(scanner), _Report, "the report")
    if not scanner.broken_at and scanner.takes("{"):
        raise InputError("another report follows the end of the first. Keep one report in each file.")
    config = report.config
    per_process = config.nthreads * config.ngpus
    sweep = Sweep(
        place="the report",
        program=PurePosixPath(report.args[0]).name if report.args else None,
        ranks_per_process=per_process,
        members=[process.member(index * per_process, per_process) for index, process in enumerate(config.devices)],
        rows=[_row(result) for result in report.results],
        launch_times=any(
            timing and timing.cpu_time is not None
            for result in report.results
            for timing in (result.out_of_place, result.in_place)
        ),
        timing_modes=timing_modes(
            graph_launches=config.graph, aggregated=config.aggregated_iterations, blocking=config.blocking_collectives
        )
        + command_modes(" ".join(["_perf", *report.args[1:]])),
        failed_validation=not report.out_of_bounds.okay,
        version=library_version(report.nccl_version) if report.nccl_version else None,
        measured_at=moment(report.start_time),
    )
    warnings = scanner.warnings()
    if untimed := sum(len(row.halves) < PLACEMENTS for row in sweep.rows):
        warnings.append(f"{untimed} of the results lack timings, as when a run fails.")
    if report.start_time and sweep.measured_at is None:
        warnings.append("`start_time` is not of the form 2026-03-02 08:15:00, and was not used. Pass --measured-at.")
    return Output([sweep], warnings)


def _fields(scanner: Scanner) -> dict[str, Any]:
    """The top-level fields that calib uses, as far as they are whole."""
    fields = {}
    scanner.takes("{")
    while not scanner.takes("}"):
        key = scanner.value()
        if scanner.broken_at:
            break
        value = scanner.items() if key == "results" and scanner.takes("[") else scanner.value()
        if key in _Report.__struct_fields__ and value is not None:
            fields[key] = value
        if scanner.broken_at:
            break
    return fields


def _row(result: _Result) -> Row:
    halves = []
    for in_place, timing in ((False, result.out_of_place), (True, result.in_place)):
        if timing is None or (time_us := timing.cpu_time if timing.time is None else timing.time) is None:
            continue
        algbw, busbw = (NAN if value is None else value for value in (timing.alg_bw, timing.bus_bw))
        halves.append(Half(in_place, time_us, algbw, busbw, None if timing.nwrong is None else timing.nwrong != 0))
    rooted = str(result.root).strip() not in ("-1", "")
    return Row(result.size, result.count, result.type, result.redop.strip() in REDUCTIONS, rooted, halves)
