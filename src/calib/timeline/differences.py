"""Differences of mean time a step between two sets of traces, with intervals from the spread over steps and ranks."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy.special import stdtrit

CONFIDENCE = 0.95
# Two runs differ even when the steps of each agree, so no interval is narrower than this share of the time.
RUN_NOISE = 0.01
ONE_STEP_NOISE = 0.05  # the same, where neither side has a second step to show its spread
RESOLUTION_US = 1.0  # of older traces' clocks
ONE_RANK_SHARE = 0.75  # of a difference, for one rank to be named as its place

SAMPLE = ("source_id", "step")
RUN = pl.coalesce("job", pl.col("source_id").cast(pl.String))

_time_us = pl.col("time_us")


@dataclass(frozen=True, slots=True)
class _Variance:
    """The variance of each name's mean, and the number of independent values behind it."""

    of_mean: np.ndarray
    count: int


def differences(
    before_steps: pl.DataFrame, before: pl.DataFrame, after_steps: pl.DataFrame, after: pl.DataFrame
) -> pl.DataFrame:
    """One row per `key`: its mean time and calls for one step and rank on each side, the difference and its `status`.

    The steps have `source_id`, `step`, `job` and `rank`. The totals have `source_id`, `step`, `key`, `calls` and
    `time_us`, and count as zero in a step that lacks them.
    """
    samples = [_samples(before_steps), _samples(after_steps)]
    totals = [
        frame.join(steps, on=SAMPLE, nulls_equal=True) for frame, steps in zip((before, after), samples, strict=True)
    ]
    keys = pl.concat(frame.select("key") for frame in totals).unique().sort("key")
    rows = keys
    for side, steps, frame in zip(("before", "after"), samples, totals, strict=True):
        means = {f"{side}_us": _time_us.sum() / len(steps), f"{side}_calls": pl.col("calls").sum() / len(steps)}
        rows = rows.join(frame.group_by("key").agg(**means), on="key", how="left", maintain_order="left")

    def spread(unit: str) -> list[_Variance]:
        both = zip(samples, totals, strict=True)
        return _both_sides([_variance(keys, steps, frame, unit) for steps, frame in both if steps.n_unique(unit) > 1])

    variances = spread("moment")
    floor = RUN_NOISE if variances else ONE_STEP_NOISE
    ranks = [set(steps["rank"]) for steps in samples]
    per_rank = _per_rank(samples, totals) if ranks[0] == ranks[1] and len(ranks[0]) > 1 else None
    if ranks[0] != ranks[1]:  # other ranks do other work, so they are a sample and not the whole
        variances += spread("rank")
    elif per_rank is not None and not variances:
        variances = [_variance(keys, samples[0], per_rank, "rank")]

    before_us, after_us = pl.col("before_us").fill_null(0), pl.col("after_us").fill_null(0)
    delta = after_us - before_us
    least = pl.max_horizontal(floor * before_us, floor * after_us, RESOLUTION_US)
    reach = pl.max_horizontal(least, _half_width(variances)) if variances else pl.lit(None, pl.Float64)
    status = (
        pl.when(pl.col("before_us").is_null())
        .then(pl.lit("added"))
        .when(pl.col("after_us").is_null())
        .then(pl.lit("removed"))
        .when(delta.abs() > pl.coalesce(reach, least))
        .then(pl.lit("changed"))
        .otherwise(pl.lit("unchanged"))
    )
    rows = rows.select(
        "key",
        before_us=before_us,
        after_us=after_us,
        delta_us=delta,
        delta_low_us=delta - reach,
        delta_high_us=delta + reach,
        before_calls=pl.col("before_calls").fill_null(0),
        after_calls=pl.col("after_calls").fill_null(0),
        status=status,
    )
    if per_rank is None:
        return rows.with_columns(rank=pl.lit(None, pl.Int32))
    located = rows.join(_lone_ranks(per_rank), on="key", how="left", maintain_order="left")
    return located.with_columns(rank=pl.when(pl.col("status") != "unchanged").then("rank"))


def _samples(steps: pl.DataFrame) -> pl.DataFrame:
    """The ranks of a job go through a step together, so they share one `moment` and count as one value."""
    moment = pl.concat_str(RUN, "step", separator="#", ignore_nulls=True)
    return steps.select(*SAMPLE, moment=moment, rank=pl.col("rank").fill_null(0).cast(pl.Int32))


def _variance(keys: pl.DataFrame, samples: pl.DataFrame, totals: pl.DataFrame, unit: str) -> _Variance:
    """From the spread between the samples' groups by `unit`. The sums are expanded, so that zeros need no rows."""
    sizes = samples.group_by(unit).len("size").cast({"size": pl.Float64})
    size, mean = pl.col("size"), _time_us.sum() / len(samples)
    squares = (_time_us**2).sum() - 2 * mean * (size * _time_us).sum() + mean**2 * (sizes["size"] ** 2).sum()
    groups = totals.group_by("key", unit).agg(_time_us.sum()).join(sizes, on=unit)
    found = keys.join(groups.group_by("key").agg(squares=squares), on="key", how="left", maintain_order="left")
    count = len(sizes)
    scale = count / (count - 1) / len(samples) ** 2
    return _Variance(found["squares"].fill_null(0).clip(lower_bound=0).to_numpy() * scale, count)


def _both_sides(known: list[_Variance]) -> list[_Variance]:
    """A side with one value is taken to vary as the other's values do."""
    return [_Variance(side.of_mean * (1 + side.count), side.count) for side in known] if len(known) == 1 else known


def _half_width(variances: list[_Variance]) -> pl.Series:
    """Welch's interval."""
    total = np.sum([part.of_mean for part in variances], axis=0)
    unsure = np.sum([part.of_mean**2 / (part.count - 1) for part in variances], axis=0)
    freedom = np.divide(total**2, unsure, out=np.ones_like(total), where=unsure > 0)
    return pl.Series(stdtrit(freedom, (1 + CONFIDENCE) / 2) * np.sqrt(total))


def _per_rank(samples: list[pl.DataFrame], totals: list[pl.DataFrame]) -> pl.DataFrame:
    """Each rank's own difference, as `time_us`."""
    signed = (
        frame.join(steps.group_by("rank").len(), on="rank").select(
            "key", "rank", time_us=sign * _time_us / pl.col("len")
        )
        for sign, steps, frame in zip((-1, 1), samples, totals, strict=True)
    )
    return pl.concat(signed).group_by("key", "rank").agg(_time_us.sum())


def _lone_ranks(per_rank: pl.DataFrame) -> pl.DataFrame:
    size = _time_us.abs()
    return per_rank.filter(size > ONE_RANK_SHARE * size.sum().over("key")).select("key", "rank")
