import csv
import io
import shutil
from datetime import timedelta

import numpy as np
import polars as pl
import pytest

from calib import Warehouse
from calib.commands.drift import judged_history, lost_series
from calib.warehouse.errors import CalibError, WarehouseError
from calib.warehouse.store.database import Database
from tests.calib.store import updated_history
from tests.calibrate.drift.weeks import all_reduces, gemms, history, measured, monday, saved, upgraded


def lost(warehouse):
    return lost_series(warehouse._context, judged_history(warehouse._context))


@pytest.fixture
def load(tmp_path):
    def ingest(tables, name="week", **options):
        Warehouse(tmp_path / "calib.duckdb").ingest(*saved(tmp_path, tables, name), jobs=1, **options)
        return Warehouse(tmp_path / "calib.duckdb")

    return ingest


@pytest.fixture(scope="module")
def stepped_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stepped")
    weeks = pl.concat(history(gemms(20), [1, 1.2, 1.2, 0.9], call_sd=0, week_sd=0))
    Warehouse(folder / "calib.duckdb").ingest(*saved(folder, [weeks]), jobs=1)
    return folder / "calib.duckdb"


@pytest.fixture
def stepped(stepped_file, tmp_path):
    """A series that goes 1, 1.2, 1.2, 0.9."""
    return Warehouse(shutil.copy(stepped_file, tmp_path))


def test_the_gate_trips_until_the_change_is_accepted_and_ids_survive_later_weeks(cli, load):
    weeks = history(gemms(20), [1, 1, 1.2, 1.2], week_sd=0)
    load([pl.concat(weeks[:3])])
    first = cli("drift", "--gate", "--format", "json")
    assert (first.status, [row["verdict"] for row in first.rows]) == (3, ["undecided", "drift"])
    change = first.rows[1]["change_id"]
    assert f"{change} gemm bf16 h100_sxm lab: " in first.err

    load(weeks[3:], "later")
    again = cli("drift", "--gate", "--format", "json")
    assert (again.status, again.rows[:2]) == (3, first.rows)

    assert cli("accept", change, "--note", "=new 'driver'").status == 0
    assert cli("accept", change, "--format", "json").rows[0]["note"] == "=new 'driver'"
    passed = cli("drift", "--gate", "--format", "csv")
    assert passed.status == 0
    assert [row["accepted"] for row in csv.DictReader(io.StringIO(passed.out))] == ["false", "true", "false"]
    stored = cli("sql", "select change_id, note from drift where verdict = 'drift'", "--format", "json")
    assert stored.rows == [{"change_id": change, "note": "=new 'driver'"}]


def test_only_a_series_latest_change_holds_the_gate(stepped):
    rows = stepped.drift()
    assert rows["gate"].to_list() == [False, False, True]
    stepped.accept(rows["change_id"][2])
    assert not stepped.drift()["gate"].any()


def test_accept_all_takes_the_changes_that_were_shown_at_another_margin(cli, stepped, tmp_path):
    (tmp_path / "calib.toml").write_text("margin = 50")
    assert cli("drift", "--gate", "--margin", 10).status == 3
    assert len(cli("accept", "--all", "--format", "json").rows) == 2
    assert cli("drift", "--gate", "--margin", 10).status == 0


def test_bad_requests_are_refused_and_accept_nothing(cli, stepped):
    unknown = cli("accept", stepped.drift().filter("gate")["change_id"][-1], "c123")
    assert (unknown.status, "No change has the id 'c123'" in unknown.err) == (1, True)
    assert (cli("accept").status, cli("accept", "c123", "--all").status) == (2, 2)
    assert not stepped.drift()["accepted"].any()
    for margin in (0, -5, float("nan"), float("inf")):
        with pytest.raises(CalibError, match="margin"):
            stepped.drift(margin=margin)


def test_an_empty_warehouse_has_nothing_to_compare(cli, tmp_path):
    Database(tmp_path / "calib.duckdb").create()
    done = cli("drift", "--gate", "--format", "json")
    assert (done.status, done.rows, "Nothing to compare" in done.err) == (0, [], True)
    assert cli("accept", "--all", "--format", "json").rows == []
    warehouse = Warehouse(tmp_path / "calib.duckdb")
    history = updated_history(warehouse)
    assert not any(map(len, (history.cost_over_time(), history.prospective_errors(), lost(warehouse))))


