import json

import polars as pl
import pytest

from calib.ingest import tables
from calib.ingest.content import Content
from calib.ingest.reading import ReadOptions
from calib.warehouse.errors import InputError, UnknownFormatError

LABELS = {"framework": "VLLM", "version": "0.19.0", "device": "NVIDIA B200", "kernel_source": "flash"}
ATTENTION = {**LABELS, "op_name": "context_attention", "batch_size": 2, "isl": 512, "num_heads": 8, "head_dim": 64,
             "num_key_value_heads": 4, "attn_dtype": "bfloat16", "step": 0, "latency": 0.25}  # fmt: skip
NCCL = {"op_name": "alltoall", "nccl_dtype": ["half", "int8"], "num_gpus": 8, "message_size": 1024, "latency": 0.5}


def pick(rows, *names):
    return [tuple(row.get(name) for name in names) for row in rows]


def test_defaults_are_filled_and_cells_that_do_not_apply_are_emptied(rows):
    table = (
        "op,dtype,m,n,k,batch,heads,seq_q,head_dim,causal,window,bytes,ranks,time_us\n"
        "matmul,half,1,2,3,,0,0,0,no,0,0,0,5\n"
        "Attention,torch.bfloat16,,,,2,8,512,64,Yes,-1,,,6\n"
        "AllReduce,float,,,,,,,,,,1024,8,7\n"
    )
    assert [{k: v for k, v in row.items() if k not in ("timing", "time_us")} for row in rows(table)] == [
        {"op": "gemm", "dtype": "fp16", "m": 1, "n": 2, "k": 3, "batch": 1},
        {"op": "attention", "dtype": "bf16", "batch": 2, "heads": 8, "kv_heads": 8, "seq_q": 512, "seq_kv": 512,
         "head_dim": 64, "causal": True},
        {"op": "all_reduce", "dtype": "fp32", "bytes": 1024, "ranks": 8, "nodes": 1},
    ]  # fmt: skip


def test_optional_columns_are_carried(read):
    reading = read(
        "op,dtype,bytes,ranks,time_us,timing,hosts,driver,operator,in_place,excluded,version\n"
        "reduce,fp16,8,2,1.5,Kernel,b a,570.10,nccl,true,a bad cable,2.10\n"
    )
    columns = ("timing", "hosts", "operator", "in_place", "excluded", "version")
    assert reading.tables["measurements"].select(columns).row(0) == (
        "kernel",
        "a,b",
        "nccl",
        True,
        "a bad cable",
        "2.10",
    )
    assert (reading.driver, reading.hosts) == ("570.10", "a,b")


def test_rows_that_cannot_be_modelled_say_why(rows):
    lines = [
        "gemm,bf16,1,1,1,1",
        "fft,bf16,1,1,1,1",
        ",bf16,1,1,1,1",
        "gemm,,1,1,1,1",
        "gemm,bf16,1,,1,1",
        "gemm,bf16,-1,1,1,1",
    ]
    found = rows("\n".join(["op,dtype,m,n,k,time_us", *lines]))
    assert [row.get("excluded") for row in found] == [
        None,
        "unknown operation",
        "no op",
        "no dtype",
        "no n",
        "negative dimension",
    ]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("m,n,k,dtype,time_us\n1,1,1,bf16,2\n", "needs the column op.*--set op=VALUE"),
        ("op,dtype,rows,n,k,time_us\ngemm,bf16,1,1,1,2\n", "gemm needs the column m.*--map THEIRS=m.*'rows'"),
        ("op,dtype,m,n,k,wall\ngemm,bf16,1,1,1,2\n", "needs the column time_us"),
        ("op,dtype,m,n,k,time_us\nfft,bf16,1,1,1,2\n", "line 2: unknown operation, and no other row"),
        ("op,dtype,m,n,k,time_us,timing\ngemm,bf16,1,1,1,2,wall\n", "line 2: 'wall' is not a timing"),
        ("op,dtype,m,n,k,time_us,time_us\ngemm,bf16,1,1,1,2,3\n", "Rename or remove one"),
    ],
)
def test_a_table_that_is_nearly_ours_is_told_what_it_lacks(table, message, read):
    with pytest.raises(InputError, match=message) as refusal:
        read(table)
    assert not isinstance(refusal.value, UnknownFormatError)


def test_map_and_set_make_any_table_an_operation_table(rows):
    options = {
        "renames": {"ROWS": "m", "cols": "n", "wall": "time (ms)"},
        "constants": {"op": "GEMM", "dtype": "half", "k": "4,096"},
    }
    assert pick(rows("Rows,Cols,Wall\n1,2,0.5\n", **options), "op", "dtype", *"mnk", "time_us") == [
        ("gemm", "fp16", 1, 2, 4096, 500)
    ]


def test_set_never_overrides_a_column_and_says_so(read):
    reading = read("op,dtype,m,n,k,time_us\ngemm,bf16,1,1,1,2\n", constants={"dtype": "fp8"})
    assert reading.tables["measurements"]["dtype"].item() == "bf16"
    assert "--set dtype is not applied" in reading.warnings[0]


def test_a_bad_set_value_is_blamed_on_the_option(read):
    with pytest.raises(InputError, match="--set 'k': 'big' is not a number"):
        read("op,dtype,m,n,time_us\ngemm,bf16,1,1,2\n", constants={"k": "big"})


