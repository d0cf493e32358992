"""Result frames, derived from the judged periods."""

import polars as pl

from calib.calibrate.drift.verdicts import CHANGES
from calib.warehouse.columns import SERIES

_INTERNAL = ("baseline_cost", "undated", "position", "replay")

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
    """The series that have only one period so far, and hosts in it that are slower than their peers."""
    return _in_order(periods).filter(pl.len().over(SERIES) == 1, col("hosts").is_not_null())


def comparisons(periods: pl.DataFrame, acceptances: pl.DataFrame) -> pl.DataFrame:
    """Each compared period. `gate` marks a series' latest change while it is not accepted."""
    rows = _judged_with_acceptance(periods, acceptances).drop_nulls("before").drop(_INTERNAL)
    is_change = col("verdict").is_in(CHANGES)
    is_latest = is_change & (is_change.cum_sum(reverse=True).over(SERIES) == 1)
    return rows.with_columns(gate=is_latest & ~col("accepted"))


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
    )


def prospective_errors(periods: pl.DataFrame, replays: pl.DataFrame) -> pl.DataFrame:
    """Each scored period, with the errors of the model that came before it."""
    labelled = _in_order(periods).select(*SERIES, "week", "version", "replay", period="after")
    return labelled.join(replays.unique("replay"), on="replay", maintain_order="left").drop("replay")
