import gzip
import shutil
from dataclasses import replace
from pathlib import Path

import duckdb
import polars as pl
import pytest

from calib.ingestion import task
from calib.warehouse.errors import InputError
from calib.warehouse.store import copies
from tests.calib.files import gemm_table, nccl_log, trace, write
from tests.calib.test_archives import tar

RELEASED = Path(__file__).parents[1] / "released/warehouse1-models1/calib.duckdb.gz"
LABELS = (
    "select source_id, device, cluster, framework, version, measured_at, count(*) from {} group by all order by all"
)


@pytest.fixture
def new_reader(monkeypatch):
    """Makes the readers pass each table through a function."""
    read_content = task.read_content

    def install(change):
        def read(*arguments):
            reading = read_content(*arguments)
            return replace(reading, tables={name: change(name, rows) for name, rows in reading.tables.items()})

        monkeypatch.setattr(task, "read_content", read)

    return install


def doubled(name, rows):
    return rows.with_columns(pl.col("time_us") * 2) if name == "measurements" else rows


def test_rows_are_replaced_and_ids_labels_dates_and_options_stay(store, data, new_reader):
    store.statuses(write(data / "a.log", nccl_log(3)), cluster="east", measured_at="2026-01-05", software_version="1")
    store.statuses(write(data / "a.log", nccl_log(5)), software_version="2")
    store.statuses(write(data / "copy.log", nccl_log(5) + nccl_log(2, 30)))
    store.statuses(write(data / "t.csv", gemm_table().replace("time_us", "took")), map={"took": "time_us"})
    store.statuses(write(data / "a.tar", tar({"trace.json": trace()})), framework="torch")
    for name, lines in {"a.csv": "a,1\n", "b.csv": "a,1\nb,2\n"}.items():
        store.statuses(write(data / name, f"id,tokens_per_s\n{lines}"), cluster="west")

    def state():
        return [store.rows(sql) for sql in ("from sources order by 1", *map(LABELS.format, ("measurements", "runs")))]

    before, [(time_us,)] = state(), store.rows("select sum(time_us) from measurements")
    new_reader(doubled)
    assert store.statuses(reread=True) == ["reread"] * 6
    assert state() == before
    assert store.rows("select sum(time_us) from measurements") == [(pytest.approx(2 * time_us),)]


def test_rows_keep_their_dates_when_the_reader_finds_fewer(store, data, new_reader):
    for rows, day in ((3, 5), (5, 12)):
        store.statuses(write(data / "a.log", nccl_log(rows)), measured_at=f"2026-01-{day:02}")
    new_reader(lambda _, rows: rows[2:])
    store.statuses(data, reread=True)
    assert store.by_day() == {5: 4, 12: 4}


def test_a_file_that_is_gone_changed_or_now_refused_keeps_its_rows(store, data, new_reader):
    paths = [write(data / f"{rows}.log", nccl_log(rows, 10 + rows)) for rows in (1, 2, 3)]
    store.statuses(data)
    paths[0].unlink()
    write(paths[1], nccl_log(latency_us=99))

    def refuse(*_):
        raise InputError("is no good.")

    new_reader(refuse)
    outcomes = store.ingest(reread=True, jobs=1)
    assert outcomes["status"].to_list() == ["skipped", "skipped", "refused"]
    assert all(word in text for word, text in zip(("gone", "changed", "no good"), outcomes["message"], strict=True))
    assert store.count() == 12


def test_a_moved_file_is_read_where_it_was_last_seen_and_paths_choose_the_sources(store, data):
    store.statuses(write(data / "a/x.log", nccl_log()), write(data / "b/y.log", nccl_log(latency_us=11)))
    shutil.move(data / "a", data / "c")
    outcomes = store.ingest(data / "c", reread=True, jobs=1)
    assert outcomes.filter(status="reread")["source_id"].to_list() == [1]


def test_the_next_fit_sees_the_new_rows(store, data, new_reader):
    store.statuses(write(data / "t.csv", gemm_table()))
    store.fit(jobs=1)
    new_reader(doubled)
    store.statuses(reread=True)
    store.fit(jobs=1)
    assert store.rows("select count(*) from calibrations") == [(2,)]


def test_a_log_of_format_1_is_known_when_it_grows(store, data):
    write(store.path, gzip.decompress(RELEASED.read_bytes()))
    before = store.count()
    store.statuses(write(data / "all_reduce.log", nccl_log(14)))
    assert store.count() == before + 4


def test_a_log_that_format_1_stored_within_a_sweep_is_known_when_it_grows(store, data):
    store.statuses(write(data / "a.log", nccl_log(3) + nccl_log(1, 11)))
    with duckdb.connect(store.path) as connection:  # as the upgrade leaves them
        connection.execute("update _store.sightings set sweep = 0, origin = null, stated_at = null")
    store.statuses(write(data / "a.log", nccl_log(3) + nccl_log(3, 11) + nccl_log(3, 12)))
    assert (len(store.sources()), store.count()) == (1, 18)


def test_ingest_needs_a_path_or_reread(cli):
    assert cli("ingest").status == 2
    assert "no warehouse" in cli("ingest", "--reread").err


def test_copies_that_were_stored_twice_count_once_when_read_again(store, data, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(copies, "count_once", lambda *_: {})
        store.statuses(write(data / "2026-01-12/a.log", nccl_log(5)), write(data / "2026-01-05/a.log", nccl_log(3)))
    assert store.by_day() == {5: 6, 12: 10}
    store.statuses(reread=True)
    assert store.by_day() == {5: 6, 12: 4}
