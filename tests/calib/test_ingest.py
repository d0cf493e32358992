import gzip
import os
from datetime import datetime

import pytest

from calib.ingestion import task
from calib.warehouse.errors import CalibError
from tests.calib.files import gemm_table, nccl_log, trace, write
from tests.calib.store import Store


def test_formats_are_known_by_content_and_a_broken_file_spoils_no_other(cli, data):
    for name, content in {"a": nccl_log(), "b": gemm_table(), "c": trace(), "d": trace()[:-99], "e": "notes"}.items():
        write(data / name, content)
    done = cli("ingest", data, "--jobs", 1, "--format", "json")
    assert [(row["kind"], row["status"]) for row in done.rows] == [
        ("nccl_tests", "added"), ("op_table", "added"), ("pytorch_trace", "added"),
        (None, "refused"), (None, "skipped"),
    ]  # fmt: skip
    assert done.status == 1
    assert f"{data / 'd'}: " in done.err
    assert cli("sql", "select count(*) as n from measurements", "--format", "json").rows == [{"n": 6 + 20 + 10}]


def test_an_unknown_file_is_refused_when_named_even_after_it_was_skipped(store, data):
    notes = write(data / "notes.txt", "hello")
    assert [store.statuses(path) for path in (data, notes, data)] == [["skipped"], ["refused"], ["skipped"]]


def test_a_missing_path_is_refused(store, data):
    [row] = store.ingest(data / "nothing").to_dicts()
    assert (row["status"], row["message"]) == ("refused", "can't be read: No such file or directory.")


def test_the_same_content_is_stored_once_whether_copied_or_gzipped(store, data):
    write(data / "a.log", nccl_log())
    write(data / "b.log", nccl_log())
    assert store.statuses(data) == ["added", "unchanged"]
    assert store.statuses(write(data / "c.gz", gzip.compress(nccl_log().encode()))) == ["unchanged"]
    assert store.rows("select count(*) from measurements") == [(6,)]


def test_an_unchanged_file_is_not_opened_again(store, data, monkeypatch):
    for name, content in {"a.log": nccl_log(), "b.json": trace()[:-99], "c.txt": "notes"}.items():
        write(data / name, content)
    store.statuses(data)
    monkeypatch.delattr(task, "Content")
    assert store.statuses(data) == ["unchanged", "refused", "skipped"]


def test_a_touched_file_keeps_its_date(store, data):
    log = write(data / "a.log", nccl_log())
    store.statuses(log, measured_at="2026-01-05")
    os.utime(log, (0, 0))
    assert store.statuses(log, measured_at="2026-02-02") == ["unchanged"]
    assert store.rows("select distinct measured_at from measurements") == [(datetime(2026, 1, 5),)]


def test_a_refused_file_is_tried_again_with_new_options(store, data):
    table = write(data / "a.csv", gemm_table().replace("time_us", "took"))
    assert store.statuses(table) == ["refused"]
    assert store.statuses(table, map={"took": "time_us"}) == ["added"]
    assert store.rows("select count(*) from refusals") == [(0,)]


def test_the_refusal_of_a_deleted_file_is_dropped(store, data):
    broken = write(data / "a.json", trace()[:-99])
    store.statuses(data)
    assert store.rows("select path from refusals") == [(str(broken),)]
    broken.unlink()
    store.statuses(data)
    assert store.rows("select path from refusals") == []


@pytest.mark.parametrize("later_name", ["a.log", "a.log.gz"])
def test_a_grown_log_replaces_its_shorter_self_whose_rows_keep_their_labels(store, data, later_name):
    store.statuses(write(data / "a.log", nccl_log(rows=3)), cluster="east", measured_at="2026-01-05")
    assert store.statuses(write(data / later_name, nccl_log(rows=5)), measured_at="2026-01-12") == ["added"]
    assert store.rows("select source_id from sources") == [(2,)]
    dated = store.rows("select cluster, day(measured_at), count(*) from measurements group by all order by all")
    assert dated == [("east", 5, 6), ("east", 12, 4)]


def test_a_copy_of_the_shorter_log_does_not_come_back(store, data):
    write(data / "a.log", nccl_log(rows=3))
    write(data / "copy.log", nccl_log(rows=3))
    store.statuses(data)
    write(data / "a.log", nccl_log(rows=5))
    store.statuses(data)
    assert store.statuses(data) == ["unchanged", "unchanged"]
    assert store.rows("select count(*) from measurements") == [(10,)]


def test_an_overwritten_file_is_a_new_source_and_the_old_one_stays(store, data):
    store.statuses(write(data / "a.log", nccl_log(latency_us=10)))
    assert store.statuses(write(data / "a.log", nccl_log(rows=4, latency_us=11))) == ["added"]
    assert store.rows("select source_id, count(*) from measurements group by 1 order by 1") == [(1, 6), (2, 8)]


