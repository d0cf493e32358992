import pytest

from tests.ingest.trace.building import Trace, calls, comms, rank_trace, shapes, time_by_reason

NCCL = "ncclKernel_SendRecv_RING_SIMPLE_Sum_int8_t"
COLUMNS = ("op", "bytes", "ranks", "excluded")


def floats(*dims):
    return shapes(*dims, dtype="float")


def old_collective(trace, at, annotation, dims, caller=None, stream=20):
    if caller:
        trace.op(caller[0], at, 40, floats(*caller[1:]))
    trace.op("record_param_comms", at + 1, 30).annotation(annotation, at + 2, 20, dims and floats(dims))
    return trace.launched(at + 5, 9, name=NCCL, stream=stream)


@pytest.mark.parametrize(
    ("name", "counts", "op", "size"),
    [
        ("allreduce", (100, 100), "all_reduce", 400),
        ("_allgather_base", (100, 400), "all_gather", 1600),
        ("_reduce_scatter_base", (400, 100), "reduce_scatter", 1600),
        ("all_to_allv", (70, 90), "all_to_all", 360),
    ],
)
def test_the_size_is_the_one_that_nccl_tests_prints(tmp_path, name, counts, op, size):
    trace = rank_trace(0, 16, gpus=8).collective(10, 9, comms(name, *counts, ranks=(0, 1, 8, 9)))
    assert calls(trace.read(tmp_path), *COLUMNS, "nodes", "timing") == [(op, size, 4, None, 2, "upper_bound")]


def test_a_kernel_that_describes_itself_is_measured_even_in_a_graph(tmp_path):
    trace = rank_trace(0).launch(10, 1, "cudaGraphLaunch").kernel(50, 9, 1, NCCL, args=comms("broadcast", 10))
    assert calls(trace.read(tmp_path), *COLUMNS) == [("broadcast", 40, 2, None)]


def test_older_traces_give_kind_and_size_by_annotation(tmp_path):
    trace = old_collective(rank_trace(0, 8), 10, "nccl:all_reduce", [100])
    old_collective(trace, 100, "nccl:_all_gather_base", [100])
    assert calls(trace.read(tmp_path), *COLUMNS) == [("all_reduce", 400, 8, None), ("all_gather", 3200, 8, None)]


def test_a_group_is_not_taken_for_the_whole_job_if_there_are_several(tmp_path):
    trace = old_collective(rank_trace(0, 8), 10, "nccl:all_reduce", [100])
    old_collective(trace, 100, "nccl:_all_gather_base", [100], ("c10d::_allgather_base_", [200], [100]), stream=21)
    old_collective(trace, 200, "nccl:all_reduce", [100], stream=21)
    assert calls(trace.read(tmp_path), *COLUMNS) == [
        ("all_reduce", 400, None, "the trace doesn't record the size of the group"),
        ("all_gather", 800, 2, None),
        ("all_reduce", 400, 2, None),
    ]


def test_collectives_that_say_nothing_about_nccls_cost_are_kept_but_not_fitted(tmp_path):
    trace = old_collective(rank_trace(0), 10, "nccl:all_reduce", None)
    trace.collective(100, 9, comms("allreduce", 10, ranks=(0,)), stream=20)
    trace.call("symm_mem::multimem_all_reduce_", 200, 9, floats([10]), kernel="multimem_all_reduce_kernel<float>")
    trace.call("aten::_softmax", 300, 9, floats([10]), kernel="softmax<BlockAllReduce>")
    reasons = [why for (why,) in calls(trace.read(tmp_path), "excluded")]
    assert reasons == [
        None,
        "the trace doesn't record the collective's size",
        "a group of one rank moves no data",
        "a custom collective kernel, whose cost isn't NCCL's",
    ]


