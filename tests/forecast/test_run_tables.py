import re

import polars as pl
import pytest

from calib.calibrate.model_set import ModelSet
from calib.forecast.correction.forecaster import Forecaster
from calib.forecast.scenario.defaults import resolve_plans
from calib.warehouse.errors import InputError
from tests.forecast.builders import CATALOGUE, EXPERTS, gemms, learnt_from, operation_model, predict, runs

REFUSED = [
    ({"gpu": None}, "no gpu"),
    ({"n_layers": None, "seq_len": None}, "no n_layers, seq_len"),
    ({"n_gpus": 12, "tp": 8}, "12 GPUs are not a multiple of tp 8"),
    ({"n_gpus": 8, "dp": 2}, "is not 8 GPUs"),
    ({"n_gpus": 3, "tp": 3}, "tp 3 doesn't divide the 8 heads"),
    ({"n_gpus": 9, "pp": 9}, "more than the 8 layers"),
    ({"micro_batch": 2}, "more than global_batch 1"),
    ({"n_gpus": 2}, "without a sequence"),
    ({"tp": 0}, "tp is 0"),
    ({"seq_len": 10**15}, "out of range"),
    ({"sharding": "{some}"}, "sharding is '{some}'"),
    ({"precision": "fp8"}, "no fp8"),
    ({"gpu": "h100", "precision": "fp4"}, "no fp4"),
    ({"precision": "bf16", "precision_recipe": "mxfp8"}, "doesn't go with precision bf16"),
    ({"n_experts": 8}, "needs n_experts, experts_per_token"),
    ({"n_gpus": 2, "global_batch": 2, "ep": 2}, "ep is 2, and a mixture"),
    (EXPERTS | {"experts_per_token": 17}, "exceeds the 16 experts"),
    (EXPERTS | {"ep": 2}, "ep 2 doesn't divide the 1 GPUs of a stage"),
    (EXPERTS | {"n_gpus": 3, "global_batch": 3, "ep": 3}, "ep 3 doesn't divide the 16 experts"),
    (EXPERTS | {"routing": "random"}, "routing is 'random'"),
    ({"n_params": 8 * 64 * 2 * 1024 * 4096}, "far more than a dense model of this shape"),  # 64 experts
    ({"n_gpus": 16, "tp": 4, "cp": 4, "cp_comm": "a2a"}, "tp 4 × cp 4 doesn't divide the 8"),
    ({"n_gpus": 16, "global_batch": 16, "sharding": "hsdp", "fsdp_group": 7}, "fsdp_group 7 doesn't divide the 16"),
    ({"n_window_layers": 2}, "needs a window"),
    ({"n_mamba_layers": 4}, "n_mamba_layers means state-space"),
    ({"extra": '{"mamba_d_state":16}'}, "mamba_d_state means"),
    ({"model": "Nemotron-3-Nano", "n_layers": None, "ep": 8}, "model Nemotron-3-Nano means"),
    ({"gpu": "abacus"}, "abacus has no calibrated model"),
    ({"gpu": "mi250", "n_gpus": 2, "global_batch": 2}, "link_gb_per_s"),
]


def test_each_bad_row_gets_its_reason_and_spoils_no_other():
    rows = predict(runs({}, *(change for change, _ in REFUSED), {"gpu": "mi250"}))
    assert rows["predicted_step_time_s"].is_null().to_list() == [False, *[True] * len(REFUSED), False]
    for (_, reason), basis in zip(REFUSED, rows["basis"][1:], strict=False):
        assert reason in basis


def test_rows_keep_their_order_and_columns_and_their_results_are_ignored():
    table = runs({"gpu": "h100", "note": "a"}, {"note": "b"}, {"gpu": "h100", "note": "c", "step_time_s": 9.0})
    rows = predict(table)
    first, second, third = rows["predicted_step_time_s"]
    assert rows.select(table.columns).equals(table)
    assert first == third < second
    assert (rows["low_s"] < rows["predicted_step_time_s"]).all()
    assert (rows["high_s"] > rows["predicted_step_time_s"]).all()


def test_tables_with_no_rows_or_no_known_columns_are_answered():
    assert predict(runs({}).clear()).is_empty()
    assert predict(pl.DataFrame({"colour": ["red", "blue"]}))["basis"].str.contains("no gpu").to_list() == [True] * 2


def test_a_frame_of_text_is_typed_or_refused():
    assert resolve_plans(runs({"compile": "True", "tp": "1"}), CATALOGUE)["compile"].item() is True
    with pytest.raises(InputError, match="wrong type"):
        predict(runs({"tp": "many"}))


