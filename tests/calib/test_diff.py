from functools import cache

import pytest

from calib import Warehouse
from calib.warehouse.errors import CalibError
from tests.ingest.trace.building import Trace, comms, rank_trace, shapes

MM, WIDE_MM = shapes([1024, 1024], [1024, 1024]), shapes([1024, 1024], [1024, 4096])
ADD = shapes([10**6], [10**6])
GEMM, ADDING = ("aten::mm", MM, "sm90_gemm", 1000), ("aten::add", ADD, "add_kernel", 200)


def job(*calls, stall_us=0, trace=None, steps=3):
    """Steps in which the calls (operator, arguments, kernel, time) run one after another, then 100 us of nothing."""
    trace, at = trace or Trace(), 10
    for step in range(steps):
        began = at
        for operator, args, kernel, time_us in calls:
            trace.call(operator, at + 1, time_us, args, kernel=kernel, runs_at=at + 20)
            at += time_us
        at += 100 + stall_us
        trace.step(step, began, at - began)
    return trace


@pytest.fixture
def compare(tmp_path, store):
    """Stores traces in the folders before/ and after/, and returns a function from `by` to rows by name."""

    def ingest(before, after):
        for folder, traces in (("before", before), ("after", after)):
            for index, trace in enumerate(traces if isinstance(traces, list) else [traces]):
                trace.write(tmp_path / folder / f"{index}.json")
        sides = (tmp_path / "before", tmp_path / "after")
        store.ingest(*sides, jobs=1)
        return cache(lambda by="part": {row["name"]: row for row in store.diff(*sides, by).iter_rows(named=True)})

    return ingest


def pick(row, *columns):
    return tuple(row[column] for column in columns)


def test_a_slower_kernel_is_followed_from_the_step_to_its_shape(compare):
    wide = ("aten::mm", WIDE_MM, "wide_gemm")
    diff = compare(job(GEMM, (*wide, 2700), ADDING), job(GEMM, (*wide, 3700), ADDING))
    assert [pick(row, "name", "before_us", "delta_us", "status") for row in diff().values()] == [
        ("step", 4000, 1000, "changed"),
        ("compute", 3900, 1000, "changed"),
        ("exposed_communication", 0, 0, "unchanged"),
        ("idle", 100, 0, "unchanged"),
    ]
    assert diff()["step"]["summary"] == (
        "The step is 1.0 ms (25.0%) longer, all of it in compute. The largest change: "
        "wide_gemm (in aten::mm) takes 1.0 ms more a step, at 3.7 ms a call against 2.7 ms."
    )
    for by, name in (
        ("operator", "aten::mm"),
        ("kernel", "wide_gemm"),
        ("shape", "aten::mm bf16 m=1024 n=4096 k=1024"),
    ):
        first, *others = diff(by).values()
        assert pick(first, "name", "delta_us", "cause") == (name, 1000, "slower calls")
        assert {row["status"] for row in others} == {"unchanged"}


def test_a_stall_is_idle_time_and_a_speed_up_comes_first_too(compare):
    parts = compare(job(GEMM, stall_us=5000), job(GEMM))()
    assert [pick(row, "name", "delta_us") for row in parts.values()][:2] == [("step", -5000), ("idle", -5000)]
    assert "shorter, all of it in idle time" in parts["step"]["summary"]


def test_more_calls_are_told_from_slower_calls(compare):
    diff = compare(job(GEMM, ADDING), job(GEMM, ADDING, *[(*ADDING[:3], 215)] * 2))
    row = diff("operator")["aten::add"]
    assert pick(row, "before_calls", "after_calls", "delta_us", "calls_delta_us") == (1, 3, 430, 400)
    assert row["cause"] == "more calls"


def test_an_operator_that_switched_kernels_names_both(compare, cli):
    fp32 = shapes([1024, 1024], [1024, 1024], dtype="float")
    diff = compare(job(("aten::mm", fp32, "gemm_tf32", 500), ADDING), job(("aten::mm", fp32, "sgemm", 3000), ADDING))
    for by in ("operator", "shape"):
        first = next(iter(diff(by).values()))
        assert pick(first, "delta_us", "cause") == (2500, "switched kernels")
        assert pick(first, "before_kernel", "after_kernel") == ("gemm_tf32", "sgemm")
    assert [pick(row, "name", "status") for row in diff("kernel").values()] == [
        ("sgemm", "added"),
        ("gemm_tf32", "removed"),
        ("add_kernel", "unchanged"),
    ]
    assert "switched from gemm_tf32 to sgemm" in diff()["step"]["summary"]
    assert "from gemm_tf32\n  to   sgemm" in cli("diff", "before", "after", "--by", "operator").out