@pytest.mark.parametrize("kernel", ["void rcclGenericKernel<2, false>(ncclDevComm*)", "msccl_kernel_Sum_half"])
def test_a_library_kernel_is_known_with_or_without_its_return_type(tmp_path, kernel):
    trace = rank_trace(0).call("record_param_comms", 10, 9, comms("allreduce", 100), kernel=kernel)
    assert calls(trace.read(tmp_path), *COLUMNS) == [("all_reduce", 400, 2, None)]


def test_a_barrier_is_known_by_its_collective_name(tmp_path):
    trace = rank_trace(0).collective(10, 9, comms("barrier", 1))
    assert calls(trace.read(tmp_path), "excluded") == [("a barrier moves no data",)]


def communication_us(reading):
    return reading.tables["steps"]["communication_us"].sum()


def shortened(ranks):
    return str(list(ranks)[:29])[:-1] + f", ..., {ranks[-1]}]"


TWO_OF_EACH_NODE = [node * 8 + gpu for node in range(20) for gpu in (2, 3)]
IRREGULAR = [*range(39), 200]


@pytest.mark.parametrize(
    ("ranks", "listed", "more", "nodes"),
    [
        (range(64), shortened(range(64)), {}, 8),
        (range(3, 160, 4), shortened(range(3, 160, 4)), {}, 20),
        (TWO_OF_EACH_NODE, shortened(TWO_OF_EACH_NODE), {}, 20),
        (range(40), str(list(range(30)))[:-1] + ", ...]", {}, 5),
        (range(256), "[]", {}, 32),
        (range(0, 80, 2), "[]", {"Global rank start": 0, "Global rank stride": 2}, 10),
        (IRREGULAR, shortened(IRREGULAR), {"Process Group Name": "listed"}, 6),
        (IRREGULAR, shortened(IRREGULAR), {}, None),
    ],
)
def test_a_shortened_list_of_ranks_gives_the_nodes_or_leaves_them_unknown(tmp_path, ranks, listed, more, nodes):
    groups = [{"pg_name": "listed", "pg_size": 40, "ranks": IRREGULAR}]
    trace = Trace(gpus=8, distributedInfo={"rank": 0, "world_size": 256, "pg_config": groups})
    trace.collective(10, 9, comms("allreduce", 100, ranks=ranks) | {"Process Group Ranks": listed} | more)
    assert calls(trace.read(tmp_path), "ranks", "nodes") == [(len(ranks), nodes)]


def test_coalesced_lists_take_their_type_from_the_range_inside(tmp_path):
    lists = {"Input Dims": [[[400], [40]], [[100], [10]]], "Input type": ["TensorList"] * 2}
    trace = rank_trace(0, 16).op("c10d::allgather_into_tensor_coalesced_", 10, 40, lists)
    trace.annotation("nccl:all_gather_into_tensor_coalesced", 12, 20, shapes([100], [10])).launched(15, 9, name=NCCL)
    trace.call("c10d::allgather_into_tensor_coalesced_", 100, 9, lists, kernel=NCCL)
    old_collective(trace, 200, "nccl:all_reduce", None).events[-3]["args"] = shapes([100], [50], [10])
    typed, untyped, summed = calls(trace.read(tmp_path), "dtype", *COLUMNS)
    assert typed == ("bf16", "all_gather", 880, 4, None)
    assert "type of the collective's elements" in untyped[-1]
    assert summed[:3] == ("bf16", "all_reduce", 320)


@pytest.mark.parametrize("in_range", [True, False])
def test_batched_sends_and_receives_belong_to_the_kernel_after_them(tmp_path, in_range):
    trace = rank_trace(0, 16, gpus=8)
    trace.op("RingGather", 90, 200, floats([9]))
    batches = [[("send", 100, 1), ("send", 50, 1), ("recv", 120, 1)], [("recv", 70, 8), ("wait", 0, 8)]]
    for at, batch in zip((100, 200), batches, strict=True):
        for place, (name, elements, peer) in enumerate(batch):
            args = comms(name, elements, ranks=range(16), **{"Dst Rank" if name == "send" else "Src Rank": peer})
            trace.op("record_param_comms", at + 5 * place, 2, args)
        if in_range:
            trace.annotation("nccl:coalesced", at + 30, 10)
        trace.launched(at + 32, 9, name=NCCL)
    reading = trace.read(tmp_path)
    assert calls(reading, *COLUMNS, "nodes") == [("send_recv", 600, 2, None, 1), ("send_recv", 280, 2, None, 2)]
    assert time_by_reason(reading) == {"measured": 18}


