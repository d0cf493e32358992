"""The views `kernels`, `kernel_totals` and `steps`."""

import duckdb
import pytest

from calib.warehouse.errors import CalibError
from calib.warehouse.store import migrations, traces
from tests.ingest.trace.building import EPOCH_NS, Trace, comms, rank_trace, shapes

GEMM = shapes([8, 16], [16, 32])


def stored(store, trace):
    store.ingest(trace.write(store.path.with_name("trace.json")), jobs=1)
    return store


@pytest.fixture
def warehouse(store):
    trace = rank_trace(0).step(3, 50, 400).op("aten::mm", 100, 20, GEMM)
    trace.launched(101, 1, name="Memset (Device)", cat="gpu_memset")
    trace.launched(105, 10, name="split_k").launched(110, 2.5, runs_at=1120, name="reduce")
    trace.call("aten::relu", 150, 4, GEMM, kernel="relu")
    trace.call("aten::relu", 170, 6, GEMM, kernel="relu", stream="stream 2")
    trace.collective(200, 30, comms("allreduce", 100))
    trace.launch(300, 77, "cudaGraphLaunch").kernel(1300, 7, 77, "replayed").kernel(20, 3, name="early")
    return stored(store, trace)


def test_each_piece_of_device_work_has_its_operator_step_stream_and_launch(warehouse):
    rows = warehouse.sql(
        f"select name, kind, operator, op, step, stream, launch_ns - {EPOCH_NS}, start_ns - {EPOCH_NS}, duration_ns, "
        "communication from kernels order by start_ns"
    )
    assert rows.rows() == [
        ("early", "kernel", None, None, None, 1, None, 20_000, 3000, False),
        ("Memset (Device)", "memset", "aten::mm", None, 3, 1, 101_000, 1_101_000, 1000, False),
        ("split_k", "kernel", "aten::mm", "gemm", 3, 1, 105_000, 1_105_000, 10_000, False),
        ("reduce", "kernel", "aten::mm", "gemm", 3, 1, 110_000, 1_120_000, 2500, False),
        ("relu", "kernel", "aten::relu", "elementwise", 3, 1, 152_000, 1_152_000, 4000, False),
        ("relu", "kernel", "aten::relu", "elementwise", 3, 2, 172_000, 1_172_000, 6000, False),
        ("ncclDevKernel_Generic", "kernel", "nccl:allreduce", "all_reduce", 3, 20, 202_000, 1_202_000, 30_000, True),
        ("replayed", "kernel", None, None, 3, 1, 300_000, 1_300_000, 7000, False),
    ]


def test_a_calls_kernels_add_up_to_its_measurement(warehouse):
    rows = warehouse.sql(
        "select m.op, time_us, count(*), sum(duration_ns)::bigint from measurements m "
        "join kernels using (source_id, call_id) group by all order by 1, 2"
    )
    assert rows.rows() == [
        ("all_reduce", 30, 1, 30_000),
        ("elementwise", 4, 1, 4000),
        ("elementwise", 6, 1, 6000),
        ("gemm", 12.5, 2, 12_500),
    ]


def test_totals_and_step_times_outlast_pruning(warehouse):
    warehouse.prune(older_than_days=0)
    totals = warehouse.sql("select step, operator, calls, time_us from kernel_totals where name = 'relu'")
    assert totals.rows() == [(3, "aten::relu", 2, 10)]
    assert warehouse.sql("select step, step_time_us from steps order by step").rows() == [(3, 400), (None, None)]
    with duckdb.connect(warehouse.path) as connection:
        traces.require_kernels(connection, None, totals=True)
        with pytest.raises(CalibError, match=r"trace\.json: its kernels were pruned.*calib ingest --reread"):
            traces.require_kernels(connection, [1])


def test_a_trace_with_copies_and_no_kernels_keeps_its_copies(store):
    trace = Trace().call("aten::copy_", 100, 5, shapes([8], [8]), kernel="Memcpy HtoD", cat="gpu_memcpy")
    rows = stored(store, trace).sql("select kind, operator, duration_ns from kernels")
    assert rows.rows() == [("memcpy", "aten::copy_", 5000)]


def test_the_upgrade_gives_the_step_times_that_the_reader_gives(store):
    trace = Trace().step(1, 100, 50).step(1, 120, 50).step(1, 500, 5).step(2, 0, 0).step(3, 600, 12.345)
    trace.event("gpu_user_annotation", "ProfilerStep#3", 900, 99).call("aten::mm", 110, 5, GEMM)
    warehouse, times = stored(store, trace), "select step, step_time_us from steps order by step"
    assert warehouse.sql(times).rows() == [(1, 75), (2, None), (3, 12.345)]
    assert "--reread" not in warehouse.diff(1, 1)["basis"].drop_nulls().item()
    with duckdb.connect(warehouse.path) as connection:
        connection.execute("update _store.steps set step_time_us = null; update _store.traces set has_kernels = false")
        for sql in migrations.data_migrations(1):
            connection.execute(sql)
        with pytest.raises(CalibError, match=r"earlier calib.*--reread"):
            traces.require_kernels(connection, None, totals=True)
    assert warehouse.sql(times).rows() == [(1, 75), (2, None), (3, 12.345)]
    assert "--reread" in warehouse.diff(1, 1)["basis"].drop_nulls().item()
