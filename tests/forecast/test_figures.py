import logging

import numpy as np
import pytest

import calib
from calib.forecast.report.sweep import sweep_batch
from calib.forecast.step.memory import activations_gib
from tests.forecast.builders import SCENARIO, figures, job_of, learnt_from, plans, report_of, runs, timed

ARITHMETIC = """
[model]
n_params = 8e9
[training]
tokens = 1e12
[[island]]
gpu = "H100"
nodes = 2
"""
FAILURES = "[reliability]\nfailures_per_gpu_day = 4.7359e-4\ncheckpoint_s = {}\nrestart_s = {}\n"
ISLANDS = (
    SCENARIO.replace("global_batch = 64", "global_batch = 2048")
    + """
[[island]]
gpu = "A100"
nodes = 1
usd_per_node_hour = 10
[diloco]
link_gbit = 0.1
latency_ms = 50
fragments = 4
stride_steps = 10
overlap_steps = 1
"""
)
GIB = 2**30


@pytest.mark.parametrize(
    ("gpus", "slow", "fast"), [(1024, 96.4, 98.9), (4096, 90.8, 97.2), (16384, 73.5, 91.6), (32768, 53.0, 85.0)]
)
def test_goodput_follows_young_and_daly(gpus, slow, fast):
    for times, percent in (((60, 1800), slow), ((5, 600), fast)):
        report = report_of(f'[[island]]\ngpu = "H100"\nn_gpus = {gpus}\n' + FAILURES.format(*times))
        assert 100 * figures(report)["goodput"] == pytest.approx(percent, abs=0.05)
        assert any("first-order" in warning for warning in report.warnings) == (percent < 75)


def test_a_run_that_never_recovers_has_no_goodput_and_no_cost():
    report = report_of(SCENARIO + FAILURES.format(60, 1e9))
    assert figures(report)["goodput"] == 0
    assert "cost_usd" not in figures(report)
    assert any("outpace" in warning for warning in report.warnings)


def test_a_save_takes_the_checkpoint_over_the_storage_rate():
    found = figures(report_of(ARITHMETIC + "[reliability]\nfailures_per_gpu_day = 0.001\nstorage_gb_per_s = 2"))
    assert found["checkpoint_interval_s"] == pytest.approx((2 * (8 * 14 / 2) * 86400 / 0.016) ** 0.5)


@pytest.mark.parametrize(
    ("sharding", "bytes_per_param"),
    [("none", 16), ("zero1", 4 + 12 / 8), ("shard_grad_op", 2 + 14 / 8), ("full_shard", 2)],
)
def test_each_sharding_divides_its_part_of_the_state(sharding, bytes_per_param):
    found = figures(report_of(ARITHMETIC + f'[layout]\ntp = 2\nsharding = "{sharding}"'))
    assert found["state_gib_per_rank"] == pytest.approx(8e9 * bytes_per_param / 2 / GIB)


@pytest.mark.parametrize(
    ("changes", "bytes_per_token_and_width"),
    [
        ({}, 8 * 32),
        ({"n_experts": 8, "experts_per_token": 2, "d_ff_expert": 1024}, 8 * (16 + 2 * (4 + 2))),
        ({"n_experts": 8, "experts_per_token": 2, "recompute_modules": "moe"}, 8 * 16 + 2 * (16 + 2)),
        ({"recompute": "full"}, 7 * 2 + 32),
        ({"attention_kernel": "unfused"}, 8 * (32 + 5 * 8)),
        ({"attention_kernel": "unfused", "recompute": "selective"}, 8 * 32 + 5 * 8),
        ({"n_gpus": 4, "tp": 4}, 8 * (8 + 24 / 4)),
        ({"n_gpus": 4, "tp": 4, "sequence_parallel": True}, 8 * 32 / 4),
        ({"n_gpus": 4, "pp": 4, "global_batch": 16}, 4 * 2 * 32),
        ({"n_gpus": 4, "pp": 4, "global_batch": 3}, 3 * 2 * 32),
        ({"n_gpus": 3, "pp": 3, "global_batch": 16}, 3 * 3 * 32),
    ],
)
def test_activations_are_korthikantis_without_dropout(changes, bytes_per_token_and_width):
    # The vocabulary is tiny, so that the logits add under 2%, except beside full recomputation's few tensors.
    expected = 1024 * 1024 * bytes_per_token_and_width / GIB
    assert activations_gib(plans(vocab_size=128, **changes)).item() == pytest.approx(expected, rel=0.02)


