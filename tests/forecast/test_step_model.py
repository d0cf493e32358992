"""The closed form, against steps that are worked on paper."""

import pytest

from tests.forecast.builders import EXPERTS, on_paper

# One layer of the default run: T = d = 1,024, so 12·d² parameters and a split width of 8·d.
D = T = 1024
GEMMS = 2 * T * 12 * D * D / 1e14
FORWARD = GEMMS + 1e-3 + T * (22 + 4 * 8) * D / 1e12
BACKWARD = 2 * GEMMS + 2.5e-3 + T * (34 + 6 * 8) * D / 1e12 + 10 * 12 * D * D / 1e12
HEAD = 3 * 2 * T * 1024 * D / 1e14 + 24 * T * 1024 / 1e12


def optimizer(layers, shards=1):
    return 40 * (layers * 12 * D * D + 1024 * D) / shards / 1e12


def seconds(**changes):
    return on_paper(**changes).step.item()


def test_one_gpu_takes_its_layers_its_head_and_its_optimizer():
    assert seconds() == pytest.approx(8 * (FORWARD + BACKWARD) + HEAD + optimizer(8))


def test_gradient_accumulation_repeats_all_but_the_optimizer():
    assert seconds(global_batch=5) == pytest.approx(5 * (8 * (FORWARD + BACKWARD) + HEAD) + optimizer(8))


@pytest.mark.parametrize(("recompute", "again"), [("selective", 1e-3), ("full", FORWARD)])
def test_recomputation_repeats_forward_work(recompute, again):
    assert seconds(recompute=recompute) - seconds() == pytest.approx(8 * again)


@pytest.mark.parametrize("chunks", [1, 2])
def test_a_pipeline_idles_for_its_other_stages_and_interleaving_divides_that(chunks):
    step = on_paper(n_gpus=4, pp=4, pp_interleave=chunks, global_batch=8, tied_embeddings=False)
    stage = 2 * (FORWARD + BACKWARD) + 2 * chunks * (10e-6 + 2 * T * D / 0.8e11)
    assert step.by_part()["pipeline_bubble"].item() == pytest.approx(3 * stage / chunks)
    assert step.step.item() == pytest.approx(8 * (stage + HEAD) + 3 * stage / chunks + optimizer(2))


def test_a_tied_embedding_crosses_the_pipeline_once():
    tied, untied = (seconds(n_gpus=2, pp=2, global_batch=4, tied_embeddings=tied) for tied in (True, False))
    assert tied - untied == pytest.approx(10e-6 + 2 * 1024 * D / 0.8e11)


def test_replicas_add_one_all_reduce_and_zero1_divides_the_optimizer():
    all_reduce = 2 * (8 * 12 * D * D + 1024 * D) / 1e11
    assert seconds(n_gpus=8, global_batch=8) == pytest.approx(seconds() + all_reduce)
    assert seconds(n_gpus=8, global_batch=8, zero_stage=1) == pytest.approx(
        seconds() + all_reduce - optimizer(8) * 7 / 8
    )


def test_between_nodes_a_ring_runs_on_all_of_a_nodes_ports():
    size = 2 * (8 * 12 * D * D + 1024 * D)
    step = on_paper(n_gpus=16, global_batch=16, network_gbit_per_gpu=8.0)
    assert step.by_part()["gradient_all_reduce"].item() == pytest.approx(2 * (size * 15 / 16 / (0.8 * 8 * 1e9) + 10e-6))


@pytest.mark.parametrize(("sharding", "backward_transfers"), [("shard_grad_op", 1), ("full_shard", 2)])
def test_fsdp_overlaps_its_traffic_at_a_price(sharding, backward_transfers):
    def overlapped(work, traffic):
        return (work**4 + traffic**4) ** 0.25 + min(work, traffic) / 2

    layer, embedding = 2 * 12 * D * D / 1e11, 2 * 1024 * D / 1e11
    backward = BACKWARD - 10 * 12 * D * D / 1e12 * 7 / 8
    layers = 8 * (overlapped(FORWARD, layer) + overlapped(backward, backward_transfers * layer))
    expected = layers + HEAD + 2 * embedding + 2 * layer + optimizer(8, shards=8)
    assert seconds(n_gpus=8, global_batch=8, sharding=sharding) == pytest.approx(expected)


