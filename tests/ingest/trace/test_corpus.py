import json

import polars as pl
import pytest

from calib.ingest.content import Content
from calib.ingest.reading import ReadOptions
from calib.ingest.trace import reader
from tests.ingest.trace.building import time_by_reason

GEMMS = ["aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm"]


@pytest.mark.parametrize(
    "name",
    [
        "hta/a100_train_graphs_triton_rank0",
        "hta/sampled_128_ranks/rank0",
        "kineto/resnet50_train_2021_01",
        "tracelens/b200_llm_eager_rank0",
        "tracelens/h100/qwen_0.5b",
        "tracelens/mi300x/vit_classifier",
    ],
)
def test_real_traces_give_their_known_totals(corpus, tmp_path, name):
    expected = json.loads((corpus / "traces/expected.json").read_text())[f"{name}.json.gz"]
    reading = reader.read(Content(corpus / f"traces/{name}.json.gz"), ReadOptions(), tmp_path)
    calls, reasons = reading.tables["measurements"], time_by_reason(reading)
    gemms = calls.filter(pl.col("operator").is_in(GEMMS))
    assert len(reading.tables["events"]) == expected["complete_events"]
    assert (len(gemms), gemms["time_us"].sum()) == pytest.approx((expected["gemm_calls"], expected["gemm_time_us"]))
    assert (2 * gemms["m"] * gemms["n"] * gemms["k"] * gemms["batch"]).sum() == expected["gemm_flops"]
    assert sum(reasons.values()) == pytest.approx(expected["kernel_time_us"])
    with_rows = ("measured", "no_sizes", "unknown_operator", "unknown_work")
    assert calls["time_us"].sum() == pytest.approx(sum(reasons.get(reason, 0) for reason in with_rows))