def test_renumbered_kernels_are_matched_and_unchanged_numbers_stay_apart(compare):
    def compiled(*numbered):
        return job(*((f"triton_poi_fused_{name}", None, f"triton_poi_fused_{name}", us) for name, us in numbered))

    before = compiled(("add_3", 100), ("add_4", 50), ("mul_1", 30), ("mul_2", 40))
    diff = compare(before, compiled(("add_4", 100), ("add_5", 50), ("mul_1", 30), ("mul_2", 90)))
    for by in ("kernel", "shape"):
        assert [pick(row, "name", "after_us", "status") for row in diff(by).values()] == [
            ("triton_poi_fused_mul_2", 90, "changed"),
            ("triton_poi_fused_add_4", 150, "unchanged"),
            ("triton_poi_fused_mul_1", 30, "unchanged"),
        ]


def ranks(began_s, slow_us=0, transfer_us=300, steps=3):
    """Four ranks that compute, then all-reduce. Rank 2 computes for `slow_us` longer, and the others wait."""
    traces = []
    for rank in range(4):
        late_us = slow_us * (rank == 2)
        reduce = ("record_param_comms", comms("allreduce", 1000, ranks=range(4)), "ncclDevKernel_AllReduce")
        calls = [(*GEMM[:3], 1000 + late_us), (*reduce, transfer_us + slow_us - late_us)]
        traces.append(job(*calls, trace=rank_trace(rank, 4, began_s), steps=steps))
    return traces


def test_a_slow_rank_shows_as_waiting_and_its_kernel_is_named(compare):
    parts = compare(ranks(0), ranks(1000, slow_us=2000))()
    assert pick(parts["exposed_communication"], "delta_us", "cause") == (1500, "waiting")
    assert pick(parts["exposed_communication"], "transfer_delta_us", "waiting_delta_us") == (0, 1500)
    assert pick(parts["compute"], "delta_us", "rank") == (500, 2)
    assert "waiting, mostly for rank 2" in parts["step"]["summary"]
    assert "sm90_gemm" in parts["step"]["summary"]


def test_a_slow_network_shows_as_transfer_and_jobs_ids_and_paths_name_the_same_sides(compare, tmp_path, cli):
    parts = compare(ranks(0, steps=1), ranks(1000, transfer_us=900, steps=1))()
    assert "the noise is the spread between ranks" in parts["step"]["basis"]
    assert pick(parts["exposed_communication"], "cause", "transfer_delta_us", "waiting_delta_us") == (
        "transfer",
        600,
        0,
    )
    warehouse = Warehouse(tmp_path / "calib.duckdb")
    jobs = dict(warehouse.steps().select("path", "job").rows())
    old, new = (jobs[str(tmp_path / folder / "0.json")] for folder in ("before", "after"))
    assert warehouse.diff(old, new).to_dicts() == list(parts.values())
    ids = dict(warehouse.sources().select("path", "source_id").rows())
    by_id = cli("diff", ids[str(tmp_path / "before/1.json")], "./after/../after/1.json", "--format", "json").rows
    assert by_id[0]["delta_us"] == 600
    assert "two or more ranks" not in parts["step"]["summary"]


def test_a_graph_replay_with_no_markers_is_one_step_even_on_another_device(compare):
    def replay(time_us, device):
        trace = Trace(device).launch(5, 1, name="cudaGraphLaunch")
        return trace.kernel(100, time_us, 1, "decode").kernel(150 + time_us, 40, 1, "sample")

    diff = compare(replay(500, "NVIDIA H100 80GB HBM3"), replay(300, "NVIDIA B200"))
    assert pick(diff()["step"], "before_us", "after_us", "delta_low_us", "status") == (590, 390, None, "changed")
    assert "on h100_sxm before" in diff()["step"]["basis"]
    for by in ("operator", "kernel", "shape"):
        assert [pick(row, "name", "delta_us") for row in diff(by).values()] == [("decode", -200), ("sample", 0)]


def test_a_slower_copy_is_named_as_the_idle_time(compare):
    def copying(kind, time_us):
        trace = Trace().step(1, 1, 1100 + time_us).call(GEMM[0], 5, 1000, MM, runs_at=20)
        return trace.call("aten::copy_", 30, time_us, kernel=f"Memcpy HtoD ({kind} -> Device)", cat="gpu_memcpy")

    diff = compare(copying("Pinned", 500), copying("Pageable", 4000))
    assert pick(diff("operator")["aten::copy_"], "delta_us", "cause") == (3500, "switched kernels")
    assert "idle time. That is copying: Memcpy HtoD (Pageable -> Device)" in diff()["step"]["summary"]


