import json
from datetime import datetime

import polars as pl
import pytest

from calib.ingest import tables
from calib.ingest.content import Content
from calib.ingest.reading import ReadOptions
from calib.warehouse.errors import InputError, UnknownFormatError


def test_vtrain_headers_need_no_map(rows):
    [run] = rows(
        "\ufeff# GPUs,Parameters (billion),global batch,micro batch,hidden size,attention heads,# layers,"
        "sequence length,tensor parallelism,data parallelism,pipeline parallelism,iteration time (ms)\r\n"
        "64,3.6,512,8,3072,32,30,2048,2,8,4,2000\r\n"
    )
    del run["extra"], run["traits"]
    assert run == {
        "n_gpus": 64, "n_params": 3_600_000_000, "global_batch": 512, "micro_batch": 8, "d_model": 3072, "n_heads": 32,
        "n_layers": 30, "seq_len": 2048, "tp": 2, "dp": 8, "pp": 4, "step_time_s": 2, "tokens_per_s": 524288,
        "tokens_per_s_per_gpu": 8192,
    }  # fmt: skip


def test_the_campaigns_steady_rate_is_the_throughput_and_every_column_stays(rows):
    [run] = rows(
        "id,method,horizon,steady,training,elapsed,measurementDate,artifacts\n"
        'a,sync,20,1756435.52,1434000.5,1324000.5,2026-03-02,"{""log"": ""a/b"", ""plot"": ""c""}"\n'
    )
    assert (run["run_id"], run["tokens_per_s"], run["measured_at"]) == ("a", 1756435.52, datetime(2026, 3, 2))
    assert json.loads(run["extra"]) == {
        "id": "a", "method": "sync", "horizon": 20, "steady": 1756435.52, "training": 1434000.5, "elapsed": 1324000.5,
        "measurementDate": "2026-03-02", "artifacts": '{"log": "a/b", "plot": "c"}',
    }  # fmt: skip


def test_each_form_of_speed_gives_the_others_and_stated_ones_stay(rows):
    table = "global_batch,seq_len,n_gpus,tokens_per_s,tokens_per_s_per_gpu,step_time_s\n"
    found = rows(table + "10,100,4,500,,\n10,100,4,,125,\n10,100,4,,,2\n10,100,4,500,124,2.01\n,100,,500,,\n")
    speeds = [tuple(run.get(name) for name in ("tokens_per_s", "tokens_per_s_per_gpu", "step_time_s")) for run in found]
    assert speeds == [(500, 125, 2), (500, 125, 2), (500, 125, 2), (500, 124, 2.01), (500, None, None)]


def test_unknown_columns_are_typed_without_losing_anything(rows):
    table = (
        "tokens_per_s;lr;warm;job;big;cuda_version;note;note;^a$\n1,5;0,001;TRUE;007;9007199254740993;12.10;none;x;1\n"
    )
    assert json.loads(rows(table)[0]["extra"]) == {
        "lr": 0.001, "warm": True, "job": "007", "big": 9007199254740993, "cuda_version": "12.10", "note": "none",
        "note_8": "x", "^a$_9": 1,
    }  # fmt: skip


def test_nested_parquet_columns_are_kept_as_text(rows):
    table = pl.DataFrame({"tokens_per_s": [1.0], "tags": [["a", "b"]], "loss": [float("nan")]})
    assert json.loads(rows(table)[0]["extra"]) == {"tags": '["a","b"]', "loss": None}


def test_labels_that_look_alike_are_one_label(rows):
    table = "cluster,tokens_per_s\nZ\xfcrich west,1\nZu\u0308rich\xa0west ,2\n"
    assert {run["cluster"] for run in rows(table)} == {"Z\xfcrich west"}


def test_words_are_stored_in_one_spelling(rows):
    [run] = rows("State,recompute,Sharding,n_params,mfu,tokens_per_s\nFINISHED,None,FULL_SHARD,7B,41.5%,10\n")
    assert [run[name] for name in ("status", "recompute", "sharding", "n_params", "mfu_pct")] == [
        "ok",
        "none",
        "full_shard",
        7e9,
        41.5,
    ]


@pytest.mark.parametrize(
    "table",
    [
        '"Name","State","Notes","Created","Runtime","model.n_layers","_step","throughput/tokens_per_sec","eval/tokens_per_s"\n'
        '"a","crashed","-","2026-03-02T10:00:00.000Z","61","12","900","1500.5","9"\n',
        "Start Time,Duration,Run ID,Name,Source Type,Source Name,User,Status,n_layers,tokens_per_sec\n"
        "2026-03-02 10:00:00,1.0min,a,brave-owl,LOCAL,train.py,kim,FAILED,12,1500.5\n",
        ",run_id,experiment_id,status,start_time,end_time,metrics.tokens_per_s,params.n_layers,tags.mlflow.runName\n"
        "0,a,1,KILLED,2026-03-02 10:00:00+00:00,2026-03-02 11:00:00+00:00,1500.5,12,brave-owl\n",
    ],
    ids=["wandb", "mlflow download", "mlflow search"],
)
def test_trackers_exports_need_no_options(table, rows):
    [run] = rows(table)
    names = ("run_id", "status", "measured_at", "n_layers", "tokens_per_s")
    assert [run[name] for name in names] == ["a", "failed", datetime(2026, 3, 2, 10), 12, 1500.5]


