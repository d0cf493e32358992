"""What a trace says about the job that it came from."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from calib.ingest.trace.kineto.schema import whole_number

MAX_RANK = 2**31 - 1
MAX_GROUP = 2**20  # ranks; more is damage
# Outside these years the clock counts from something else, such as the machine's start.
_PLAUSIBLE_YEARS = range(2018, 2100)
_MAX_BASE_NS = 2**62 - 2**53
_EPOCH = datetime(1970, 1, 1)
_JOB_KEYS = ("mast_job_name", "tw_job", "job_id", "slurm_job_id")


@dataclass(frozen=True, kw_only=True, eq=False)
class Envelope:
    """The top-level values that calib uses. Those of the `calib` key, which a user may add, come first."""

    devices: Mapping[str, str]  # names by id, in the order listed
    stated_device: str | None
    stated_moment: datetime | None
    base_ns: int
    rank: int | None
    world_size: int | None
    group_sizes: frozenset[int]  # of the process groups that have peers
    groups: Mapping[str, Sequence[int]]  # the ranks of each process group, by its name
    library: str  # of collectives
    job_name: str | None
    host: str | None
    driver: str | None
    version: str | None
    warnings: tuple[str, ...]

    def moment(self, start_ns: int) -> datetime | None:
        """When the recording began, given its first time stamp."""
        clock = _EPOCH + timedelta(microseconds=(self.base_ns + start_ns) // 1000)
        return self.stated_moment or (clock if clock.year in _PLAUSIBLE_YEARS else None)


def read_envelope(values: Mapping[str, Any]) -> Envelope:
    """Pick what is usable from the values beside the events. Any may be absent, or of any type."""
    stated, distributed = _mapping(values.get("calib")), _mapping(values.get("distributedInfo"))
    devices = _records(values.get("deviceProperties") or values.get("computeProperties"))
    groups = _records(distributed.get("pg_config"))
    sizes = (whole_number(group.get("pg_size")) or 0 for group in groups)
    base_ns = whole_number(values.get("baseTimeNanoseconds")) or 0
    moment = _moment(stated.get("measured_at"))
    undated = stated.get("measured_at") is not None and moment is None
    return Envelope(
        devices={str(device.get("id")): _text(device.get("name")) or "" for device in devices},
        stated_device=_text(stated.get("device")),
        stated_moment=moment,
        base_ns=base_ns if base_ns < _MAX_BASE_NS else 0,
        rank=_rank(distributed.get("rank")),
        world_size=_rank(distributed.get("world_size")) or None,
        group_sizes=frozenset(size for size in sizes if size > 1),
        groups={str(group.get("pg_name")): _ranks(group.get("ranks")) for group in groups},
        library="xccl" if distributed.get("backend") == "xccl" else "nccl",
        job_name=_text(stated.get("job")) or next(filter(None, (_text(values.get(key)) for key in _JOB_KEYS)), None),
        host=_text(stated.get("host")) or _text(values.get("host_name")),
        driver=_text(stated.get("driver")) or _toolkit(values, "driver"),
        version=_text(stated.get("version")) or _toolkit(values, "runtime"),
        warnings=("calib.measured_at is not an ISO 8601 date, so the trace's own clock dates it.",) * undated,
    )


def _mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}


def _records(value: object) -> list[Mapping[str, Any]]:
    entries = list(value.values()) if isinstance(value, dict) else value
    return [entry for entry in entries if isinstance(entry, dict)] if isinstance(entries, list) else []


def _text(value: object) -> str | None:
    return (" ".join(str(value).split()) or None) if isinstance(value, str | int | float) else None


def _rank(value: object) -> int | None:
    number = whole_number(value)
    return number if number is not None and number <= MAX_RANK else None


def _ranks(value: object) -> list[int]:
    return [rank for rank in map(_rank, value) if rank is not None] if isinstance(value, list) else []


def _moment(value: object) -> datetime | None:
    with suppress(ValueError, OverflowError):
        moment = datetime.fromisoformat(str(value))
        return moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment
    return None


def _toolkit(values: Mapping[str, Any], part: str) -> str | None:
    """The runtime's or the driver's version, which CUDA and HIP each pack into one number."""
    if cuda := whole_number(values.get(f"cuda_{part}_version")):
        return f"cuda-{cuda // 1000}.{cuda % 1000 // 10}"
    if hip := whole_number(values.get(f"hip_{part}_version")):
        return f"hip-{hip // 10**7}.{hip // 10**5 % 100}.{hip % 10**5}"
    return None
