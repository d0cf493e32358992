import json

import pytest

from tests.calib.files import trace, write
from tests.forecast.builders import SCENARIO

ONE_GPU = SCENARIO.replace("nodes = 1", "n_gpus = 1")


def with_steps(*lengths_us):
    document, start = json.loads(trace(30)), 0
    for step, length in enumerate(lengths_us):
        marker = {"ph": "X", "pid": 7, "tid": 7, "cat": "user_annotation", "ts": start - 1, "dur": length}
        document["traceEvents"].append(marker | {"name": f"ProfilerStep#{step}"})
        start += length
    return json.dumps(document)


def test_a_traces_median_step_becomes_a_run_that_the_next_forecast_repeats(cli, tmp_path):
    write(tmp_path / "traces/job.json", with_steps(900, 1000, 1500))
    write(tmp_path / "job.toml", ONE_GPU)
    cli("ingest", "traces", "--framework", "ours", "--jobs", 1)
    write(tmp_path / "run.csv", cli("forecast", "job.toml", "--as-run", "traces", "--format", "csv").out)
    assert cli("ingest", "run.csv", "--jobs", 1).status == cli("fit", "--jobs", 1).status == 0
    step = cli("forecast", "job.toml", "--format", "json").rows[0]
    assert (step["figure"], step["value"]) == ("step_time_s", pytest.approx(1e-3))
    assert cli("sql", "select framework from runs", "--format", "json").rows == [{"framework": "ours"}]


@pytest.mark.parametrize(
    ("content", "scenario", "words"),
    [
        (trace(), ONE_GPU, "no ProfilerStep markers"),
        (with_steps(3000), ONE_GPU.replace("H100", "A100"), "was traced on h100_sxm"),
    ],
    ids=("no markers", "another GPU"),
)
def test_traces_that_cannot_be_the_scenarios_are_refused(cli, tmp_path, content, scenario, words):
    write(tmp_path / "job.toml", scenario)
    cli("ingest", write(tmp_path / "job.json", content), "--jobs", 1)
    finished = cli("forecast", "job.toml", "--as-run", 1)
    assert finished.status == 1
    assert words in " ".join(finished.err.split())