def test_activations_can_be_what_does_not_fit():
    report = report_of(SCENARIO.replace("micro_batch = 2", "micro_batch = 8").replace("2048", "16384"))
    found = figures(report)
    over = found["state_gib_per_rank"] + found["activations_gib_per_rank"] - 76
    assert (found["fits"], found["headroom_gib"]) == (0, pytest.approx(-over))
    assert any(f"{over:.1f} GiB more" in warning for warning in report.warnings)


def test_the_figures_of_a_modelled_step_agree_with_each_other():
    report = report_of(SCENARIO.replace("micro_batch = 2", "micro_batch = 2\nrecompute = true"))
    found, flops = figures(report), 6 * 1_235_814_400 + 12 * 16 * 2048 * 2048
    assert (
        found["tokens_per_s"]
        == pytest.approx(64 * 2048 / found["step_time_s"])
        == pytest.approx(8 * found["tokens_per_s_per_gpu"])
    )
    assert found["training_flops"] == pytest.approx(1e10 * flops)
    assert (
        found["mfu"]
        == pytest.approx(found["tokens_per_s"] * flops / (8 * 989e12))
        == pytest.approx(0.75 * found["hfu"])
    )
    assert found["cost_usd"] == pytest.approx(16 * 1e10 / found["tokens_per_s"] / 3600)
    assert sum(value for name, value in found.items() if name.startswith("time_")) == pytest.approx(
        found["step_time_s"]
    )
    assert found["envelope_step_time_s"] == pytest.approx(found["mfu"] * found["step_time_s"])
    assert figures(report, column="basis")["bottleneck"] == "compute"
    assert report.figures["basis"].str.len_chars().min() > 0


def test_a_figure_is_as_strong_as_its_weakest_input():
    priced = ARITHMETIC + "usd_per_gpu_hour = 2\n"
    measured = priced + "[measured]\ntokens_per_s_per_gpu = 9000\n"
    scenarios = (measured, measured + FAILURES.format(5, 60), SCENARIO, priced)
    evidence = [figures(report_of(text), column="evidence")["cost_usd"] for text in scenarios]
    assert evidence == ["measured", "estimate", "estimate", "bound"]


def test_the_envelope_never_stands_in_for_the_step():
    assert not {"step_time_s", "tokens_per_s", "runtime_h", "mfu"} & figures(report_of(ARITHMETIC)).keys()


def test_a_measurement_outranks_the_model_which_stays_beside_it():
    found = figures(report_of(SCENARIO + "[measured]\nstep_time_s = 0.5"))
    assert found["step_time_s"] == pytest.approx(0.5)
    assert found["modelled_step_time_s"] == figures(report_of(SCENARIO))["step_time_s"]


def test_whole_nodes_are_billed():
    found = figures(report_of(SCENARIO.replace("nodes = 1", "n_gpus = 2")))
    assert found["cost_usd"] == pytest.approx(8 * 2 * found["wall_clock_h"])


def test_a_borrowed_correction_is_called_out_beside_the_cost_whose_interval_is_the_steps():
    report = report_of(SCENARIO, learnt_from(timed(runs({"d_model": 4096}), 1.2)))
    value, high = figures(report), figures(report, column="high")
    assert high["cost_usd"] / value["cost_usd"] == pytest.approx(high["step_time_s"] / value["step_time_s"])
    assert "borrowed" in figures(report, column="basis")["cost_usd"]
    assert "too fast" in figures(report, column="basis")["cost_usd"]


def test_runs_that_the_model_cannot_explain_are_called_out_and_no_interval_passes_the_peak():
    table = runs(*({"gpu": "h100", "d_model": 1024 * width} for width in range(2, 8)))
    report = report_of(SCENARIO, learnt_from(timed(table, np.array([1, 9, 1, 5, 1, 3]))))
    assert "explains them poorly" in figures(report, column="basis")["cost_usd"]
    assert figures(report, column="high")["mfu"] == 1


def test_a_mixture_of_experts_of_unknown_shape_gets_6nd_only():
    report = report_of(SCENARIO.replace("[training]", "n_params = 40e9\nn_active_params = 5e9\n[training]"))
    found = figures(report)
    assert (found["training_flops"], found["state_gib_per_rank"]) == pytest.approx((6 * 5e9 * 1e10, 40e9 * 16 / GIB))
    assert "step_time_s" not in found
    assert "mixture of experts" in report.why_no_step


