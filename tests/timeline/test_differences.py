import numpy as np
import polars as pl
import pytest
from statsmodels.stats.weightstats import CompareMeans, DescrStatsW

from calib.timeline.differences import differences


def side(times_us, ranks=None):
    """One job, from its times by key, rank and step. A time of zero has no row."""
    times_us = np.array(times_us, float, ndmin=3)
    keys, sources, steps = (axis.ravel() for axis in np.indices(times_us.shape))
    rows = pl.DataFrame({"key": keys.astype(str), "source_id": sources, "step": steps, "time_us": times_us.ravel()})
    rank = pl.lit(pl.Series(ranks)).gather(pl.col("source_id")) if ranks else pl.col("source_id")
    samples = rows.select("source_id", "step").unique().with_columns(job=pl.lit("job"), rank=rank)
    return samples, rows.filter(pl.col("time_us") > 0).with_columns(calls=1)


def compared(before, after):
    return differences(*side(before), *side(after)).row(0, named=True)


def interval(row):
    return row["delta_low_us"], row["delta_high_us"]


def test_the_interval_over_steps_is_welchs():
    before, after = [100, 0, 130, 90], [150, 220, 160, 240, 180, 170]
    welch = CompareMeans(DescrStatsW(after), DescrStatsW(before)).tconfint_diff(usevar="unequal")
    assert interval(compared(before, after)) == pytest.approx(welch)


def test_one_step_is_judged_by_the_other_sides_spread():
    before = [100, 120, 130, 90]
    reach = 3.182446 * np.std(before, ddof=1) * (1 + 1 / 4) ** 0.5  # a prediction interval, with Student's t at 3
    assert interval(compared(before, [200])) == pytest.approx((90 - reach, 90 + reach))


def test_ranks_that_move_together_add_no_certainty():
    before, after = [100, 120, 90], [130, 110, 150]
    assert interval(compared([before] * 8, [after] * 8)) == pytest.approx(interval(compared(before, after)))


def test_single_steps_are_paired_by_rank():
    before, gains = np.array([[100], [900], [400], [200]]), np.array([[90], [110], [140], [60]])
    assert interval(compared(before, before + gains)) == pytest.approx(DescrStatsW(gains.ravel()).tconfint_mean())


def test_other_ranks_are_a_sample_whose_spread_counts():
    before, after = [[100, 101], [300, 301]], [[150, 151], [350, 351]]
    assert compared(before, after)["status"] == "changed"
    assert differences(*side(before), *side(after, ranks=[2, 3]))["status"].item() == "unchanged"


def test_one_slow_rank_is_a_change_and_is_named():
    before = np.full((8, 3), 1000.0)
    after = before.copy()
    after[5] += 800
    row = compared(before, after)
    assert (row["delta_us"], row["status"], row["rank"]) == (100, "changed", 5)


@pytest.mark.parametrize(("after", "status"), [([1005] * 3, "unchanged"), ([1020] * 3, "changed")])
def test_steps_that_agree_exactly_still_allow_for_another_run(after, status):
    assert compared([1000] * 3, after)["status"] == status


@pytest.mark.parametrize(("after", "status"), [([1040], "unchanged"), ([1100], "changed")])
def test_one_step_of_one_rank_has_no_interval(after, status):
    row = compared([1000], after)
    assert (interval(row), row["status"]) == ((None, None), status)


def test_intervals_cover_the_truth_when_ranks_share_their_noise():
    random, shape = np.random.default_rng(0), (1000, 4, 5)

    def run(mean_us):
        return mean_us + random.normal(0, 60, (1000, 1, 5)) + random.normal(0, 30, shape) + [[0], [50], [200], [0]]

    rows = differences(*side(run(1000)), *side(run(1100)))
    assert 0.93 <= ((rows["delta_low_us"] <= 100) & (rows["delta_high_us"] >= 100)).mean() <= 0.98
