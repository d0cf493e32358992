import pytest

from tests.ingest.nccl import logs
from tests.ingest.nccl.logs import ALL_TIMES, calls, only, read, text

EIGHT = ["ash"] * 4 + ["elm"] * 4


def keeping(program, kept, dots=""):
    """A log of eight ranks on two hosts, with only some of its rank lines."""
    gone = [line for rank, line in enumerate(logs.rank_lines(EIGHT)) if rank not in kept]
    return text([dots if line in gone else line for line in logs.lines(program, EIGHT)])


@pytest.mark.parametrize("dots", ["", "...", "# …"])
@pytest.mark.parametrize("kept", [(), (0,), (0, 1), (0, 7)])
@pytest.mark.parametrize("program", ["all_gather", "all_reduce"])
def test_the_table_gives_the_ranks_whose_lines_were_deleted(tmp_path, program, kept, dots):
    reading = read(tmp_path, keeping(program, kept, dots))
    assert only(reading.tables["measurements"], "ranks", "nodes", "hosts", "excluded") == (8, None, None, None)
    assert "nodes can't be told" in reading.warnings[0]


def test_ranks_that_nothing_gives_are_not_guessed(tmp_path):
    got = calls(tmp_path, keeping("broadcast", (0, 1), "..."))
    assert only(got, "ranks", "excluded") == (None, "unknown number of ranks")


def test_a_process_that_drives_every_rank_is_one_node(tmp_path):
    got = calls(tmp_path, keeping("all_gather", ()).replace("nGpus 1", "nGpus 8"))
    assert only(got, "ranks", "nodes", "device") == (8, 1, None)


def test_a_split_job_has_the_ranks_and_nodes_of_its_first_group(tmp_path):
    hosts = ["ash", "ash", "elm", "elm", "fir", "fir", "oak", "oak"]
    rows = map("".join, logs.pieces(ranks=4))
    got = calls(tmp_path, text([logs.settings(), *logs.rank_lines(hosts, 2), *logs.header(), *rows, *logs.FOOTER]))
    assert only(got, "ranks", "nodes") == (4, 4)


def test_ranks_on_different_devices_are_not_credited_to_either(tmp_path):
    reading = read(tmp_path, logs.log().replace(logs.DEVICE, "NVIDIA H200", 1))
    assert only(reading.tables["measurements"], "device") == f"{logs.DEVICE} + NVIDIA H200"
    assert "different kinds" in reading.warnings[0]


def opening(host):
    return [logs.settings(4), *logs.rank_lines([host] * 4), *logs.header()]


def test_copies_without_mpi_are_small_jobs_and_their_pieces_find_their_rows(tmp_path):
    (a, a_out, a_in), (b, b_out, b_in), last = logs.pieces()
    start = [line for pair in zip(opening("ash"), opening("elm"), strict=True) for line in pair]
    reading = read(
        tmp_path, text([*start, a + b + a_out + b_out + b_in, a_in, *logs.FOOTER, "".join(last), *logs.FOOTER])
    )
    got = reading.tables["measurements"]
    assert got["time_us"].to_list() == ALL_TIMES
    assert only(got, "ranks", "nodes", "hosts", "excluded") == (4, 1, None, None)
    assert ["without MPI" in warning for warning in reading.warnings] == [True]


def test_rows_after_a_late_copy_starts_are_not_credited_to_its_host(tmp_path):
    a, b, c = map("".join, logs.pieces())
    reading = read(tmp_path, text([*opening("ash"), a, *opening("elm"), b, *logs.FOOTER, c, *logs.FOOTER]))
    assert reading.tables["measurements"]["hosts"].to_list() == ["ash"] * 2 + [None] * 4
    assert ["without MPI" in warning for warning in reading.warnings] == [True]


def test_a_job_started_again_after_dying_silently_is_not_a_copy(tmp_path):
    got = calls(tmp_path, text([logs.settings(), *logs.rank_lines(["fir"] * 4), *logs.lines(banner=False)]))
    assert only(got, "ranks", "nodes", "hosts") == (4, 2, "ash,elm")


def test_dots_may_carry_a_remark(tmp_path):
    assert only(calls(tmp_path, keeping("broadcast", (0, 1), "#  ... (6 more)")), "ranks") is None


def test_dots_after_a_list_that_the_table_confirms_lose_nothing(tmp_path):
    rows = map("".join, logs.pieces(ranks=8))
    got = calls(tmp_path, text([logs.settings(), *logs.rank_lines(EIGHT), "...", *logs.header(), *rows, *logs.FOOTER]))
    assert only(got, "ranks", "nodes", "hosts") == (8, 2, "ash,elm")


def test_rank_lines_count_when_the_driver_gives_no_name(tmp_path):
    got = calls(tmp_path, logs.log("broadcast").replace(logs.DEVICE, ""))
    assert only(got, "ranks", "nodes", "device") == (4, 2, None)


@pytest.mark.parametrize(
    ("devices", "nodes"), [([0, 1, 0, 1, 0, 1], 3), ([0, 1, 2, 3], 1), ([0] * 4, 1), ([0] * 16, None)]
)
def test_nodes_that_print_one_name_are_counted_by_their_gpus(tmp_path, devices, nodes):
    content = logs.log(hosts=["worker"] * len(devices)).replace("device  0 [0000:1b:00]", "device {} [0000:1{}:00]")
    reading = read(tmp_path, content.format(*(device for device in devices for _ in range(2))))
    assert only(reading.tables["measurements"], "ranks", "nodes") == (len(devices), nodes)
    assert bool(reading.warnings) == (nodes != 1)
