import math
from collections import Counter
from itertools import islice

import pytest
from scipy.stats.qmc import Halton

from calib.measure.catalogue import Configuration, Decoder, catalogue
from calib.measure.groups import Process, groups, message_sizes
from calib.measure.spread import halton

MIB = 1 << 20


@pytest.fixture(scope="module")
def uncut():
    return catalogue(200, memory_bytes=math.inf, step_flops=math.inf)


def test_the_points_are_haltons():
    assert list(islice(halton(8), 3000)) == Halton(8, scramble=False).random(3000).tolist()


def test_every_configuration_is_a_distinct_model_that_can_be_built(uncut):
    assert len({each.name for each in uncut}) == 200
    for each in uncut:
        model = each.architecture
        assert model.d_model == model.n_heads * model.head_size
        assert model.n_heads % model.n_kv_heads == 0
        assert model.head_size in (64, 80, 96, 128, 256)
        assert 128 <= each.seq_len <= 8192


@pytest.mark.parametrize("count", [30, 200])
def test_any_start_of_the_catalogue_is_evenly_spread(uncut, count):
    thirds = Counter((each.architecture.d_model > 1024) + (each.architecture.d_model > 4096) for each in uncut[:count])
    assert all(abs(thirds[third] - count / 3) <= count / 10 for third in range(3))


def test_a_smaller_device_gets_the_same_configurations_that_it_can_hold(uncut):
    cut = catalogue(200, memory_bytes=16e9, step_flops=1e13)
    held = [each for each in uncut if each.memory_bytes <= 16e9 and each.step_flops <= 1e13]
    assert 0 < len(held) < len(cut) == 200
    assert cut[: len(held)] == held
    assert max(16 * each.architecture.weights for each in cut) < 16e9


def test_a_steps_flops_are_six_for_each_weight_and_token_plus_causal_attention():
    model = Decoder(n_layers=2, d_model=100, n_heads=2, n_kv_heads=2, d_ff=400, mlp="gelu", vocab_size=1000)
    weights, attention = 2 * 12 * 100**2 + 1000 * 100, 2 * 12 * 100 * 50 / 2
    assert Configuration(architecture=model, seq_len=50, micro_batch=3).step_flops == 150 * (6 * weights + attention)


def test_groups_double_inside_the_first_node_and_across_nodes():
    processes = [Process(node, f"host-{node}") for node in "abc" for _ in range(4)]
    found = groups(processes)
    assert [(len(group.ranks), group.nodes) for group in found] == [(2, 1), (4, 1), (8, 2), (2, 2), (12, 3), (3, 3)]
    assert (found[3].ranks, found[3].hosts) == ((0, 4), ("host-a", "host-b"))


def test_nodes_of_one_rank_have_no_group_inside_and_none_twice():
    assert [(group.ranks, group.nodes) for group in groups([Process("0", "pod"), Process("1", "pod")])] == [((0, 1), 2)]


def test_sizes_run_from_1_to_4_gib_in_equal_shares():
    assert (message_sizes(150, 8)[0], message_sizes(150, 8)[-1]) == (MIB, 150 * MIB)
    assert message_sizes(4096, 8)[-1] == 4 << 30
    assert all(size % (7 * 4) == 0 for size in message_sizes(150, 7))
    assert message_sizes(2, 2) == [MIB, 3 * MIB // 2]
