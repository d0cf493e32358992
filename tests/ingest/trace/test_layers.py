import pytest

from tests.ingest.trace.building import Trace, calls, comms, described, shapes, time_by_reason

FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT = (f"nvjet_tst_128x256_h_bz_{layout}" for layout in ("TNT", "NNT", "NTT"))
BOTH = (INPUT_GRADIENT, WEIGHT_GRADIENT)


def function(trace, name, at, args, *kernels, node=None, gathers=False):
    """An autograd function whose kernels take 10, 20, 30... microseconds."""
    tid = 8 if name.endswith("Backward") else 7
    trace.op(name, at, 90, args | ({} if node is None else {"Sequence number": node}), tid)
    if gathers:
        trace.collective(at + 1, 5, comms("_allgather_base", 10, 40, ranks=range(4)), tid=tid)
    for place, kernel in enumerate(kernels, 1):
        trace.launched(at + 12 + 5 * place, 10 * place, runs_at=20 * at + 100 * place, tid=tid, name=kernel)
    return trace


def gemms(trace, folder, *columns):
    rows = calls(trace.read(folder), "op", *(columns or ("m", "n", "k", "time_us")))
    return [row[1:] for row in rows if row[0] == "gemm"]


@pytest.mark.parametrize(
    ("weight", "source", "dtype"),
    [([48, 16], [8, 16], "c10::BFloat16"), ([16, 48], [16, 8], "c10::BFloat16"), ([48, 16], [8, 16], "unsigned char")],
)
def test_transformer_engine_1_gives_each_gemm_an_operator(tmp_path, weight, source, dtype):
    args = shapes(weight, [0], -1, 5, 1, source, [0], -1, 5, 0, [8, 48], *[0] * 7, [2**25], dtype=dtype)
    row = described(tmp_path, "tex_ts::te_gemm_ts", args, "dtype", "m", "n", "k")
    assert row == ("fp8" if dtype == "unsigned char" else "bf16", 8, 48, 16)


def test_a_backward_pass_takes_its_shapes_from_the_forward_call_of_its_number(tmp_path):
    trace = function(Trace(), "_Linear", 100, shapes([16, 32], [4, 2, 32]), FORWARD, node=1)
    function(trace, "_Linear", 200, shapes([16, 64], None, [4, 2, 64]), FORWARD, "splitKreduce_kernel", node=2)
    function(trace, "_LinearBackward", 300, shapes([4, 2, 16]), *BOTH, node=2)
    function(trace, "_LinearBackward", 400, shapes([4, 2, 16]), WEIGHT_GRADIENT, node=1)
    function(trace, "_LinearBackward", 500, shapes([4, 2, 16]), *BOTH, node=77)
    assert gemms(trace, tmp_path) == [
        (8, 16, 32, 10),
        (8, 16, 64, 30),
        (8, 64, 16, 10),
        (16, 64, 8, 20),
        (16, 32, 8, 10),
    ]
    assert time_by_reason(trace.read(tmp_path)) == {"measured": 80, "unknown_work": 30}


def test_a_layers_norm_and_casts_are_no_part_of_its_gemms(tmp_path):
    args = shapes([16, 16], [16], None, [16, 16])
    trace = function(Trace(), "_LayerNormLinear", 100, args, "rmsnorm_fwd", "cast_e4m3", "nvjet_qqtst_128x128_TNT")
    function(trace, "_LayerNormLinearBackward", 200, shapes([16, 16]), *["nvjet_qrtst_TNT"] * 2, "rmsnorm_bwd")
    assert gemms(trace, tmp_path, "dtype", "time_us") == [("fp8", 30), ("fp8", 10), ("fp8", 20)]
    assert time_by_reason(trace.read(tmp_path)) == {"measured": 60, "no_sizes": 60}


def test_a_fused_mlp_has_two_weights(tmp_path):
    trace = function(Trace(), "_LayerNormMLP", 100, shapes([8, 16], [16], [128, 16], [16, 64]), FORWARD, FORWARD)
    function(trace, "_LayerNormMLPBackward", 200, shapes([8, 16]), *BOTH, *BOTH)
    forward, backward = [(8, 128, 16), (8, 16, 64)], [(8, 64, 16), (16, 64, 8), (8, 16, 128), (128, 16, 8)]
    assert gemms(trace, tmp_path, "m", "n", "k") == forward + backward


def test_the_kernels_of_all_experts_make_one_grouped_gemm(tmp_path):
    trace = function(Trace(), "_GroupedLinear", 100, shapes([24, 16], "[4, 8, 12]", *[[32, 16]] * 3), *[FORWARD] * 3)
    function(trace, "_GroupedLinearBackward", 200, shapes([24, 32]), *[INPUT_GRADIENT] * 3, *[WEIGHT_GRADIENT] * 3)
    expected = [(3, 8, 32, 16, 60), (3, 8, 16, 32, 60), (3, 32, 16, 8, 150)]
    assert gemms(trace, tmp_path, "batch", "m", "n", "k", "time_us") == expected


def test_sequence_parallelism_multiplies_the_tokens_of_all_ranks(tmp_path):
    trace = function(Trace(), "_LayerNormLinear", 100, shapes([8, 16], [16], [48, 16]), FORWARD, node=1, gathers=True)
    function(trace, "_LayerNormLinearBackward", 200, shapes([32, 48]), *BOTH, node=1, gathers=True)
    assert gemms(trace, tmp_path, "m", "n", "k") == [(32, 48, 16), (32, 16, 48), (48, 16, 32)]


def test_a_gemm_that_is_cut_into_chunks_is_not_guessed_at(tmp_path):
    trace = function(Trace(), "_Linear", 100, shapes([16, 32], [8, 32]), *[FORWARD] * 4)
    assert calls(trace.read(tmp_path), "op", "excluded") == [
        ("custom", "its GEMM kernels don't match its weights one to one")
    ]
