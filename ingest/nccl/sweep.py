"""One run of a benchmark over its message sizes, as printed. Every format is parsed into this."""

import math
import re
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

REDUCTIONS = ("sum", "prod", "max", "min", "avg", "mulsum")
BYTES_PER_US_IN_GB_PER_S = 1000
BANDWIDTH_ROUNDING = 0.005  # bandwidths are printed to two decimals
# Flags that leave no mark in the output, each with the values that change what is timed.
_SILENT_FLAGS = {
    "registered buffers (-R)": re.compile(r" (?:-R ?|--local_register[ =])[1-9]"),
    "a device implementation (-D)": re.compile(r" (?:-D ?|--device_implementation[ =])[1-9]"),
    "one rank's time, not the mean (-a)": re.compile(r" (?:-a ?|--average[ =])[023]"),
}
_ARGUMENTS = re.compile(r"_perf\S*([^|;&>]*)")


class Member(NamedTuple):
    """A listed rank, or a process with the ranks that it drives."""

    rank: int
    group: int
    host: str
    device: str
    ranks: int = 1
    pid: int | None = None
    slot: str = ""  # the device's number and bus id


class Half(NamedTuple):
    """The timing of one placement."""

    in_place: bool
    time_us: float
    algbw: float
    busbw: float
    wrong: bool | None  # None where nothing was checked


@dataclass(slots=True)
class Row:
    """One message size."""

    size: int
    count: int | None
    dtype: str
    reduces: bool
    rooted: bool
    halves: list[Half] = field(default_factory=list)
    measured_at: datetime | None = None


@dataclass(slots=True, kw_only=True)
class Sweep:
    """One run, or several copies of it whose lines are interleaved."""

    place: str  # where it starts, for messages
    program: str | None = None
    command: str = ""  # the last echoed command line
    ranks_per_process: int | None = None
    stated_ranks: int | None = None
    stated_nodes: int | None = None
    members: list[Member] = field(default_factory=list)
    members_trail_off: bool = False  # the rank lines end in dots
    rows: list[Row] = field(default_factory=list)
    # Until 2022 a table had only the columns that its collective uses, and no count of wrong elements.
    old_layout: bool = False
    blank_redop: bool = False
    launch_times: bool = False
    timing_modes: list[str] = field(default_factory=list)
    copies: int = 1
    failed_validation: bool = False
    version: str | None = None
    measured_at: datetime | None = None


@dataclass(slots=True)
class Output:
    """All that a file holds."""

    sweeps: list[Sweep] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    driver: str | None = None


def disagreement(size: int, half: Half) -> float:
    """The factor by which a half's printed bandwidth misses size over time; 1 if rounding explains it."""
    if not (half.time_us > 0 and math.isfinite(half.time_us) and math.isfinite(half.algbw)):
        return 1.0
    implied = size / half.time_us / BYTES_PER_US_IN_GB_PER_S
    too_high = implied / (abs(half.algbw) + BANDWIDTH_ROUNDING)
    too_low = half.algbw / (implied + BANDWIDTH_ROUNDING)
    return max(too_high, too_low, 1.0)


def library_version(code: int) -> str:
    """`2.29.2` for 22902. Before 2.9 the minor number had one digit: 2804 is 2.8.4."""
    major, rest = divmod(code, 10_000 if code >= 10_000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"


def timing_modes(*, graph_launches: int, aggregated: int, blocking: bool) -> list[str]:
    """The settings of a run that change what its times mean."""
    modes = {"CUDA graphs (-G)": graph_launches > 0, "aggregation (-m)": aggregated > 1, "blocking (-z)": blocking}
    return [name for name, enabled in modes.items() if enabled]


def command_modes(command: str) -> list[str]:
    """Those of such settings that only a command line shows. A launcher's flags come before the program."""
    arguments = "".join(_ARGUMENTS.findall(command.replace("'", "").replace('"', ""))[-1:])
    return [name for name, flag in _SILENT_FLAGS.items() if flag.search(arguments)]


def moment(text: str) -> datetime | None:
    """An ISO 8601 time as naive UTC, or None if it is no such time."""
    try:
        parsed = datetime.fromisoformat(text)
        return parsed.astimezone(UTC).replace(tzinfo=None) if parsed.tzinfo else parsed
    except (ValueError, OverflowError):
        return None
