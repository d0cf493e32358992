import numpy as np
import polars as pl
import pytest

from tests.calibrate.drift.weeks import Judged, all_reduces, measured

NODES = [f"node{index:02}" for index in range(32)]
BAD = "node07"


def team_tests(weeks, slow_weeks=(), *, team=2, teams=16, factor=2.0, everyone=None, seed=0):
    """Tests on teams of nodes that are drawn afresh each week."""
    rng, shapes, tables = np.random.default_rng(seed), all_reduces(team), []
    for week in range(weeks):
        shared = np.exp(rng.normal(0, 0.01)) * (everyone or {}).get(week, 1)
        for hosts in rng.permutation(NODES).reshape(-1, team)[:teams]:
            own = factor if week in slow_weeks and BAD in hosts else 1
            tables.append(measured(shapes, week, rng, shared * own, hosts=",".join(sorted(hosts))))
    return tables


def test_one_half_speed_node_of_32_is_named():
    judged = Judged(team_tests(6, slow_weeks=(2, 3, 4)))
    assert judged.verdicts == ["undecided", "suspect", "suspect", "suspect", "stable"]
    first, second, third = (row["hosts"].split(",") for row in judged.alarms)
    assert BAD in first
    assert len(first) == 2  # nothing yet tells it from its partner
    assert second == third == [BAD]
    assert judged.alarms[1]["affected_ratio"] == pytest.approx(2, rel=0.05)


def test_a_node_that_was_slow_from_the_start_is_named_alone_in_the_first_comparison():
    judged = Judged(team_tests(2, slow_weeks=(0, 1)))
    assert BAD in judged.outcomes[0].row["hosts"]
    assert [(row["verdict"], row["hosts"]) for row in judged.rows] == [("suspect", BAD)]


def test_a_cable_that_slows_only_large_messages_is_found():
    judged = Judged(team_tests(2, slow_weeks=[1], factor=np.repeat([1, 1.5], [16, 8])))
    assert BAD in judged.alarms[0]["hosts"]


def test_a_slowdown_of_every_node_is_drift():
    judged = Judged(team_tests(3, everyone={2: 1.3}))
    assert [(row["verdict"], row["hosts"]) for row in judged.alarms] == [("drift", None)]


def test_a_host_in_most_teams_is_told_from_its_partners():
    rng, shapes = np.random.default_rng(0), all_reduces()
    pairs = ["a,b", "a,c", "a,d", "a,e", "b,c", "d,e"]
    tables = [
        measured(shapes, week, rng, 1.5 if week and "a" in hosts else 1, hosts=hosts)
        for week in (0, 1)
        for hosts in pairs
    ]
    assert [(row["verdict"], row["hosts"]) for row in Judged(tables).rows] == [("suspect", "a")]


def two_hosts(factors):
    rng, shapes = np.random.default_rng(0), all_reduces(1)
    return [
        measured(shapes, week, rng, its, hosts=host, week_sd=0.003)
        for week, factor in enumerate(factors)
        for host, its in (("good", 1), ("bad", factor))
    ]


def over_truth(judged):
    joined = judged.training.join(all_reduces(1), on="bytes")
    return joined.select((pl.col("time_us") / pl.col("time_us_right")).median()).item()


def test_a_suspect_is_kept_out_of_fits_and_baselines_until_it_is_accepted():
    tables = two_hosts([1, 2, 2, 2])
    judged = Judged(tables)
    assert [(row["verdict"], row["hosts"]) for row in judged.rows] == [("suspect", "bad")] * 3
    assert over_truth(judged) == pytest.approx(1, abs=0.02)

    accepted = Judged(tables, accepted=[judged.rows[0]["change_id"]])
    assert [row["verdict"] for row in accepted.alarms] == ["suspect"]
    assert over_truth(accepted) == pytest.approx(1.5, abs=0.03)


def test_an_accepted_host_that_was_mended_is_suspect_when_it_fails_again():
    tables = two_hosts([1, 2, 1, 2])
    judged = Judged(tables, accepted=[Judged(tables).rows[0]["change_id"]])
    assert judged.verdicts[-1] == "suspect"


@pytest.mark.parametrize(("nodes", "is_suspect"), [(1, True), (2, False)])
def test_a_traced_collective_is_held_against_its_host_only_if_it_ran_there_alone(nodes, is_suspect):
    tables = [table.with_columns(timing=pl.lit("kernel"), nodes=nodes) for table in two_hosts([1, 2])]
    assert ("suspect" in Judged(tables).verdicts) == is_suspect


def test_a_host_that_got_faster_makes_no_suspect_of_the_others():
    assert "suspect" not in Judged(two_hosts([1, 0.7])).verdicts


def test_with_one_job_a_week_a_slowdown_that_returns_with_a_host_is_its_own():
    rng, shapes = np.random.default_rng(0), all_reduces(3)
    teams = ["a,b,c", "d,e,x", "a,b,f", "c,f,x", "a,c,f"]
    judged = Judged([measured(shapes, week, rng, 1 + ("x" in its), hosts=its) for week, its in enumerate(teams)])
    assert [(row["verdict"], row["hosts"]) for row in judged.alarms[2:]] == [("suspect", "x")]


def test_hosts_of_undated_files_from_unknown_places_are_not_compared():
    tables = [
        table.with_columns(cluster=None, undated=True, loaded_at=pl.col("measured_at")) for table in two_hosts([1, 2])
    ]
    assert "suspect" not in Judged(tables).verdicts
