"""Result frames, derived from the judged periods."""

import polars as pl

from calib.calibrate.drift.periods import JOB_TIMING
from calib.calibrate.drift.verdicts import CHANGES
from calib.timeline.diff import PARTS
from calib.warehouse.columns import SERIES

_INTERNAL = ("baseline_cost", "undated", "position", "replay", "last_source", "parts_us", "traces")
_ADDED = ("cause_id", "delta_us", "path")  # after the columns of the first release

col = pl.col


def _in_order(periods: pl.DataFrame) -> pl.DataFrame:
    return periods.sort(*SERIES, "week", "position")


def with_acceptance(rows: pl.DataFrame, acceptances: pl.DataFrame) -> pl.DataFrame:
    """Add `accepted`, `note` and `accepted_at` by `change_id`."""
    known = acceptances.select("change_id", pl.lit(True).alias("accepted"), "note", "accepted_at")
    joined = rows.join(known, on="change_id", how="left", maintain_order="left")
    return joined.with_columns(col("accepted").fill_null(False))


def _judged_with_acceptance(periods: pl.DataFrame, acceptances: pl.DataFrame) -> pl.DataFrame:
    """A period that was accepted before its later files showed a slow host has not been accepted for that."""
    outdated = acceptances.filter(col("verdict") != "suspect").join(periods.filter(verdict="suspect"), on="change_id")
    return with_acceptance(_in_order(periods), acceptances.join(outdated, on="change_id", how="anti"))


def early_suspects(periods: pl.DataFrame) -> pl.DataFrame:
    """The series that have only one period so far, and hosts or jobs in it that are slower than their peers."""
    return _in_order(periods).filter(pl.len().over(SERIES) == 1, col("summary").is_not_null())


def reported_changes(periods: pl.DataFrame, weeks: pl.DataFrame, changes: pl.DataFrame) -> pl.DataFrame:
    """The changes that count for the gate, and whether each `is_latest` of its series.

    `weeks` and `changes` are those that were settled, and `weeks` says whether each `is_intact`. What is only now
    found in a settled period comes from calib's own upgrade, and doesn't count. If that period had not been judged at
    this margin, what the first release also tested for does.
    """
    rows = _in_order(periods).filter(col("verdict").is_in(CHANGES))
    rows = rows.join(weeks, on="week", how="left", suffix="_then", maintain_order="left")
    rows = rows.join(
        changes.select("change_id", was_latest="is_latest"), on="change_id", how="left", maintain_order="left"
    )
    is_old = (col("is_intact") | (col("last_source") <= col("last_source_then"))).fill_null(False)
    was_judged = (col("margin") >= col("margin_then")).fill_null(False)
    is_coarse = (col("timing") != JOB_TIMING) & ((col("verdict") == "drift") | col("hosts").is_not_null())
    rows = rows.filter(~is_old | col("was_latest").is_not_null() | (~was_judged & is_coarse))
    is_last = pl.int_range(pl.len()).over(SERIES) == pl.len().over(SERIES) - 1
    return rows.select("change_id", "verdict", is_latest=is_last & (~is_old | col("was_latest").fill_null(True)))


def comparisons(periods: pl.DataFrame, acceptances: pl.DataFrame, reported: pl.DataFrame) -> pl.DataFrame:
    """Each compared period. `gate` marks a series' latest change while it is not accepted."""
    rows = _judged_with_acceptance(periods, acceptances).drop_nulls("before").drop(_INTERNAL)
    is_open = col("change_id").is_in(reported.filter("is_latest")["change_id"].implode()) & ~col("accepted")
    return rows.select(pl.exclude(_ADDED), is_open.alias("gate"), *_ADDED)


def cost_over_time(periods: pl.DataFrame, acceptances: pl.DataFrame) -> pl.DataFrame:
    """Each period's cost, as a multiple of its series' first. The interval is that of its ratio to its baseline."""
    baseline = col("baseline_cost")
    return _judged_with_acceptance(periods, acceptances).select(
        *SERIES,
        "week",
        "version",
        period="after",
        cost=pl.when(col("before").is_null()).then(baseline).otherwise(baseline * col("ratio")),
        cost_low=baseline * col("ratio_low"),
        cost_high=baseline * col("ratio_high"),
        **{name: name for name in ("baseline_cost", "margin", "verdict", "change_id", "accepted", "note")},
        **{name: name for name in ("method", "undated", "summary")},
    )


def job_steps(periods: pl.DataFrame) -> pl.DataFrame:
    """Each traced job's mean step and its parts in each period, with the `source_ids` of its traces."""
    parts = {f"{name}_us": col("parts_us").list.get(at) for at, name in enumerate(PARTS)}
    jobs = _in_order(periods).filter(timing=JOB_TIMING)
    return jobs.select(*SERIES, "week", "version", "change_id", period="after", **parts, source_ids="traces")


def prospective_errors(periods: pl.DataFrame, replays: pl.DataFrame) -> pl.DataFrame:
    """Each scored period, with the errors of the model that came before it."""
    labelled = _in_order(periods).select(*SERIES, "week", "version", "replay", period="after")
    return labelled.join(replays.unique("replay"), on="replay", maintain_order="left").drop("replay")
