import pytest

from calib.warehouse.errors import InputError
from tests.ingest.nccl.logs import calls, log, only

STORED = {"alltoall": "all_to_all", "sendrecv": "send_recv"}
UNAMBIGUOUS = ["all_reduce", "all_gather", "reduce_scatter", "alltoall", "broadcast", "reduce", "sendrecv"]
PAIR = ["ash", "elm"]


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("program", UNAMBIGUOUS)
def test_a_validated_table_names_its_own_collective(tmp_path, program, ranks, old):
    got = calls(tmp_path, log(program, ["ash"] * ranks, banner=False, old=old))
    assert only(got, "op", "ranks") == (STORED.get(program, program), ranks)


@pytest.mark.parametrize("program", ["all_reduce", "sendrecv"])
def test_without_validation_the_bandwidths_tell_above_two_ranks(tmp_path, program):
    got = calls(tmp_path, log(program, ["ash"] * 3, banner=False, validation=False))
    assert only(got, "op") == STORED.get(program, program)


@pytest.mark.parametrize(
    ("program", "doubt", "answer"),
    [
        ("all_reduce", "all_reduce or send_recv", "send_recv"),
        ("all_gather", "all_gather or all_to_all", "all_to_all"),
        ("gather", "gather or scatter", "scatter"),
    ],
)
def test_an_ambiguous_table_is_refused_until_the_option_settles_it(tmp_path, program, doubt, answer):
    content = log(program, PAIR, banner=False, validation=False)
    with pytest.raises(InputError, match=f"line 1: .*{doubt}.*--collective"):
        calls(tmp_path, content)
    assert only(calls(tmp_path, content, collective=answer), "op") == answer
    with pytest.raises(InputError, match="--collective reduce doesn't fit"):
        calls(tmp_path, content, collective="reduce")


@pytest.mark.parametrize(
    ("name", "echo", "op"),
    [
        ("AllReduce-2n.txt", "", "all_reduce"),
        ("send_recv/week1/out.log", "", "send_recv"),
        ("allreduce/sendrecv.log", "", "send_recv"),
        ("allreduce/all_gather.log", "", "all_reduce"),
        ("allreduce.log", "+ srun ./build/sendrecv_perf -b 1M\n", "send_recv"),
    ],
)
def test_the_command_line_then_the_nearest_part_of_the_path_settles_it(tmp_path, name, echo, op):
    content = echo + log("all_reduce", PAIR, banner=False, validation=False)
    assert only(calls(tmp_path, content, name), "op") == op


def test_a_longer_name_is_not_taken_for_the_shorter_one_inside_it(tmp_path):
    with pytest.raises(InputError, match="gather or scatter"):
        calls(tmp_path, log("gather", banner=False), "reduce_scatter.log")


@pytest.mark.parametrize("banner", [True, False])
def test_neither_a_name_nor_the_option_overrules_the_log(tmp_path, banner):
    got = calls(tmp_path, log("all_gather", banner=banner), "allreduce.log", collective="all_reduce")
    assert only(got, "op") == "all_gather"
