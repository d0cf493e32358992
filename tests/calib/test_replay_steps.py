"""Steps retimed on their own graphs. Each trace is simple enough for its answer to be worked out by hand."""

import json
import random
import shutil

import pytest

from calib.warehouse.errors import CalibError
from tests.ingest.trace.building import Trace, comms, rank_trace, shapes

GEMM = shapes([8, 16], [16, 32])
NCCL = {"kernel": "ncclDevKernel_Generic", "stream": 20}


def gemm(trace, at, runs_at, dur, **more):
    """Its launch is at `at + 2`, so on an idle stream it starts at `at + 10` or so."""
    return trace.call("aten::mm", at, dur, GEMM, kernel="sm90_gemm<float*>", runs_at=runs_at, **more)


def runtime(trace, name, at, until, tid=7, correlation=0):
    return trace.event("cuda_runtime", name, at, until - at, {"correlation": correlation}, tid=tid)


def chain(gap_us, gemm_us):
    """Ten GEMMs, launched `gap_us` apart, then a synchronisation."""
    trace, free = Trace(), 0
    for at in range(100, 100 + 10 * gap_us, gap_us):
        start = max(at + 10, free)
        gemm(trace, at, start, gemm_us)
        free = start + gemm_us
    done = max(free, 100 + 10 * gap_us) + 5
    return runtime(trace, "cudaDeviceSynchronize", 100 + 10 * gap_us, done).step(1, 100, done - 100)


@pytest.fixture
def stored(tmp_path, store):
    def ingest(*traces):
        store.ingest([trace.write(tmp_path / f"{index}.json") for index, trace in enumerate(traces)], jobs=1)
        return store

    return ingest


def predicted(warehouse, source=None, **scale):
    return pytest.approx(warehouse.replay(by="step", scale=scale, source=source)["predicted_us"].to_list(), abs=15)


def test_faster_kernels_help_until_the_host_sets_the_pace(stored):
    warehouse = stored(chain(200, 1000))
    assert predicted(warehouse, gemm=0.5) == [5015]
    assert predicted(warehouse, gemm=0.1) == [2005]
    assert predicted(warehouse, gemm=0) == [2005]
    [before], [after] = (warehouse.replay(by="step", scale={"gemm": factor}).to_dicts() for factor in (1, 0.1))
    assert (before["traced_us"], before["predicted_us"], before["retimed_pct"]) == (10015, 10015, 0)
    assert before["critical_compute_pct"] == pytest.approx(100 * 10000 / 10015)
    assert (after["critical_host_pct"], after["retimed_pct"]) == (100, 100)


def test_a_name_is_an_op_an_operator_or_a_pattern_of_kernels(stored, caplog):
    trace = gemm(Trace(), 100, 110, 1000).call("aten::relu", 110, 400, kernel="relu_after_gemm", runs_at=1110)
    warehouse = stored(trace.step(1, 100, 50))
    for name, saved_us in {
        "matmul": 1000, "aten::relu": 400, "gemm": 1000, "*gemm*": 1400, "*": 1400, "SM90": 1000, "^relu|none": 400,
        "<float*>": 1000, "nothing(": 0,
    }.items():  # fmt: skip
        assert predicted(warehouse, **{name: 0}) == [1410 - saved_us if saved_us < 1400 else 50], name
    assert predicted(warehouse, gemm=2, sm90=3) == [6410]
    assert [record.args for record in caplog.records if record.levelname == "WARNING"] == [("nothing(",)]


def test_a_step_runs_from_the_end_of_the_one_before_unless_the_profiler_paused(stored):
    trace = gemm(gemm(gemm(Trace(), 100, 110, 1000), 200, 1110, 1000), 9000, 9010, 1000)
    warehouse = stored(trace.step(1, 100, 100).step(2, 200, 100).step(7, 9000, 100))
    assert warehouse.replay(by="step")["step", "traced_us"].rows() == [(1, 1010), (2, 1000), (7, 1010)]
    assert predicted(warehouse, gemm=2) == [2010, 2000, 2010]


