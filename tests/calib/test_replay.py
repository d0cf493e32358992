import json

import polars as pl
import pytest

from calib.calibrate.replay import total_by
from tests.calib.files import trace, write

SHAPES = [64 * (1 + index) for index in range(16)]  # the m of the trace's 16 GEMMs, which take 3 + m / 64 us
TRACED_US = sum(3 + m / 64 for m in SHAPES)


@pytest.fixture
def replay(cli, tmp_path):
    """A trace of each shape twice and of 50 us with no shape, and a device that is known to take twice as long."""
    job = json.loads(trace(calls=32))
    job["traceEvents"].append({"ph": "X", "cat": "kernel", "name": "orphan", "pid": 0, "tid": 3, "ts": 9000, "dur": 50})
    slower = "".join(f"gemm,Acme X1,bf16,{m},512,256,{2 * (3 + m / 64)}\n" for m in SHAPES)
    write(tmp_path / "data/a.json", json.dumps(job))
    write(tmp_path / "data/b.csv", "op,device,dtype,m,n,k,time_us\n" + slower)
    cli("ingest", "data", "--jobs", 1)
    assert "calib fit" in cli("replay", "--device", "Acme X1").err
    cli("fit", "--jobs", 1)
    return lambda *options: cli("replay", *options)


def test_calls_are_costed_on_the_other_device_and_the_rest_is_accounted_for(replay):
    [row] = replay("--device", "Acme X1", "--format", "json").rows
    assert (row["device"], row["target_device"], row["extrapolated_pct"]) == ("h100_sxm", "Acme X1", 0)
    assert (row["predicted_us"], row["speedup"]) == pytest.approx((4 * TRACED_US, 0.5), rel=0.02)
    assert row["low_us"] < 4 * TRACED_US < row["high_us"]
    assert row["covered_pct"] == pytest.approx(100 * 2 * TRACED_US / (2 * TRACED_US + 50))

    gemm, orphan = replay("--device", "Acme X1", "--by", "op", "--format", "json").rows
    assert "gemm bf16 on Acme X1" in gemm["basis"]
    assert (orphan["time_us"], orphan["predicted_us"], orphan["basis"]) == (50, None, "the trace gives no shape for it")
    for by in ("trace", "op"):
        assert 0 < max(map(len, replay("--device", "Acme X1", "--by", by).out.splitlines())) <= 100


def test_what_cannot_be_replayed_says_so(replay):
    [row] = replay("--device", "k80", "--format", "json").rows
    assert (row["covered_pct"], row["predicted_us"], row["speedup"]) == (0, None, None)
    assert "No trace has timed work" in replay("--device", "k80", "--step", 7).err
    unknown = replay("--device", "h1000")
    assert (unknown.status, "h100_sxm" in unknown.err) == (1, True)
    assert "No model has the cluster 'nowhere'" in replay("--device", "k80", "--cluster", "nowhere").err


def test_waiting_inside_a_collective_is_not_counted_as_a_speedup():
    trace = {"source_id": 1, "path": "a", "rank": 0, "device": "a", "target_device": "b", "extrapolated": False}
    times = {"time_us": [100.0, 9000.0], **dict.fromkeys(("predicted_us", "low_us", "high_us"), (50.0, 10.0))}
    costed = pl.DataFrame({**trace, **times, "calls": 1, "op": ["gemm", "all_to_all"]})
    assert total_by(costed)["predicted_us", "speedup"].row(0) == (60, 2)
    assert total_by(costed, "op")["speedup"].to_list() == [None, 2]