def test_stored_labels_change_only_with_relabel(store, data):
    table = write(data / "a.csv", gemm_table())
    store.statuses(table, cluster="east", software_version="1")
    assert "--relabel" in store.ingest(table, cluster="west")["message"][0]
    assert store.rows("select distinct cluster from measurements") == [("east",)]
    assert [store.statuses(table, cluster="west", relabel=True) for _ in range(2)] == [["relabelled"], ["unchanged"]]
    assert store.rows("select distinct cluster, version from measurements") == [("west", "1")]


def test_the_date_comes_from_the_option_the_content_the_path_or_the_clock(store, data):
    def dated(overhead_us):
        header, *rows = gemm_table(overhead_us=overhead_us).splitlines()
        return "\n".join([f"{header},measured_at", *(f"{row},2026-02-02" for row in rows)])

    store.statuses(write(data / "2026-03-03/a.csv", dated(1)), measured_at="2026-01-01")
    store.statuses(write(data / "2026-03-03/b.csv", dated(2)))
    store.statuses(write(data / "2026-03-03/c.csv", gemm_table(overhead_us=3)))
    store.statuses(write(data / "d.csv", gemm_table(overhead_us=4)))
    *fixed, undated = store.rows("select dated_by, measured_at, ingested_at from sources order by source_id")
    assert [(how, date.month) for how, date, _ in fixed] == [("option", 1), ("content", 2), ("path", 3)]
    assert undated == ("ingestion", undated[2], undated[2])


def test_the_device_option_never_overrides_a_file_and_unnamed_devices_stay_apart(store, data):
    unnamed = [trace(calls).replace("NVIDIA H100 80GB HBM3", "") for calls in (1, 2, 3)]
    store.statuses(write(data / "a", trace()), write(data / "b", unnamed[0]), device="NVIDIA H200")
    store.statuses(write(data / "c", unnamed[1]), write(data / "d", unnamed[2].replace('"pid": 7', '"pid": 8')))
    devices = [device for _, device in store.rows("select distinct source_id, device from measurements order by 1")]
    assert devices[:2] == ["h100_sxm", "h200_sxm"]
    assert len(set(devices[2:])) == 2


def test_settings_label_files_by_pattern_and_options_outrank_them(tmp_path, data):
    rules = """
        [[labels]]
        path = "*.log"
        cluster = "any"
        software_version = "2.27"
        [[labels]]
        path = "east/"
        cluster = "east"
        measured_at = 2026-01-05
    """
    write(tmp_path / "calib.toml", rules.replace("\n", "\r\n").encode("utf-16"))
    store = Store(tmp_path / "calib.duckdb")
    store.statuses(write(data / "east/a.log", nccl_log(1)), write(data / "northeast/a.log", nccl_log(2)))
    store.statuses(write(data / "east/b.log", nccl_log(3)), cluster="named")
    labels = store.rows("select cluster, version, dated_by from sources order by source_id")
    assert labels == [("east", "2.27", "option"), ("any", "2.27", "ingestion"), ("named", "2.27", "option")]


@pytest.mark.parametrize("settings", ["margn = 3", "margin = -1", "[[labels]]\ncluster = 'x'", "margin = "])
def test_bad_settings_name_their_file(cli, tmp_path, data, settings):
    write(tmp_path / "calib.toml", settings)
    done = cli("ingest", data)
    assert done.status == 1
    assert "calib.toml: " in done.err


def test_a_forgotten_source_stays_forgotten_until_it_is_named(store, data):
    path = write(data / "a.json", trace())
    store.statuses(data)
    assert store.forget(1)["path"].to_list() == [str(path)]
    assert store.rows("select (select count(*) from events) + (select count(*) from measurements)") == [(0,)]
    write(data / "copy.json", trace())
    assert store.statuses(data) == ["skipped", "skipped"]
    assert store.ingest(path, jobs=1).select("status", "source_id").rows() == [("added", 2)]


def test_forgetting_an_unknown_source_forgets_nothing(store, data):
    store.statuses(write(data / "a.log", nccl_log()))
    with pytest.raises(CalibError, match="no source 7"):
        store.forget([1, 7])
    assert len(store.sources()) == 1


def test_loops_pipes_odd_names_and_the_warehouse_itself_do_no_harm(data):
    write(data / "2026-01-05" / os.fsdecode(b"caf\xe9.log"), nccl_log())
    (data / "2026-01-05" / "up").symlink_to(data)
    (data / "0-latest").symlink_to(data / "2026-01-05")
    (data / "self").symlink_to(data / "self")
    os.mkfifo(data / "pipe")
    store = Store(data / "calib.duckdb")
    assert store.statuses(data) == ["added", "skipped", "skipped"]
    assert store.statuses(data) == ["unchanged", "skipped", "skipped"]
    assert store.rows("select dated_by from sources where path like '%2026-01-05/caf_xe9.log'") == [("path",)]


