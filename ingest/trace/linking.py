"""Links each kernel, copy and memset to the host call that launched it."""

import polars as pl

from calib.ingest.spool import Spool, slices
from calib.ingest.trace.timeline import Role, Timeline

_GRAPH_LAUNCH = "GraphLaunch"


def link_launches(timeline: Timeline) -> Spool:
    """Device work with its launch's `launch_label`, `thread`, `start`, `end` and `graph`.

    Work with no launch has only its own start.
    """
    parts = slices("correlation", *(timeline.spans[role] for role in (Role.KERNEL, Role.COPY, Role.LAUNCH)))
    return Spool(
        timeline.spill,
        (_linked(pl.concat([kernels, copies]), launches, timeline) for _, (kernels, copies, launches) in parts),
    )


def _linked(kernels: pl.DataFrame, launches: pl.DataFrame, timeline: Timeline) -> pl.DataFrame:
    kernels = kernels.rename({"thread": "stream", "start": "ran_at", "end": "ran_until"}).with_row_index("kernel")
    found = _launches(kernels, launches, timeline).select("kernel", "launch_label", "thread", "start", "end", "graph")
    linked = kernels.join(found, on="kernel", how="left", maintain_order="left").drop("kernel", "correlation")
    return linked.with_columns(start=pl.coalesce("start", "ran_at"))


def _launches(kernels: pl.DataFrame, launches: pl.DataFrame, timeline: Timeline) -> pl.DataFrame:
    """The launch of each kernel that has one.

    `External id` collides with unrelated operators in traces from 2022 to 2024, so link by correlation.
    """
    wanted = kernels.filter(pl.col("correlation") != 0).select("kernel", "correlation", "ran_at")
    launches = launches.filter(pl.col("correlation").is_in(wanted["correlation"].implode()))
    launches = launches.select(
        "correlation",
        "thread",
        "start",
        "end",
        launch_label="label",
        graph=timeline.named(_GRAPH_LAUNCH),
        launch=timeline.named("Launch"),
    )
    if launches["correlation"].n_unique() == len(launches):
        return wanted.join(launches, on="correlation")
    # ROCm has repeated correlations. Prefer a true launch, and of those the last before the kernel.
    launches = launches.filter(pl.col("launch") == pl.col("launch").max().over("correlation")).sort("start")
    first = pl.col("correlation").is_first_distinct()  # it also takes a kernel that clock skew stamped before it
    launches = launches.with_columns(since=pl.when(first).then(-(2**63)).otherwise("start")).sort("since")
    linked = wanted.sort("ran_at").join_asof(
        launches, left_on="ran_at", right_on="since", by="correlation", check_sortedness=False
    )
    return linked.filter(pl.col("start").is_not_null())
