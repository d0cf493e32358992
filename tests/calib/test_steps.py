import polars as pl
import pytest

from calib import Warehouse
from calib.commands.contents import contents_of
from calib.commands.steps import coverage
from calib.warehouse.errors import CalibError
from tests.ingest.trace.building import EPOCH_NS, Trace, comms, rank_trace, shapes

MM = shapes([1000, 1000], [1000, 1000])
DAY_S = 86400


def ingest(folder, *traces, **labels):
    first = len(list(folder.glob("*.json")))
    paths = [trace.write(folder / f"trace{index}.json") for index, trace in enumerate(traces, first)]
    Warehouse(folder / "calib.duckdb").ingest(*paths, jobs=1, **labels)
    return Warehouse(folder / "calib.duckdb")


def rank(number, *times_us, world_size=3, ranks=None, **more):
    """A rank whose all-reduces take the given times, and end when the other ranks' do."""
    trace = rank_trace(number, world_size, **more).step(1, 1, 900).call("aten::mm", 10, 20, MM)
    args = comms("allreduce", 1000, ranks=ranks or range(world_size))
    for index, time_us in enumerate(times_us, 1):
        trace.collective(100 * index, time_us, args, runs_at=1000 + 1000 * index - time_us)
    return trace


def all_reduces(warehouse, where="true"):
    query = f"""select time_us, timing, excluded from measurements where op = 'all_reduce' and {where}
                order by source_id, time_us"""
    return warehouse.sql(query).rows()


def test_a_step_is_the_union_of_the_kernels_that_it_launched(tmp_path):
    trace = Trace().step(4, 1, 99).step(5, 100, 99).step(6, 200, 99).kernel(900, 7, 999)
    trace.launched(10, 100, runs_at=1000).launched(20, 100, runs_at=1050, stream=2, tid=8)
    trace.launched(30, 100, runs_at=1120, name="ncclKernel", stream=3)
    trace.launched(110, 30, runs_at=1250, cat="gpu_memcpy").launched(120, 10, runs_at=1400)
    rows = ingest(tmp_path, trace).steps()
    assert rows.select("step", "^.*(compute|communication|idle)_us$", "bottleneck").rows() == [
        (4, 150, 100, 70, 0, "compute"),
        (5, 10, 0, 0, 150, "idle"),
        (6, 0, 0, 0, None, None),
        (None, 7, 0, 0, None, "compute"),
    ]


def test_a_collective_costs_its_minimum_once_all_ranks_are_in(tmp_path):
    warehouse = ingest(tmp_path, rank(0, 700, host_name="a"), rank(1, 10, began_s=0.5, host_name="b"))
    assert all_reduces(warehouse) == [(700, "upper_bound", None), (10, "upper_bound", None)]
    ingest(tmp_path, rank(2, 300, host_name="b"))
    waiting = "waiting for rank 1"
    assert all_reduces(warehouse, "nodes = 2") == [
        (700, "kernel", waiting),
        (10, "kernel", None),
        (300, "kernel", waiting),
    ]
    warehouse.forget(2)
    assert {timing for _, timing, _ in all_reduces(warehouse)} == {"upper_bound"}


@pytest.mark.parametrize("later_s", [1, DAY_S])
def test_other_runs_of_a_job_are_not_its_ranks(tmp_path, later_s):
    first_run = [rank(0, 50), rank(1, 60)]
    warehouse = ingest(tmp_path, *first_run, *(rank(number, 70 + number, began_s=later_s) for number in range(3)))
    assert all_reduces(warehouse, "excluded is null") == [
        (50, "upper_bound", None),
        (60, "upper_bound", None),
        (70, "kernel", None),
    ]
    assert warehouse.steps()["job"].to_list() == ["job-1"] * 2 + ["job-3"] * 3


@pytest.fixture(scope="module")
def three_days(tmp_path_factory):
    """A job of three ranks on each day. Rank 0 is last at the all-reduce, and its trace the first of the three."""
    days = [[rank(n, 10 + (day + 1) * 100 * n, began_s=day * DAY_S) for n in range(3)] for day in range(3)]
    return ingest(tmp_path_factory.mktemp("three_days"), *days[0], *days[1], *days[2])