@pytest.mark.parametrize("evidence", ["recorded", "call", "optimizer"])
def test_hidden_communication_shows_when_compute_shrinks(stored, evidence):
    trace = gemm(rank_trace(0), 100, 110, 1000)
    trace.call("record_param_comms", 120, 3000, comms("allreduce", 100), runs_at=1111, **NCCL)
    gemm(trace, 140, 1111, 4000)
    if evidence != "optimizer":
        runtime(trace, "cudaEventRecord", 150, 151, correlation=80)
        runtime(trace, "cudaStreamWaitEvent", 155, 156, correlation=81)
    if evidence == "recorded":
        runtime(trace, "cudaEventRecord", 115, 116, correlation=70)
        runtime(trace, "cudaStreamWaitEvent", 117, 118, correlation=71)
        for stream, waited, record in ((20, 1, 70), (1, 20, 80)):
            wait = {"correlation": record + 1, "wait_on_stream": waited, "wait_on_cuda_event_record_corr_id": record}
            trace.event("cuda_sync", "Stream Wait Event", 155, 1, wait, pid=0, tid=stream)
    last = "aten::_fused_adamw_" if evidence == "optimizer" else "aten::add"
    warehouse = stored(trace.call(last, 160, 500, shapes([64]), runs_at=5112).step(1, 100, 100))
    assert predicted(warehouse, all_reduce=0.5) == [5512]
    assert predicted(warehouse, all_reduce=2) == [10 + 1000 + 6000 + 500]
    assert predicted(warehouse, gemm=0.25) == [10 + 250 + 3000 + 500]
    counts = warehouse.replay(by="step")["recorded_waits", "inferred_waits"].row(0)
    assert counts == ((2, 0) if evidence == "recorded" else (0, 2))


def test_work_that_starts_just_as_another_streams_ends_was_waiting_for_it(stored):
    trace = gemm(Trace(), 100, 110, 1000).call("aten::relu", 120, 500, runs_at=1113, stream=2).step(1, 100, 50)
    assert predicted(stored(trace), gemm=0.5) == [1013]


def test_the_main_thread_waits_for_a_backward_pass_that_waits_for_the_device(stored):
    trace = gemm(Trace(), 100, 110, 1000)
    runtime(gemm(trace, 400, 1110, 1000, tid=8), "cudaStreamSynchronize", 420, 2115, tid=8)
    warehouse = stored(trace.call("aten::relu", 2400, 10, runs_at=2410).step(1, 100, 2900))
    assert predicted(warehouse, gemm=0.5) == [1900]


def test_a_copy_to_pageable_memory_blocks_the_host(stored):
    trace = runtime(gemm(Trace(), 100, 110, 1000), "cudaMemcpyAsync", 120, 1120, correlation=50)
    trace.kernel(1111, 4, 50, "Memcpy DtoH (Device -> Pageable)", cat="gpu_memcpy")
    assert predicted(stored(trace.step(1, 100, 3000)), gemm=0.5) == [2500]


def test_a_launch_that_waited_for_room_in_the_queue_is_not_host_work(stored):
    trace, host = Trace(), 100
    for index in range(600):  # the queue holds 300
        returns = max(host + 2, 110 + 100 * (index - 299) + 2)
        runtime(trace, "cudaLaunchKernel", host, returns, correlation=index + 1).kernel(
            110 + 100 * index, 100, index + 1
        )
        host = returns + 1
    assert predicted(stored(trace.step(1, 100, host - 100)), kernel=0.1) == [6010]


def two_ranks(clock_error_us=0):
    """Rank 1 computes for longer, so rank 0 waits for 3,000 us before a transfer of 500."""
    for rank, (name, compute_us) in enumerate((("aten::relu", 1000), ("aten::mm", 4000))):
        at = 100 + rank * clock_error_us
        trace = rank_trace(rank).call(name, at, compute_us, GEMM, runs_at=at + 10).step(1, at, 100)
        args = comms("allreduce", 100)
        yield trace.call("record_param_comms", at + 20, 4500 - compute_us, args, runs_at=at + 11 + compute_us, **NCCL)


@pytest.mark.parametrize("clock_error_us", [0, 2_000_000])
def test_ranks_wait_for_each_other_and_only_the_transfer_is_scaled(stored, clock_error_us):
    warehouse = stored(*two_ranks(clock_error_us))
    assert predicted(warehouse, all_reduce=0.5) == [4261, 4261]
    assert predicted(warehouse, gemm=0.5) == [2511, 2511]
    assert predicted(warehouse, source=1, gemm=0.1) == [1511]
    assert warehouse.replay(by="step")["critical_waiting_pct"].to_list() == pytest.approx([100 * 3000 / 4511, 0])


def test_one_rank_alone_takes_a_collectives_shortest_time_for_its_transfer(stored):
    trace = rank_trace(0)
    for step, dur in enumerate((500, 2000)):
        at = 100 + 510 * step
        trace.step(step, at, 510).call("record_param_comms", at, dur, comms("allreduce", 100), runs_at=at + 10, **NCCL)
    assert predicted(stored(trace), all_reduce=2) == [1010, 2500]


def test_ranks_that_launch_two_groups_collectives_in_different_orders_still_finish(stored):
    traces = [rank_trace(rank).step(1, 100, 100) for rank in (0, 1)]
    for trace, groups in zip(traces, ("ab", "ba"), strict=True):
        for at, group in zip((100, 120), groups, strict=True):
            trace.collective(
                at, 1130 - at - 10, comms("allreduce", 100, group=group), runs_at=at + 10, stream=ord(group)
            )
    assert predicted(stored(*traces), all_reduce=1) == [1030, 1030]


