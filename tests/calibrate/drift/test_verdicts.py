import math

import numpy as np
import polars as pl
import pytest

from calib.calibrate.drift.periods import version_order
from tests.calibrate.drift.weeks import Judged, gemms, history, measured, upgraded


def test_a_step_is_called_once_with_its_size_and_direction():
    judged = Judged(history(gemms(40), [1, 1, 1, 1.1, 1.1, 1.1], week_sd=0.005))
    [alarm] = judged.alarms
    assert (alarm["verdict"], alarm["direction"]) == ("drift", "slower")
    assert (alarm["before"], alarm["after"], alarm["baseline_periods"]) == ("2026-W04", "2026-W05", 3)
    assert alarm["ratio_low"] < 1.1 < alarm["ratio_high"]


def test_the_interval_of_an_upgrade_is_the_shapes_error_plus_the_weeks_own():
    shapes, moves = gemms(12), np.array([0.02, -0.01, 0.03, 0.0, 0.01, 0.04, -0.02, 0.02, 0.0, 0.01, 0.03, -0.01])
    shapes = shapes.with_columns(n=512, k=512, m=pl.int_range(1, 13))
    [row] = Judged(upgraded(shapes, np.exp(moves), call_sd=0, week_sd=0)).rows
    reach = 1.959964 * math.sqrt(moves.var(ddof=1) / 12 + 2 * 0.01**2)
    assert row["ratio"] == pytest.approx(math.exp(0.01))
    assert (row["ratio_low"], row["ratio_high"]) == pytest.approx((math.exp(0.01 - reach), math.exp(0.01 + reach)))


def test_shapes_that_share_a_kernel_count_as_one():
    weights = pl.DataFrame({"n": 512 * np.arange(1, 11), "move": [0.06, -0.06] * 5})
    shapes = gemms(20).with_columns(m=pl.int_range(1, 21), k=512).drop("n").join(weights, how="cross")
    [row] = Judged(upgraded(shapes.drop("move"), np.exp(shapes["move"].to_numpy()), call_sd=0, week_sd=0)).rows
    assert math.log(row["ratio_high"]) == pytest.approx(1.959964 * math.sqrt(0.06**2 / 9 + 2 * 0.01**2))


def test_a_real_but_small_change_is_stable_and_a_wider_margin_tolerates_a_step():
    assert Judged(upgraded(gemms(2000), 1.015, week_sd=0)).verdicts == ["stable"]
    assert Judged(history(gemms(40), [1, 1.1]), margin=0.2).verdicts == ["stable"]


def test_a_change_in_small_shapes_only_is_local():
    shapes = gemms(90).sort("time_us")
    [row] = Judged(upgraded(shapes, np.repeat([0.88, 1, 1], 30), call_sd=0.01)).rows
    assert (row["verdict"], row["direction"]) == ("local", "faster")
    assert row["affected"].startswith("the smallest third")
    assert row["affected_ratio"] == pytest.approx(0.88, abs=0.03)


def test_a_ten_percent_step_is_caught_in_a_job_of_three_shapes():
    judged = Judged(history(gemms(3), [1, 1, 1, 1.1, 1.1], calls=2000))
    assert [(row["after"], row["verdict"], row["method"]) for row in judged.alarms] == [("2026-W05", "drift", "calls")]


def test_twenty_percent_in_the_two_heaviest_of_29_shapes_names_them():
    shapes = gemms(29).with_columns(time_us=pl.Series([860.0, 860.0, *np.linspace(5, 15, 27)]))
    judged = Judged(history(shapes, [1, 1, np.repeat([1.2, 1], [2, 27])], calls=200))
    [alarm] = judged.alarms
    assert (alarm["after"], alarm["verdict"]) == ("2026-W04", "local")
    assert set(alarm["affected"].split("; ")) == {f"m={m} n={n} k={k} batch=1" for m, n, k in shapes[:2, :3].rows()}
    assert alarm["affected_ratio"] == pytest.approx(1.2**0.86, abs=0.03)


