import numpy as np
import polars as pl
import pytest

from tests.calibrate.drift.weeks import Judged, all_reduces, history, measured

LARGE = pl.col("bytes") >= 2**28


def sweeps(*nodes):
    return pl.concat(all_reduces(its) for its in nodes)


def factors(shapes, *cases):
    """1, or the factor of the first case whose condition holds."""
    return shapes.select(pl.coalesce(*(pl.when(where).then(its) for where, its in cases), 1.0)).to_series().to_numpy()


def test_a_collapse_at_one_scale_is_not_cancelled_by_a_recovery_at_another():
    shapes = sweeps(1, 4, 16, 64)
    changed = factors(shapes, (LARGE & (pl.col("nodes") == 16), 2.5), (LARGE & (pl.col("nodes") == 64), 0.3))
    [row] = Judged(history(shapes, [1, changed], call_sd=0.002, week_sd=0)).rows
    assert (row["verdict"], row["direction"], row["path"]) == ("local", "slower", "logs/1.log")
    assert row["ratio"] == pytest.approx(1, abs=0.03)
    # 8 GiB at 100 GB/s, of which a link carries 2 × 127/128.
    assert row["summary"].startswith("2.5× slower at 128 ranks on 16 nodes, 256 MiB to 8 GiB (198 → 79.")
    assert "3.3× faster at 512 ranks" in row["affected"]
    assert row["delta_us"] == pytest.approx(1.5 * all_reduces(16).filter(LARGE)["time_us"].sum(), rel=0.01)


def test_a_slowdown_leads_even_when_the_whole_got_faster():
    shapes = sweeps(1, 2, 4, 8)
    [row] = Judged(history(shapes, [1, factors(shapes, (pl.col("nodes") == 8, 1.6), (pl.lit(True), 0.5))])).rows
    assert (row["verdict"], row["direction"], row["ratio"] < 0.7) == ("local", "slower", True)
    assert "slower at 64 ranks" in row["summary"].partition(" from ")[0]


def test_a_collapse_stands_out_on_a_cluster_whose_other_scales_all_move_by_a_quarter():
    nodes = 2 ** np.arange(8)
    shapes, moves = sweeps(*nodes), [0.75, 1.25, 0.7, 1.3, 2.6, 0.8, 0.4, 0.75]
    [row] = Judged(history(shapes, [1, np.repeat(moves, len(shapes) // len(nodes))], call_sd=0.15)).alarms
    assert "slower at 128 ranks" in row["summary"].partition(" from ")[0]


def test_latency_is_judged_apart_from_bandwidth():
    shapes = sweeps(1, 2, 4, 8)
    changed = factors(shapes, ((pl.col("nodes") == 2) & (pl.col("bytes") <= 2**20), 1.5))
    [row] = Judged(history(shapes, [1, 1, changed], call_sd=0.005, week_sd=0)).alarms
    assert "slower at 16 ranks on 2 nodes, 1 KiB to 1 MiB" in row["summary"]
    assert "µs" in row["summary"]


def test_one_stray_size_is_no_change():
    shapes = sweeps(1, 2, 4)
    stray = factors(shapes, ((pl.col("nodes") == 2) & (pl.col("bytes") == 2**30), 3))
    assert Judged(history(shapes, [1, 1, 1, stray], week_sd=0)).alarms == []


def test_a_sweep_of_four_sizes_is_enough():
    [row] = Judged(history(all_reduces().tail(4), [1, 1, 2])).alarms
    assert (row["verdict"], row["affected_ratio"]) == ("drift", pytest.approx(2, rel=0.08))


def test_a_scale_that_is_measured_rarely_keeps_its_baseline_through_a_change_at_another():
    rng, often = np.random.default_rng(0), sweeps(1, 2)
    slow = factors(often, (pl.col("nodes") == 2, 2))
    weeks = [measured(sweeps(1, 2, 64), 0, rng), measured(often, 1, rng, slow), measured(often, 2, rng, slow)]
    judged = Judged([*weeks, measured(all_reduces(64), 3, rng, 2)])
    assert [row["after"] for row in judged.alarms] == ["2026-W03", "2026-W05"]
    assert "512 ranks" in judged.alarms[1]["summary"]


def test_collectives_that_slow_at_one_scale_are_one_finding_led_by_the_costliest():
    def op(name, nodes, factor):
        shapes = sweeps(1, 2, 4).with_columns(op=pl.lit(name))
        return history(shapes, [1, 1, factors(shapes, (pl.col("nodes") == nodes, factor))], week_sd=0)

    alarms = Judged(op("all_gather", 4, 2) + op("all_reduce", 4, 3) + op("broadcast", 1, 2)).alarms
    ops = {row["change_id"]: row["op"] for row in alarms}
    assert [ops[row["cause_id"]] for row in alarms] == ["all_reduce", "all_reduce", "broadcast"]


def jobs(week, factors_by_hosts):
    rng = np.random.default_rng(week)
    return [
        measured(all_reduces(), week, rng, its, hosts=hosts, call_sd=0.002, week_sd=0)
        for hosts, its in factors_by_hosts
    ]


def test_a_job_that_falls_back_to_tcp_leads_with_its_own_factor_while_the_others_get_faster():
    many = ",".join(f"n{index:02}" for index in range(40))
    weeks = jobs(0, [("a,b", 1), ("c,d", 1), (many, 1)]) + jobs(1, [("a,b", 0.7), ("c,d", 0.7), (many, 4.2)])
    [row] = Judged(weeks).rows
    assert (row["verdict"], row["direction"], row["path"]) == ("suspect", "slower", "logs/5.log")
    assert row["summary"].startswith("6.0× slower on hosts n00, n01, n02, n03 and 36 more than elsewhere")


def test_each_slow_host_has_its_own_factor():
    hosts = [(name, {"a": 3, "b": 1.3}.get(name, 1)) for name in "abcdefgh"]
    [row] = Judged(jobs(0, [(name, 1) for name, _ in hosts]) + jobs(1, hosts)).rows
    assert row["summary"].startswith("3.0× slower on host a than")
    assert row["summary"].endswith("% slower on host b.")


def test_a_slow_job_on_healthy_hosts_is_named_by_its_log_until_it_is_accepted():
    weeks = [table for week in range(3) for table in jobs(week, [("a,b", 1), ("a,b", 6 if week else 1), ("a,b", 1)])]
    first, second = Judged(weeks).alarms
    assert (first["verdict"], first["hosts"], first["ratio"]) == ("suspect", None, pytest.approx(1, abs=0.01))
    assert first["summary"].startswith("6.0× slower on the job of logs/4.log")
    assert "logs/7.log" in second["summary"]
    assert len(Judged(weeks, accepted=[first["change_id"]]).alarms) == 1


@pytest.mark.parametrize(("factor", "is_named"), [(6, True), (1.3, False)])
def test_of_two_jobs_in_a_first_week_only_a_far_slower_one_is_named(factor, is_named):
    [outcome] = Judged(jobs(0, [("a,b", 1), ("c,d", factor)])).outcomes
    assert outcome.row.get("summary", "").startswith("6.0× slower on hosts c, d") == is_named
    assert ("summary" in outcome.row) == is_named
