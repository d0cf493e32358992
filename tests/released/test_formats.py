import gzip
import json

import duckdb
import pytest

import calib
from calib.warehouse.store.migrations import current_version
from tests.calib.files import gemm_table, write
from tests.released import uses
from tests.released.freeze import HERE, predictions, view_summary

FORMATS = sorted(HERE.glob("warehouse*-models*"))
each_format = pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)


def unpacked(folder, name, tmp_path):
    return write(tmp_path / name, gzip.decompress((folder / f"{name}.gz").read_bytes()))


def expected(folder):
    return json.loads((folder / "expected.json").read_text())


def answered(folder, use):
    return json.loads((folder / "uses.json").read_text())[use]


@pytest.fixture
def saved(folder, tmp_path):
    return calib.open(unpacked(folder, "calib.duckdb", tmp_path))


def assert_predicts_as_then(models, folder):
    assert predictions(models) == [pytest.approx(row, rel=1e-6) for row in expected(folder)["predictions"]]


def test_every_format_version_has_a_saved_warehouse():
    saved = {folder.name.partition("-")[0] for folder in FORMATS}
    assert saved == {f"warehouse{version + 1}" for version in range(current_version())}


@each_format
def test_a_released_warehouse_opens_whole_and_takes_new_data(folder, tmp_path):
    warehouse = calib.open(unpacked(folder, "calib.duckdb", tmp_path))
    for view, columns in expected(folder)["views"].items():
        assert view_summary(warehouse, view, list(columns)) == {name: pytest.approx(columns[name]) for name in columns}
    assert_predicts_as_then(warehouse, folder)
    warehouse.ingest(write(tmp_path / "new.csv", gemm_table(device="h200")), jobs=1)
    assert {"h100_sxm", "h200_sxm"} <= set(warehouse.fit(jobs=1)["device"])


@each_format
def test_a_released_warehouse_ends_with_the_schema_of_a_new_one(folder, tmp_path):
    def schema(warehouse):
        warehouse.ingest([])
        warehouse.prune(older_than_days=0)  # rewriting the file respells its views' SQL, so let it do that to both
        with duckdb.connect(warehouse.path, read_only=True) as connection:
            columns = "select schema_name, table_name, column_name, data_type from duckdb_columns() where not internal"
            views = "select schema_name, view_name, sql from duckdb_views() where not internal"
            return [connection.execute(f"{query} order by all").fetchall() for query in (columns, views)]

    assert schema(calib.open(unpacked(folder, "calib.duckdb", tmp_path))) == schema(calib.open(tmp_path / "new.duckdb"))


@each_format
def test_a_released_export_predicts_as_it_did(folder, tmp_path):
    assert_predicts_as_then(calib.load_models(unpacked(folder, "models.json", tmp_path)), folder)


@each_format
def test_a_released_warehouse_forecasts_and_searches_as_it_did(folder, saved, tmp_path):
    assert uses.forecasts(saved, uses.some_runs(saved)) == [
        pytest.approx(row, rel=0.01) for row in answered(folder, "forecasts")
    ]
    assert uses.best_throughput(saved, tmp_path) == pytest.approx(answered(folder, "best_throughput"), rel=0.01)


@each_format
def test_a_released_warehouse_replays_as_it_did(folder, saved):
    assert uses.replays(saved) == pytest.approx(answered(folder, "replays"), rel=1e-6)


@each_format
def test_a_released_warehouse_keeps_its_accepted_changes_and_passes_the_gate(folder, saved, cli):
    assert cli("drift", "--gate").status == 0
    assert uses.accepted(saved) == answered(folder, "accepted") != []
    saved.fit(jobs=1)
    assert cli("drift", "--gate").status == 0


@each_format
def test_a_released_warehouse_draws_its_page(folder, saved, tmp_path):
    assert saved.dashboard(tmp_path / "index.html").read_text().lower().startswith("<!doctype html>")
    saved.recalibrate([], out=tmp_path, jobs=1)
    summary = (tmp_path / "summary.json").read_text()
    assert all(change_id in summary for change_id, _, _ in answered(folder, "accepted"))


def test_a_part_that_format_1_stored_by_its_plain_name_keeps_its_series_and_gains_a_datasheet(tmp_path):
    path = unpacked(HERE / "warehouse1-models1", "calib.duckdb", tmp_path)
    with duckdb.connect(path) as connection:  # as that release stored an H800, which it didn't know
        for table in ("sources", "measurements"):
            connection.execute(f"update _store.{table} set device = 'NVIDIA H800' where device = 'h100_sxm'")
    warehouse = calib.open(path)
    before = warehouse.drift().filter(device="NVIDIA H800", timing="benchmark")["change_id"]
    warehouse.ingest(write(tmp_path / "2026-W05/gemm.csv", gemm_table(30, 6.02, device="NVIDIA H800")), jobs=1)
    after = warehouse.drift().filter(device="NVIDIA H800", timing="benchmark")
    assert after["after"].to_list() == ["2026-W03", "2026-W04", "2026-W05"]
    assert after["change_id"][:2].equals(before)
    assert warehouse.sql("select device, link_gb_per_s from devices where name = 'H800 SXM'").rows() == [
        ("NVIDIA H800", 200)
    ]
