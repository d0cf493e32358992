import json

import pytest

from calib import Warehouse
from calib.warehouse.store.database import Database, query


@pytest.fixture
def export(tmp_path):
    """Ingests a table whose lines are given with spaces between them, and returns the `runs` view."""
    database = Database(tmp_path / "calib.duckdb")

    def ingest(name, lines, **options):
        (tmp_path / name).write_text("\n".join(lines.split()) + "\n")
        outcome = Warehouse(database.path).ingest(tmp_path / name, jobs=1, **options)
        assert outcome["status"].to_list() == ["added"], outcome["message"][0]
        with database.reading() as connection:
            return query(connection, "select * from runs")

    return ingest


SAME_RUNS = {
    "reordered": ("tp,tokens_per_s 1,10 2,20", "tokens_per_s,tp 30,4 20,2 10,1", 3),
    "saved by a spreadsheet": (
        "tp,step_time_s,warm,date 1,1.23456789012345,true,2026-01-19T10:00:31Z",
        "TP;Step_Time_S;Warm;Date 1;1,23456789;TRUE;19.01.2026_10:00 2;2,5;TRUE;19.01.2026_11:00",
        2,
    ),
    "with more columns": ("tp,tokens_per_s 1,10 1,10", "id,tp,pp,seed,tokens_per_s a,1,1,1,10 b,1,1,2,10", 2),
    "with one more of equal rows": ("tp,tokens_per_s 1,10 1,10", "tokens_per_s,tp 10,1 10,1 10,1", 3),
    "failed, with no id": (
        "id,tp,status,tokens_per_s a,1,failed, b,2,ok,5",
        "status,tp,tokens_per_s,x ok,2,5,0 failed,1,,0",
        2,
    ),
    "with a corrected setting": ("id,tp,tokens_per_s a,1,1756435.52", "id,tp,tokens_per_s a,2,1756435.52", 1),
    "overlapping in one precise run": ("tokens_per_s 1 2 1756435.52", "tokens_per_s 1756435.52 3 4", 5),
}
OTHER_RUNS = {
    "another result": ("tp,tokens_per_s 1,10", "tp,tokens_per_s 1,11"),
    "another setting": ("method,tokens_per_s a,10", "method,tokens_per_s b,10"),
    "a round result by chance": ("step_time_s 1.42 1.43 1.44", "step_time_s 1.42 1.45 1.46"),
    "one name on other hardware": ("name,gpu,tokens_per_s a,H100,10", "name,gpu,tokens_per_s a,A100,5"),
    "one name with other settings": ("name,tp,tokens_per_s a,1,10", "name,tp,tokens_per_s a,2,5"),
    "one name with another seed": ("name,seed,tokens_per_s a,1,10", "name,seed,tokens_per_s a,2,11"),
    "one name on another day": ("name,date,tokens_per_s a,2026-01-19,10", "name,date,tokens_per_s a,2026-01-26,10"),
    "one name for all runs": ("name,tokens_per_s a,10 a,11", "name,tokens_per_s a,12 a,13"),
}


@pytest.mark.parametrize("change", SAME_RUNS)
def test_a_table_exported_again_adds_only_its_new_runs(change, export):
    first, second, total = SAME_RUNS[change]
    before, after = export("a.csv", first), export("b.csv", second)
    assert len(after) == total
    assert len(after.filter(source_id=1)) == len(before)


@pytest.mark.parametrize("difference", OTHER_RUNS)
def test_runs_that_differ_are_never_merged(difference, export):
    first, second = OTHER_RUNS[difference]
    before = export("a.csv", first)
    assert len(export("b.csv", second)) == 2 * len(before)


def test_a_run_whose_values_changed_has_the_newer_ones_and_keeps_its_labels(export):
    export("runs.csv", "id,state,tokens_per_s,loss,site a,running,10,3.5,x", software_version="1")
    runs = export("runs.csv", "id,state,tokens_per_s,loss b,finished,7,1.5 a,finished,12,2.5", software_version="2")
    assert runs.select("run_id", "status", "tokens_per_s", "version").rows() == [
        ("a", "ok", 12, "1"),
        ("b", "ok", 7, "2"),
    ]
    assert json.loads(runs["extra"][0]) == {"id": "a", "state": "finished", "loss": 2.5, "site": "x"}


def test_a_corrected_result_replaces_the_old_one(export):
    export("a.csv", "run_id,tokens_per_s a,10")
    assert export("b.csv", "run_id,tokens_per_s a,12")["tokens_per_s"].to_list() == [12]


def test_a_weekly_benchmark_may_reuse_its_names(export):
    export("2026-W02.csv", "run_id,tokens_per_s llama,10")
    assert export("2026-W03.csv", "run_id,tokens_per_s llama,12")["tokens_per_s"].to_list() == [10, 12]


def test_equal_runs_of_two_clusters_stay_apart(export):
    export("a.csv", "run_id,tokens_per_s a,10", cluster="north")
    assert len(export("b.csv", "tokens_per_s,run_id 10,a", cluster="south")) == 2


def test_exports_ingested_together_count_once_and_outlive_the_first(cli, tmp_path):
    for name, rates in {"a": "1", "b": "2\n1", "c": "3\n1\n2"}.items():
        (tmp_path / f"{name}.csv").write_text(f"tokens_per_s\n{rates}\n")
    cli("ingest", "a.csv", "b.csv", "c.csv", "--jobs", 1)
    listing = ("sql", "select list(source_id order by tokens_per_s) as sources from runs", "--format", "json")
    assert cli(*listing).rows == [{"sources": [1, 2, 3]}]
    cli("forget", 1)
    assert cli(*listing).rows == [{"sources": [2, 2, 3]}]


def test_many_runs_with_one_result_are_told_apart_by_their_ids(export):
    export("a.csv", "id,tokens_per_s " + " ".join(f"r{run},10" for run in range(700)))
    assert len(export("b.csv", "id,tokens_per_s " + " ".join(f"r{run},10" for run in range(799, 49, -1)))) == 800


@pytest.mark.parametrize(("newer", "older"), [("new.csv", "old.csv"), ("2026-W03.csv", "2026-W02.csv")])
def test_an_older_export_never_overwrites_a_finished_run(export, newer, older):
    export(newer, "run_id,status,tokens_per_s a,finished,12")
    runs = export(older, "run_id,status,tokens_per_s a,running,10")
    assert runs.select("status", "tokens_per_s").rows() == [("ok", 12)]