def test_drift_works_where_nothing_can_be_written(stepped, monkeypatch):
    def refuse(self):
        raise WarehouseError("Read-only file system")

    monkeypatch.setattr(Database, "writing", refuse)
    assert stepped.drift()["verdict"].to_list() == ["drift", "undecided", "drift"]


def test_undated_unlabelled_files_loaded_together_raise_no_alarm(load):
    rng = np.random.default_rng(0)
    tables = [measured(gemms(20), 0, rng, its, version=str(its)).drop("cluster", "measured_at") for its in (1, 2)]
    dated = measured(gemms(20), -60, rng, 3).drop("cluster")
    assert load([*tables, dated]).drift().is_empty()
    assert load(tables, relabel=True, cluster="lab").drift()["verdict"].to_list() == ["drift"]


def test_a_job_of_three_shapes_is_judged_by_its_calls(load):
    weeks = upgraded(pl.concat([gemms(3)] * 50), 1.1, call_sd=0.05, week_sd=0)
    [row] = load(weeks).drift().to_dicts()
    assert (row["verdict"], row["method"], row["shapes"]) == ("drift", "calls", 3)
    error = np.sqrt(2 * 0.01**2 + 2 * np.pi / 2 * 0.05**2 / 150)
    assert np.log(row["ratio_high"] / row["ratio"]) == pytest.approx(1.96 * error, rel=0.05)


def test_accepting_all_lets_a_suspect_count_and_leaves_the_gate_open(load):
    rng = np.random.default_rng(0)
    cells = [(week, host, 2 if (week, host) == (1, "b") else 1) for week in range(3) for host in "ab"]
    tables = [measured(all_reduces(1), week, rng, its, hosts=host, week_sd=0) for week, host, its in cells]
    warehouse = load([pl.concat(tables)])
    assert warehouse.drift()["hosts"].to_list() == ["b", None]
    assert warehouse.accept(all=True)["verdict"].to_list() == ["suspect", "drift"]
    rows = warehouse.drift()
    assert (rows["ratio"][0], rows["gate"].any()) == (pytest.approx(1.5, abs=0.05), False)


def on_hosts(week, factors):
    rng = np.random.default_rng(week)
    return pl.concat(measured(all_reduces(1), week, rng, its, hosts=host, week_sd=0) for host, its in factors.items())


def test_a_slow_host_in_the_first_week_is_a_warning_and_no_change(cli, load):
    load([on_hosts(0, {"a": 1, "b": 1, "c": 2})])
    shown = cli("drift", "--gate", "--format", "json")
    assert (shown.status, shown.rows) == (0, [])
    assert "slower on host c than elsewhere in 2026-W02" in shown.err


def test_accepting_a_change_does_not_accept_a_slow_host_that_comes_later_that_week(cli, load):
    load([on_hosts(0, {"a": 1, "b": 1, "c": 1}), on_hosts(1, {"a": 1.06, "b": 1.06})]).accept(all=True)
    [row] = load([on_hosts(1, {"a": 1, "b": 1, "c": 2})], "late").drift().iter_rows(named=True)
    assert (row["verdict"], row["accepted"], row["gate"]) == ("suspect", False, True)
    assert cli("sql", "select accepted from drift", "--format", "json").rows == [{"accepted": False}]
    assert cli("accept", "--all").status == cli("drift", "--gate").status == 0


def test_cost_over_time_chains_the_changes(stepped):
    cost = judged_history(stepped._context).cost_over_time()
    assert cost["cost"].to_numpy() == pytest.approx([1, 1.2, 1.2, 0.9])
    assert cost["baseline_cost"].to_numpy() == pytest.approx([1, 1, 1.2, 1.2])
    assert ((cost["cost_low"] < cost["cost"]) & (cost["cost"] < cost["cost_high"]))[1:].all()


