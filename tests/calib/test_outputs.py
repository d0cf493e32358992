import shutil

import pytest

import calib
from tests.calib.files import gemm_table, write
from tests.ingest.trace.building import one_gemm
from tests.released.inputs import SEARCH

WRITERS = [
    "export",
    "dashboard --out",
    "measure --export",
    "replay --by step --trace",
    "forecast plan.toml --trace",
    "search plan.toml --plot",
]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    inputs = write(folder / "gemm.csv", gemm_table()), one_gemm().write(folder / "trace.json")
    warehouse = calib.open(folder / "calib.duckdb")
    warehouse.ingest(*inputs, write(folder / "models.json", "{}"), jobs=1)
    warehouse.fit(jobs=1)
    return folder


@pytest.fixture
def here(project, tmp_path):
    shutil.copy(project / "calib.duckdb", tmp_path)
    write(tmp_path / "plan.toml", SEARCH)
    (tmp_path / "link").symlink_to(project / "gemm.csv")


@pytest.mark.parametrize("command", WRITERS)
def test_no_output_replaces_the_warehouse_or_an_ingested_file(cli, here, project, command):
    for name, role in (("calib.duckdb", "the warehouse"), ("link", "an ingested file")):
        done = cli(*command.split(), name)
        assert (done.status, f"{name}: that is {role}" in done.err) == (1, True), done.err
    assert (project / "gemm.csv").read_text() == gemm_table()


def test_an_earlier_output_that_ingest_refused_is_written_again(cli, here, project):
    assert cli("export", project / "models.json").status == 0
    assert len(calib.load_models(project / "models.json").series)


@pytest.mark.parametrize("name", ["index.html", "summary.md", "summary.json", "models.json"])
def test_the_weekly_job_replaces_neither_with_any_of_its_files(cli, tmp_path, name):
    table = write(tmp_path / "a" / name, gemm_table())
    assert cli("ingest", table, "--jobs", 1).status == 0
    done = cli("recalibrate", "a", "--out", "a", "--jobs", 1)
    assert (done.status, "that is an ingested file" in done.err, table.read_text()) == (1, True, gemm_table())
    done = cli("recalibrate", table, "--out", "b", "--db", f"b/{name}", "--jobs", 1)
    assert (done.status, "that is the warehouse" in done.err) == (1, True)
