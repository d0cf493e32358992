"""Faults that leave a trace's JSON valid, and would make its times wrong."""

import polars as pl

from calib.ingest.spool import Spool, slices
from calib.ingest.trace.timeline import Role, Timeline
from calib.warehouse.errors import InputError

# A stream runs its kernels in turn, but a dependent launch lets one start early, and clocks jitter. So a kernel
# overruns only if it lasts this many times as long as it took the next one to finish, and by this much.
OVERRUN_FACTOR, OVERRUN_NS = 2, 200_000


def refuse_merged_ranks(timeline: Timeline) -> None:
    """Raises InputError if the trace holds several processes, whose correlations and steps would be confused."""
    labels = timeline.labels
    launching = labels.filter(pl.col("role") == Role.LAUNCH.value, pl.col("name").str.contains("Launch"))["pid"]
    stepping = labels.filter(pl.col("role") == Role.STEP.value)["pid"]
    processes = max(launching.n_unique(), stepping.n_unique())
    if processes > 1 or (processes := _devices_sharing_correlations(timeline)) > 1:
        raise InputError(
            f"it holds the events of {processes} ranks or processes merged into one file, so their kernels can't be "
            "told apart. Ingest each rank's own trace."
        )


def _devices_sharing_correlations(timeline: Timeline) -> int:
    """Ranks in containers may have one process id. Then most correlations turn up on several devices."""
    devices = timeline.labels.filter(pl.col("role") == Role.KERNEL.value)["pid"].n_unique()
    if devices < 2:
        return devices
    shared = total = 0
    for _, (kernels,) in slices("correlation", timeline.spans[Role.KERNEL]):
        seen = kernels.filter(pl.col("correlation") != 0).group_by("correlation").agg(timeline.label("pid").n_unique())
        shared, total = shared + int((seen["pid"] > 1).sum()), total + len(seen)
    return devices if 2 * shared > total else 1


def cut_overruns(linked: Spool, timeline: Timeline) -> Spool:
    """Adds `overran`. A kernel that runs far past the next one on its stream is ended where that one starts."""
    # A graph's branches may run side by side under one stream's number.
    in_turn = (timeline.label("role") == Role.KERNEL.value) & (pl.col("ran_until") != 0)
    in_turn &= ~pl.col("graph").fill_null(False)
    columns = ("event", "stream", "ran_at", "ran_until")
    kernels = Spool(linked.spill, (batch.filter(in_turn).select(columns) for batch in linked))
    found: list[pl.DataFrame] = []
    latest: list[pl.DataFrame] = []  # of each stream
    for _, fresh in slices("ran_at", kernels):
        rows = pl.concat([*latest, *fresh]).sort("stream", "ran_at", "event")
        has_next = pl.col("stream") == pl.col("stream").shift(-1)
        latest = [rows.filter(~has_next.fill_null(False))]
        start, end = pl.col("ran_at"), pl.col("ran_until")
        far = (end - start > OVERRUN_FACTOR * (end.shift(-1) - start)) & (end - end.shift(-1) > OVERRUN_NS)
        found.append(rows.with_columns(cut=start.shift(-1)).filter(has_next, far, pl.col("cut") > start))
    overruns = pl.concat(found)
    cut = pl.col("event").replace_strict(overruns["event"], overruns["cut"], default=None, return_dtype=pl.Int64)
    marked = {"ran_until": pl.coalesce(cut, "ran_until"), "overran": cut.is_not_null()}
    return Spool(linked.spill, (batch.with_columns(**marked) for batch in linked))