def test_a_cpus_operators_are_retimed_and_a_trace_without_markers_is_one_step(stored):
    trace = Trace(device=None).op("aten::view", 50, 5).op("aten::mm", 100, 1000, GEMM).op("aten::relu", 1200, 300, GEMM)
    warehouse = stored(trace)
    assert warehouse.replay(by="step", scale={"gemm": 0.5})["step", "traced_us", "predicted_us"].rows() == [
        (None, 1450, 950)
    ]


def test_any_trace_replays_unchanged_as_it_ran(stored):
    rng, traces = random.Random(0), [Trace() for _ in range(4)]
    calls = ("cudaStreamSynchronize", "cudaDeviceSynchronize", "cudaStreamWaitEvent", "cudaFree")
    for trace in traces:  # with kernels that overlap, precede their launches, or have none
        for step in range(3):
            trace.step(step, 1000 * step + 500, 1000)
        for _ in range(60):
            at, tid = rng.randrange(100, 4000), rng.choice([7, 8])
            gemm(trace, at, at + rng.randrange(-50, 500), rng.randrange(90), tid=tid, stream=rng.randrange(3))
            runtime(trace, rng.choice(calls), at + 15, at + rng.randrange(15, 200), tid)
            trace.kernel(rng.randrange(1, 4000), 5, name=rng.choice(["orphan", "ncclKernel"]), stream=rng.randrange(4))
    rows = stored(*traces).replay(by="step")
    assert len(rows) == 12
    assert rows["predicted_us"].to_list() == pytest.approx(rows["traced_us"].to_list(), abs=0.01)
    assert rows.select("^critical_.*$").sum_horizontal().to_list() == pytest.approx([100] * 12)


def test_another_devices_models_retime_the_step(stored, tmp_path):
    table = tmp_path / "acme.csv"
    table.write_text(
        "op,device,dtype,m,n,k,time_us\n" + "".join(f"gemm,Acme,bf16,{m},32,16,400\n" for m in range(4, 20))
    )
    warehouse = stored(chain(200, 1000))
    warehouse.ingest(table, jobs=1)
    warehouse.fit(jobs=1)
    [row] = warehouse.replay("Acme", by="step", scale={"gemm": 2}).to_dicts()
    assert (row["target_device"], row["predicted_us"]) == ("Acme", pytest.approx(8015, rel=0.03))
    assert row["low_us"] < row["predicted_us"] < row["high_us"]


def test_the_command_prints_the_change_and_writes_the_retimed_step(stored, cli, tmp_path):
    warehouse = stored(chain(200, 1000).step(2, 10_115, 20))  # the profiler stopped in step 2
    shown = cli("replay", "--by", "step", "--scale", "gemm=0.5", "--trace", "out.json")
    assert "from 10.02 ms to 5.01 ms (-49.9%)" in shown.err
    assert "host's own work" not in shown.err
    assert max(map(len, shown.out.splitlines())) <= 100
    events = json.loads((tmp_path / "out.json").read_text())["traceEvents"]
    kernels = [(each["ts"], each["dur"], each["args"]["critical"]) for each in events if each.get("cat") == "compute"]
    assert kernels == [(10 + 500 * index, 500, True) for index in range(10)]
    assert [each["dur"] for each in events if each["name"] == "step 1"] == [5015]

    for wrong in (["--by", "step", "--scale", "gemm"], ["--by", "step", "--scale", "=2"], ["--scale", "gemm=2"], []):
        assert cli("replay", *wrong).status == 2
    for factor in ("-1", "nan", "1e308"):
        assert "factor from 0 to" in cli("replay", "--by", "step", "--scale", f"gemm={factor}").err
    assert "No kernel's time was changed" in cli("replay", "--by", "step", "--scale", "gemn=0.5").err

    (tmp_path / "gemms.csv").write_text("op,device,dtype,m,n,k,time_us\ngemm,Acme,bf16,8,32,16,400\n")
    warehouse.ingest(tmp_path / "gemms.csv", shutil.copy(tmp_path / "0.json", tmp_path / "copy.json"), jobs=1)
    for name in ("0.json", "copy.json", "gemms.csv", "calib.duckdb"):
        assert "would overwrite" in cli("replay", "--by", "step", "--trace", name).err
    assert "no step 9" in cli("replay", "--by", "step", "--step", 9, "--trace", "out.json").err
    assert json.loads((tmp_path / "out.json").read_text())["traceEvents"] == events


def test_a_host_bound_step_says_why_it_gains_nothing(stored, cli):
    stored(chain(200, 10))
    assert "The host's own work is" in cli("replay", "--by", "step", "--scale", "gemm=0.5").err


def test_a_pruned_trace_says_how_to_get_its_kernels_back(stored):
    warehouse = stored(rank_trace(0).call("aten::mm", 100, 5, GEMM))
    warehouse.prune(older_than_days=0)
    with pytest.raises(CalibError, match="--reread"):
        warehouse.replay(by="step")