def test_an_inline_datasheet_overrides_a_known_gpu():
    found = figures(report_of(SCENARIO + "datasheet = { peak_tflops = 494.5 }"))
    assert found["envelope_step_time_s"] == pytest.approx(2 * figures(report_of(SCENARIO))["envelope_step_time_s"])


def test_a_datasheet_with_gaps_gives_what_it_can_and_names_the_gap():
    report = report_of(SCENARIO.replace("H100", "X9") + "datasheet = { peak_tflops = 100 }")
    assert "envelope_runtime_h" in figures(report)
    assert "memory_gb_per_s" in report.why_no_step


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (ARITHMETIC.replace("8e9", "70"), "n_params = 70 is implausible"),
        (ARITHMETIC.replace("1e12", "15"), "tokens = 15 is implausible"),
        (ARITHMETIC + "usd_per_gpu_hour = 98", "a node's or a GPU's"),
        (ARITHMETIC + "network_gbit_per_gpu = 400e3", "in Gb/s"),
        (ARITHMETIC + "[assumed]\nmfu = 0.9", "mfu = 0.9 is implausible"),
        (ARITHMETIC + "[measured]\ntokens_per_s = 1e6", "beyond the hardware"),
        (ARITHMETIC + "[measured]\ntokens_per_s = 100", "the whole job's"),
        (ARITHMETIC + "[reliability]\nfailures_per_gpu_day = 7", "one GPU's rate"),
        (ARITHMETIC + "[reliability]\nfailures_per_gpu_day = 1e-4", "add checkpoint_s"),
        (ARITHMETIC + "[layout]\ntp = 16", "tp spans nodes"),
        (SCENARIO.replace("[training]", "n_params = 8e9\n[training]"), "the shape has 1.236e+09"),
        (SCENARIO.replace("global_batch = 64", "global_batch = 65"), "global_batch = 80 would take no longer"),
    ],
)
def test_a_doubtful_input_is_called_out(text, words):
    assert any(words in warning for warning in report_of(text).warnings)


def test_a_sound_scenario_has_no_warnings():
    assert report_of(SCENARIO).warnings == ()


def test_unequal_islands_share_the_batch_by_speed_and_stall_once_a_stride():
    report = report_of(ISLANDS)
    job, islands = figures(report), [figures(report, name) for name in ("h100_sxm", "a100_sxm_80gb")]
    fast, slow = (island["step_time_s"] for island in islands)
    assert fast == pytest.approx(slow, rel=0.03)
    assert 2 < islands[0]["batch_share"] / islands[1]["batch_share"] < 3.2
    assert sum(island["tokens_per_s"] for island in islands) == pytest.approx(job["tokens_per_s"])
    exchange = 2 * 1_235_814_400 / 4 / 12.5e6 + 2 * 0.05
    assert (job["exchange_s"], job["stall_s"]) == pytest.approx((exchange, exchange - max(fast, slow)))
    assert (
        job["step_time_s"]
        == pytest.approx(max(fast, slow) + job["stall_s"] / 10)
        == pytest.approx(report.step.graph().length_s / 10)
    )
    assert job["cost_usd"] == pytest.approx(26 * job["wall_clock_h"])
    assert job["outer_cycle_steps"] == 40


def test_the_advised_cures_remove_a_stall_and_a_longer_stride_does_not():
    [warning] = report_of(ISLANDS).warnings
    overlap, fragments = warning.partition("Setting ")[2].partition(" would")[0].split(" or ")

    def stall(old, new):
        return figures(report_of(ISLANDS.replace(old, new)))["stall_s"]

    assert stall("overlap_steps = 1", overlap) == stall("fragments = 4", fragments) == 0
    assert stall("stride_steps = 10", "stride_steps = 100") == stall("", "") > 0


def test_an_island_may_have_its_own_layout():
    report = report_of(ISLANDS.replace("usd_per_node_hour = 10", "layout = { tp = 2 }"))
    states = [figures(report, name)["state_gib_per_rank"] for name in ("h100_sxm", "a100_sxm_80gb")]
    assert states[0] == pytest.approx(2 * states[1])
    assert any("not every island has a price" in warning for warning in report.warnings)


