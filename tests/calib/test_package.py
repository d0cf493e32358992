import os
import subprocess
import sys

import pytest

import calib


def python(code, cwd):
    return subprocess.run([sys.executable, "-c", code], cwd=cwd, capture_output=True, text=True)


def test_a_users_own_modules_are_neither_run_nor_hidden(tmp_path):
    for name in ("calibrate", "dashboards", "forecast", "ingest", "measure", "warehouse"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit(__name__)")
    done = python("import calib.commands.recalibrate, calib.commands.fit; print('ready'); import forecast", tmp_path)
    assert (done.stdout, done.stderr) == ("ready\n", "forecast\n")


def test_a_users_data_folder_of_the_same_name_does_no_harm(tmp_path):
    (tmp_path / "warehouse").mkdir()
    assert python("import calib; print(calib.CalibError.__name__)", tmp_path).stdout == "CalibError\n"


def test_the_command_line_starts_without_the_heavy_libraries(tmp_path):
    loaded = python("import sys, calib.cli; print(*sys.modules)", tmp_path).stdout.split()
    assert "typer" in loaded
    assert not {"duckdb", "numpy", "polars", "pyarrow", "holoviews"} & set(loaded)


def test_wrong_usage_is_status_2(cli):
    assert [cli(*words).status for words in (["ingest"], ["nothing"], ["ingest", ".", "--map", "x"])] == [2, 2, 2]


@pytest.mark.parametrize("command", ["sources", "fit", "report", "drift", "runs", "steps", "compare"])
def test_only_ingestion_creates_a_warehouse(cli, tmp_path, command):
    done = cli(command)
    assert (done.status, "calib ingest" in done.err) == (1, True)
    assert list(tmp_path.iterdir()) == []


def test_output_survives_an_ascii_locale(tmp_path):
    with calib.open(tmp_path / "calib.duckdb") as warehouse:
        warehouse.ingest([])
    environment = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "calib", "sql", "select chr(181) as unit", "--format", "csv"]
    assert subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True).stdout.decode() == "unit\nµ\n"