def test_an_unreadable_file_is_refused_and_tried_again(store, data, monkeypatch):
    def deny(*_):
        raise PermissionError(13, "Permission denied")

    write(data / "a.log", nccl_log())
    with monkeypatch.context() as patch:
        patch.setattr(task, "read_content", deny)
        assert store.ingest(data, jobs=1)["message"].to_list() == ["can't be read: Permission denied."]
    assert store.statuses(data) == ["added"]


def test_a_fault_in_a_reader_is_status_70(cli, data, monkeypatch):
    monkeypatch.setattr(task, "read_content", lambda *_: 1 / 0)
    done = cli("ingest", write(data / "a.log", nccl_log()), "--jobs", 1)
    assert done.status == 70
    assert "a fault in calib" in done.err


def test_pruning_drops_old_events_keeps_measurements_and_shrinks_the_file(store, data):
    store.statuses(write(data / "old.json", trace(calls=40_000)), measured_at="2020-01-01")
    store.statuses(write(data / "new.json", trace(calls=5)), measured_at=datetime.now())
    size = store.path.stat().st_size
    assert store.prune(older_than_days=30).select("source_id", "events").rows() == [(1, 120_000)]
    assert store.rows("select (select count(*) from events), (select count(*) from measurements)") == [(15, 40_005)]
    assert store.path.stat().st_size < size
    assert store.statuses(data) == ["unchanged", "unchanged"]


def test_rows_that_cannot_be_costs_are_kept_with_the_reason(store, data):
    rows = ["8,2,1,5", "8,2,1,0", "0,2,1,5", "8,1,1,5", "8,2,3,5"]
    table = "op,device,dtype,bytes,ranks,nodes,time_us\n" + "".join(f"all_reduce,h100,bf16,{row}\n" for row in rows)
    store.statuses(write(data / "a.csv", table))
    assert store.sql("from measurements")["excluded"].to_list() == [
        None, "no positive time", "no work: a dimension is 0", "one rank: nothing is sent", "more nodes than ranks",
    ]  # fmt: skip


def test_a_grown_log_replaces_its_shorter_self_even_if_a_copy_of_it_is_met_first(store, data):
    store.statuses(write(data / "latest.log", nccl_log(2)))
    for name in ("archived.log", "latest.log"):
        write(data / name, nccl_log(3))
    assert store.statuses(data) == ["added", "unchanged"]
    assert store.rows("select count(*) from measurements") == [(6,)]


@pytest.mark.parametrize("rotated", ["a.log.1", "a.log-20260105"])
def test_a_log_that_grew_and_was_rotated_replaces_its_shorter_self(store, data, rotated):
    write(data / rotated, nccl_log(1, latency_us=9))
    write(data / "a.log", nccl_log(2))
    store.statuses(data)
    write(data / rotated, nccl_log(3))
    write(data / "a.log", nccl_log(4, latency_us=11))
    store.statuses(data)
    assert store.rows("select count(*) from measurements group by source_id order by 1") == [(2,), (6,), (8,)]


def test_a_name_that_fits_many_parts_gives_way_to_the_device_option(store, data):
    for rows, device in ((2, "mi250x"), (3, None)):
        log = nccl_log(rows).replace("NVIDIA A100-SXM4-80GB", "AMD Radeon Graphics")
        store.statuses(write(data / f"{rows}.txt", log), device=device)
    assert store.rows("select distinct device[:8], device_name from sources order by 1") == [
        ("mi250x", "AMD Radeon Graphics"),
        ("unnamed-", "AMD Radeon Graphics"),
    ]


def test_a_trace_whose_start_became_zeros_is_refused_even_in_a_folder(store, data):
    write(data / "hole", "\0" * 200 + trace()[200:])
    write(data / "nothing_else.json", "\0" * 200)
    messages = store.ingest(data, jobs=1).filter(status="refused")["message"].to_list()
    assert ["several ranks" in message for message in messages] == [True, True]


@pytest.mark.parametrize("start", ["", "ash:1:1 [0] NCCL INFO Bootstrap : Using eth0\n"])
@pytest.mark.parametrize(
    "line", ["iteration {}/ 9 | lm loss: 8.1 |\n", "[titan] - INFO - step: {}  loss: 8.1  tps: 5\n"]
)
def test_a_training_log_is_called_one(store, data, start, line):
    write(data / "job.out", start + line.format(1) + line.format(2))
    [outcome] = store.ingest(data, jobs=1).to_dicts()
    assert (outcome["status"], "training log, with a row per step" in outcome["message"]) == ("skipped", True)
