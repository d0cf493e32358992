import gzip
from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from calib.ingest import nccl
from calib.ingest.content import Content
from calib.ingest.nccl.lines import MAX_LINE_CHARS
from calib.ingest.reading import ReadOptions
from calib.warehouse.errors import InputError
from tests.ingest.nccl import logs
from tests.ingest.nccl.logs import ALL_TIMES, RCCL_CSV, RCCL_JSON, SECRET, calls, log, only, read, text

HOST = "41f0c2d9e7aa"
DEBUG = f"{HOST}:52:52 [0] NCCL INFO AllReduce: 1048576 262144 float sum -1 1.00 2.00 3.00 4"
PREFIXES = [
    "", " 0: ", "[1,0]<stdout>:", "[prterun-ash-91@1,0]<stdout>: ", "2026-03-02T08:00:00.123456789Z ", "[STAT]:", "> ",
    "    ", "2026-03-02T09:00:00+01:00 ", "run(), common.cu:998, ", "\x1b[32m",
]  # fmt: skip
FACTS = ("op", "ranks", "nodes", "device", "excluded")
CLEAN = ("all_reduce", 4, 1, logs.DEVICE, None)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("logs")


@given(
    prefix=st.sampled_from(PREFIXES),
    breaks=st.lists(st.integers(0, 2), min_size=9, max_size=9),
    collapse=st.booleans(),
    line_end=st.sampled_from(["\n", "\r\n"]),
)
def test_prefixes_debug_text_and_spacing_never_change_the_result(folder, prefix, breaks, collapse, line_end):
    counts = iter(breaks)
    rows = ["".join(piece + f"{DEBUG}\n" * next(counts) for piece in row) for row in logs.pieces()]
    printed = log(hosts=[HOST] * 4, banner=False, rows=rows).splitlines()
    reading = read(
        folder, "".join(prefix + (" ".join(line.split()) if collapse else line) + line_end for line in printed)
    )
    got = reading.tables["measurements"]
    assert (got["time_us"].to_list(), only(got, *FACTS), reading.warnings) == (ALL_TIMES, CLEAN, ())


@pytest.mark.parametrize("tag", ["[1,0]<stdout>:", " 0: "])
def test_a_tag_may_be_repeated_inside_rows(tmp_path, tag):
    got = calls(tmp_path, log(rows=[tag + tag.join(row) + tag for row in logs.pieces()]))
    assert got["time_us"].to_list() == ALL_TIMES


def test_a_host_with_no_rank_line_is_learnt_from_its_own_debug_lines(tmp_path):
    got = calls(tmp_path, f"{DEBUG}\n" + log(rows=[f"{DEBUG}\n".join(row) for row in logs.pieces()]))
    assert (got["time_us"].to_list(), only(got, "excluded")) == (ALL_TIMES, None)


def test_a_launchers_timestamps_date_the_run_in_utc(tmp_path):
    reading = read(tmp_path, text(f"2026-03-02T09:30:00.5+01:00 {line}" for line in logs.lines()))
    assert reading.measured_at == datetime(2026, 3, 2, 8, 30, 0, 500_000)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_encodings_and_line_ends_give_the_clean_result(tmp_path, encoding, line_end):
    saved = ("Messung für Montag\n```\n" + log() + "```\n").replace("\n", line_end).encode(encoding)
    assert calls(tmp_path, gzip.compress(saved)).equals(calls(tmp_path, log()))


def test_a_row_cut_by_a_failure_is_dropped_and_the_next_run_is_read(tmp_path):
    whole, (start, _, _), _ = logs.pieces()
    died = logs.lines(rows=["".join(whole), f"{start}ash: Test NCCL failure common.cu:401 'unhandled'"])[:-3]
    reading = read(tmp_path, text(died) + log("broadcast"))
    got = reading.tables["measurements"]
    assert got["op"].to_list() == ["all_reduce"] * 2 + ["broadcast"] * 6
    assert reading.warnings[0] == "line 12: the run stopped with `Test NCCL failure`."


def test_a_half_that_lacks_a_field_is_dropped_and_the_next_does_not_take_its_place(tmp_path):
    (start, out, into), second, _ = logs.pieces()
    reading = read(tmp_path, log(rows=[start + out[:17], into, "".join(second)]))
    assert reading.tables["measurements"]["time_us"].to_list() == ALL_TIMES[2:4]
    assert "1 of the run's rows lost timings" in reading.warnings[0]


def test_a_time_that_its_bandwidth_contradicts_is_excluded(tmp_path):
    got = calls(tmp_path, log().replace("250.75", "25075"))
    assert got["excluded"].to_list() == [None] * 4 + ["time and bandwidth disagree", None]


@pytest.mark.parametrize("old", [False, True])
def test_rows_that_lost_everything_else_are_read_by_their_shape(tmp_path, old):
    rows = [*logs.pieces("all_reduce", 4, old=old), *logs.pieces("all_gather", 8, old=old)]
    got = calls(tmp_path, text(map("".join, rows)))
    assert got["time_us"].to_list() == ALL_TIMES * 2
    assert got.select("op", "ranks", "excluded").rows() == [("all_reduce", 4, None)] * 6 + [("all_gather", 8, None)] * 6


def test_a_table_after_a_megabyte_of_debug_text_is_found(tmp_path):
    assert calls(tmp_path, f"{DEBUG[:40]}{'x' * 1000}\n" * 1100 + log())["time_us"].to_list() == ALL_TIMES


def test_a_line_past_the_limit_is_refused(tmp_path):
    with pytest.raises(InputError, match="line 17 is longer than the limit"):
        read(tmp_path, log() + "7 " * MAX_LINE_CHARS)


def attempt(folder, data):
    """The measurements of some bytes, or None if they are turned down in good order."""
    path = folder / "damaged"
    path.write_bytes(data)
    if not nccl.recognises(Content(path)):
        return None
    try:
        reading = nccl.read(Content(path), ReadOptions(), folder)
        rows, told = reading.tables["measurements"], (reading.warnings, reading.hosts)
    except InputError as error:
        rows, told = None, str(error)
    assert SECRET not in repr(told)
    return rows


SAMPLES = [sample.encode() for sample in (log() + log("all_gather", old=True), logs.report(), RCCL_CSV, RCCL_JSON)]


@pytest.mark.parametrize("sample", SAMPLES, ids=["log", "report", "csv", "list"])
@given(share=st.floats(0, 1))
def test_a_file_cut_anywhere_gives_the_first_rows_of_the_whole_one(folder, sample, share):
    columns = ["op", "bytes", "in_place", "time_us"]
    if (got := attempt(folder, sample[: int(share * len(sample))])) is not None:
        assert got[columns].equals(attempt(folder, sample)[columns].head(len(got)))


JUNK = st.binary(max_size=4) | st.sampled_from(
    [b"0", b"9" * 30, b"-", b"e+999", b" nan ", b"\n", b"[" * 2000, b'"', b","]
)


@pytest.mark.parametrize("sample", SAMPLES, ids=["log", "report", "csv", "list"])
@given(edits=st.lists(st.tuples(st.integers(0, 3000), st.integers(0, 20), JUNK), min_size=1, max_size=4))
def test_corruption_gives_sound_rows_or_a_refusal(folder, sample, edits):
    data = bytearray(sample)
    for position, length, junk in edits:
        data[position % len(sample) : position % len(sample) + length] = junk
    if (got := attempt(folder, bytes(data))) is not None:
        fitted = got.filter(got["excluded"].is_null())
        assert all(
            time > 0 and size > 0 and ranks > 1 for time, size, ranks in fitted["time_us", "bytes", "ranks"].rows()
        )
