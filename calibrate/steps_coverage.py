"""How much of a trace's time became measurements, and how to record one in which more does."""

import polars as pl

WORTH_ADVICE_PCT = 2.0

# Each completes "N% of the time ...".
ADVICE = {
    "no_shapes": "has no shapes: pass record_shapes=True to the profiler.",
    "no_arguments": "is in operators that record no arguments: register them with torch.library.",
    "no_sizes": "is in operators whose tensor sizes the profiler left out, such as long tensor lists.",
    "unknown_operator": "is in operators that run GEMM or attention kernels, and that calib can't size: describe them "
    "under [[operators]] in calib.toml, then run `calib ingest --reread`.",
    "unknown_work": "is in calls whose work the trace doesn't tell, such as attention over packed sequences, and "
    "expert exchanges: `calib steps --by kernel` still shows them.",
    "graph": "is in graph replays, which have no operators: record a few steps with graphs off.",
    "no_launch": "is in kernels queued before recording began: synchronise the device just before it starts.",
    "no_operator": "is in kernels launched outside any operator: record CPU activity too, and register custom "
    "kernels with torch.library.",
    "launch_times": "is only that of launching kernels that the trace lacks: record CUDA activity too.",
    "overhead": "is the host's bookkeeping, such as views and autograd: larger tensors make it matter less.",
}


def summarise_coverage(reasons: pl.DataFrame) -> pl.DataFrame:
    """Per source: `covered_pct`, and `advice` on the reasons that matter. Takes the rows of the `coverage` view."""
    share, reason = pl.col("share_pct"), pl.col("reason")
    sentence = pl.format(
        "{}% of the time {}",
        share.round().cast(pl.Int64),
        reason.replace_strict(ADVICE, default=None, return_dtype=pl.String),
    )
    return (
        reasons.sort("source_id", "share_pct", "reason", descending=(False, True, False))
        .group_by("source_id", maintain_order=True)
        .agg(
            covered_pct=pl.when(share.count() > 0).then(share.filter(reason == "measured").sum()),
            advice=sentence.filter(share >= WORTH_ADVICE_PCT).str.join(" "),
        )
        .with_columns(pl.col("advice").replace("", None))
    )
