import itertools

import polars as pl
import pytest

from calib.warehouse import operations
from calib.warehouse.columns import MEASUREMENT_COLUMNS, conform
from calib.warehouse.dtypes import canonical_dtype
from calib.warehouse.spreadsheets import safe_csv


def evaluate(expression, **row):
    return conform(pl.DataFrame([{"dtype": "bf16", **row}]), MEASUREMENT_COLUMNS).select(expression).item()


def test_a_gemm_has_two_flops_a_product_and_touches_three_matrices():
    shape = {"op": "gemm", "m": 2, "n": 3, "k": 5, "batch": 7}
    assert evaluate(operations.flops(), **shape) == 420
    assert evaluate(operations.memory_bytes(), **shape) == 7 * 2 * (10 + 15 + 6)


def test_huge_gemms_do_not_overflow():
    assert evaluate(operations.flops(), op="gemm", m=2**30, n=2**30, k=2**30, batch=1) == 2.0**91


def test_attention_has_four_flops_for_each_pair_in_its_mask():
    head = {"op": "attention", "batch": 1, "heads": 1, "head_dim": 1}
    for queries, keys, window in itertools.product((1, 3, 6), (6, 9), (None, 2, 20)):
        positions = range(keys - queries, keys)
        count = sum(0 <= query - key < (window or keys) for query in positions for key in range(keys))
        assert evaluate(operations.flops(), **head, seq_q=queries, seq_kv=keys, window=window, causal=True) == 4 * count
    assert evaluate(operations.flops(), **head, seq_q=3, seq_kv=9, causal=False) == 4 * 27


@pytest.mark.parametrize(("op", "carried"), [("all_reduce", 1500), ("all_gather", 750), ("broadcast", 1000)])
def test_link_bytes_follow_the_bus_bandwidth_factors(op, carried):
    assert evaluate(operations.link_bytes(), op=op, bytes=1000, ranks=4) == carried


def test_spellings_of_operations_and_dtypes():
    assert [operations.canonical_op(name) for name in ("AllReduce", "alltoall", "send-recv", "x")] == [
        "all_reduce", "all_to_all", "send_recv", None,
    ]  # fmt: skip
    spellings = ("c10::BFloat16", "Half", "torch.float32", "long int", "bfloat16_kv_fp8", "MXFP6")
    assert [canonical_dtype(name) for name in spellings] == ["bf16", "fp16", "fp32", "int64", "bf16_kv_fp8", "mxfp6"]


def test_csv_cells_and_headers_never_start_a_formula():
    frame = pl.DataFrame({"=name": ["=1+1", "@x", "-5", " +cmd", "a=b"], "n": [-1, 2, 3, 4, 5]})
    assert safe_csv(frame).splitlines() == ["'=name,n", "'=1+1,-1", "'@x,2", "-5,3", "' +cmd,4", "a=b,5"]