@pytest.mark.parametrize(
    ("given", "derived"),
    [
        ({"n_gpus": 4, "global_batch": 32, "micro_batch": None}, {"micro_batch": 8, "micro_batches": 1}),
        ({"n_gpus": 4, "pp": 2, "global_batch": 32, "micro_batch": None}, {"micro_batch": 1, "micro_batches": 16}),
        ({"n_gpus": 4, "global_batch": 32, "micro_batch": None, "grad_accum": 2}, {"micro_batch": 4}),
        ({"n_gpus": None, "dp": 4, "tp": 2, "global_batch": None, "local_batch": 3}, {"n_gpus": 8, "global_batch": 12}),
        ({"n_gpus": 4, "global_batch": 9}, {"micro_batches": 3}),
        ({"n_gpus": 2, "pp": 2, "global_batch": 2, "pp_schedule": "Interleaved1F1B"}, {"pp_interleave": 2}),
        ({"n_gpus": 2, "pp": 2, "pp_interleave": 2}, {"pp_interleave": 1}),
        ({"zero_stage": 3, "precision": "amp_bf16"}, {"sharding": "full_shard", "precision": "bf16"}),
        ({"gpu": "a100"}, {"network_gbit_per_gpu": 200, "d_ff": 4096, "n_kv_heads": 8}),
        ({"gpu": "h100", "head_dim": 64}, {"network_gbit_per_gpu": 400, "v_head_dim": 64, "dp_overlap": True}),
        ({"gpu": "gb300"}, {"gpus_per_node": 4, "nvlink_domain": 72, "network_gbit_per_gpu": 800}),
        ({"precision": "NVFP4"}, {"precision": "fp4", "precision_recipe": "nvfp4"}),
        ({"precision_recipe": "mxfp8"}, {"precision": "fp8"}),
        ({"n_gpus": 32, "tp": 2, "global_batch": 16, "sharding": "HSDP"}, {"fsdp_group": 4}),
        ({"gpu": "gb200", "n_gpus": 2048, "global_batch": 2048, "sharding": "HSDP"}, {"fsdp_group": 64}),
        ({"n_gpus": 20, "global_batch": 20, "sharding": "HSDP"}, {"fsdp_group": 5}),
        ({"n_gpus": 4, "global_batch": 4, "sharding": "HSDP"}, {"fsdp_group": 4}),
        ({"n_params": 8 * 12 * 1024**2 + 2 * 256_000 * 1024, "vocab_size": None}, {"refusal": None}),
    ],
)
def test_what_a_row_leaves_out_follows_from_the_rest(given, derived):
    assert resolve_plans(runs(given), CATALOGUE).select(list(derived)).row(0, named=True) == derived


def test_the_basis_names_what_was_assumed_and_only_that():
    basis = predict(runs({"precision": "fp16"}))["basis"].item()
    assert "mlp=gelu" in basis
    assert "precision" not in basis
    assert "network" not in basis


def test_a_group_that_shards_nothing_is_named():
    assert "no effect of fsdp_group" in predict(runs({"n_gpus": 4, "global_batch": 4, "fsdp_group": 2}))["basis"].item()


def test_each_bottleneck_is_named():
    wide = {"d_model": 4096, "n_heads": 32, "seq_len": 4096}
    table = runs(
        wide,
        wide | {"n_gpus": 16, "global_batch": 16, "network_gbit_per_gpu": 1.0},
        wide | {"n_gpus": 8, "pp": 8},
        {"d_model": 64, "seq_len": 64},
    )
    assert predict(table)["bottleneck"].to_list() == ["compute", "communication", "pipeline", "host"]


def test_calibrated_gemms_replace_the_datasheets_and_their_share_is_told():
    table = runs({"precision": "fp16", "seq_len": 4096, "micro_batch": 4, "global_batch": 4})
    row = predict(table, ModelSet([operation_model(gemms(tflops=1))], CATALOGUE)).row(0, named=True)
    flops = 6 * 4 * 4096 * (8 * 12 * 1024**2 + 1024**2)
    assert row["predicted_step_time_s"] == pytest.approx(flops / 1e12, rel=0.05)
    assert "100% from calibrated models (gemm), 0% from the datasheet" in row["basis"]
    quick = predict(table, ModelSet([operation_model(gemms(tflops=200))], CATALOGUE)).row(0, named=True)
    share = int(re.search(r"(\d+)% from calibrated", quick["basis"])[1])
    assert share == pytest.approx(100 * flops / 200e12 / (quick["predicted_step_time_s"] - 5e-3), abs=2)


