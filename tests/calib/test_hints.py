"""The "Next:" line, in each state of a warehouse."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

import calib
from tests.calib.files import gemm_table, nccl_log, write
from tests.calib.processes import finish, start
from tests.ingest.trace.building import Trace, one_gemm, shapes

EXAMPLES = Path(__file__).parents[2] / "examples"
DB = "it's my $HOME.duckdb"
RUNS = "run_id,model,gpu,n_gpus,step_time_s\na,gpt,h100,8,2.5\nb,gpt,h100,8,2.6\n"
PRICED = """
model.preset = "smollm-360m"
training = { tokens = 1e9, seq_len = 1024, global_batch = 16 }
island = [{ gpu = "h100", nodes = 1, gpus_per_node = 1, usd_per_gpu_hour = 2 }]
"""
INPUTS = {
    "nothing": {},
    "refused": {"cut.json": one_gemm().text()[:60]},
    "logs": {"a.log": nccl_log(12)},
    "runs": {"runs.csv": RUNS},
    "traces": {"a.json": one_gemm().text(), "b.json": one_gemm().call("aten::add", 120, 4).text()},
    "no shapes": {name: Trace().call("aten::mm", 100, us).text() for name, us in (("a.json", 5), ("b.json", 6))},
    "cpu": {f"{us}.json": Trace(None).op("aten::mm", 100, us, shapes([8, 16], [16, 32])).text() for us in (5, 6)},
    "only a marker": {"a.json": Trace().step(1, 5, 10).text()},
    "a change": {f"2026-W0{week}/gemm.csv": gemm_table(30, us) for week, us in ((2, 3), (3, 3.01), (4, 6))},
}
COMMANDS = {
    "nothing": ["sources", "steps", "replay --by step", "runs"],
    "refused": ["sources", "drift", "compare"],
    "logs": ["steps", "report", "parameters", "predict --op all_reduce --device a100 --bytes 4096 --ranks 2"],
    "runs": ["runs --by model", "runs --metric step_time_s", "report", "parameters"],
    "traces": ["steps", "steps --step 9", "steps --by shape", "diff 1 2 --by operator", "replay --device a100"],
    "no shapes": ["sources", "steps --by operator", "diff 1 2 --by shape"],
    "only a marker": ["steps"],
    "cpu": ["steps --by kernel", "diff 1 2 --by operator"],
}


@pytest.fixture
def run(cli, empty_warehouse, tmp_path):
    shutil.copy(empty_warehouse, tmp_path / DB)
    return lambda line: cli(*shlex.split(line), "--db", DB)


def hint(done):
    """The words of the suggested command, as a shell would split them, without calib and the warehouse."""
    lines = re.findall(r"^Next(?: \(.+?\))?: (calib .*)", done.err, re.MULTILINE)
    if not lines:
        return None
    [(_, *words, option, name)] = [shlex.split(line) for line in lines]
    assert (option, name) == ("--db", DB)
    return shlex.join(words)


def ingest(run, state):
    Path("in").mkdir(exist_ok=True)
    for name, text in INPUTS[state].items():
        write(Path("in", name), text)
    return run("ingest in --jobs 1")


@pytest.mark.parametrize("state", COMMANDS)
def test_every_hint_runs_and_has_something_to_show(run, state):
    if can_be_fitted := hint(ingest(run, state)) == "fit" or state in ("traces", "cpu"):
        assert "Stored calibration" in run("fit").err
    assert can_be_fitted == (state not in ("nothing", "refused", "no shapes", "only a marker"))
    hints = {hint(run(command)) for command in COMMANDS[state]}
    assert None not in hints
    assert "fit" not in hints
    for line in hints - {"dashboard --out report.html"}:  # which takes seconds, so only the next test draws it
        if not re.search("[A-Z]{3}", line):
            done = run(line)
            assert (done.status, bool(done.out)) == (0, True), (line, done.err)


def test_a_week_is_led_from_ingestion_to_the_page(run):
    assert hint(ingest(run, "a change")) == "fit"
    assert hint(run("fit --seed 7")) == "dashboard --out report.html"
    assert hint(run("ingest in")) == "dashboard --out report.html"
    accept = hint(run("drift"))
    assert re.fullmatch(r"accept c\w{10} --note TEXT", accept)
    assert hint(run(accept)) == "drift"
    assert hint(run(hint(run("drift")))) == "recalibrate PATH --out DIR"
    assert hint(run("sources")) is None  # the page is up to date

    assert hint(run("ingest in --relabel --cluster east")) == "fit"
    assert hint(run("report")) == "fit"
    assert hint(run("forget 1 2 3")) == "ingest PATH"


def test_a_pruned_trace_is_not_offered_for_replay_and_new_traces_come_before_old(run):
    assert hint(ingest(run, "traces")) == "steps"
    assert hint(run("steps --by shape --source 1")) == "replay --by step --source 1 --scale gemm=0.5"
    run("prune --older-than-days 0")
    assert hint(run("steps --by shape --source 1")) == "fit"
    assert hint(ingest(run, "cpu")) == "steps --source 3"


@pytest.mark.parametrize(
    ("scenario", "expected"),
    [
        (PRICED, "search 'my plan.toml'"),
        (PRICED.replace(", usd_per_gpu_hour = 2", ""), "forecast 'my plan.toml' --sweep"),
        (PRICED.replace("smollm-360m", "llama-3-70b"), "forecast 'my plan.toml' --sweep"),
        ((EXAMPLES / "envelope-70b.toml").read_text(), None),
    ],
    ids=["priced", "no price", "too large", "no step"],
)
def test_a_forecast_suggests_only_what_its_scenario_allows_and_needs_no_warehouse(cli, tmp_path, scenario, expected):
    write(tmp_path / "my plan.toml", scenario)
    assert hint(cli("forecast", "my plan.toml", "--db", DB)) == expected
    assert not expected or cli(*shlex.split(expected)).status == 0
    assert not list(tmp_path.glob("*.duckdb"))


def test_a_hint_neither_waits_for_a_writer_nor_fails_the_command(run, tmp_path):
    script = f"from calib.cli.hints import *; suggest(Path({DB!r}), *ONWARD); raise SystemExit"
    with calib.open(DB)._context.database.writing():
        assert finish(start(prelude=script, cwd=tmp_path)) == (0, "", "")
    assert finish(start(prelude=script, cwd=tmp_path))[2].startswith("Next: calib ingest PATH")
