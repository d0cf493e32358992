import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from calib.timeline.kernel_names import kernel_key, kernel_keys, short_names, shorten


def elementwise(functor, array="std::array<char*, 2ul>"):
    return f"void at::native::vectorized_elementwise_kernel<4, {functor}, {array} >(int, {functor}, {array})"


def in_lambda(function, number, dtype):
    outer = f"at::native::{function}(at::TensorIteratorBase&)"
    return f"{outer}::{{lambda()#{number}}}::operator()() const::{{lambda({dtype})#1}}"


def cutlass(variant):
    name = f"cutlass_80_tensorop_s1688gemm_{variant}"
    return f"void cutlass::Kernel<{name}>({name}::Params)"


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("triton_poi_fused_add_mul_3", "triton_poi_fused_add_mul_17"),
        ("triton_poi_fused_add_mul_3_0d1d2de", "triton_poi_fused_add_mul_4"),
        ("triton_red_fused_sum_2.kd", "triton_red_fused_sum_5"),
        ("attn_fwd [clone .kd]", "attn_fwd"),
        ("cutlass_fused_mm_1f3a9c0e", "cutlass_fused_mm_77b0d2aa"),
        ("fused_add_relu_13482093845720934857", "fused_add_relu_9921093845720934001"),
        ("nvfuser_pointwise_f0_c1_r0_g2(float*)", "nvfuser_pointwise_f3_c1_r0_g0(float*)"),
        ("loop_add_fusion_12", "loop_add_fusion"),
        ("ncclKernel_SendRecv(ncclWorkElem)", "ncclKernel_SendRecv(ncclDevComm*, unsigned long, ncclWork*)"),
        (
            "void at::_GLOBAL__N__1a2b3c4d_10_SoftMax_cu_9f978f63::softmax<float>(float*)",
            "void at::(anonymous namespace)::softmax<float>(float*)",
        ),
        (
            elementwise(in_lambda("tanh_kernel_cuda", 4, "float"), "at::detail::Array<char*, 2>"),
            elementwise(in_lambda("tanh_kernel_cuda", 7, "float")),
        ),
    ],
)
def test_two_builds_of_a_kernel_have_one_key(one, other):
    assert kernel_key(one) == kernel_key(other)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("triton_poi_fused_add_mul_3", "triton_poi_fused_add_3"),
        ("triton__0d1d2d3d", "triton__0d1d2d3d4d"),
        ("ampere_sgemm_128x64_nn", "ampere_sgemm_128x32_nn"),
        ("sm90_xmma_gemm_bf16bf16_f32_tn", "sm90_xmma_gemm_f16f16f16_f32_tn"),
        ("Memcpy HtoD (Pinned -> Device)", "Memcpy HtoD (Pageable -> Device)"),
        ("per_row_1", "per_row_2"),
        (cutlass("64x64_nn_align1"), cutlass("64x64_nn_align4")),
        (
            elementwise(in_lambda("tanh_kernel_cuda", 4, "float")),
            elementwise(in_lambda("tanh_kernel_cuda", 5, "double")),
        ),
    ],
)
def test_different_kernels_keep_different_keys(one, other):
    assert kernel_key(one) != kernel_key(other)


def test_short_names_show_what_tells_kernels_apart():
    names = [
        cutlass(variant) for variant in ("256x64_16x4_tn_align1", "256x128_16x4_tn_align1", "64x64_32x4_nn_align4")
    ]
    short = list(short_names(names, 32).values())
    assert all(name.startswith("cutlass_80") for name in short)
    assert "256x64" in short[0]
    assert "256x128" in short[1]
    assert short[2].endswith("nn_align4")


def test_names_that_differ_in_two_places_show_both():
    kinds = [(weights, unit) for weights in ("weighted", "unweighted") for unit in ("cta", "warp")]
    names = [
        f"void split_embedding_backward_rowwise_{weights}_kernel_{unit}_per_row<float>(int)" for weights, unit in kinds
    ]
    for (weights, unit), short in zip(kinds, short_names(names, 42).values(), strict=True):
        assert short.endswith(f"…{weights}…{unit}")


@pytest.mark.parametrize(
    ("name", "start"),
    [
        (elementwise(in_lambda("tanh_kernel_cuda", 4, "c10::Half")), "tanh_kernel_cuda<Half>"),
        ("_ZN5aiter14rmsnorm_kernelIDF16bLi256ELi16ELb0EEEvPT0_PT_Pf", "rmsnorm_kernel"),
        ("Cijk_Alik_Bljk_BBS_BH_Bias_HA_S_SAV_UserArgs_MT256x32x64_MI16x16x1_SN", "Cijk_MT256x32x64"),
        ("aten::mm", "aten::mm"),
    ],
)
def test_a_short_name_starts_with_what_the_kernel_does(name, start):
    assert short_names([name], 32)[name].startswith(start)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.text("ab_Z1<>(): …#", max_size=40), max_size=12), st.integers(10, 30))
def test_short_names_fit_and_stay_distinct(names, width):
    short = short_names(["x" * 12 + name for name in names] + names, width)
    assert len(set(short.values())) == len(short)
    assert all(len(name) <= width for name in short.values())


def test_columns_keep_their_order_and_nulls():
    names = pl.Series(["triton_poi_fused_2", None, "aten::mm"])
    assert kernel_keys(names).to_list() == ["triton_poi_fused", None, "aten::mm"]
    assert shorten(names, 20).to_list() == names.to_list()
    assert shorten(names.clear(), 20).is_empty()
