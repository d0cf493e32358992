import gzip
import io
import tarfile
import zipfile
import zlib

import pytest

from calib.ingest import archives
from calib.ingestion import discovery
from tests.calib.files import nccl_log, write

LOGS = {"2026-01-05/a.log": nccl_log(3, 10), "2026-01-12/a.log": nccl_log(3, 11)}


def tar(files, compression="", links=()):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=f"w:{compression}") as archive:
        for name, content in files.items():
            data, member = content.encode() if isinstance(content, str) else content, tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
        for name, kind, target in links:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, target
            archive.addfile(member)
    return buffer.getvalue()


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.tgz", tar(LOGS, "gz")), ("a.zip", zipped(LOGS)), ("a.zip", zipped({"inner.tar.xz": tar(LOGS, "xz")}))],
    ids=["tar", "zip", "nested"],
)
def test_an_archive_is_read_as_a_folder_and_not_opened_again(store, data, monkeypatch, name, content):
    assert store.statuses(write(data / name, content)) == ["added", "added"]
    assert store.by_day() == {5: 6, 12: 6}
    monkeypatch.delattr(discovery, "unpack")
    assert store.statuses(data) == ["unchanged", "unchanged"]


def test_no_member_is_written_or_read_outside_scratch(store, data, tmp_path):
    outside = write(tmp_path / "outside.log", nccl_log(4, 20))
    files = {"../../escaped.log": nccl_log(), str(tmp_path / "absolute.log"): nccl_log(latency_us=12)}
    write(data / "a.tar", tar(files, links=[("link.log", tarfile.SYMTYPE, str(outside))]))
    outcomes = store.ingest(data, jobs=1)
    assert sorted(outcomes["status"]) == ["added", "added", "skipped"]
    assert outcomes["path"].str.starts_with(f"{data}/a.tar/").all()
    assert {path.name for path in tmp_path.rglob("*")} == {"data", "a.tar", "outside.log", "calib.duckdb"}


def test_a_hard_link_dates_the_file_that_it_copies(store, data):
    links = [("2026-01-05/a.log", tarfile.LNKTYPE, "latest.log")]
    store.statuses(write(data / "a.tar", tar({"latest.log": nccl_log()}, links=links)))
    assert store.by_day() == {5: 6}


@pytest.mark.parametrize("into_second", [100, 600], ids=["in a header", "in a member"])
def test_a_cut_archive_is_refused_and_its_whole_members_land(store, data, into_second):
    write(data / "a.tar", tar(LOGS)[: tar(LOGS).index(b"2026-01-12") + into_second])
    outcomes = store.ingest(data, jobs=1)
    assert outcomes["status"].to_list() == ["added", "refused"]
    assert "cut short" in outcomes["message"][1]


@pytest.mark.parametrize(("limit", "value"), [("MAX_STREAMED_BYTES", 1500), ("MAX_MEMBERS", 1), ("MAX_DEPTH", 1)])
def test_unpacking_stops_at_the_limits(store, data, monkeypatch, limit, value):
    monkeypatch.setattr(archives, limit, value)
    outcomes = store.ingest(write(data / "a.zip", zipped({"b.zip": zipped(LOGS)})), jobs=1)
    assert "limit" in outcomes.filter(status="refused")["message"].item()


def test_a_refused_member_is_tried_again_with_new_options_and_goes_with_its_archive(store, data):
    table = "op,device,dtype,m,n,k,took\ngemm,h100,bf16,8,8,8,5\n"
    archive = write(data / "a.zip", zipped({"t.csv": table, "cut.json": '{"traceEvents": [{'}))
    for _ in range(2):
        assert store.statuses(data) == ["refused", "refused"]
    assert store.statuses(data, map={"took": "time_us"}) == ["refused", "added"]
    assert store.rows("select path from refusals") == [(f"{archive}/cut.json",)]
    archive.unlink()
    store.statuses(data)
    assert store.rows("select path from refusals") == []


def test_only_the_start_of_a_long_member_of_no_known_format_is_unpacked(tmp_path):
    long_log = nccl_log() + "#\n" * 3_000_000
    unpacked = archives.unpack(write(tmp_path / "a.zip", zipped({"a": b"\1" * 9_000_000, "b": long_log})), tmp_path)
    assert [file.stat().st_size for file in unpacked.members.values()] == [4 << 20, len(long_log)]


def test_a_damaged_header_is_not_passed_over_in_silence(store, data):
    write(data / "a.tar", tar(LOGS).replace(b"2026-01-12", b"2026-01-13"))
    assert store.statuses(data) == ["added", "refused"]


@pytest.mark.parametrize("spoilt", [(b"10.01", b"90.01"), (b"2026-01-12", b"2026-01-13")], ids=["time", "header"])
def test_no_member_lands_from_a_stream_that_fails_its_checksum(store, data, spoilt):
    packed = gzip.compress(tar(LOGS | {"weights": b"\1" * 3_000_000}), compresslevel=0)
    write(data / "a.tgz", packed.replace(*spoilt))
    [(status, message)] = store.ingest(data, jobs=1).select("status", "message").rows()
    assert (status, store.count()) == ("refused", 0)
    assert "gzip stream is damaged" in message


def test_a_stream_that_cannot_be_inflated_stops_no_other_file(store, data):
    start = zlib.compressobj(wbits=31)
    packed = start.compress(tar({"weights": b"\1" * 3_000_000})[:2_000_000]) + start.flush(zlib.Z_FULL_FLUSH)
    write(data / "a.tgz", packed + b"\xff" * 99), write(data / "b.log", nccl_log())
    assert store.statuses(data) == ["refused", "added"]


def test_a_damaged_archive_within_another_is_named_and_costs_no_other_member(store, data):
    write(data / "a.tar", tar({"0.zip": zipped(LOGS)[:200], **LOGS}))
    outcomes = store.ingest(data, jobs=1)
    assert outcomes["status"].to_list() == ["added", "added", "refused"]
    assert outcomes["message"][2].startswith("0.zip: ")
