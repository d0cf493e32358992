import gzip
import json
import re
import shutil
from datetime import date
from pathlib import Path

import polars as pl
import pytest

from calib import Warehouse
from scripts.samples import synthetic_files

SAMPLES = Path(__file__).parents[1] / "sample_traces"


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def text_of(path):
    return (gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()).decode()


@pytest.fixture(scope="module")
def ingested(tmp_path_factory):
    path = tmp_path_factory.mktemp("samples") / "calib.duckdb"
    return path, Warehouse(path).ingest(SAMPLES, jobs=1)


def test_the_script_reproduces_the_synthetic_files():
    folder, written = SAMPLES / "synthetic", dict(synthetic_files())
    assert sorted(folder / name for name in written) == files_in(folder)
    assert [name for name, text in written.items() if text_of(folder / name) != text] == []


def test_the_samples_stay_under_three_megabytes():
    assert sum(path.stat().st_size for path in files_in(SAMPLES)) < 3_000_000


def test_the_real_trace_names_no_host_and_no_path():
    text = text_of(SAMPLES / "cpu/transformer.json.gz")
    trace = json.loads(text)
    assert "/" not in text
    assert [key for key in (*trace, *trace["calib"]) if "host" in key or "user" in key] == []


def test_every_sample_lands_with_no_warning(ingested):
    _, outcomes = ingested
    data = outcomes.filter(~pl.col("path").str.ends_with("README.md"))
    assert len(data) == len(files_in(SAMPLES)) - 1
    assert set(data["status", "message"].rows()) == {("added", None)}


def test_drift_finds_the_planted_regressions_and_nothing_else(ingested):
    path, _ = ingested
    changes = Warehouse(path).drift().drop_nulls("direction")
    network, kernel = changes.filter("gate", pl.col("change_id") == pl.col("cause_id")).sort("week").to_dicts()
    assert set(changes["cause_id"]) == {network["change_id"], kernel["change_id"]}
    assert (network["op"], network["device"], network["verdict"]) == ("all_reduce", "h100_sxm", "drift")
    assert network["week"] == date.fromisocalendar(2026, 51, 1)
    assert network["ratio_low"] < 1.18 < network["ratio_high"]
    assert (kernel["device"], kernel["after"]) == ("a100_sxm_80gb", "2026-W52")
    assert kernel["affected"].startswith("synthetic_flash_bwd")
    assert kernel["affected_ratio"] == pytest.approx(2, rel=0.03)


def test_halving_the_slowed_kernel_gives_back_the_step_of_the_week_before(ingested):
    warehouse = Warehouse(ingested[0])
    steps = warehouse.steps()
    before, after = (steps.filter(pl.col("path").str.contains(f"a100/2026-W{week}/job")) for week in (51, 52))
    replayed = warehouse.replay(by="step", source=after["source_id"][0], scale={"attention_backward": 0.5})
    assert replayed["predicted_us"].mean() == pytest.approx(before["step_time_us"].mean(), rel=0.01)


def test_the_demo_finds_its_planted_regressions_and_nothing_else(cli, tmp_path, ingested):
    shutil.copy(ingested[0], tmp_path)
    done = cli("recalibrate", SAMPLES, "--out", "report", "--gate", "--db", "calib.duckdb")
    assert (done.status, done.err.count("calib accept"), "warning" in done.err) == (3, 2, False), done.err
    assert "all_reduce bf16 on h100_sxm" in done.err
    assert "synthetic_flash_bwd" in done.err
    assert len(re.findall(r"calib accept \w+ --db calib.duckdb$", done.err, re.MULTILINE)) == 2
    assert "excluded" not in (tmp_path / "report/summary.md").read_text()  # waiting for a rank leaves nothing uncovered
    assert str(tmp_path / "report/index.html") in done.err
