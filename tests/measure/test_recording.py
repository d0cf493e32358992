import json
from pathlib import Path

import pytest

from calib.forecast.architecture import Architecture
from calib.measure.catalogue import Configuration


def test_a_tiny_catalogue_is_recorded_and_lands_with_its_shapes(torch, cli):
    done = cli("measure", "--out", "out", "--cpu", "--configurations", 1, "--format", "json")
    (outcome,) = done.rows
    assert (done.status, outcome["status"], outcome["dtype"]) == (0, "measured", "fp32")
    assert outcome["name"] == "d256-h4-kv4-gelu640-v4096-s128-b1"
    assert done.err.endswith("Next: calib ingest out\n")
    assert not Path("calib.duckdb").exists()

    assert cli("ingest", "out", "--jobs", 1).status == 0
    query = "select op, device, version, timing, count(*) as calls, sum(flops) as flops from measurements group by all"
    by_op = {row["op"]: row for row in cli("sql", query, "--format", "json").rows}
    weights = 2 * (4 * 256**2 + 2 * 256 * 640) + 4096 * 256
    assert by_op["gemm"]["flops"] == 10 * 6 * 128 * weights
    assert by_op["attention"]["calls"] == by_op["attention_backward"]["calls"] == 10 * 2
    assert {"norm", "optimizer", "softmax", "embedding"} <= set(by_op)
    labels = {(row["device"], row["version"], row["timing"]) for row in by_op.values()}
    assert labels == {(outcome["device"], torch.__version__, "host")}
    (journal,) = Path("out").glob("*/journal.json")
    assert json.loads(journal.read_text())["software"]["torch"] == torch.__version__


def small(**changes):
    shape = {"n_layers": 2, "d_model": 32, "n_heads": 4, "n_kv_heads": 2, "d_ff": 48, "vocab_size": 50}
    return Architecture(**shape, **{"mlp": "swiglu", "tied_embeddings": False} | changes)


@pytest.mark.parametrize("changes", [{}, {"tied_embeddings": True}])
def test_the_model_has_the_parameters_that_forecasts_count(torch, changes):
    from calib.measure.transformer import Transformer

    model = small(**changes)
    assert sum(weights.numel() for weights in Transformer(model).parameters()) == model.n_params


def test_a_narrow_type_is_what_the_products_run_in(torch):
    from calib.measure.machine import find_machine
    from calib.measure.training import Trainer

    trainer = Trainer(
        find_machine(cpu=True, dtype="bf16"), Configuration(architecture=small(), seq_len=8, micro_batch=2)
    )
    trace, seconds = trainer.record(steps=1)
    products = [event for event in json.loads(trace)["traceEvents"] if event["name"] == "aten::mm"]
    assert {event["args"]["Input type"][0] for event in products} == {"c10::BFloat16"}
    assert len(seconds) == 1
