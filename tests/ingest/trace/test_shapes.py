import pytest

from calib.ingest.operator_tables import built_in_tables
from calib.ingest.trace.operators.convolutions import CONVOLUTIONS
from tests.ingest.trace.building import Trace, Typed, calls, described, shapes

OFFSETS = Typed([4], "int")


@pytest.mark.parametrize(
    ("name", "dims", "expected"),
    [
        ("aten::mm", ([8, 16], [16, 32], [8, 32]), (8, 32, 16, 1)),
        ("aten::addmm", ([32], [8, 16], [16, 32], 1, 1), (8, 32, 16, 1)),
        ("aten::baddbmm", ([1], [5, 8, 16], [5, 16, 32], 1, 1), (8, 32, 16, 5)),
        ("aten::mv", ([8, 16], [16]), (8, 1, 16, 1)),
        ("aten::_grouped_mm", ([64, 16], [4, 16, 32], OFFSETS), (16, 32, 16, 4)),
        ("aten::_grouped_mm", ([4, 8, 16], [16, 128], OFFSETS), (8, 32, 16, 4)),
        ("aten::_grouped_mm", ([8, 64], [64, 32], OFFSETS), (8, 32, 16, 4)),
        ("aten::_grouped_mm", ([4, 8, 16], [4, 16, 32], None), (8, 32, 16, 4)),
        ("aten::_scaled_grouped_mm", ([8, 64], [64, 32], [32], [128], OFFSETS), (8, 32, 16, 4)),
        ("aten::_scaled_grouped_mm_v2", ([8, 64], [64, 32], *[None] * 6, OFFSETS), (8, 32, 16, 4)),
    ],
)
def test_gemms_have_their_dimensions(tmp_path, name, dims, expected):
    assert described(tmp_path, name, shapes(*dims), "m", "n", "k", "batch") == expected


@pytest.mark.parametrize(
    ("name", "dtype", "kernel", "expected"),
    [
        ("aten::mm", "float", "ampere_sgemm_128x64_nn", "fp32"),
        ("aten::mm", "float", "cutlass::Kernel<cutlass_80_tensorop_s1688gemm_64x64_16x6_nn_align4>", "tf32"),
        ("aten::mm", "float", "sm90_xmma_gemm_f32f32_tf32f32_f32_tn", "tf32"),
        ("aten::mm", "c10::Half", "cutlass_75_tensorop_s1688gemm_f16_64x64", "fp16"),
        ("aten::_scaled_mm", "c10::Float8_e4m3fn", "nvjet", "fp8"),
    ],
)
def test_the_kernels_name_tells_tf32_from_fp32(tmp_path, name, dtype, kernel, expected):
    args = shapes([8, 16], [16, 32], dtype=dtype)
    assert described(tmp_path, name, args, "op", "dtype", kernel=kernel) == ("gemm", expected)


@pytest.mark.parametrize(
    ("name", "dims", "dtype"),
    [
        ("aten::_scaled_mm", ([8, 16], [16, 48]), "c10::Float4_e2m1fn_x2"),
        ("aiter::gemm_a4w4", ([8, 16], [48, 16]), "unsigned char"),
    ],
)
def test_packed_fp4_holds_two_values_in_each_element(tmp_path, name, dims, dtype):
    assert described(tmp_path, name, shapes(*dims, dtype=dtype), "dtype", "m", "n", "k") == ("fp4", 8, 48, 32)


def test_the_slots_are_those_of_pytorchs_own_schemas():
    torch = pytest.importorskip("torch")

    def arguments(name):
        operator = getattr(torch.ops.aten, name.removeprefix("aten::"), None)
        return operator and [argument.name for argument in operator.default._schema.arguments]

    expected = {
        "query": ["query"],
        "causal": ["is_causal", "custom_mask_type"],
        "window": ["window_size_left"],
        "offsets": ["cum_seq_q", "cu_seqlens_q"],
        "longest": ["max_q", "max_seqlen_q"],
    }
    known = {schema.name for schema in torch._C._jit_get_all_schemas() if "attention" in schema.name}
    ruled = [(name, rule) for name in known for rule in built_in_tables().for_operator(name)]
    assert len(ruled) >= 14
    for name, rule in ruled:
        for field, spellings in expected.items():
            assert getattr(rule, field) is None or arguments(name)[getattr(rule, field)] in spellings, name
    for name, slots in CONVOLUTIONS.items():
        if names := arguments(name):
            for field in ("weight", "groups", "stride", "padding", "dilation", "transposed"):
                assert getattr(slots, field) is None or names[getattr(slots, field)] == field, name


def test_a_convolution_is_its_implicit_gemm(tmp_path):
    # ResNet's stem: 224 pixels become 112.
    args = shapes([10, 3, 224, 224], [64, 3, 7, 7], "", "[2, 2]", "[3, 3]", "[1, 1]", False, "[0, 0]", 1)
    moved = 2 * (10 * 3 * 224**2 + 64 * 147 + 10 * 64 * 112**2)
    row = described(tmp_path, "aten::convolution", args, "m", "n", "k", "batch", "bytes")
    assert row == (10 * 112**2, 64, 147, 1, moved)


def test_a_transposed_convolution_does_its_products_per_input_position(tmp_path):
    args = shapes([1, 8, 5, 5], [8, 2, 2, 2], "", "[2, 2]", "[0, 0]", "[1, 1]", True, "[0, 0]", 2)
    row = described(tmp_path, "aten::convolution", args, "m", "n", "k", "batch", "bytes")
    assert row == (25, 4, 8, 2, 2 * (200 + 64 + 4 * 10 * 10))