def test_torchtitans_throughput_is_per_gpu(rows):
    [run] = rows("Name,throughput(tps),time_metrics/end_to_end(s),mfu(%)\na,5762,2.5,33\n")
    assert (run["tokens_per_s_per_gpu"], run["step_time_s"], run["mfu_pct"]) == (5762, 2.5, 33)
    assert "tokens_per_s" not in run


def test_a_torch_device_names_no_gpu(rows):
    table = "device,tokens_per_s\ncuda:0,10\n"
    assert "gpu" not in rows(table)[0]
    assert rows(table, constants={"gpu": "H100"})[0]["gpu"] == "H100"


def test_a_column_that_only_shares_a_name_with_ours_can_be_set_aside(read, rows):
    table = 'gpus,tokens_per_s\n"0,1,2",10\n'
    with pytest.raises(InputError, match=r"not n_gpus, give it another name with --map"):
        read(table)
    assert json.loads(rows(table, renames={"gpus": "cards"})[0]["extra"]) == {"cards": "0,1,2"}


def test_a_batch_in_tokens_is_not_taken_for_one_in_sequences(rows):
    assert "global_batch" not in rows("global batch (tokens),tokens_per_s\n4194304,10\n")[0]


def test_a_result_without_a_unit_is_refused_if_alone_and_else_kept_aside(read):
    with pytest.raises(InputError, match=r"'step_time' doesn't state a unit.*step_time_ms"):
        read("run_id,step_time\na,1.5\n")
    reading = read("run_id,tokens_per_s,mfu\na,10,0.4\n")
    assert reading.tables["runs"]["mfu_pct"].item() is None
    assert "mfu_fraction" in reading.warnings[0]


def test_a_tracker_export_with_no_known_result_lands_with_advice(read):
    assert "--map" in read("Name,State,Created,loss\na,finished,2026-03-02,2.5\n").warnings[0]


def test_runs_with_no_result_are_kept_and_reported_unless_they_failed(read):
    reading = read("status,tokens_per_s\nok,10\nfailed,\nok,\n")
    assert len(reading.tables["runs"]) == 3
    assert "1 of 3 runs" in reading.warnings[0]
    assert "line 4" in reading.warnings[0]


@pytest.mark.parametrize(
    ("table", "kind"),
    [
        ('"Step","a - loss","a - loss__MIN","a - loss__MAX"\n"0","1","1","1"', "W&B chart"),
        ("Wall time,Step,Value\n1768833000.5,0,2.5\n", "TensorBoard"),
        ("run_id,key,value,step,timestamp\na,loss,2.5,0,1768833000000\n", "MLflow"),
        ("step,loss,tokens_per_s\n10,3,100\n20,2,101\n30,1,99\n", "training log"),
        ("run,step,tokens_per_s\na,1,9\na,2,9\na,3,9\nb,1,8\nb,2,8\nb,3,8\n", "training log"),
    ],
)
def test_a_series_is_refused_as_one(table, kind, read):
    with pytest.raises(InputError, match=f"{kind}.*a row per step") as refusal:
        read(table)
    assert not isinstance(refusal.value, UnknownFormatError)


def test_the_last_steps_of_different_runs_are_no_series(rows):
    assert len(rows("Name,_step,tokens_per_s\na,10,1\nb,20,1\nc,30,1\n")) == 3


def test_real_tables_land_whole(corpus, tmp_path):
    for name, wanted in json.loads((corpus / "runs/expected.json").read_text()).items():
        if "chart" not in name:
            runs = tables.read(Content(corpus / "runs" / name), ReadOptions(), tmp_path).tables["runs"]
            assert len(runs) == wanted["rows"], name
            for column in ("tokens_per_s", "tokens_per_s_per_gpu", "step_time_s"):
                if f"sum_{column}" in wanted:
                    assert runs[column].sum() == pytest.approx(wanted[f"sum_{column}"]), name


@pytest.mark.parametrize("header", ["Name,Runtime,Hostname,loss", "Name,Notes,User,Tags"])
def test_a_tracker_export_is_known_whichever_columns_were_on_show(rows, header):
    assert rows(f"{header}\na,21,b,2.5\n")[0]["run_id"] == "a"


def test_a_result_cell_that_reports_a_failure_is_empty(read):
    reading = read("n_gpus,tokens_per_s,step_time (ms)\n8,OOM,Failed\n16,1500.5,250\n")
    assert reading.tables["runs"].select("tokens_per_s", "step_time_s").rows() == [(None, None), (1500.5, 0.25)]
    assert "line 2" in reading.warnings[0]
