import numpy as np
import polars as pl
import pytest

from calib.calibrate.drift.noise import Move, WeeklyNoise, quantile, with_moves
from calib.calibrate.drift.periods import Series
from calib.calibrate.drift.verdicts import discovery_limit
from tests.calibrate.drift.weeks import Judged, gemms, history

SERIES = Series("gemm", "bf16", "h100_sxm", None, None, "benchmark")


def learnt(log_times):
    """The posterior median of one series' noise."""
    evidence = {}
    for size in np.diff(log_times):
        evidence = with_moves(evidence, [(Move((SERIES, "all"), "pool", 1, size, 0, False), 1)])
    return quantile(WeeklyNoise({SERIES: evidence}).chances("pool", (SERIES, "all"), evidence["all"]), 0.5)


@pytest.mark.parametrize("sd", [0.015, 0.05, 0.1])
def test_the_noise_that_is_learnt_is_the_true_one(sd):
    assert learnt(np.random.default_rng(1).normal(0, sd, 60)) == pytest.approx(sd, rel=0.25)


def test_a_real_step_is_not_learnt_as_noise():
    quiet = np.random.default_rng(1).normal(0, 0.015, 12)
    assert learnt(quiet + np.repeat([0, 0.3], 6)) == pytest.approx(learnt(quiet), rel=0.15)


def test_the_discovery_limit_is_benjamini_and_hochbergs():
    from statsmodels.stats.multitest import multipletests

    for p_values in np.random.default_rng(0).uniform(size=(50, 12)) ** 4:
        wanted = multipletests(p_values, alpha=0.02, method="fdr_bh")[0]
        assert (p_values / 0.02 <= discovery_limit(p_values / 0.02)).tolist() == wanted.tolist()


def test_a_small_noisy_site_is_quiet():
    def site(seed):
        weeks = (history(gemms(12), [1] * 21, seed=4 * seed + its, week_sd=0.04, cluster=f"c{its}") for its in range(4))
        return Judged([pl.concat(table for its in weeks for table in its)])

    assert sum(len(site(seed).alarms) for seed in range(5)) <= 5  # of 400 comparisons


def test_a_step_that_could_be_chance_at_first_is_caught_later_at_its_size_and_week():
    judged = Judged(history(gemms(12), [1, *[1.09] * 9], call_sd=0, week_sd=0))
    [alarm] = judged.alarms
    assert judged.verdicts[0] == "undecided"
    assert alarm["summary"] == "9.0% slower from 2026-W03."
    assert alarm["baseline_cost"] * alarm["ratio"] == pytest.approx(1.09)