def test_aiconfigurator_attention_is_causal_with_its_cache_dtype_and_window(rows):
    table = pl.DataFrame({**ATTENTION, "kv_cache_dtype": ["bfloat16", "fp8"], "window_size": [0, 128]})
    assert pick(rows(table), "dtype", "window", "kv_heads", "seq_kv", "causal", "time_us", "framework", "version") == [
        ("bf16", None, 4, 512, True, 250, "vllm", "0.19.0"),
        ("bf16_kv_fp8", 128, 4, 512, True, 250, "vllm", "0.19.0"),
    ]


def test_aiconfigurator_gemms_are_in_milliseconds(rows):
    table = pl.DataFrame(
        {**LABELS, "op_name": "gemm", "gemm_dtype": ["fp8_block"], "m": 1, "n": 2, "k": 3, "latency": 2.0}
    )
    assert pick(rows(table), "op", "dtype", *"mnk", "time_us") == [("gemm", "fp8_block", 1, 2, 3, 2000)]


def test_aiconfigurator_messages_count_elements_and_the_path_gives_missing_labels(rows):
    found = rows(pl.DataFrame(NCCL), "h100_sxm/comm/nccl/2.23/nccl_perf.parquet")
    assert pick(found, "op", "bytes", "device", "framework", "version") == [
        ("all_to_all", 2048, "h100_sxm", "nccl", "2.23"),
        ("all_to_all", 1024, "h100_sxm", "nccl", "2.23"),
    ]


def test_a_folder_whose_rows_give_another_version_keeps_both_and_warns(read):
    table = pl.DataFrame({**NCCL, **LABELS, "framework": "TRTLLM", "version": "2.29.2"})
    reading = read(table, "b200/comm/nccl/2.27.3/nccl_perf.parquet")
    assert reading.tables["measurements"].select("framework", "version").row(0) == ("nccl", "2.27.3")
    assert reading.version == "2.29.2"
    assert "2.27.3 and the rows say 2.29.2" in reading.warnings[0]


def test_generation_attention_is_not_taken_for_context_attention(read):
    with pytest.raises(UnknownFormatError, match="AIConfigurator"):
        read(pl.DataFrame({**ATTENTION, "kv_cache_dtype": ["fp8"], "op_name": "generation_attention"}))


def test_stray_rows_in_an_aiconfigurator_table_are_excluded(rows):
    table = pl.DataFrame(
        {**ATTENTION, "kv_cache_dtype": "fp8", "op_name": ["context_attention", "generation_attention"]}
    )
    assert pick(rows(table), "op", "excluded") == [("attention", None), ("generation_attention", "unknown operation")]


def test_a_vidur_row_gives_one_measurement_for_each_operation(rows):
    times = {"attn_pre_proj": 1, "attn_post_proj": 2, "mlp_up_proj": 3, "mlp_down_proj": 4, "add": 5}
    sizes = {"n_head": 32, "n_kv_head": 8, "n_embd": 4096, "n_expanded_embd": 14336, "use_gated_mlp": True,
             "num_tokens": 100, "num_tensor_parallel_workers": 2}  # fmt: skip
    table = pl.DataFrame({f"time_stats.{name}.median": [time] for name, time in times.items()} | sizes).write_csv()
    found = rows(table, "compute/a40/meta/llama/mlp.csv")
    assert pick(found, "op", *"mnk", "bytes", "time_us") == [
        ("gemm", 100, 3072, 4096, None, 1000),
        ("gemm", 100, 4096, 2048, None, 2000),
        ("gemm", 100, 14336, 4096, None, 3000),
        ("gemm", 100, 4096, 7168, None, 4000),
        ("elementwise", None, None, None, 3 * 100 * 4096 * 2, 5000),
    ]
    assert set(pick(found, "device", "dtype", "framework")) == {("a40", "fp16", "vidur")}


def test_vidur_collectives_that_cross_nodes_are_told_apart(rows):
    table = ",time_stats.all_reduce.median,num_workers,size,devices_per_node\n0,0.5,8,2048,8\n1,0.75,16,2048,8\n"
    found = rows(table, "network/a100_dgx/all_reduce.csv")
    assert pick(found, "device", "bytes", "ranks", "nodes", "time_us") == [
        ("a100_dgx", 2048, 8, 1, 500),
        ("a100_dgx", 2048, 16, 2, 750),
    ]


def test_real_tables_keep_all_of_their_time(corpus, tmp_path):
    for name, wanted in json.loads((corpus / "ops/expected.json").read_text()).items():
        reading = tables.read(Content(corpus / "ops" / name), ReadOptions(), tmp_path)
        assert reading.tables["measurements"]["time_us"].sum() == pytest.approx(wanted["latency_sum_us"]), name


def test_an_operation_that_failed_is_kept_but_excluded(rows):
    found = rows("op,dtype,m,n,k,time_us\ngemm,bf16,1,2,3,OOM\ngemm,bf16,1,2,4,5\n")
    assert pick(found, "time_us", "excluded") == [(None, "no time"), (5, None)]


def test_another_aiconfigurator_table_is_no_known_format_whatever_its_time_is_called(read):
    with pytest.raises(UnknownFormatError, match="doesn't model"):
        read("op_name,kernel_source,batch_size,num_heads,avg_ms\nmla,flash,1,8,0.5\n")


def test_another_collective_library_is_not_called_nccl(rows):
    found = rows(pl.DataFrame({**NCCL, **LABELS}), "b60/comm/oneccl/2021.17.2/oneccl_perf.parquet")
    assert set(pick(found, "framework", "version")) == {("oneccl", "2021.17.2")}