def test_tensor_parallelism_splits_the_gemms_and_adds_four_all_reduces_a_layer():
    parts = on_paper(n_gpus=2, tp=2).by_part()
    assert parts["gemm"].item() == pytest.approx(8 * 3 * GEMMS / 2)
    assert parts["tp_all_reduce"].item() == pytest.approx(8 * 4 * 2 * T * D / 1e11)


def test_sequence_parallelism_splits_the_residual_traffic_too():
    saved = seconds(n_gpus=2, tp=2) - seconds(n_gpus=2, tp=2, sequence_parallel=True)
    assert saved == pytest.approx(8 * T * (22 + 34) * D / 2 / 1e12)


def test_unfused_attention_is_two_products_and_the_scores_traffic():
    scores = 8 * T * T
    expected = 3 * 2 * (2 * scores * 128 / 1e14) + (9 + 11) * scores / 1e12
    assert on_paper(attention_kernel="unfused").by_part()["attention"].item() == pytest.approx(8 * expected)


def test_the_host_sets_the_pace_of_short_passes():
    forward, backward = (FORWARD**4 + 1e-3**4) ** 0.25, (BACKWARD**4 + 1.5e-3**4) ** 0.25
    assert seconds(launches=True) == pytest.approx(8 * (forward + backward) + HEAD + optimizer(8) + 5e-3)


def test_uneven_stages_count_as_the_mean_stage():
    assert on_paper(n_gpus=3, pp=3, global_batch=3).by_part()["gemm"].item() == pytest.approx(3 * 8 / 3 * 3 * GEMMS)


def part(name, **changes):
    return on_paper(**changes).by_part()[name].item()


def test_a_narrow_gemm_first_casts_its_input_or_its_outputs_gradient():
    inputs, outputs = (1 + 1 + 1 + 4) * D, (3 + 1 + 4 + 1) * D
    assert part("casts", precision="fp8") == pytest.approx(8 * 3 * T * (inputs + outputs) / 1e12)
    assert part("casts", precision="mxfp8") == pytest.approx(1.5 * part("casts", precision="fp8"))


def test_experts_are_grouped_gemms_that_slow_down_with_few_rows_each():
    def expected(rows_each):
        return 8 * 3 * 2 * (2 * T) * (2 * D * 512) / 1e14 * 1.3 * (1 + 256 / rows_each)

    assert part("experts", **EXPERTS) == pytest.approx(expected(2 * T / 16))
    assert part("experts", **EXPERTS, n_gpus=8, global_batch=8, ep=8) == pytest.approx(expected(8 * 2 * T / 16))
    assert part("experts", **EXPERTS, n_dense_layers=2) == pytest.approx(6 / 8 * expected(2 * T / 16))
    assert part("gemm", **EXPERTS, d_ff_shared=D) == pytest.approx(8 * 3 * 2 * T * ((4 + 2) * D * D + 16 * D) / 1e14)


def test_tokens_change_hands_four_times_a_layer():
    layout = EXPERTS | {"n_gpus": 8, "global_batch": 8, "ep": 8}
    assert part("ep_all_to_all", **layout) == pytest.approx(8 * 4 * (2 * T * 2 * D) / 1e11)
    assert part("ep_all_to_all", **layout, routing="learned") == pytest.approx(1.5 * part("ep_all_to_all", **layout))
    assert part("ep_all_to_all", **layout, recompute_modules="moe") == pytest.approx(8 * 6 * (2 * T * 2 * D) / 1e11)


# Of a token's two experts on two nodes, one is remote on average, and at least one is remote three times in four.
@pytest.mark.parametrize(("dispatcher", "copies"), [("alltoall", 1), ("deepep", 0.75), ("allgather", 8)])
def test_between_nodes_a_dispatcher_sends_its_own_number_of_copies(dispatcher, copies):
    layout = EXPERTS | {"n_gpus": 16, "global_batch": 16, "ep": 16, "network_gbit_per_gpu": 8.0}
    exchange = copies * 2 * T * D / 0.8e9 + 10e-6
    assert part("ep_all_to_all", **layout, dispatcher=dispatcher) == pytest.approx(8 * 4 * exchange)


