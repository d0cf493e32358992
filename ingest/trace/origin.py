"""Which device and which job a trace came from."""

import polars as pl
import xxhash

from calib.ingest.trace.kineto.envelope import Envelope
from calib.ingest.trace.timeline import BOUNDS, Role, Timeline
from calib.warehouse.devices import UNNAMED_PREFIX, built_in_catalogue, names_a_part

_JOB_WINDOW_NS = 600 * 10**9


def device_name(timeline: Timeline, envelope: Envelope) -> str | None:
    """The name of the device that ran most kernels. Failing that, the first that the trace lists."""
    if envelope.stated_device:
        return envelope.stated_device
    counts = timeline.spans[Role.KERNEL].collect(lambda spans: spans.group_by("label").len())
    by_device = counts.group_by(timeline.label("pid")).agg(pl.sum("len"))
    busiest = by_device.filter(pl.col("len") == pl.max("len"))["pid"].sort()
    used = [envelope.devices[pid] for pid in busiest if pid in envelope.devices]
    return next(iter(used or envelope.devices.values()), None) or None


def device_spelling(name: str | None, given: str | None, mark: str) -> str:
    """What to call a GPU: its own name, else the user's, else one that no other job shares."""
    return (name if names_a_part(name) else given) or f"{UNNAMED_PREFIX}{mark}"


def cpu_spelling(envelope: Envelope, given: str | None, mark: str) -> str:
    """What to call a CPU. The GPUs that a trace lists, or that the user names for a whole folder, aren't it."""
    its_name = given if given and built_in_catalogue().find(given) is None else None
    return envelope.stated_device or its_name or f"{UNNAMED_PREFIX}cpu-{mark}"


def time_span(timeline: Timeline) -> tuple[int, int]:
    """The first and last time stamps, without the base time."""
    batches = pl.concat(batch.select(BOUNDS) for spans in timeline.spans.values() for batch in spans)
    first, last = batches.select(BOUNDS).row(0)
    return first or 0, last or 0


def job_traits(timeline: Timeline, envelope: Envelope, name: str | None) -> str | None:
    """A digest of what all ranks of a job have in common; None for a process with no peers.

    Traces carry no id of their job. Other runs of it have these traits too, and are told apart by their time.
    """
    if envelope.rank is None or envelope.world_size == 1:
        return None
    first_step = timeline.labels["step"].min()
    return xxhash.xxh64_hexdigest(repr((envelope.world_size, envelope.job_name, name, first_step)).encode())


def job_mark(traits: str, began_ns: int) -> str:
    """A short name that the ranks of a job share, unless they straddle the edge of a ten-minute window."""
    return xxhash.xxh32_hexdigest(f"{traits}{began_ns // _JOB_WINDOW_NS}".encode())