def test_one_creeping_series_stands_out_among_200_quiet_ones():
    shapes, rng = gemms(20), np.random.default_rng(1)
    fleet = pl.concat([shapes.with_columns(cluster=pl.lit(f"c{index}")) for index in range(201)])
    weeks = []
    for week in range(9):
        shared = np.exp(rng.normal(0, 0.01, 201)) * np.repeat([1.02**week, 1], [1, 200])
        weeks.append(measured(fleet, week, rng, np.repeat(shared, 20), week_sd=0).with_columns(fleet["cluster"]))
    alarms = Judged(weeks).alarms
    assert {(row["cluster"], row["direction"]) for row in alarms} == {("c0", "slower")}


def test_a_noisy_series_earns_wider_intervals_and_falls_quiet():
    judged = Judged(history(gemms(20), [1] * 40, week_sd=0.05))
    assert sum(verdict == "drift" for verdict in judged.verdicts[19:]) <= 2
    assert judged.rows[-1]["ratio_high"] / judged.rows[-1]["ratio_low"] > 1.12


def fleet(weeks, week_sds, factors=lambda week: 1):
    rng, names = np.random.default_rng(0), pl.DataFrame({"cluster": [f"c{its}" for its in range(len(week_sds))]})
    rows = names.join(gemms(12), how="cross", maintain_order="left_right")
    shifts = [np.repeat(np.exp(rng.normal(0, week_sds)) * factors(week), 12) for week in range(weeks)]
    tables = [measured(rows, week, rng, its, week_sd=0, call_sd=0.01) for week, its in enumerate(shifts)]
    return Judged([table.with_columns(rows["cluster"]) for table in tables])


def test_a_young_series_borrows_the_weekly_noise_of_its_peers_from_its_first_comparison():
    assert len(fleet(4, [0.04] * 50).alarms) <= 2  # at 1%, a third of the first 50 would be changes


def test_a_few_noisy_series_learn_from_each_other_in_three_weeks():
    last_week = [row for row in fleet(5, [0.05] * 8).rows if row["after"] == "2026-W06"]
    assert all(row["ratio_high"] / row["ratio"] > 1.06 for row in last_week)  # at 1%, 1.03


def test_a_step_in_many_peers_at_once_is_not_taken_for_noise():
    judged = fleet(2, [0.007] * 20, lambda week: np.repeat([1.12**week, 1], [9, 11]))
    assert {row["cluster"] for row in judged.alarms} == {f"c{its}" for its in range(9)}


def test_a_calm_series_among_noisy_peers_still_shows_a_step():
    judged = fleet(11, [0.005] + [0.05] * 14, lambda week: np.repeat([1.1 if week == 10 else 1, 1], [1, 14]))
    assert [row["after"] for row in judged.alarms if row["cluster"] == "c0"] == ["2026-W12"]


def test_a_tiny_call_that_two_jobs_share_does_not_speak_for_the_series():
    rng, shapes = np.random.default_rng(0), gemms(7).with_columns(time_us=pl.Series([2.1, *[500.0] * 6]))
    jobs = [measured(shapes[[0, 1, 2, 3]], 0, rng, calls=50), measured(shapes[[0, 4, 5, 6]], 1, rng, 2, calls=50)]
    assert Judged(jobs).verdicts == ["undecided"]


@pytest.mark.parametrize(("before_us", "after_us", "verdict"), [(2.0, 3.0, "undecided"), (200.0, 220.0, "drift")])
def test_one_tick_of_a_profiler_that_rounds_to_microseconds_is_no_change(before_us, after_us, verdict):
    weeks = upgraded(gemms(1), 1, calls=1000, call_sd=0)
    rounded = [week.with_columns(time_us=its) for week, its in zip(weeks, (before_us, after_us), strict=True)]
    assert Judged(rounded).verdicts == [verdict]


@pytest.mark.parametrize(("cluster", "verdict"), [(None, "undecided"), ("lab", "drift")])
def test_traced_elementwise_calls_of_other_sizes_are_compared_only_in_a_known_place(cluster, verdict):
    rng, size = np.random.default_rng(0), 1000 * np.arange(10, 70)
    calls = pl.DataFrame({"bytes": size, "time_us": 4 + size / 2e6})
    labels = {"op": "elementwise", "operator": "aten::mul", "dtype": "bf16", "device": "h100_sxm", "timing": "kernel"}
    jobs = [measured(calls[week::2], week, rng, 1 / (1 + week), cluster=cluster, **labels) for week in (0, 1)]
    assert Judged(jobs).verdicts == [verdict]


