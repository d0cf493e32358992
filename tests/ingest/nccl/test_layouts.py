from datetime import datetime

import pytest

from calib.ingest import nccl
from calib.ingest.content import Content
from calib.warehouse.errors import InputError, UnknownFormatError
from tests.ingest.nccl import logs
from tests.ingest.nccl.logs import ALL_TIMES, DEVICE, MIB, calls, log, only, read, text


def with_rows(rows, header=None, footer=logs.FOOTER):
    return text([logs.settings(4), *logs.rank_lines(["ash"] * 4), *(header or logs.header()), *rows, *footer])


@pytest.mark.parametrize("old", [False, True])
def test_each_half_of_a_row_is_one_measurement_in_the_files_order(tmp_path, old):
    reading = read(tmp_path, log(old=old))
    rows = reading.tables["measurements"]
    assert rows["time_us"].to_list() == ALL_TIMES
    assert rows["bytes"].to_list() == [MIB, MIB, 4 * MIB, 4 * MIB, 16 * MIB, 16 * MIB]
    assert rows["in_place"].to_list() == [False, True] * 3
    assert only(rows, "op", "dtype", "timing", "device") == ("all_reduce", "fp32", "benchmark", DEVICE)
    assert only(rows, "ranks", "nodes", "hosts", "excluded") == (4, 2, "ash,elm", None)
    assert (reading.kind, reading.device_name, reading.world_size) == ("nccl_tests", DEVICE, 4)
    assert (reading.version, reading.measured_at, reading.warnings) == (None, None, ())


def test_the_first_layout_is_in_milliseconds_and_its_broadcast_has_one_half(tmp_path):
    content = """nThread 1 nGpus 2 minBytes 8000000 maxBytes 8000000 step: 2(factor) warmup iters: 5 iters: 20
#   Rank  0 on  oak device  0 [0x04] Tesla P100-PCIE-16GB
#   Rank  1 on  oak device  1 [0x05] Tesla P100-PCIE-16GB
#      bytes             N    type    root     time  algbw  busbw      res
     8000000       2000000   float       0    0.803   9.96   9.96    0e+00
 Out of bounds values : 0 OK
"""
    assert only(calls(tmp_path, content), "op", "time_us", "ranks", "excluded") == ("broadcast", 803.0, 2, None)


def test_per_iteration_columns_are_passed_over_and_row_times_date_the_run(tmp_path):
    names = " time algbw busbw #wrong i_min i_max i_p99 i_cv%"
    spare = "  39.00  44.00  44.00  2.10"
    rows = [f"{start}{out}{spare}{into}{spare}  2026-05-03 23:59:59" for start, out, into in logs.pieces()]
    rows[-1] = rows[-1].replace("03 23:59:59", "04 00:00:01")
    got = calls(tmp_path, with_rows(rows, [f"# size count type redop root{names}{names} timestamp"]))
    assert got["time_us"].to_list() == ALL_TIMES
    assert only(got, "measured_at") == datetime(2026, 5, 3, 23, 59, 59)


def test_a_lone_half_is_in_place_if_the_line_above_says_so(tmp_path):
    header = ["#   in-place", "# size count type redop root time algbw busbw #wrong algo proto nchannels"]
    rows = [f"{start}{into}  RING LL128 16\n# Testing 1 cycle." for start, _, into in logs.pieces()]
    got = calls(tmp_path, with_rows(rows, header))
    assert (only(got, "in_place"), got["time_us"].to_list()) == (True, ALL_TIMES[1::2])


def test_a_patched_build_may_print_one_half_under_a_header_of_two(tmp_path):
    reading = read(tmp_path, with_rows([start + out for start, out, _ in logs.pieces()]))
    got = reading.tables["measurements"]
    assert (only(got, "in_place"), got["time_us"].to_list(), reading.warnings) == (False, ALL_TIMES[::2], ())


@pytest.mark.parametrize(
    ("line", "version"),
    [
        ("# nccl-tests version 2.17.6 nccl-headers=22807 nccl-library=22902", "2.29.2"),
        ("# nccl-tests version 2.17.6 nccl-headers=2804 nccl-library=2804", "2.8.4"),
        ("ash:7:7 [0] NCCL INFO NCCL version 2.22.3+cuda12.6", "2.22.3"),
        ("RCCL version : 2.20.5-HEAD:abc", "2.20.5"),
    ],
)
def test_the_version_is_the_librarys(tmp_path, line, version):
    reading = read(tmp_path, f"{line}\nash:7:7 [0] NCCL INFO cudaDriverVersion 12040\n{log()}")
    assert (reading.version, only(reading.tables["measurements"], "version")) == (version, version)
    assert reading.driver == "cuda-12.4"


