import json
import tomllib
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import calib
from tests.forecast.builders import EXPERTS, SCENARIO, runs, timed

EXAMPLES = Path(__file__).parents[2] / "examples"
# Worked by hand from each file's inputs. An example with no figures here only has to run and fit.
WORKED = {
    "envelope-70b": {
        "training_flops": 6.3e24,
        "envelope_step_time_s": 2.074,
        "envelope_runtime_h": 540,
        "envelope_gpu_hours": 4.424e6,
        "state_gib_per_rank": 32.6,
        "gradient_sync_gb": 8.716,
        "gradient_sync_s": 0.1743,
        "checkpoint_tb": 0.98,
        "gpu_power_mw": 5.734,
        "mtbf_h": 6.186,
        "checkpoint_interval_s": 1635,
        "goodput": 0.846,
        "wall_clock_h": 638.4,
        "cost_usd": 6.428e7,
    },
    "envelope-405b": {"envelope_step_time_s": 5.933, "gradient_sync_s": 0.2511},
    "goodput": {"goodput": 0.735},
    "one-node-70b": {
        "state_gib_per_rank": 97.79,
        "fits": 0,
        "runtime_h": 21_604.94,
        "envelope_runtime_h": 55_854.30,
        "cost_usd": 2_145_439.51,
        "mfu": 0.9555,
    },
    "diloco-stall": {"exchange_s": 64.32, "outer_cycle_steps": 40},
    "diloco-cured": {"stall_s": 0, "outer_cycle_steps": 40},
}
FORECASTS = sorted(path.stem for path in EXAMPLES.glob("*.toml") if not path.stem.startswith(("calib", "search")))


def values(finished):
    assert finished.status == 0, finished.err
    return {row["figure"]: row["value"] for row in finished.rows if row["island"] is None}


@pytest.fixture
def scenario(tmp_path):
    (tmp_path / "job.toml").write_text(SCENARIO)
    return tmp_path / "job.toml"


@pytest.mark.parametrize("name", FORECASTS)
def test_an_example_gives_its_worked_figures_with_no_warehouse(cli, tmp_path, name):
    found = values(cli("forecast", EXAMPLES / f"{name}.toml", "--db", "absent.duckdb", "--format", "json"))
    expected = WORKED.get(name, {"fits": 1})
    assert {figure: found[figure] for figure in expected} == pytest.approx(expected, rel=1e-3)
    assert not list(tmp_path.iterdir())


def test_a_plan_with_faults_gets_its_figures_and_warnings_in_a_table_that_fits(cli):
    finished = cli("forecast", EXAMPLES / "one-node-70b.toml")
    assert finished.status == 0
    assert "2,145,440" in finished.out
    assert max(map(len, finished.out.splitlines())) <= 100
    assert "21.8 GiB more" in finished.err
    assert "95.6% MFU, which is implausible" in finished.err


@pytest.mark.parametrize(("name", "stalls"), [("diloco-stall", 2), ("diloco-cured", 0)])
def test_the_trace_shows_the_stall_and_is_as_long_as_the_forecast_stride(cli, tmp_path, name, stalls):
    found = values(cli("forecast", EXAMPLES / f"{name}.toml", "--trace", "out/step.json", "--format", "json"))
    slices = [event for event in json.loads((tmp_path / "out/step.json").read_text())["traceEvents"] if "dur" in event]
    stride = 20 if stalls else 5
    assert sum(event["name"] == "stall" for event in slices) == stalls
    assert max(event["ts"] + event["dur"] for event in slices) == pytest.approx(1e6 * stride * found["step_time_s"])


def test_the_sweep_example_says_where_compute_takes_over(cli):
    finished = cli("forecast", EXAMPLES / "slow-network.toml", "--sweep")
    assert "communication" in finished.out
    assert "Compute sets the pace from a batch of" in finished.err


def test_the_search_example_prints_and_draws_its_front(cli, tmp_path):
    finished = cli("search", EXAMPLES / "search-h200-a100.toml", "--plot", "front.html")
    assert finished.status == 0
    assert "fastest" in finished.out
    assert "cheapest" in finished.out
    assert "flips if the price of" in finished.err
    page = (tmp_path / "front.html").read_text()
    assert "nodes of h200" in page
    assert "<script src" not in page


def test_a_name_stays_text_in_the_plot(tmp_path):
    path = tmp_path / "{odd} $$x$$.toml"
    path.write_text(SCENARIO + 'name = "</script><b>"')
    calib.open(tmp_path / "none.duckdb").search(path, plot=tmp_path / "front.html")
    assert "</script><b>" not in (tmp_path / "front.html").read_text()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_scenario_is_read_however_it_was_saved(cli, scenario, encoding):
    clean = cli("forecast", scenario, "--format", "json").rows
    scenario.write_bytes(f"# Coût\n{SCENARIO}".replace("\n", "\r\n").encode(encoding))
    assert cli("forecast", scenario, "--format", "json").rows == clean