def test_a_creep_is_not_taken_for_noise():
    judged = Judged(history(gemms(20), [1, 1, 1, 1, *1.03 ** np.arange(1, 7)], call_sd=0, week_sd=0), margin=0.13)
    assert judged.verdicts[-1] == "drift"
    assert judged.rows[-1]["ratio_high"] / judged.rows[-1]["ratio"] < 1.05  # the last ratios are 8 to 14%


def test_two_versions_side_by_side_raise_one_alarm_and_no_weekly_one():
    shapes = gemms(30)
    old, new = history(shapes, [1] * 8, version="1.9"), history(shapes, [1.2] * 8, seed=1, version="1.10")
    judged = Judged(old + new[2:])
    [alarm] = judged.alarms
    assert (alarm["before"], alarm["after"]) == ("2026-W04 1.9", "2026-W04 1.10")
    assert alarm["changed_with"] == "version 1.9 → 1.10"
    assert (judged.rows[-2]["before"], judged.rows[-2]["after"]) == ("2026-W08 1.9", "2026-W09 1.9")


def test_small_steps_add_up_across_versions():
    rng, shapes = np.random.default_rng(0), gemms(200)
    judged = Judged([measured(shapes, week, rng, 1.025**week, week_sd=0, version=f"2.{week}") for week in range(9)])
    assert judged.verdicts[0] != "drift"
    assert "drift" in judged.verdicts


def test_versions_sort_as_numbers():
    ordered = [None, "0.5.6.post2", "0.5.9", "0.5.10", "1.3.0rc2", "1.3.0rc10", "1.3.0", "cuda 9.2", "cuda 12.4"]
    assert sorted(ordered[1::2] + ordered[::2], key=version_order) == ordered


def test_a_new_driver_and_new_hosts_are_named_with_the_change():
    rng, shapes = np.random.default_rng(0), gemms(20)
    factors = np.repeat([1.6, 1.2], [1, 19])
    weeks = [
        measured(shapes, 0, rng, hosts="a", driver="550"),
        measured(shapes, 1, rng, factors, hosts="b", driver="570"),
    ]
    [row] = Judged(weeks).rows
    assert row["changed_with"] == "driver 550 → 570; new host b"
    assert row["moved_most"].startswith("m={} n={} k={} batch=1 (+".format(*shapes.row(0)))


@pytest.mark.parametrize(
    ("shapes", "factor", "call_sd", "advice"),
    [
        (4, 1.3, 0.03, "Measure 10 of the earlier shapes"),
        (12, 1, 0.1, "times as many"),
        (500, 1.04, 0.01, "more weeks"),
    ],
)
def test_an_undecided_verdict_says_what_would_settle_it(shapes, factor, call_sd, advice):
    [row] = Judged(history(gemms(shapes), [1, factor], seed=3, call_sd=call_sd, week_sd=0)).rows
    assert row["verdict"] == "undecided"
    assert advice in row["to_settle"]


def test_new_shapes_each_week_are_judged_through_the_baselines_model():
    rng, shapes = np.random.default_rng(0), gemms(360)
    judged = Judged([measured(shapes[week::3], week, rng, factor) for week, factor in enumerate([1, 1, 1.15])])
    assert [row["method"] for row in judged.rows] == ["model", "model"]
    assert [row["after"] for row in judged.alarms] == ["2026-W04"]
    assert judged.alarms[0]["ratio"] == pytest.approx(1.15, abs=0.04)


def test_shapes_unlike_the_baselines_are_no_evidence_of_change():
    rng, shapes = np.random.default_rng(0), gemms(80)
    larger = shapes.with_columns(pl.col("m") * 1000, pl.col("time_us") * 3000)
    assert Judged([measured(shapes, 0, rng), measured(larger, 1, rng)]).verdicts == ["undecided"]


def test_undated_files_loaded_together_are_compared_only_if_they_are_placed():
    def versions(**labels):
        rng = np.random.default_rng(0)
        return [measured(gemms(20), 0, rng, its, version=str(its), undated=True, **labels) for its in (1, 2)]

    assert Judged(versions(cluster=None)).rows == []
    assert Judged(versions(cluster=None, framework="vllm")).verdicts == ["drift"]
