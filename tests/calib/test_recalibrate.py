import json
import re
import shlex
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pytest

import calib
from tests.calib.files import gemm_table, trace, write

ROOT = Path(__file__).parents[2]
OUTPUTS = {"index.html", "summary.md", "summary.json", "models.json"}


def write_week(folder, week, slowdown=1.0, device="h100"):
    """Synthetic GEMM times with 1% noise. The weeks end with the present one."""
    header, *rows = gemm_table(device=device).splitlines()
    noise = np.random.default_rng(week).normal(1, 0.01, len(rows)) * slowdown
    lines = [
        f"{shape},{float(time) * factor:.4f}"
        for (shape, _, time), factor in zip((row.rpartition(",") for row in rows), noise, strict=True)
    ]
    day = date.today() + timedelta(weeks=week - 5)
    return write(folder / day.isoformat() / f"{device}.csv", "\n".join([header, *lines]))


@pytest.fixture
def job(cli):
    return lambda *options: cli("recalibrate", "data", "--out", "data/report", "--jobs", 1, *options)


@pytest.fixture
def no_page(monkeypatch):
    """Drawing the page takes most of a run's time."""
    monkeypatch.setattr("calib.commands.recalibrate.publish", lambda *_: None)


def test_the_gate_stays_tripped_until_the_change_is_accepted(cli, job, tmp_path):
    for week in range(2, 6):
        write_week(tmp_path / "data", week, slowdown=1.2 if week == 5 else 1)
    first = job("--gate")
    page = (tmp_path / "data/report/index.html").stat()
    retry = job("--gate")
    assert (first.status, retry.status) == (3, 3)
    assert (tmp_path / "data/report/index.html").stat().st_mtime_ns == page.st_mtime_ns, "nothing was new"
    assert {path.name for path in (tmp_path / "data/report").iterdir()} == OUTPUTS
    assert "gemm bf16 on h100_sxm" in (tmp_path / "data/report/summary.md").read_text().replace("\\", "")
    assert cli("accept", re.search(r"calib accept (\S+)", retry.err)[1], "--note", "new driver").status == 0
    passed = job("--gate")
    assert (passed.status, "Files: 4 unchanged." in passed.err) == (0, True)
    assert "new driver" in (tmp_path / "data/report/summary.json").read_text()
    assert len(calib.open().sql("from calibrations")) == 1


def test_without_the_gate_or_within_the_margin_a_change_is_status_0(job, tmp_path, no_page):
    for week in range(2, 6):
        write_week(tmp_path / "data", week, slowdown=1.2 if week == 5 else 1)
    assert job("--gate", "--margin", 30).status == 0
    done = job()
    assert (done.status, "would trip" in done.err) == (0, True)


def test_only_a_new_refusal_is_status_1_and_the_gate_outranks_it(job, tmp_path, no_page):
    write_week(tmp_path / "data", 5)
    write(tmp_path / "data/cut.json", trace()[:-50])
    assert [job().status, job().status] == [1, 0]
    write(tmp_path / "data/cut.json", trace()[:-60])
    done = job("--gate", "--max-mape", 0.01)
    assert (done.status, "cut.json" in done.err, "over 0.01%" in done.err) == (3, True, True)


def test_a_series_that_stops_arriving_trips_the_gate(tmp_path, no_page):
    for week in range(6):
        write_week(tmp_path / "data", week)
        if week < 4:
            write_week(tmp_path / "data", week, device="a100")
    with pytest.raises(calib.GateError) as tripped:
        calib.open(tmp_path / "w.duckdb").recalibrate(tmp_path / "data", out=tmp_path / "out", gate=True, jobs=1)
    [reason] = tripped.value.reasons
    assert "a100_sxm_80gb" in reason
    assert (tmp_path / "out/models.json").exists()


def test_settings_in_the_file_reach_the_gate(job, tmp_path, no_page):
    write_week(tmp_path / "data", 5)
    write(tmp_path / "calib.toml", "max_mape = 0.01")
    assert [job("--gate").status, job("--gate", "--max-mape", 50).status] == [3, 0]


@pytest.mark.parametrize("options", [("--margin", -1), ("--max-mape", 0), ("--out", "a-file")])
def test_bad_options_are_refused_before_any_work(job, tmp_path, options):
    write_week(tmp_path / "data", 5)
    write(tmp_path / "a-file", "")
    assert job(*options).status == 1
    assert not (tmp_path / "calib.duckdb").exists()


def test_weekly_runs_with_a_failure_end_with_the_models_of_one_run(tmp_path, monkeypatch, no_page):
    weekly, at_once = calib.open(tmp_path / "weekly.duckdb"), calib.open(tmp_path / "once.duckdb")
    for week in range(6):
        write_week(tmp_path / "data", week, slowdown=1.2 if week >= 4 else 1)
        if week == 3:
            with monkeypatch.context() as patch:
                patch.setattr("calib.commands.recalibrate.fit", lambda *_, **__: 1 / 0)
                with pytest.raises(ZeroDivisionError):
                    weekly.recalibrate(tmp_path / "data", out=tmp_path / "weekly", jobs=1)
        else:
            weekly.recalibrate(tmp_path / "data", out=tmp_path / "weekly", jobs=1)
    at_once.recalibrate(tmp_path / "data", out=tmp_path / "once", jobs=1)
    models = [json.loads((tmp_path / name / "models.json").read_text()) for name in ("weekly", "once")]
    assert models[0] == models[1]
    shape = {"op": "gemm", "device": "h100", "dtype": "bf16", "m": 64, "n": 1024, "k": 512}
    truth_us = 1.2 * (3 + 64 * 1024 * 512 / 3e8)
    assert calib.load_models(tmp_path / "weekly/models.json").cost(**shape).predicted_us == pytest.approx(
        truth_us, rel=0.03
    )


@pytest.mark.parametrize("recipe", ["weekly.cron", "weekly.scrontab", "weekly.github.yml"])
def test_each_recipes_command_runs_with_the_example_settings(cli, tmp_path, no_page, recipe):
    write_week(tmp_path / "data/traces", 5)
    write(tmp_path / "calib.toml", (ROOT / "examples/calib.toml").read_bytes())
    command = re.search(r"calib (recalibrate [^>\n]+)", (ROOT / "examples" / recipe).read_text())[1]
    done = cli(*shlex.split(command.replace(" /", " ./")), "--jobs", 1)
    assert done.status == 0, done.err
    assert list(tmp_path.glob("**/report/models.json"))
