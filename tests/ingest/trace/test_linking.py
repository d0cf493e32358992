import pytest

from calib.warehouse.errors import InputError
from tests.ingest.trace.building import Trace, calls, read_text, shapes, time_by_reason

MM = shapes([8, 16], [16, 32])
VECTOR = shapes([100])


def test_a_call_takes_the_sum_of_its_kernels_but_not_its_memsets(tmp_path):
    trace = Trace().op("aten::linear", 10, 100, MM).op("aten::mm", 20, 50, MM).launched(22, 3).launched(30, 4.25)
    trace.launched(25, 9, cat="gpu_memset").op("aten::mm", 200, 10, MM)
    assert calls(trace.read(tmp_path), "operator", "time_us", "timing") == [("aten::mm", 7.25, "kernel")]


def test_a_gemm_owns_the_kernels_of_operators_inside_it_and_others_do_not(tmp_path):
    trace = Trace().op("aten::mm", 10, 50, MM).call("aten::copy_", 20, 2, VECTOR).launched(40, 5)
    trace.op("aten::clone", 100, 50, VECTOR).call("aten::copy_", 110, 3, VECTOR)
    assert calls(trace.read(tmp_path), "operator", "time_us") == [("aten::mm", 7), ("aten::copy_", 3)]


def test_nested_attention_operators_are_one_call(tmp_path):
    heads_first, seq_first = [2, 4, 128, 64], [2, 128, 4, 64]
    trace = Trace().op("aten::_scaled_dot_product_flash_attention", 10, 90, shapes(*[heads_first] * 3, 0.0, True))
    trace.op("aten::_flash_attention_forward", 20, 60, shapes(*[seq_first] * 3, 0, 0, 0, 0, 0.0, True))
    trace.call("aten::fill_", 25, 1, VECTOR).launched(50, 30)
    assert calls(trace.read(tmp_path), "op", "heads", "seq_q", "time_us") == [("attention", 4, 128, 31)]


def test_a_convolution_made_of_gemms_is_not_counted_twice(tmp_path):
    convolution = shapes([1, 3, 8, 8], [4, 3, 1, 1], 0, "[1]", "[0]", "[1]", False, "[0]", 1)
    trace = Trace().op("aten::convolution", 10, 90, convolution).call("aten::im2col", 20, 2, VECTOR)
    trace.call("aten::mm", 40, 5, MM)
    assert calls(trace.read(tmp_path), "op", "time_us") == [("custom", 2), ("gemm", 5)]


def test_the_owner_is_found_by_the_launch_on_its_thread_never_by_external_id_or_the_kernels_time(tmp_path):
    trace = Trace().op("aten::add", 10, 500, VECTOR | {"External id": 1}, tid=8).op("aten::mm", 100, 10, MM)
    trace.launch(102, 1, "cuLaunchKernel", tid="7", cat="cuda_driver").kernel(50, 6, 1, args={"External id": 1})
    assert calls(trace.read(tmp_path), "operator", "time_us") == [("aten::mm", 6)]


def test_a_launch_that_starts_as_an_operator_ends_belongs_to_the_one_around_it(tmp_path):
    trace = Trace().op("aten::sum", 10, 50, VECTOR).op("aten::empty", 15, 5, shapes(0)).launched(20, 4)
    assert calls(trace.read(tmp_path), "operator") == [("aten::sum",)]


def test_a_repeated_correlation_goes_to_the_last_launch_before_each_kernel(tmp_path):
    trace = Trace().op("aten::mm", 10, 10, MM).launch(12, 5).kernel(90, 3, 5).launch(80, 5, "hipEventRecord")
    trace.op("aten::add", 100, 10, VECTOR).launch(102, 5).kernel(190, 4, 5)
    assert calls(trace.read(tmp_path), "operator", "time_us") == [("aten::mm", 3), ("aten::add", 4)]


def test_all_kernel_time_is_measured_or_has_a_reason(tmp_path):
    trace = Trace().call("aten::mm", 10, 1, MM).call("aten::mm", 30, 2).launched(50, 4).kernel(5, 8, 999)
    trace.op("CompiledFunction", 60, 20, VECTOR).launch(62, 70, "hipGraphLaunch").kernel(100, 6, 70).kernel(110, 10, 70)
    trace.op("aten::add", 200, 10, VECTOR).launch(202, 0).kernel(300, 32, 0)
    trace.call("aten::_foreach_add_", 400, 64, {"Input Dims": [[], []], "Input type": ["TensorList", "Scalar"]})
    reading = trace.read(tmp_path)
    expected = {"measured": 1, "no_arguments": 2, "no_operator": 4, "no_launch": 40, "graph": 16, "no_sizes": 64}
    assert time_by_reason(reading) == expected
    assert calls(reading, "op", "time_us", "excluded") == [
        ("gemm", 1, None),
        ("optimizer", 64, "the trace doesn't record the sizes of its tensors"),
    ]


def test_shapes_are_only_asked_for_if_the_trace_has_none(tmp_path):
    assert time_by_reason(Trace().call("aten::mm", 30, 2).read(tmp_path)) == {"no_shapes": 2}


def test_a_kernel_with_no_time_is_counted_but_never_fitted(tmp_path):
    trace = Trace().call("aten::mm", 10, 0, MM, runs_at=0).call("aten::mm", 30, 0, MM, runs_at=0).launched(35, 5)
    reading = trace.read(tmp_path)
    assert calls(reading, "time_us", "excluded") == [(5, "one of its kernels has no time")]
    assert reading.warnings == ("Kernels with no time (2) are counted, but never fitted.",)
    assert reading.tables["steps"]["idle_us"].to_list() == [0]


def test_traces_of_2021_are_read_in_todays_terms(tmp_path):
    trace = Trace().step(5, 1, 99).call("aten::mm", 10, 7, {"Input dims": [[2, 3], [3, 4]], "Input type": []})
    text = trace.text().replace('"name": "kernel"', '"name": "volta_sgemm_64x32"')
    for new, old in {"cpu_op": "Operator", "user_annotation": "Operator", "cuda_runtime": "Runtime"}.items():
        text = text.replace(new, old)
    reading = read_text(text.replace('"cat": "kernel"', '"cat": "Kernel"'), tmp_path)
    assert calls(reading, "m", "n", "k", "dtype", "step", "excluded") == [(2, 4, 3, "fp32", 5, None)]
    assert set(reading.tables["event_labels"]["category"]) == {"cpu_op", "cuda_runtime", "kernel"}


def test_backward_work_falls_under_the_annotation_of_the_thread_that_asked_for_it(tmp_path):
    trace = Trace().step(1, 0.5, 900).annotation("train", 1, 800).annotation("backward", 100, 200)
    trace.op("autograd::engine::evaluate_function: MmBackward0", 110, 50, tid=8).call("aten::mm", 120, 1, MM, tid=8)
    trace.call("aten::mm", 150, 2, MM, tid=9).call("aten::mm", 400, 3, MM)
    assert calls(trace.read(tmp_path), "annotation", "step") == [("backward", 1), (None, 1), ("train", 1)]


def test_impossibly_deep_nesting_is_refused(tmp_path):
    trace = Trace()
    for index in range(1100):
        trace.op("aten::add", 1, 10_000, VECTOR).launched(2 + index, 1)
    with pytest.raises(InputError, match="nest deeper than the limit of 100"):
        trace.read(tmp_path)