def test_a_difference_within_the_noise_is_said_to_be(compare):
    def uneven(*lengths_us):
        trace = Trace()
        for step, length_us in enumerate(lengths_us):
            trace.step(step, 1 + 10_000 * step, length_us).call("aten::mm", 10 + 10_000 * step, 500, MM)
        return trace

    step = compare(uneven(4000, 5000, 6000), uneven(4500, 5500, 6500))()["step"]
    assert step["status"] == "unchanged"
    assert step["summary"].startswith("The step takes 5.5 ms against 5.0 ms: the difference of +500 us is within the")


def test_the_marker_that_the_profiler_cut_short_is_no_step(compare):
    assert compare(job(GEMM), job(GEMM).step(3, 5000, 20))()["step"]["delta_us"] == 0


def test_it_outlasts_pruning_and_fits_the_terminal(compare, cli, monkeypatch):
    long_name = "void at::native::kernel<" + "cutlass::Argument, " * 30 + "{}>(int)"
    calls = [[("aten::mm", MM, long_name.format(n), us * (1 + n)) for n in range(3)] for us in (100_000, 300_000)]
    diff = compare(*(job(*side, trace=rank_trace(0, 1, -1e8)) for side in calls))
    groupings = ("kernel", "shape")
    whole = [diff(by) for by in groupings]
    assert cli("prune", "--older-than-days", "1").status == 0
    diff.cache_clear()
    assert [diff(by) for by in groupings] == whole
    monkeypatch.setattr("calib.cli.output.PIPED_WIDTH", 80)
    for by in groupings:
        shown = cli("diff", "before", "after", "--by", by).out
        assert shown.startswith("The step is 1.20 s (200.0%) longer")
        assert max(map(len, shown.splitlines())) <= 80


def test_cpu_traces_are_compared_by_operator(compare):
    times_us = ((9000, 5000), (20_000, 8000))
    diff = compare(*(Trace(None).step(1, 1, step_us).op("aten::mm", 10, us, MM) for step_us, us in times_us))
    assert diff()["step"]["summary"].endswith("That is time outside the operators, such as in Python.")
    assert diff("operator")["aten::mm"]["delta_us"] == 3000
    assert diff("kernel") == {}


def test_unrelated_jobs_are_questioned_and_a_side_that_names_no_trace_is_refused(compare, tmp_path):
    assert "is it the same job?" in compare(job(GEMM, ADDING), job(ADDING))()["step"]["basis"]
    wrong = {"source id 9": 9, "no job-9": "job-9", "No stored trace": tmp_path / "bef", "is empty": []}
    for message, side in wrong.items():
        with pytest.raises(CalibError, match=message):
            Warehouse(tmp_path / "calib.duckdb").diff(1, side)


def test_an_operator_that_was_given_other_shapes_says_so(compare):
    diff = compare(job(GEMM, ADDING), job(("aten::mm", WIDE_MM, "sm90_gemm", 4000), ADDING))
    assert pick(diff("operator")["aten::mm"], "cause", "after_shape") == ("other shapes", "bf16 m=1024 n=4096 k=1024")
    assert diff()["step"]["summary"].endswith("as bf16 m=1024 n=1024 k=1024 gave way to bf16 m=1024 n=4096 k=1024.")
    assert [row["status"] for row in diff("shape").values()] == ["added", "removed", "unchanged"]


def test_a_folder_of_several_jobs_is_questioned(compare):
    basis = compare([job(GEMM), job(*[GEMM] * 5)], job(GEMM, ADDING))()["step"]["basis"]
    assert "6 steps from 2 runs" in basis
    assert "The runs before have steps from 1.1 ms to 5.1 ms" in basis
    assert "The runs after" not in basis


def test_a_backlog_from_before_the_step_is_not_blamed_on_the_host(compare, cli):
    def behind(backlog_us):
        trace = Trace().step(1, 10, backlog_us + 1000).kernel(10, backlog_us, name="launched earlier")
        return trace.call("aten::mm", 20, 1000, MM, runs_at=10 + backlog_us)

    summary = compare(behind(1000), behind(3000))()["step"]["summary"]
    assert summary.endswith("running kernels that were launched outside the steps.")
    assert "with no kernel of its own" in cli("steps", "--source", 1).err


def test_kernels_that_outlast_their_marker_are_not_shares_of_it(compare, cli):
    def ahead(time_us):
        return Trace().step(1, 10, 100).call("aten::mm", 20, time_us, MM, runs_at=40)

    assert "kernels after outlast their markers" in compare(ahead(50), ahead(5000))()["step"]["basis"]
    said = [cli("steps", "--source", source).err for source in (1, 2)]
    assert sum("A step's kernels take 5.0 ms, and its marker only 100 us" in text for text in said) == 1


def test_shapes_on_one_side_only_are_set_aside(compare):
    rows = compare(job(GEMM), job(("aten::mm", None, "sm90_gemm", 1500)))("shape")
    assert [pick(row, "name", "delta_us", "status") for row in rows.values()] == [("aten::mm", 500, "changed")]