def test_a_sweep_shows_communication_giving_way_to_compute():
    text = SCENARIO.replace("nodes = 1", "nodes = 2\nnetwork_gbit_per_gpu = 20")
    sweep = sweep_batch(*job_of(text))
    assert sweep["global_batch"].to_list() == [16, 32, 64, 128, 256, 512, 1024]
    assert sweep["micro_batch"].to_list() == [1, 2, 2, 2, 2, 2, 2]
    assert sweep["bottleneck"].rle().struct.field("value").to_list() == ["communication", "compute"]
    assert sweep["step_time_s"][2] == pytest.approx(figures(report_of(text))["step_time_s"])


def test_a_bill_at_the_peak_comes_last_and_with_a_warning_unless_an_efficiency_is_assumed():
    priced = ARITHMETIC.replace("8e9", "1e9") + "usd_per_gpu_hour = 2\n"
    report = report_of(priced)
    assert report.figures["figure"].to_list()[-2:] == ["wall_clock_h", "cost_usd"]
    assert report.figures["evidence"][0] == "exact"
    assert "100% MFU" in report.warnings[-1]
    assert all("100% MFU" in basis for basis in report.figures["basis"][-2:])
    assert not report_of(priced + "[assumed]\nmfu = 0.4").warnings


@pytest.mark.parametrize(
    ("layout", "own_bytes", "expert_bytes"),
    [
        ("ep = 8", 16, 16 / 8),
        ("ep = 8\nsharding = 'zero1'", 4 + 12 / 16, (4 + 12 / 2) / 8),
        ("ep = 8\ntp = 2\nsharding = 'full_shard'", 1, 1),
        ("tp = 2", 8, 8),
        ("sharding = 'hybrid_shard'", 2, 2),
    ],
)
def test_experts_are_shared_out_and_sharded_over_their_own_ranks(layout, own_bytes, expert_bytes):
    text = SCENARIO.replace("llama-3.2-1b", "mixtral-8x7b").replace("nodes = 1", "nodes = 2")
    experts = 32 * 8 * 3 * 4096 * 14336
    expected = (46_702_792_704 - experts) * own_bytes + experts * expert_bytes
    assert figures(report_of(f"{text}[layout]\n{layout}"))["state_gib_per_rank"] == pytest.approx(expected / GIB)


def test_a_mixture_of_experts_has_a_wider_interval_and_says_what_its_routing_assumes():
    dense, routed = (report_of(SCENARIO.replace("llama-3.2-1b", name)) for name in ("llama-3-8b", "qwen3-30b-a3b"))
    widths = [figures(each, column="high")["step_time_s"] / figures(each)["step_time_s"] for each in (dense, routed)]
    assert widths[0] < widths[1]
    assert "force the routing to balance" in figures(routed, column="basis")["step_time_s"]


@pytest.mark.parametrize(
    ("preset", "modules", "params"),
    [
        ("mixtral-8x7b", "moe", 32 * 2 * 3 * 4096 * 14336),
        ("mixtral-8x7b", "mlp", 0),
        ("llama-3-8b", "mlp", 32 * 3 * 4096 * 14336),
    ],
)
def test_hfu_counts_the_modules_that_are_recomputed(preset, modules, params):
    recomputing = f"[training]\nrecompute = 'selective'\nrecompute_modules = '{modules}'"
    found = figures(report_of(SCENARIO.replace("llama-3.2-1b", preset).replace("[training]", recomputing)))
    assert found["hfu"] - found["mfu"] == pytest.approx(2 * params * found["tokens_per_s_per_gpu"] / 989e12)


def test_a_long_contexts_mfu_is_also_given_with_causal_attention_halved():
    report = report_of(SCENARIO.replace("seq_len = 2048", "seq_len = 65536"))
    halved = (6 * 1_235_814_400 + 6 * 16 * 2048 * 65536) * figures(report)["tokens_per_s_per_gpu"] / 989e12
    assert f"{halved:.2f} if causal" in figures(report, column="basis")["mfu"]


def test_a_step_that_the_gpu_cannot_run_is_a_warning(tmp_path, caplog):
    (path := tmp_path / "fp4.toml").write_text(SCENARIO.replace("[training]", "[training]\nprecision = 'fp4'"))
    with caplog.at_level(logging.WARNING, "calib"):
        calib.open(tmp_path / "none.duckdb").forecast(path)
    assert "has no fp4 arithmetic" in caplog.text