@pytest.mark.parametrize("by", ["step", "collective", "operator"])
@pytest.mark.parametrize("sources", [[5], [2, 9]])
def test_chosen_traces_have_the_figures_that_they_have_among_all(three_days, by, sources):
    chosen = three_days.steps(by, source=sources)
    assert set(chosen["source_id"]) == set(sources)
    assert chosen.equals(three_days.steps(by).filter(pl.col("source_id").is_in(sources)))


def test_the_page_matches_the_ranks_of_the_latest_traces_with_their_whole_jobs(three_days, monkeypatch):
    monkeypatch.setattr("calib.warehouse.store.traces.trace_ids", lambda _: list(range(1, 2006)))  # five too many
    contents = contents_of(three_days._context)
    waits = contents["steps"].select("source_id", "waiting_us").sort("source_id")
    assert waits.rows() == [(6, 400), (7, 0), (8, 300), (9, 600)]
    assert set(contents["operators"]["source_id"]) == {6, 7, 8, 9}
    assert contents["exclusions"].select("reason", "rows").rows() == [("waiting for rank 0", 3)]


def test_each_group_of_a_job_has_its_own_minimum(tmp_path):
    pairs = [(0, 1), (0, 1), (2, 3), (2, 3)]
    warehouse = ingest(tmp_path, *(rank(n, 10 * (n + 1), world_size=4, ranks=pair) for n, pair in enumerate(pairs)))
    assert all_reduces(warehouse, "excluded is null") == [(10, "kernel", None), (30, "kernel", None)]


def test_ranks_that_recorded_different_collectives_are_not_matched(tmp_path):
    warehouse = ingest(tmp_path, rank(0, 10, 20, world_size=2), rank(1, 30, world_size=2))
    assert {timing for _, timing, _ in all_reduces(warehouse)} == {"upper_bound"}


def test_gloo_ranks_give_a_host_time(tmp_path):
    ranks = (rank_trace(number, device=None, backend="gloo") for number in range(2))
    warehouse = ingest(tmp_path, *(t.annotation("gloo:all_reduce", 5, 9 + n, shapes([8])) for n, t in enumerate(ranks)))
    assert all_reduces(warehouse) == [(9, "host", None), (10, "host", "waiting for rank 0")]


def test_waiting_is_told_from_transfer_and_outlasts_pruning(tmp_path, cli):
    long_ago = {"began_s": -1000 * DAY_S}
    warehouse = ingest(
        tmp_path, rank(0, 990, 900, **long_ago), rank(1, 10, 20, **long_ago), rank(2, 300, 15, **long_ago)
    )
    assert cli("prune", "--older-than-days", "1").status == 0
    assert warehouse.sql("select count(*) from events").item() == 0
    assert warehouse.steps().select("transfer_us", "waiting_us", "waited_for", "straggler", "bottleneck").rows() == [
        (25, 980 + 885, 1, 1, "waiting"),
        (25, 5, 2, 1, "idle"),
        (25, 290, 1, 1, "idle"),
    ]
    assert warehouse.steps(source=3)["straggler"].to_list() == [1]
    longest = warehouse.steps("collective").select("rank", "time_us", "transfer_us", "waiting_us", "waited_for")
    assert longest.row(0) == (0, 990, 10, 980, 1)
    shown = cli("steps")
    assert "straggler is rank 1" in shown.err
    assert "rank 0 spent 980 us of a 990 us all_reduce waiting for rank 1" in shown.err


def test_a_rank_that_is_last_by_a_hair_is_no_straggler(tmp_path, cli):
    warehouse = ingest(tmp_path, rank(0, 510, world_size=2), rank(1, 500, world_size=2))
    assert warehouse.steps().select("waiting_us", "waited_for", "straggler").rows() == [(10, 1, None), (0, None, None)]
    assert "straggler" not in cli("steps").err


