"""Traced jobs from week to week, and the gate across an upgrade."""

import json

import numpy as np
import polars as pl
import pytest

from calib import Warehouse
from calib.commands.contents import contents_of
from calib.commands.drift import judged_history, settle
from calib.dashboards.summary import as_json, as_markdown
from calib.warehouse.store.migrations import data_migrations
from tests.calibrate.drift.weeks import all_reduces, gemms, history, saved
from tests.ingest.trace.building import comms, rank_trace, shapes

WEEK_S = 7 * 86400
WORK = {"aten::mm": ("gemm_128", 500), "aten::gelu": ("gelu_kernel", 100), "aten::add": ("add_kernel", 4)}


def traced(week, *, work=WORK, layers=8, rows=None, stall_us=0, reduce_us=1000, hidden=False, **envelope):
    """Three steps of 6,232 µs: 4,832 of compute, an all-reduce of 1,000 and 400 idle. Each call varies by 0.5%."""
    trace, now, rng = rank_trace(0, 8, began_s=week * WEEK_S, **envelope), 0, np.random.default_rng(week)
    for step in range(3):
        start, now = now, now + 400 + stall_us
        began, first = now, len(trace.events)
        for operator, (kernel, time_us) in [*work.items()] * layers:
            args = shapes([rows, 512], [512, 512]) if rows and operator == "aten::mm" else None
            took = time_us * rng.lognormal(0, 0.005)
            trace.call(operator, start + 15 * (len(trace.events) - first) / 3, took, args, kernel=kernel, runs_at=now)
            now += took
        trace.collective(
            start + 15 * (len(trace.events) - first) / 3,
            reduce_us,
            comms("allreduce", 10**6),
            runs_at=began if hidden else now,
        )
        now += 0 if hidden else reduce_us
        trace.step(step, start, now - start)
    return trace


@pytest.fixture
def weeks(tmp_path):
    def ingest(*traces, **options):
        paths = [trace.write(tmp_path / f"{id(trace)}.json") for trace in traces]
        Warehouse(tmp_path / "calib.duckdb").ingest(*paths, jobs=1, **options)
        return Warehouse(tmp_path / "calib.duckdb")

    return ingest


def finding(weeks, before=None, **last):
    before = before or {}
    rows = weeks(traced(0, **before), traced(1, **before), traced(2, **before | last)).drift().filter("gate")
    [cause_id] = rows["cause_id"].unique()
    return rows.row(by_predicate=pl.col("change_id") == cause_id, named=True)


def first_line(warehouse):
    return as_markdown(contents_of(warehouse._context), []).splitlines()[0]


def test_a_stall_in_a_trace_without_shapes_is_a_longer_step_spent_idle(weeks):
    row = finding(weeks, stall_us=3116)
    assert (row["timing"], row["verdict"], row["method"]) == ("step", "drift", "steps")
    assert (row["ratio"], row["delta_us"]) == pytest.approx((1.5, 3116), rel=0.01)
    assert row["summary"].endswith(" ms) from 2026-W03. By part: idle +3.12 ms.")


def test_a_slower_kernel_is_one_finding_that_one_id_accepts(weeks, tmp_path, cli):
    row = finding(weeks, {"rows": 256}, work=WORK | {"aten::mm": ("gemm_128", 1000)})
    assert "gemm_128 (in aten::mm) is 2.0× slower (+" in row["summary"]
    assert row["delta_us"] == pytest.approx(8 * 500, rel=0.01)
    warehouse = Warehouse(tmp_path / "calib.duckdb")
    assert row["summary"].partition(" from ")[0] in first_line(warehouse)
    assert "calib: 1 change to review" in first_line(warehouse)
    shown = cli("drift")
    assert "Findings not yet accepted: 1." in shown.err
    assert shown.out.index("job ") < shown.out.index("gemm ")
    # A program that watches one series finds its change, and its `gate`, whichever series leads the finding.
    changes = json.loads(as_json(contents_of(warehouse._context), []))["changes"]
    assert [(change["op"], change["gate"]) for change in changes] == [(row["op"], True), ("gemm", True)]
    assert warehouse.accept(row["change_id"])["op"].to_list() == [row["op"], "gemm"]
    assert not warehouse.drift()["gate"].any()


def test_a_kernel_is_found_though_the_step_stays_within_the_margin(weeks):
    row = finding(weeks, work=WORK | {"aten::gelu": ("gelu_kernel", 125)})
    assert (row["verdict"], row["affected_ratio"]) == ("local", pytest.approx(1.25, rel=0.01))
    assert row["summary"].startswith("gelu_kernel (in aten::gelu) is 2")


def test_a_slower_all_reduce_is_named_as_communication(weeks):
    summary = finding(weeks, reduce_us=2000)["summary"]
    assert "By part: exposed communication +1 ms. Above all, ncclDevKernel_Generic" in summary


def test_an_operator_that_switches_to_a_slower_kernel_is_blamed(weeks):
    row = finding(weeks, work=WORK | {"aten::mm": ("gemm_64", 600)})
    assert "Above all, aten::mm is" in row["summary"]
    assert row["moved_most"].startswith("gemm_64")


