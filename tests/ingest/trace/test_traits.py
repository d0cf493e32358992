import pytest

from tests.ingest.trace.building import Typed, described, shapes

ROWS, TRANSPOSED = [64, 1], [1, 32]


def strided(*slots, **more):
    """An operator's arguments. A tensor is its dimensions and its strides."""
    dims = [slot[0] if isinstance(slot, tuple) else slot for slot in slots]
    return shapes(*dims, **more) | {"Input Strides": [slot[1] if isinstance(slot, tuple) else [] for slot in slots]}


@pytest.mark.parametrize(
    ("name", "args", "variant"),
    [
        ("aten::add", strided(([32, 64], ROWS), ([32, 64], ROWS), 1), "plain"),
        ("aten::add", strided(([32, 64], TRANSPOSED), ([32, 64], TRANSPOSED), 1), "plain"),
        ("aten::add", strided(([32, 64], ROWS), ([32, 64], TRANSPOSED), 1), "strided permuted"),
        ("aten::add", strided(([32, 64], ROWS), ([64], [1]), 1), "strided"),
        ("aten::gelu", strided(([32, 64], [128, 1])), "strided"),
        ("aten::where", strided((Typed([32, 64], "bool"), ROWS), ([32, 64], ROWS), ([32, 64], ROWS)), "plain"),
        ("aten::copy_", strided(([32, 64], ROWS), (Typed([32, 64], "float"), ROWS), False), "cast narrowing"),
        ("aten::copy_", shapes([32, 64], [32, 64], False), "strided"),
        ("aten::fill_", shapes([32, 64], 0), "fill"),
        ("aten::mm", strided(([32, 64], ROWS), ([64, 16], [1, 64])), "nt"),
        ("aten::addmm", strided(([32, 64], ROWS), ([32, 64], TRANSPOSED), ([64, 64], ROWS), 1, 1), "tn bias"),
        ("aten::mm", shapes([32, 64], [64, 16]), None),
    ],
)
def test_a_calls_variant_follows_its_layout(tmp_path, name, args, variant):
    assert described(tmp_path, name, args, "variant") == (variant,)


@pytest.mark.parametrize(("width", "alignment"), [(4096, 16), (4100, 8), (4097, 2)])
def test_a_gemms_alignment_is_that_of_its_leading_dimensions(tmp_path, width, alignment):
    args = strided(([8, width], [width, 1]), ([width, 64], ROWS))
    assert described(tmp_path, "aten::mm", args, "alignment_bytes") == (alignment,)


@pytest.mark.parametrize(
    ("name", "args", "expected"),
    [
        ("aten::_softmax", shapes([4, 8, 100], -1, False), (100, None)),
        ("aten::_softmax", shapes([4, 8, 100], 1, False), (8, "outer")),
        ("aten::sum", shapes([4, 8, 100], None, False, None, values=["", "[0, 1]", "False", ""]), (32, "outer")),
        ("aten::sum", shapes([4, 8, 100], None), (3200, None)),
        ("aten::native_batch_norm", shapes([4, 8, 5, 5], [8], [8]), (100, None)),
    ],
)
def test_a_row_is_what_is_reduced_together(tmp_path, name, args, expected):
    assert described(tmp_path, name, args, "row_length", "variant") == expected


def test_an_expanded_tensor_counts_its_bytes_once(tmp_path):
    args = strided(([32, 64], ROWS), ([32, 64], [0, 1]), 1)
    assert described(tmp_path, "aten::add", args, "elements", "broadcast_bytes") == (2048, 31 * 64 * 2)


@pytest.mark.parametrize("strides", ["text", [[1]], [[-1, "x"], None], [[[1, 2]], {}], [[2**70, 1], [64, 1]]])
def test_damaged_strides_cost_no_call(tmp_path, strides):
    args = shapes([32, 64], [32, 64], 1) | {"Input Strides": strides}
    assert described(tmp_path, "aten::add", args, "bytes") == (3 * 32 * 64 * 2,)
