"""The closed form, against steps that are worked on paper."""

import pytest

from tests.forecast.builders import on_paper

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


def test_fp8_speeds_up_the_layers_gemms_alone():
    assert seconds() - seconds(precision="fp8") == pytest.approx(0.4 * 8 * 3 * GEMMS)


def test_the_host_sets_the_pace_of_short_passes():
    forward, backward = (FORWARD**4 + 1e-3**4) ** 0.25, (BACKWARD**4 + 1.5e-3**4) ** 0.25
    assert seconds(launches=True) == pytest.approx(8 * (forward + backward) + HEAD + optimizer(8) + 5e-3)


def test_uneven_stages_count_as_the_mean_stage():
    assert on_paper(n_gpus=3, pp=3, global_batch=3).by_part()["gemm"].item() == pytest.approx(3 * 8 / 3 * 3 * GEMMS)