def test_experts_reduce_their_gradients_only_among_their_own_replicas():
    own, experts = 2 * (8 * (4 * D * D + 16 * D) + 1024 * D) / 1e11, 2 * 8 * 16 * 2 * D * 512 / 1e11
    found = [part("gradient_all_reduce", **EXPERTS, n_gpus=8, global_batch=8, ep=ep) for ep in (1, 4, 8)]
    assert found == pytest.approx([own + experts, own + experts / 4, own])


def test_context_parallelism_gathers_the_keys_once_forward_and_twice_backward_or_swaps_four_tensors():
    layout, keys = {"n_gpus": 4, "cp": 4, "n_kv_heads": 2}, 2 * T * 2 * 2 * 128
    assert part("cp_exchange", **layout, cp_comm="all_gather") == pytest.approx(8 * 3 * keys / 1e11)
    assert part("cp_exchange", **layout, cp_comm="a2a") == pytest.approx(8 * 2 * (keys + 2 * T * 2 * D) / 4 / 1e11)
    assert part("cp_exchange", **layout) == pytest.approx(0.2 * 8 * 3 * keys / 1e11, rel=1e-3)


def test_ranks_that_share_a_head_of_keys_each_send_all_of_it():
    layout = {"n_gpus": 8, "tp": 4, "cp": 2, "n_kv_heads": 2, "cp_comm": "all_gather"}
    assert part("cp_exchange", **layout) == pytest.approx(8 * 3 * (2 * T * 2 * 128) / 1e11)


def test_a_ring_between_nodes_has_one_port_and_hides_no_more_than_attention_lasts():
    hop = 2 * T * 2 * D * 15 / 16 / 0.8e7 + 10e-6
    layout = {"n_gpus": 16, "cp": 16, "network_gbit_per_gpu": 0.08}
    assert part("cp_exchange", **layout) == pytest.approx(8 * (3 * hop - 3.5e-3 / 16))


def test_hybrid_sharding_gathers_inside_a_node_and_reduces_its_shard_between_nodes():
    layout = {"n_gpus": 16, "global_batch": 16, "network_gbit_per_gpu": 8.0, "sharding": "hybrid_shard"}
    shard = 2 * (8 * 12 * D * D + 1024 * D) / 8
    assert part("gradient_all_reduce", **layout) == pytest.approx(2 * (shard / 2 / 0.8e9 + 10e-6))
    assert part("fsdp", **layout) == pytest.approx(part("fsdp", n_gpus=8, global_batch=8, sharding="full_shard"))
    assert seconds(**layout | {"sharding": "full_shard", "fsdp_group": 8}) == seconds(**layout)


def test_overlap_leaves_a_share_of_light_traffic_exposed():
    tp, dp = {"n_gpus": 2, "tp": 2, "d_ff": 64 * D}, {"n_gpus": 2, "global_batch": 2}
    assert part("tp_all_reduce", **tp, tp_overlap=True) == pytest.approx(0.3 * part("tp_all_reduce", **tp), rel=1e-3)
    hidden, whole = (part("gradient_all_reduce", **dp, dp_overlap=overlap) for overlap in (True, False))
    assert hidden == pytest.approx(0.6 * whole, rel=1e-3)


def test_an_nvlink_domain_keeps_a_group_of_two_nodes_off_the_network():
    layout = {"gpu": "gb200", "n_gpus": 8, "tp": 8, "network_gbit_per_gpu": 8.0}
    assert part("tp_all_reduce", **layout) == pytest.approx(8 * 4 * 2 * T * D / 1e11)
    ring = 2 * (2 * T * D * 7 / 8 / (4 * 0.8e9) + 10e-6)
    assert part("tp_all_reduce", **layout, nvlink_domain=4) == pytest.approx(8 * 4 * ring)


def test_a_window_shortens_attention_in_its_layers_alone():
    assert part("attention", window=256, n_window_layers=6) == pytest.approx(3.5e-3 * (2 + 6 / 4))


def test_a_prediction_layer_is_one_more_layer_and_one_more_pass_through_the_head():
    assert seconds(n_mtp_layers=1) == pytest.approx(9 * (FORWARD + BACKWARD) + 2 * HEAD + optimizer(9))


def test_the_head_takes_the_place_of_the_layer_that_the_last_stage_lacks():
    assert part("head", n_gpus=3, pp=3, global_batch=3) == pytest.approx(3 * 0.2 * HEAD, rel=1e-3)