def test_each_run_of_a_file_has_its_own_collective_hosts_version_and_date(tmp_path):
    first = "Mon Mar  2 06:00:00 UTC 2026\n# nccl-library=22703\n" + log("all_gather", ["ash", "elm"])
    second = "Mon Mar  9 06:00:00 2026\n# nccl-library=22809\n" + log("reduce", ["oak"] * 3, banner=False)
    reading = read(tmp_path, first + second)
    got = reading.tables["measurements"].select("op", "hosts", "version", "measured_at").unique(maintain_order=True)
    assert got.rows() == [
        ("all_gather", "ash,elm", "2.27.3", datetime(2026, 3, 2, 6)),
        ("reduce", "oak", "2.28.9", datetime(2026, 3, 9, 6)),
    ]
    assert reading.hosts == "ash,elm,oak"


def test_rows_that_moved_no_data_are_kept_but_excluded(tmp_path):
    empty = calls(tmp_path, log("all_gather", times={0: (0.5, 0.5), MIB: (30.0, 30.0)}))
    assert empty["excluded"].str.starts_with("size 0").to_list() == [True, True, None, None]
    assert only(calls(tmp_path, log(hosts=["ash"])), "excluded").startswith("one rank")


@pytest.mark.parametrize("count", ["96", "1.04858e+06"])
def test_only_the_half_with_wrong_elements_is_excluded(tmp_path, count):
    row = logs.pieces()[0][0] + logs.half(MIB, 40.5) + logs.half(MIB, 39.25, check=count)
    reading = read(tmp_path, with_rows([row], footer=["# Out of bounds values : 1 FAILED"]))
    assert reading.tables["measurements"]["excluded"].to_list() == [None, "wrong results"]
    assert "validation failed" in reading.warnings[0]


def test_a_failed_run_of_the_old_layout_is_excluded_whole(tmp_path):
    got = calls(tmp_path, log(old=True).replace(": 0 OK", ": 3 FAILED"))
    assert only(got, "excluded") == "the run failed validation"


def test_launch_times_are_never_fitted(tmp_path):
    reading = read(tmp_path, with_rows(map("".join, logs.pieces()), logs.header(time="cputime")))
    assert only(reading.tables["measurements"], "excluded") == "launch time, not a duration"
    assert "-C 1" in reading.warnings[0]


def test_settings_that_change_what_is_timed_are_pointed_out(tmp_path):
    content = log().replace("agg iters: 1 ", "agg iters: 8 ").replace("graph: 0", "graph: 4\n# Blocking Enabled: wait")
    (warning,) = read(tmp_path, content).warnings
    assert all(flag in warning for flag in ("-G", "-m", "-z", "--framework"))


@pytest.mark.parametrize("program", ["hypercube", "alltoallv"])
def test_programs_that_no_model_covers_are_excluded(tmp_path, program):
    got = calls(tmp_path, log("all_gather").replace("all_gather_perf", f"{program}_perf"))
    assert program in only(got, "excluded")


def test_a_run_that_fails_before_its_first_row_is_refused_with_the_failure(tmp_path):
    with pytest.raises(InputError, match=r"no timed row.*Line 9.*Test CUDA failure"):
        read(tmp_path, with_rows(["ash: Test CUDA failure common.cu:892 'out of memory'"], footer=[]))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("ash:7:7 [0] NCCL INFO comm 0x1 rank 0 - Destroy COMPLETE\n", "rotated"),
        ("grep 'time algbw busbw #wrong' out.log\n", "no run"),
        (f"{logs.settings()}\n# size count time algbw busbw #wrong time algbw busbw #wrong\n", "MSCCL"),
    ],
)
def test_lookalikes_are_of_no_known_format(tmp_path, content, cause):
    with pytest.raises(UnknownFormatError, match=cause):
        read(tmp_path, content)


def test_an_operation_table_with_bandwidth_columns_is_left_to_the_table_reader(tmp_path):
    path = tmp_path / "ops.csv"
    path.write_text("op,device,dtype,bytes,ranks,time_us,algbw,busbw\nall_reduce,h100,half,1024,8,20.5,0.05,0.09\n")
    assert not nccl.recognises(Content(path))