def test_a_config_is_found_beside_its_scenario(cli, tmp_path):
    config = {"n_embd": 768, "n_head": 12, "n_layer": 12, "vocab_size": 50257}
    (tmp_path / "plans/gpt2").mkdir(parents=True)
    (tmp_path / "plans/gpt2/config.json").write_text(json.dumps(config))
    (tmp_path / "plans/job.toml").write_text(SCENARIO.replace('preset = "llama-3.2-1b"', 'hf_config = "gpt2"'))
    assert values(cli("forecast", "plans/job.toml", "--format", "json"))["checkpoint_tb"] == pytest.approx(
        14 * 124e-6, rel=0.01
    )


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        (None, (), "job.toml: can't read it"),
        ("", (), "job.toml: no figure follows"),
        ("[model]\nhf_config = 'gone.json'", (), "gone.json: can't read it"),
        ("[model]\nn_params = 1e9", ("--trace", "step.json"), "no step to draw"),
        ("[model]\nn_params = 1e9", ("--sweep",), "no step to sweep"),
        (SCENARIO, ("--trace", "job.toml"), "overwrite an input"),
    ],
)
def test_a_refused_request_names_the_file(cli, tmp_path, text, options, words):
    if text is not None:
        (tmp_path / "job.toml").write_text(text)
    finished = cli("forecast", "job.toml", *options)
    assert finished.status == 1
    assert words in finished.err


@pytest.mark.parametrize("arguments", [(), ("a.toml", "--table", "b.csv"), ("a.toml", "--set", "tp=2")])
def test_options_that_do_not_go_together_are_wrong_usage(cli, arguments):
    assert cli("forecast", *arguments).status == 2


def test_ingested_runs_improve_the_report_the_table_and_the_scenario(cli, tmp_path, scenario):
    table = runs(*({"gpu": "h100", "d_model": width, "seq_len": 4096} for width in (2048, 3072, 4096, 5120)))
    timed(table, 1.3).write_csv(tmp_path / "timed.csv")
    table.drop("gpu").rename({"d_model": "width"}).write_csv(tmp_path / "planned.csv")
    before = values(cli("forecast", scenario, "--format", "json"))["step_time_s"]
    assert cli("ingest", "timed.csv", "--jobs", 1).status == 0
    [report] = cli("fit", "--jobs", 1, "--format", "json").rows
    assert (report["op"], report["device"], report["calls"]) == ("training_step", "h100_sxm", 4)
    assert report["mape"] < 5

    request = ("forecast", "--table", "planned.csv", "--set", "gpu=h100", "--map", "width=d_model")
    predicted = [row["predicted_step_time_s"] for row in cli(*request, "--format", "json").rows]
    assert predicted == pytest.approx(timed(table, 1.3)["step_time_s"].to_list(), rel=0.03)
    assert "[1] the latest run of this configuration" in cli(*request).out
    assert values(cli("forecast", scenario, "--format", "json"))["step_time_s"] == pytest.approx(1.3 * before, rel=0.1)

    warehouse = calib.open(tmp_path / "calib.duckdb")
    assert warehouse.forecast(table=table)["predicted_step_time_s"].to_list() == predicted


def test_a_dictionary_is_a_scenario(tmp_path, scenario):
    warehouse, tables = calib.open(tmp_path / "none.duckdb"), tomllib.loads(SCENARIO)
    tables["training"] |= {"seq_len": np.int64(2048), "precision": None}
    assert warehouse.forecast(tables).equals(warehouse.forecast(scenario))
    assert warehouse.search(tables).equals(warehouse.search(scenario))
    with pytest.raises(calib.CalibError, match=r"The scenario: .*Did you mean training"):
        warehouse.forecast({"trainig": {}})


def test_modern_columns_are_stored_under_their_own_names_and_an_export_forecasts_from_them(tmp_path, caplog):
    table = runs(*(EXPERTS | {"gpu": "h100", "d_model": width, "tp_overlap": True} for width in (2048, 4096)))
    theirs = timed(table, 1.3).rename({"n_experts": "num_experts", "experts_per_token": "moe_router_topk"})
    theirs.with_columns(window=pl.lit("7d")).write_csv(tmp_path / "runs.csv")
    warehouse = calib.open(tmp_path / "calib.duckdb")
    warehouse.ingest(tmp_path / "runs.csv", jobs=1)
    stored = warehouse.sql('select distinct n_experts, experts_per_token, tp_overlap, "window" from runs')
    assert stored.rows() == [(16, 2, True, None)]
    warehouse.fit(jobs=1)
    warehouse.export(tmp_path / "models.json")
    rows = calib.load_models(tmp_path / "models.json").forecast(table=table.with_columns(etp=2))
    assert rows["predicted_step_time_s"].to_list() == pytest.approx(theirs["step_time_s"].to_list())
    assert "no part in the forecast: etp" in caplog.text


def test_megatrons_arguments_count_only_where_their_switch_is_on(tmp_path):
    (tmp_path / "runs.csv").write_text(
        "name,group_query_attention,num_query_groups,swiglu,multi_latent_attention,kv_lora_rank,qk_head_dim,"
        "qk_pos_emb_head_dim,step_time_s\n"
        "a,true,8,1,Yes,512,128,64,1.5\nb,false,1,0,No,32,128,64,2.5\n"
    )
    warehouse = calib.open(tmp_path / "calib.duckdb")
    warehouse.ingest(tmp_path / "runs.csv", jobs=1)
    stored = warehouse.sql("select n_kv_heads, mlp, kv_lora_rank, qk_head_dim from runs order by run_id")
    assert stored.rows() == [(8, "swiglu", 512, 192), (None, "gelu", None, None)]