def test_operators_and_annotations_have_their_rates_and_leave_no_time_out(tmp_path):
    trace = Trace().step(1, 1, 90).annotation("mlp", 5, 60).call("aten::mm", 10, 10, MM).call("aten::mm", 30, 30, MM)
    trace.call("aten::copy_", 50, 10, shapes([10**6], [10**6])).kernel(5000, 50, 999, "earlier")
    warehouse = ingest(tmp_path, trace)
    columns = ("name", "calls", "time_us", "share_pct", "tflop_per_s", "gb_per_s", "predicted_us")
    assert warehouse.steps("operator").select(columns).rows() == [
        ("earlier", 1, 50, 50, None, None, None),
        ("aten::mm", 2, 40, 40, 100, 300, None),
        ("aten::copy_", 1, 10, 10, None, 400, None),
    ]
    assert warehouse.steps("annotation", step=1).select(columns).rows() == [("mlp", 3, 50, 100, 80, 320, None)]


def test_a_calibration_puts_predicted_beside_measured(tmp_path, cli):
    trace = Trace().annotation("all", 1, 5000).launched(4000, 1000)
    times_us = [5 + 3 * size for size in range(1, 21)]
    for size, time_us in enumerate(times_us, 1):
        trace.call("aten::mm", 20 * size, time_us, shapes([512 * size, 1024], [1024, 1024]))
    ingest(tmp_path, trace)
    assert cli("fit", "--jobs", "1").status == 0
    [row] = cli("steps", "--by", "annotation", "--format", "json").rows
    assert row["predicted_us"] == pytest.approx(sum(times_us), rel=0.05)
    assert row["predicted_pct"] == pytest.approx(100 * sum(times_us) / (1000 + sum(times_us)))


def test_coverage_says_how_to_record_a_better_trace(tmp_path):
    trace = Trace().call("aten::mm", 30, 75).kernel(5, 25, 999)
    rows = coverage(ingest(tmp_path, trace, Trace().call("aten::mm", 10, 5, MM))._context).rows()
    advice = (
        "75% of the time has no shapes: pass record_shapes=True to the profiler. "
        "25% of the time is in kernels queued before recording began: synchronise the device just before it starts."
    )
    assert rows == [(1, 0, advice), (2, 100, None)]


def test_events_have_the_base_time_added(tmp_path):
    warehouse = ingest(tmp_path, Trace(baseTimeNanoseconds=EPOCH_NS).kernel(1.001, 2))
    assert warehouse.sql("select * from events").rows() == [(1, "kernel", "kernel", EPOCH_NS + 1001, 2000)]


@pytest.fixture(scope="module")
def long_name(tmp_path_factory):
    return ingest(tmp_path_factory.mktemp("long_name"), rank(0, 990).call("x" * 200, 500, 12_345_678, MM), rank(1, 10))


@pytest.mark.parametrize("by", ["step", "operator", "annotation", "collective", "kernel", "shape"])
def test_every_table_fits_the_terminal_and_says_when_it_is_empty(long_name, monkeypatch, cli, by):
    monkeypatch.setenv("CALIB_DB", str(long_name.path))
    shown = cli("steps", "--by", by)
    assert 2 < len(shown.out.splitlines()) <= (11 if by in ("kernel", "shape") else 8)  # those lead with a sentence
    assert max(map(len, shown.out.splitlines())) <= 100
    empty = cli("steps", "--by", by, "--step", "9", "--format", "json")
    assert (empty.status, empty.rows) == (0, [])
    assert "in step 9" in empty.err


def test_an_unknown_source_or_grouping_is_refused(tmp_path):
    warehouse = ingest(tmp_path, rank(0, 10))
    with pytest.raises(CalibError, match="No trace has the source id 9"):
        warehouse.steps(source=[1, 9])
    with pytest.raises(CalibError, match="Choose step, operator"):
        warehouse.steps("colour")


def test_the_longest_all_to_all_of_a_real_job_is_waiting(tmp_path, corpus):
    Warehouse(tmp_path / "calib.duckdb").ingest(corpus / "traces/param/v100_dlrm_8_ranks", jobs=1)
    rows = Warehouse(tmp_path / "calib.duckdb").steps("collective").filter(pl.col("time_us") == 7635)
    assert rows.select("op", "transfer_us", "waiting_us", "waited_for").rows() == [("all_to_all", 10, 7625, 7)]