@pytest.mark.parametrize(
    ("before", "last"),
    [
        ({}, {"work": WORK | {"aten::add": ("add_kernel", 8)}}),
        ({"hidden": True}, {"reduce_us": 2000}),
        ({}, {"work": WORK | {"aten::mm": ("gemm_64", 500)}}),
    ],
    ids=["a tiny kernel", "hidden communication", "a renamed kernel"],
)
def test_what_costs_no_time_is_no_change_of_the_job(weeks, before, last):
    rows = weeks(traced(0, **before), traced(1, **before), traced(2, **before | last)).drift().filter(timing="step")
    assert (len(rows), rows["direction"].count()) == (2, 0)


@pytest.mark.parametrize(
    "other",
    [{"layers": 12}, {"rows": 1024}, {"calib": {"job": "other"}}, {"work": {"aten::conv2d": ("conv", 900)}}],
    ids=["deeper", "larger", "named", "other kernels"],
)
def test_unrelated_jobs_are_never_compared(weeks, other):
    warehouse = weeks(traced(0, rows=256), traced(1, stall_us=5000, **{"rows": 256} | other))
    assert warehouse.drift().filter(timing="step").is_empty()
    assert judged_history(warehouse._context).job_steps()["op"].n_unique() == 2


@pytest.mark.parametrize(("names", "layers"), [(("gpt", "gpt"), 12), (("8812001", "8812950"), 8)])
def test_a_lasting_name_decides_and_the_number_of_a_run_does_not(weeks, names, layers):
    one, other = ({"job": name} for name in names)
    [row] = weeks(traced(0, calib=one), traced(1, calib=other, layers=layers)).drift().filter(timing="step").to_dicts()
    assert (row["op"] == "job gpt") == (names[0] == "gpt")


def test_a_job_is_followed_week_by_week_after_its_events_are_pruned(weeks):
    for week in range(2):
        weeks(traced(week)).drift()
    weeks().prune(older_than_days=0)
    warehouse = weeks(traced(2, stall_us=3116))
    assert warehouse.drift().equals(warehouse.drift(margin=5.000001).with_columns(margin=5.0))
    assert judged_history(warehouse._context).job_steps()["idle_us"].to_list() == pytest.approx(
        [400, 400, 3516], abs=0.1
    )


def test_the_headline_says_why_nothing_could_be_compared(weeks):
    assert "compared or fitted: this is the first week" in first_line(weeks(traced(0)))
    assert "no change to review in 2026-W02, with 1 of" in first_line(weeks(traced(1)))
    other = traced(2, work={"aten::conv2d": ("conv", 900)})
    assert "nothing of 2026-W03 could be compared" in first_line(weeks(other))


def test_the_headline_names_a_slowdown_that_could_still_be_chance(tmp_path):
    warehouse = Warehouse(tmp_path / "calib.duckdb")
    warehouse.ingest(*saved(tmp_path, history(gemms(12), [1, 1.08], call_sd=0, week_sd=0)), jobs=1)
    assert first_line(warehouse).endswith("h100_sxm at lab is 8.0% slower, which could still be chance.")


def test_what_a_rereading_finds_in_old_weeks_is_shown_and_only_a_new_week_holds_the_gate(weeks, monkeypatch):
    warehouse = weeks(traced(0), traced(1), traced(2, stall_us=3116))
    with monkeypatch.context() as old_reader:
        old_reader.setattr("calib.commands.history.trace_periods", lambda *_: ())
        settle(warehouse._context)
    rows = warehouse.drift()
    assert (rows["direction"].count(), rows["gate"].sum()) == (1, 0)
    assert "Before the upgrade: job" in as_markdown(contents_of(warehouse._context), [])
    assert weeks(traced(3, stall_us=9000)).drift().filter("gate")["after"].to_list() == ["2026-W04"]


def test_an_upgrade_keeps_what_was_reported_and_adds_nothing_to_the_gate(tmp_path):
    """The stored verdicts are made those of a release that saw a change in the noisy series, and none in the other."""
    noisy = history(gemms(12), [1, 1.07, 0.95, 1.08], call_sd=0, week_sd=0)
    table = pl.concat(noisy + history(all_reduces(), [1, 1, 1, 2]), how="diagonal")
    warehouse = Warehouse(tmp_path / "calib.duckdb")
    warehouse.ingest(*saved(tmp_path, [table]), jobs=1)
    assert warehouse.drift().filter("gate")["op"].to_list() == ["all_reduce"]
    with warehouse._context.database.writing() as connection:
        connection.execute(
            "update _store.drift_periods set verdict = if(op = 'gemm' and after = '2026-W05', 'drift', 'stable')"
        )
        connection.execute(next(sql for sql in data_migrations(1) if "settled_weeks" in sql))
    assert warehouse.drift().filter("gate").select("op", "verdict").rows() == [("gemm", "drift")]

    grown = pl.concat([table, history(gemms(12), [1.08] * 5, call_sd=0, week_sd=0)[-1]], how="diagonal")
    warehouse.ingest(*saved(tmp_path, [grown]), jobs=1)
    assert warehouse.drift().filter("gate")["op"].to_list() == ["gemm"]