def test_lost_coverage_trips_the_gate_until_it_is_accepted(load):
    warehouse = load([pl.concat(history(gemms(12), [1] * 5) + history(gemms(12), [1] * 3, cluster="retired"))])
    [row] = lost(warehouse).to_dicts()
    assert (row["cluster"], row["gate"]) == ("retired", True)
    warehouse.accept(row["change_id"], note="sold")
    assert lost(warehouse).select("gate", "note").rows() == [(False, "sold")]


def runs(rates_by_week, **columns):
    """A run table from each week's tokens/s by method."""
    rows = [
        {"run_id": f"{week}-{method}-{index}", "method": method, "tokens_per_s": rate, "job": 100 * week + index}
        | {"measured_at": monday(week) + timedelta(days=1)}
        for week, rates in enumerate(rates_by_week)
        for method, its in rates.items()
        for index, rate in enumerate(its)
    ]
    return pl.DataFrame(rows).with_columns(gpu=pl.lit("h100"), model=pl.lit("7b"), n_gpus=8, **columns)


def test_a_configurations_throughput_drifts(load):
    table = runs([{"a": [rate]} for rate in (1000, 1005, 995, 880, 885)], status=pl.lit("ok"))
    crashed = runs([{"a": [10]}], status=pl.lit("crashed")).with_columns(run_id=pl.lit("crash"))
    rows = load([table, crashed]).drift()
    [alarm] = rows.filter(pl.col("direction").is_not_null()).to_dicts()
    assert (alarm["op"], alarm["after"], alarm["direction"]) == ("training_step", "2026-W05", "slower")
    assert alarm["ratio"] == pytest.approx(1000 / 880, rel=1e-3)


def test_runs_are_told_apart_by_their_own_settings_so_a_new_mix_is_no_change(load):
    fast, slow = [1000, 1002, 998], [500, 501, 499]
    weeks = [{"a": fast, "b": slow[:1]}, {"a": fast[:1], "b": slow}, {"a": fast, "b": [460, 461, 459]}]
    rows = load([runs(weeks)]).drift()
    assert rows["verdict"].to_list() == ["undecided", "local"]
    assert rows["affected"][1] == "model=7b method=b n_gpus=8 (by tokens/s)"


def test_a_shared_machine_flags_all_gather_alone(corpus, tmp_path):
    for week, name in enumerate(("quiet", "shared")):
        folder = corpus / "nccl/h100-waynehacking8" / name
        Warehouse(tmp_path / "calib.duckdb").ingest(folder, measured_at=str(monday(week)), jobs=1)
    rows = Warehouse(tmp_path / "calib.duckdb").drift()
    assert dict(rows.select("op", "gate").rows()) == {"all_gather": True, "all_reduce": False, "reduce_scatter": False}


def test_a_regression_between_releases_is_named_whatever_is_remarked_of_it(load):
    rows = [("1.0", "a", 2.0, None), ("1.0", "b", 9.0, "old"), ("1.0", "c", 5.0, None), ("1.1", "a", 3.0, "regression")]
    rows += [("1.1", "b", 6.0, "old"), ("1.2", "a", 3.0, "regression"), ("1.2", "c", 7.5, None)]
    table = pl.DataFrame(rows, ["version", "model", "step_time_s", "note"], orient="row")
    first, second = load([table.with_columns(gpu=pl.lit("h100"), n_gpus=8, framework=pl.lit("x"))]).drift().to_dicts()
    assert first["summary"].startswith("50.0% slower in model=a n_gpus=8 (2 → 3 s a step)")
    assert "33.3% faster in model=b" in first["summary"]
    assert (second["affected"], second["delta_us"]) == ("model=c n_gpus=8", pytest.approx(2.5e6))


def test_an_absurd_step_time_in_an_older_warehouse_is_left_out(load):
    table = pl.DataFrame({"version": ["1", "2", "3", "4"], "step_time_s": [2.0, 2.5, 2.6, 3.0]})
    warehouse = load([table.with_columns(model=pl.lit("a"), gpu=pl.lit("h100"), n_gpus=8, framework=pl.lit("x"))])
    with warehouse._context.database.writing() as connection:
        connection.execute(
            "update _store.runs set step_time_s = if(step_time_s = 2.5, 1e300, 1e-300) where step_time_s in (2.5, 2.6)"
        )
    assert warehouse.drift().select("version", "ratio").rows() == [("4", pytest.approx(1.5))]