@pytest.mark.parametrize(("mask", "gradients"), [("[False, True, False]", 1), ("[True, True, True]", 2)])
def test_a_convolutions_backward_counts_the_gradients_that_it_computes(tmp_path, mask, gradients):
    args = shapes([2, 8, 4, 4], [2, 6, 8, 8], [8, 3, 3, 3], "[0]", "[2]", "[1]", "[1]", False, "[0]", 2, mask)
    row = described(tmp_path, "aten::convolution_backward", args, "op", "m", "n", "k", "batch")
    assert row == ("convolution_backward", 32, 4, 27, 2 * gradients)


def test_memory_bound_operators_count_what_they_read_and_write(tmp_path):
    table = {"Input Dims": [[50_000, 64], [], [10]], "Input type": ["float", "Scalar", "long int"]}
    lists = {"Input Dims": [[[10], [30]]] * 4, "Input type": ["TensorList"] * 4}
    cases = [
        ("aten::add", shapes([10, 1], [1, 20], 1), "elementwise", 2 * (10 + 20 + 200)),
        ("aten::gelu_backward", shapes([100], [100], ""), "elementwise", 600),
        ("aten::fill_", shapes([100], 0), "elementwise", 200),
        ("aten::gt", shapes([100], 0), "elementwise", 300),
        ("aten::copy_", shapes([100], [100], False), "copy", 400),
        ("aten::sum", shapes([100], 0), "reduction", 200),
        ("aten::_softmax", shapes([10, 10], -1, False), "softmax", 400),
        ("aten::native_layer_norm", shapes([10, 10], "[10]", [10], [10]), "norm", 440),
        ("_C::rms_norm", shapes([10, 10], [10]), "norm", 420),
        ("aten::index_select", table, "embedding", 80 + 2 * 10 * 64 * 4),
        ("aten::_fused_adamw_", lists, "optimizer", 7 * 40 * 4),
        ("triton_poi_fused_attention_all_gather_0", shapes([100], [100], 100), "triton", 400),
        ("my::operator", shapes([100]), "custom", 200),
        ("aten::nll_loss_forward", shapes([10, 999], Typed([10], "long int")), "loss", 80 + 20),
        ("aten::copy_", shapes([100], [100], dtype="c10::Float8_e8m0fnu"), "copy", 200),
    ]
    trace = Trace()
    for index, (name, args, _, _) in enumerate(cases):
        trace.call(name, 10 + 20 * index, 5, args, kernel=name)
    assert calls(trace.read(tmp_path), "operator", "op", "bytes") == [(name, *rest) for name, _, *rest in cases]


@pytest.mark.parametrize(
    ("name", "slots", "moved", "variant"),
    [
        ("aten::clamp_min", ([100], 0, [100]), 400, "plain"),
        ("aten::sigmoid", ([100], [100]), 400, "plain"),
        ("aten::add", ([100], [100], 1, [0]), 600, "plain"),  # an empty `out` is resized
        ("aten::gt", ([100], [100], Typed([100], "bool")), 500, "plain"),
        ("aten::addcmul", ([100], [100], [100], 1, [100]), 800, "plain"),
        ("aten::_softmax", ([10, 10], -1, False, [10, 10]), 400, None),
        ("aten::cat", ([[40], [60]], 0, [100]), 400, None),
        ("aten::cat", (Typed([], "TensorList"), 0, [100]), 400, None),  # the list was too long to record
        ("aten::elu_backward", ([100], 1, 1, 1, False, [100]), 600, "plain"),  # its last tensor is an input
    ],
)
def test_an_out_argument_is_written_once_and_not_read(tmp_path, name, slots, moved, variant):
    assert described(tmp_path, name, shapes(*slots), "bytes", "variant") == (moved, variant)


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [("CatArrayBatchedCopy<c10::BFloat16, 2>", ("bf16", 160)), ("Cat<OpaqueType<1u>, 2>", ("unknown", 80))],
)
def test_a_tensor_list_takes_its_type_from_the_kernel(tmp_path, kernel, expected):
    args = {"Input Dims": [[[10], [30]], []], "Input type": ["TensorList", "Scalar"]}
    assert described(tmp_path, "aten::cat", args, "dtype", "bytes", kernel=kernel) == expected


def test_an_optimizers_lists_take_the_type_of_the_gradients(tmp_path):
    trace = Trace(None).op("torch::autograd::AccumulateGrad", 5, 1, shapes([40]))
    trace.op("aten::_fused_adamw_", 10, 9, {"Input Dims": [[[40]]] * 4, "Input type": ["TensorList"] * 4})
    assert calls(trace.read(tmp_path), "dtype", "bytes") == [("bf16", 7 * 40 * 2)]


def test_an_operator_that_only_skims_a_cache_has_no_size(tmp_path):
    row = described(tmp_path, "my::write_cache", shapes([8, 128], [10**7, 128]), "bytes", "excluded")
    assert row == (None, "it touches an unknown part of its tensors")


@pytest.mark.parametrize("dims", [[[2**40, 2**40], [2**40, 2**70]], [[8, -1], "x"], 5, [[8, 3], [4, 5]], [[[[1]]], {}]])
def test_nonsense_shapes_give_no_gemm_to_fit(tmp_path, dims):
    args = {"Input Dims": dims, "Input type": ["float", "float"]}
    assert described(tmp_path, "aten::mm", args, "m", "time_us") == (None, 50)
