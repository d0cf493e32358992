import os
import signal
import time

import pytest

import calib
from calib.commands import ingest as ingesting
from tests.calib.files import gemm_table, nccl_log, trace, write
from tests.calib.processes import finish, is_running, start, wait_until
from tests.calib.tasks import read_unless_log

ROWS_BY_FILE = {"a.json": 300, "b.log": 6, "c.csv": 20}

# Every frame that is stored passes through here, inside its transaction.
KILL_AT_INSERT = """
import itertools, os
from calib.ingestion import storing
from calib.warehouse.store.database import _ArrowStream
storing.BATCH_FILES = 2
count, original = itertools.count(1), _ArrowStream.__init__
_ArrowStream.__init__ = lambda *args: os.kill(os.getpid(), 9) if next(count) == {} else original(*args)
"""
STUCK_READER = """
import os, pathlib, signal, time
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits "ignore"
from calib.ingestion import task
task.read_content = lambda *_: (pathlib.Path(f"worker-{os.getpid()}").touch(), time.sleep(600))
"""
SIGNAL_IN_A_QUERY = """
import os, signal, threading
signal.signal(signal.SIGINT, signal.default_int_handler)
from calib.warehouse.store import sources
def slow(connection):
    connection.execute("set threads = 1")  # DuckDB may not look for signals while another thread does the work
    threading.Timer(0.2, os.kill, (os.getpid(), {})).start()
    connection.execute("select sum(hash(range)) from range(10000000000)").fetchall()
sources.listing = slow
"""


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, content in {"a.json": trace(300), "b.log": nccl_log(), "c.csv": gemm_table()}.items():
        write(tmp_path / "data" / name, content)
    return tmp_path / "data"


def stored_rows():
    """Measurements by file, having seen that every stored source is whole."""
    if not calib.open().path.exists():
        return {}
    query = """
        select parse_filename(path), (select count(*) from measurements m where m.source_id = s.source_id),
               (select count(*) from events e where e.source_id = s.source_id) from sources s"""
    stored = calib.open().sql(query).rows()
    assert all((count, events) == (ROWS_BY_FILE[name], 900 * (name == "a.json")) for name, count, events in stored)
    assert calib.open().sql("select count(*) from measurements").item() == sum(count for _, count, _ in stored)
    return {name: count for name, count, _ in stored}


def assert_next_run_completes(folder):
    stored_rows()
    calib.open().ingest("data", jobs=1)
    assert stored_rows() == ROWS_BY_FILE
    assert not list(folder.glob("*scratch*/lock"))


@pytest.mark.parametrize("insert", [1, 3, 6, 9])
def test_ingest_killed_inside_a_transaction_leaves_whole_sources(tmp_path, insert):
    assert finish(start("ingest", "data", prelude=KILL_AT_INSERT.format(insert)))[0] == -signal.SIGKILL
    assert stored_rows() != ROWS_BY_FILE
    assert_next_run_completes(tmp_path)


@pytest.mark.parametrize("delay_s", [0, 0.05, 0.1, 0.2])
def test_ingest_killed_at_an_arbitrary_moment_leaves_whole_sources(tmp_path, delay_s):
    process = start("ingest", "data")
    wait_until(lambda: list(tmp_path.glob("calib.duckdb*")))
    time.sleep(delay_s)
    process.kill()
    finish(process)
    assert_next_run_completes(tmp_path)


def test_fit_and_recalibrate_killed_while_storing_leave_whole_calibrations():
    calib.open().ingest("data", jobs=1)
    for command, insert in ((["fit"], 1), (["fit"], 2), (["recalibrate", "data", "--out", "report"], 2)):
        assert finish(start(*command, "--jobs", 1, prelude=KILL_AT_INSERT.format(insert)))[0] == -signal.SIGKILL
        assert calib.open().sql("select (select count(*) from calibrations), count(*) from accuracy").row(0) == (0, 0)
    whole = calib.open("whole.duckdb")
    whole.ingest("data", jobs=1)
    assert calib.open().fit(jobs=1).equals(whole.fit(jobs=1))


@pytest.mark.parametrize("room_kib", [4, 600])
def test_a_full_disk_is_a_clear_error_and_costs_no_data(tmp_path, room_kib):
    calib.open().ingest("data/b.log", jobs=1)
    write(tmp_path / "large" / "long.json", trace(60_000))
    limit = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({room_kib << 10},) * 2)"
    status, _, err = finish(start("ingest", "large", "--jobs", 1, prelude=limit))
    assert (status, "Traceback" in err, "full disk" in err) == (1, False, True), err
    assert calib.open().sql("select count(*) from measurements").item() in (6, 60_006)
    calib.open().ingest("large", jobs=1)
    assert calib.open().sql("select count(*) from measurements").item() == 60_006


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_signal_stops_the_workers(tmp_path, number, status):
    process = start("ingest", "data", "--jobs", 2, prelude=STUCK_READER, start_new_session=True)
    wait_until(lambda: len(list(tmp_path.glob("worker-*"))) == 2)
    workers = [path.name.partition("-")[2] for path in tmp_path.glob("worker-*")]
    (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
    ended, _, err = finish(process)
    wait_until(lambda: not any(map(is_running, workers)))
    assert (ended, "Traceback" in err) == (status, False)
    assert bool(list(tmp_path.glob("*scratch*"))) == (number == signal.SIGKILL)
    assert_next_run_completes(tmp_path)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_in_a_query_is_no_fault(data, number, status):
    calib.open().ingest(data, jobs=1)
    ended, _, err = finish(start("sources", prelude=SIGNAL_IN_A_QUERY.format(int(number))))
    assert (ended, "Traceback" in err) == (status, False)


def test_a_file_that_kills_its_worker_is_refused_and_the_others_land(data, monkeypatch):
    monkeypatch.setattr(ingesting, "read_file", read_unless_log)
    outcome = calib.open().ingest(data, jobs=2)
    assert outcome["status"].to_list() == ["added", "refused", "added"]
    assert "killed the worker" in outcome["message"][1]
