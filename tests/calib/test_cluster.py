import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import calib
from calib.workers import run_tasks
from tests.calib.files import gemm_table, nccl_log, trace, write
from tests.calib.processes import wait_until
from tests.calib.tasks import square_or_die

HERE = Path(__file__).parent
LOOPBACK = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


@pytest.fixture(scope="module")
def scheduler(tmp_path_factory):
    """The address of a real scheduler with two worker processes, which are restarted when they die."""
    folder = tmp_path_factory.mktemp("cluster")
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(HERE / "loopback_only"), str(HERE.parents[1])]),
        "STRAY_ADDRESSES": str(folder / "stray"),
        "DASK_TEMPORARY_DIRECTORY": str(folder),
        "DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES": "0",
    }

    def dask(*args):
        command = [sys.executable, "-m", "dask", *map(str, args), *LOOPBACK]
        return subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL, start_new_session=True)

    file = folder / "scheduler.json"
    processes = [dask("scheduler", "--port", 0, "--scheduler-file", file)]
    try:
        address = json.loads(wait_until(lambda: file.exists() and file.read_text().endswith("}") and file.read_text()))[
            "address"
        ]
        processes.append(dask("worker", address, "--nworkers", 2, "--nthreads", 1))
        yield address
    finally:
        for process in processes:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    assert not (folder / "stray").exists()


def test_the_cluster_gives_the_local_runs_warehouse_and_models(cli, tmp_path, scheduler):
    for name, content in {"a.json": trace(300), "b.log": nccl_log(12), "c.csv": gemm_table(40), "d": "?"}.items():
        write(tmp_path / "data" / name, content)
    local, remote = calib.open(tmp_path / "local.duckdb"), calib.open(tmp_path / "remote.duckdb")
    local.ingest(tmp_path / "data", measured_at="2026-01-05", jobs=1)
    local.fit(jobs=1)
    for command in (["ingest", tmp_path / "data", "--measured-at", "2026-01-05"], ["fit"]):
        done = cli(*command, "--scheduler", scheduler, "--db", remote.path)
        assert done.status == 0, done.err
    for query in ("select * exclude (ingested_at) from sources", "from measurements", "from events"):
        assert len(local.sql(query)) > 0
        assert remote.sql(f"{query} order by all").equals(local.sql(f"{query} order by all"))
    assert remote.report().equals(local.report())
    shapes = write(tmp_path / "shapes.csv", gemm_table(60))
    assert remote.predict(table=shapes).equals(local.predict(table=shapes))


def test_a_dead_worker_costs_a_retry_and_a_fatal_item_is_singled_out(tmp_path, scheduler):
    items = [1, tmp_path / "once", 2, 3]
    assert list(run_tasks(square_or_die, items, total=4, jobs=None, scheduler=scheduler)) == [1, 0, 4, 9]
    results = run_tasks(square_or_die, [5, "fatal", 6], total=3, jobs=None, scheduler=scheduler, if_fatal=str.upper)
    assert list(results) == [25, "FATAL", 36]


def test_an_unreachable_scheduler_is_a_clear_error(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("calib.workers.cluster.CONNECT_S", 0.2)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # ours, and never listening
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        log = write(tmp_path / "a.log", nccl_log())
        done = cli("ingest", log, "--scheduler", address)
    assert (done.status, "Traceback" in done.err) == (1, False)
    assert f"{address}: no Dask scheduler answers" in done.err
