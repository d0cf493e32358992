import pytest

from calib.warehouse.errors import InputError
from tests.forecast.builders import SCENARIO, figures, report_of

SECOND_ISLAND = '[[island]]\ngpu = "A100"\nnodes = 1\n'


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[model\n", "not valid TOML"),
        ("[trainig]\n", "Did you mean training?"),
        ("[training]\nseq_length = 5", "[training] has no key 'seq_length'. Did you mean seq_len?"),
        ("[training]\ntp = 2", "It belongs in [layout]."),
        (SCENARIO + "[island.datasheet]\nmemory_gb = 80", "Did you mean memory_gib?"),
        (SCENARIO + "[island.datasheet]\nmemory_gib = -1", "memory_gib"),
        ("model = 3", "Expected `object`, got `int` - at `$.model`"),
        ("[layout]\ntp = 1.5", "got `float` - at `$.layout.tp`"),
        ("[layout]\ntp = 0", ">= 1 - at `$.layout.tp`"),
        ("[model]\nn_params = nan", "at `$.model.n_params`"),
        ("[model]\nn_params = '70B'", "got `str` - at `$.model.n_params`"),
        ("[assumed]\nmfu = 40", "<= 1.0 - at `$.assumed.mfu`"),
        ("[[island]]\nnodes = 1", "missing required field `gpu` - at `$.island[0]`"),
        ("[[island]]\ngpu = 'H100'", "island 1: it needs nodes or n_gpus"),
        ("[model]\npreset = 'lama-3-8b'", "Did you mean llama-3-8b?"),
        ("[model]\nn_layers = 4", "without d_model and n_heads"),
        ("[model]\nn_params = 1e9\nn_active_params = 2e9", "more than n_params"),
        ("[layout]\nsharding = 'some'", "not one of none, zero1"),
        (SCENARIO.replace("H100", "h100_sxn"), "Did you mean h100_sxm?"),
        (SCENARIO + "usd_per_node_hour = 9", "both usd_per_node_hour and usd_per_gpu_hour"),
        (SCENARIO + "n_gpus = 9", "don't hold n_gpus = 9"),
        (SCENARIO.replace("[training]", "[training]\nbatch_tokens = 1e6"), "but global_batch 64 × seq_len 2048"),
        (SCENARIO.replace("[training]", "[training]\ngrad_accum = 3"), "× grad_accum 3 is not the batch"),
        (SCENARIO + "[layout]\npp = 3", "8 GPUs are not a multiple of tp 1 × pp 3"),
        (SCENARIO.replace("nodes = 1", "nodes = 3") + "[layout]\ntp = 3", "tp 3 doesn't divide the 32 heads"),
        ("[[island]]\ngpu = 'H100'\nnodes = 1\n[layout]\ndp = 3", "dp 3 × tp 1 × pp 1 × cp 1 is not 8 GPUs"),
        (SCENARIO.replace("global_batch = 64", "batch_tokens = 1e24"), "times seq_len"),
        ("[layout]\nsharding = 'full_shard'\nzero_stage = 1", "but zero_stage 1 means 'zero1'"),
        (SCENARIO + "[island.datasheet]\npeak_tflops = {bf61 = 9}", "no dtype 'bf61'. Did you mean bf16?"),
        (SCENARIO + SECOND_ISLAND, "need a [diloco] table"),
        ("[diloco]\nlink_gbit = 1\nstride_steps = 2\noverlap_steps = 3", "overlap_steps is more than stride_steps"),
    ],
)
def test_a_faulty_scenario_names_the_place_and_the_cause(text, words):
    with pytest.raises(InputError) as refusal:
        report_of(text)
    assert words in str(refusal.value)


@pytest.mark.parametrize(
    ("usual", "other"),
    [
        ("[[island]]", "[island]"),
        (" = ", "\N{NO-BREAK SPACE}= "),
        ("seq_len = 2048", "seq_len = 2.048e3"),
        ("global_batch = 64", "batch_tokens = 131072"),
        ("global_batch = 64", "grad_accum = 4"),
        ("nodes = 1", "n_gpus = 8"),
        ("usd_per_gpu_hour = 2", "usd_per_node_hour = 16"),
    ],
)
def test_other_ways_to_say_the_same_give_the_same_figures(usual, other):
    assert figures(report_of(SCENARIO.replace(usual, other))) == figures(report_of(SCENARIO))


@pytest.mark.parametrize(
    ("usual", "other"),
    [
        ("[layout]\nzero_stage = 1", "[island.layout]\nzero_stage = 1\n[layout]\nsharding = 'full_shard'"),
        ("[layout]\nzero_stage = 1", "[layout]\nzero_stage = 1\nsharding = 'none'"),
        ("[layout]\nzero_stage = 3", "[layout]\nzero_stage = 0\nsharding = 'full_shard'"),
        ("[layout]\npp = 2", "[island.layout]\npp_schedule = '1f1b'\n[layout]\npp = 2\npp_interleave = 4"),
        ("", "[island.datasheet]\npeak_tflops = {float8 = 1}"),
    ],
)
def test_an_override_replaces_its_own_setting_and_no_other(usual, other):
    assert figures(report_of(SCENARIO + other)) == figures(report_of(SCENARIO + usual))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (SCENARIO + "[island.datasheet]\npeak_tflops = 2e15", "peak_tflops = 2e+15 is implausible"),
        (SCENARIO + "[island.datasheet]\nmemory_gb_per_s = 8", "memory_gb_per_s = 8 is implausible"),
        (SCENARIO.replace("[model]", "[model]\nn_layers = 9") + "[layout]\npp = 8", "deepest stage has 2 layers"),
        (SCENARIO + "[layout]\npp = 8\npp_interleave = 4", "more chunks than the 16 layers"),
        (SCENARIO.replace("[model]", "[model]\nn_kv_heads = 5"), "doesn't divide the 32 heads"),
        (SCENARIO.replace("[model]", "[model]\nd_model = 2000"), "head_dim is taken as 62"),
        ("[model]\nn_params = 1e9\n[measured]\ntokens_per_s_per_gpu = 9", "not used: it needs an [[island]]"),
    ],
)
def test_a_likely_mistake_gets_a_warning(text, words):
    assert words in " ".join(report_of(text).warnings)


def test_a_schedule_that_is_not_modelled_is_named_in_the_basis():
    bases = figures(report_of(SCENARIO + "[layout]\npp = 2\npp_schedule = 'zbv'"), column="basis")
    assert "1F1B in place of the schedule 'zbv'" in bases["step_time_s"]


@pytest.mark.parametrize(("headroom_share", "close"), [(-0.1, True), (0.1, True), (0.5, False)])
def test_a_verdict_on_memory_says_when_it_is_a_close_call(headroom_share, close):
    usual = figures(report_of(SCENARIO))
    usable = usual["state_gib_per_rank"] + (1 + headroom_share) * usual["activations_gib_per_rank"]
    report = report_of(f"{SCENARIO}[island.datasheet]\nmemory_gib = {usable / 0.95}")
    assert ("close call" in figures(report, column="basis")["fits"]) == close