def test_kernels_that_carry_one_collective_make_one_call_whatever_their_names(tmp_path):
    args = comms("_allgather_base", 100, 200)
    trace = rank_trace(0).annotation("nccl:_all_gather_base", 10, 30)
    trace.launched(12, 5, runs_at=100, name="wait_value", args=args).launched(20, 7, runs_at=106, name="dma", args=args)
    reading = trace.read(tmp_path)
    assert calls(reading, "op", "bytes", "time_us") == [("all_gather", 800, 12)]
    assert communication_us(reading) == 12


def test_copies_are_communication_only_where_they_do_a_collectives_work(tmp_path):
    copy = {"name": "Memcpy PtoP (Device -> Device)", "cat": "gpu_memcpy"}
    trace = rank_trace(0).op("record_param_comms", 10, 30, comms("_allgather_base", 100, 200))
    trace.launched(12, 20, runs_at=1000, stream=2, **copy).launched(15, 20, runs_at=1005, stream=3, **copy)
    trace.op("symm_mem::_low_contention_all_gather", 100, 30, floats([50])).op("aten::copy_", 102, 9)
    trace.launched(104, 7, **copy)
    trace.collective(200, 9, comms("all_to_allv", 100)).launched(205, 300, stream=2, **copy)
    trace.op("aten::copy_", 600, 9, floats([50], [50])).launched(602, 400, stream=2, **copy)
    reading = trace.read(tmp_path)
    assert calls(reading, "op", "bytes", "time_us") == [
        ("all_gather", 800, 25),
        ("all_gather", 400, 7),
        ("all_to_all", 400, 9),
    ]
    assert communication_us(reading) == 25 + 7 + 9


def test_a_kernel_of_any_name_that_a_collective_launches_is_communication(tmp_path):
    trace = rank_trace(0, backend="xccl").call(
        "record_param_comms", 10, 9, comms("allreduce", 100), kernel="oneccl_sum"
    )
    trace.call("symm_mem::two_shot_all_reduce_", 100, 4, floats([10]), kernel="barrier_kernel")
    trace.op("record_param_comms", 200, 30, comms("all_gather", 5, 10)).call("aten::cat", 205, 2, floats([10]))
    reading = trace.read(tmp_path)
    assert calls(reading, "operator", "op", "excluded") == [
        ("aten::cat", "copy", None),
        ("xccl:allreduce", "all_reduce", None),
        ("symm_mem::two_shot_all_reduce_", "all_reduce", "a custom collective kernel, whose cost isn't NCCL's"),
    ]
    assert communication_us(reading) == 13


@pytest.mark.parametrize("namespace", ["void deep_ep::internode", "void dpsk::ep::internode"])
def test_an_expert_exchange_is_communication_of_no_known_size(tmp_path, namespace):
    trace = rank_trace(0, 16).call("Dispatch", 10, 30, shapes([64, 128]), kernel=f"{namespace}::dispatch<8>(int4*)")
    trace.launched(100, 20, name=f"{namespace}::combine<8>(int4*)")
    reading = trace.launched(200, 1, name="void cdpsk::ep::CUB_200::DeviceScanKernel<int>").read(tmp_path)
    assert calls(reading, *COLUMNS) == [("all_to_all", None, None, "a custom collective kernel, whose size is data")]
    assert time_by_reason(reading) == {"unknown_work": 30, "no_operator": 21}
    assert communication_us(reading) == 50
