import numpy as np
import pytest

from calib.warehouse.columns import SHAPE_COLUMNS, conform
from calib.warehouse.operations import flops
from tests.ingest.trace.building import Trace, Typed, calls, described, shapes, time_by_reason

Q, KV, LSE = [2, 512, 8, 64], [2, 512, 2, 64], [2, 8, 512]
PACKED_Q, PACKED_KV, STARTS = [1024, 8, 64], [1024, 2, 64], Typed([3], "int")
DENSE, PACKED = (Q, KV, KV), (PACKED_Q, PACKED_KV, PACKED_KV)
DENSE_BACK, PACKED_BACK = (Q, *DENSE, Q, LSE), (PACKED_Q, *PACKED, PACKED_Q, LSE)
MASK = (True, 127, -1)
NONE = (None,)

# Each is one call: two sequences of 512, causal, with a window of 128. The arguments follow upstream's signatures.
SIGNATURES = {
    "flash_attn::_flash_attn_forward": (*DENSE, 0.0, 0.1, *MASK),
    "flash_attn::_flash_attn_backward": (*DENSE_BACK, *DENSE, 0.0, 0.1, *MASK),
    "flash_attn::_flash_attn_varlen_forward": (*PACKED, STARTS, STARTS, 512, 512, 0.0, 0.1, *MASK),
    "flash_attn::_flash_attn_varlen_backward": (*PACKED_BACK, *PACKED, STARTS, STARTS, 512, 512, 0.0, 0.1, *MASK),
    "flash_attn_3::fwd": (*DENSE, *NONE * 20, 0.1, *MASK, 0),
    "flash_attn_3::_flash_attn_forward": (
        *PACKED,
        *NONE * 4,
        STARTS,
        STARTS,
        *NONE * 3,
        512,
        512,
        *NONE * 9,
        0.1,
        *MASK,
    ),
    "flash_attn_3::bwd": (*PACKED_BACK, *PACKED, STARTS, STARTS, None, None, 512, 512, 0.1, *MASK),
    "flash_attn_3::_flash_attn_backward": (*DENSE_BACK, *NONE * 6, *DENSE, 0.1, *MASK),
    "aiter::mha_fwd": (*DENSE, 0.0, 0.1, *MASK),
    "aiter::wrapper_fmha_v3_bwd": ([1], *DENSE_BACK, 0.0, 0.1, *MASK),
    "aiter::fmha_v3_bwd": (*DENSE_BACK, 0.0, 0.1, *MASK),
    "aiter::mha_varlen_fwd": (*PACKED, STARTS, STARTS, 512, 512, 0, 0.0, 0.1, 0.0, False, *MASK),
    "aiter::fmha_v3_varlen_bwd": (*PACKED_BACK, STARTS, STARTS, 512, 512, 0.0, 0.1, False, *MASK),
    "aten::_flash_attention_backward": (*DENSE_BACK, None, None, 512, 512, 0.0, True, 0, 0, 0.1, 127, -1),
}


def counted_flops(folder, name, args):
    rows = Trace().call(name, 10, 50, args).read(folder).tables["measurements"]
    return conform(rows, SHAPE_COLUMNS).select(flops()).item()


@pytest.mark.parametrize("name", SIGNATURES)
def test_each_librarys_operators_have_their_shape(tmp_path, name):
    columns = ("op", "batch", "heads", "kv_heads", "seq_q", "seq_kv", "head_dim", "causal", "window", "excluded")
    op = "attention_backward" if name.endswith(("bwd", "backward")) else "attention"
    assert described(tmp_path, name, shapes(*SIGNATURES[name]), *columns) == (
        op,
        2,
        8,
        2,
        512,
        512,
        64,
        True,
        128,
        None,
    )


@pytest.mark.parametrize(
    ("queries", "keys", "causal", "left", "right"),
    [
        (300, 900, True, -1, -1),
        (900, 300, True, -1, -1),
        (300, 900, True, 99, -1),
        (900, 900, False, 99, 0),
        (900, 900, False, 400, 400),
        (900, 900, False, 250, 30),
        (900, 900, False, 100, -1),
        (300, 900, False, 200, 200),
        (900, 300, False, -1, 200),
    ],
)
def test_the_flops_are_those_of_the_pairs_that_the_mask_keeps(tmp_path, queries, keys, causal, left, right):
    ahead = np.arange(keys) - (np.arange(queries)[:, None] + keys - queries)
    kept = (ahead <= (0 if causal else right if right >= 0 else np.inf)) & (-ahead <= (left if left >= 0 else np.inf))
    args = shapes([1, queries, 1, 192], [1, keys, 1, 192], [1, keys, 1, 128], 0.0, 0.1, causal, left, right)
    counted = counted_flops(tmp_path, "flash_attn::_flash_attn_forward", args)
    assert counted == pytest.approx(2 * (192 + 128) * kept.sum(), rel=0 if causal else 0.005)


@pytest.mark.parametrize(("queries", "keys"), [(30, 90), (90, 30)])
@pytest.mark.parametrize("mask_type", [1, 2])
def test_a_causal_mask_is_aligned_as_its_operator_says(tmp_path, queries, keys, mask_type):
    pairs = np.tri(queries, keys, k=0 if mask_type == 1 else keys - queries).sum()
    args = shapes([1, queries, 1, 8], *[[1, keys, 1, 8]] * 2, *NONE * 5, 0.0, mask_type)
    assert counted_flops(tmp_path, "aten::_efficient_attention_forward", args) == 4 * 8 * pairs


@pytest.mark.parametrize(
    ("name", "slots", "cause"),
    [
        ("flash_attn::_flash_attn_varlen_forward", (*PACKED, STARTS, STARTS, 900, 900, 0.0, 0.1, *MASK), "packed"),
        ("flash_attn_3::fwd", (*DENSE, *NONE * 8, STARTS, *NONE * 11, 0.1, *MASK), "depend on data"),
        ("flash_attn::_flash_attn_forward", DENSE, "causal"),
        ("triton_tem_fused_flex_attention_0", ([2, 8, 512, 64], *[[2, 2, 512, 64]] * 2, LSE), "causal"),
        ("FusedAttnFunc", (True, 512, 512, STARTS, STARTS, [512, 2, 8, 64], *[[512, 2, 2, 64]] * 2), "causal"),
    ],
)
def test_attention_whose_work_is_data_keeps_its_heads_but_is_neither_fitted_nor_covered(tmp_path, name, slots, cause):
    reading = Trace().call(name, 10, 50, shapes(*slots)).read(tmp_path)
    [(*shape, excluded)] = calls(reading, "op", "batch", "heads", "kv_heads", "excluded")
    assert shape == ["attention", 2, 8, 2]
    assert cause in excluded
    assert time_by_reason(reading) == {"unknown_work" if "::" in name else "unknown_operator": 50}