def all_reduces(nodes, gb_per_s):
    sizes = pl.DataFrame({"bytes": [2**power for power in range(22, 31)]})
    labels = {"op": pl.lit("all_reduce"), "dtype": pl.lit("fp32"), "ranks": 8 * nodes, "nodes": nodes}
    return sizes.with_columns(**labels, time_us=pl.col("bytes") / gb_per_s / 1e3)


def test_a_measured_network_is_used_on_its_own_cluster_and_never_beats_a_stated_line_rate():
    models = ModelSet([operation_model(all_reduces(2, gb_per_s=0.1), cluster="slow")], CATALOGUE)
    job = {"n_gpus": 16, "global_batch": 16}
    table = runs(job | {"cluster": "slow"}, job | {"cluster": "other"}, job | {"network_gbit_per_gpu": 0.01})
    measured, elsewhere, stated = predict(table, models)["predicted_step_time_s"]
    size = 2 * (8 * 12 * 1024**2 + 1024**2)
    assert measured == pytest.approx(size / 0.1e9, rel=0.05)
    assert elsewhere == predict(runs(job))["predicted_step_time_s"].item()
    assert stated == pytest.approx(2 * size * 15 / 16 / (8 * 0.01e9 / 8), rel=0.01)


def test_a_cpu_is_forecast_from_its_models_alone_with_no_launch_time():
    lengths = pl.DataFrame({"seq_q": [256, 512, 1024, 2048]}).with_columns(seq_kv="seq_q", batch=1, heads=8, kv_heads=8)
    attention = lengths.with_columns(
        op=pl.lit("attention"), head_dim=128, causal=True, time_us=pl.col("seq_q") ** 2 / 1e3
    )
    moved = pl.DataFrame({"bytes": [2**power for power in range(18, 28)]})
    elementwise = moved.with_columns(op=pl.lit("elementwise"), operator=pl.lit("add"), time_us=pl.col("bytes") / 1e5)
    series = (gemms(tflops=10), attention, elementwise)
    models = [operation_model(each.with_columns(dtype=pl.lit("fp32")), "Some CPU", "host") for each in series]
    row = predict(runs({"gpu": "Some CPU", "precision": "fp32"}), ModelSet(models, CATALOGUE)).row(0, named=True)
    params = 8 * 12 * 1024**2
    traffic = 8 * 1024**2 * 2 * (22 + 34 + 10 * 8) + 10 * params + 24 * 1024**2 + 40 * (params + 1024**2)
    expected = 6 * 1024 * (params + 1024**2) / 1e13 + 8 * 3.5 * 1024**2 / 1e9 + traffic / 1e11
    assert row["predicted_step_time_s"] == pytest.approx(expected, rel=0.05)
    assert "100% from calibrated models" in row["basis"]

    slow = runs({"gpu": "Some CPU", "precision": "fp32", "step_time_s": 1.5 * expected})
    assert predict(runs({}), learnt_from(slow, models)).equals(predict(runs({})))


def test_a_column_of_another_meaning_is_no_fault_where_it_plays_no_part():
    rows = predict(runs({}, {"routing": "adaptive", "dispatcher": "slurm", "cp_comm": "?"}))
    assert rows["predicted_step_time_s"].n_unique() == 1


LARGE = {"gpu": "h100", "precision": "fp8", "d_model": 8192, "n_heads": 64, "seq_len": 8192}


def gemm_tflops(run, models=None):
    [forecast], _ = Forecaster(models, CATALOGUE).forecast(resolve_plans(runs(run), CATALOGUE))
    return 6 * 8192 * 8 * 12 * 8192**2 / 1e12 / forecast.schedule.by_part()["gemm"].item(), forecast.sources()[0]


def test_fp8_takes_its_own_model_else_the_sustained_rate_else_a_share_that_is_not_called_calibrated():
    def measured(tflops, dtype, device="h100_sxm"):
        return ModelSet([operation_model(gemms(tflops, dtype), device)], CATALOGUE)

    rate, basis = gemm_tflops(LARGE, measured(100, "fp8"))
    assert (rate, "models (gemm fp8)" in basis) == (pytest.approx(100, rel=0.1), True)
    rate, basis = gemm_tflops(LARGE, measured(100, "bf16"))
    assert rate == pytest.approx(1.05 * 1188, rel=0.02)
    assert "fp8 1188" in basis
    assert "AIConfigurator" in basis
    rate, basis = gemm_tflops(LARGE | {"gpu": "l40s"}, measured(10, "bf16", "l40s"))
    assert rate == pytest.approx(10 / 0.6, rel=0.1)
    assert "assumed to take 0.6" in basis
    assert int(re.search(r"(\d+)% from calibrated", basis)[1]) < 5
