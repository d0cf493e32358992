from collections import Counter, defaultdict
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calib.forecast.scenario.schema import Diloco
from calib.forecast.step import diloco
from calib.forecast.step import graph as step_graph
from calib.forecast.step.graph import add_step, stage_order
from calib.forecast.step.layer_costs import PRIOR_WIDTHS
from calib.timeline.graph import Graph
from calib.warehouse.errors import CalibError
from tests.forecast.builders import EXPERTS, on_paper


def graph_of(schedule):
    graph = Graph()
    add_step(graph, schedule, "island")
    return graph


def critical_parts(graph, lane=None):
    parts = Counter()
    for node in (graph.nodes[index] for index in graph.critical_path()):
        parts[node.part] += node.seconds * (lane in (None, node.lane))
    return parts


def test_the_longest_path_takes_the_slower_branch():
    graph = Graph()
    first = graph.add("first", "a", "gpu", "compute", 1, ())
    quick, slow = graph.add("quick", "a", "gpu", "compute", 2, first), graph.add("slow", "b", "gpu", "host", 5, first)
    graph.add("last", "a", "gpu", "compute", 1, quick + slow)
    assert graph.length_s == 7
    assert [graph.nodes[index].name for index in graph.critical_path()] == ["first", "slow", "last"]


def test_1f1b_warms_up_then_alternates():
    order = " ".join(f"{'FB'[turn.backward]}{turn.micro_batch}" for turn in stage_order(0, 3, 1, 4))
    assert order == "F0 F1 F2 B0 F3 B1 B2 B3"


@given(
    layout=st.fixed_dictionaries(
        {
            "dp": st.sampled_from([1, 4, 16]),
            "cp": st.sampled_from([1, 2]),
            "precision": st.sampled_from(["bf16", "fp8"]),
            "n_mtp_layers": st.integers(0, 1),
            **dict.fromkeys(("tp_overlap", "dp_overlap", "ep_overlap", "routed"), st.booleans()),
            "tp": st.sampled_from([1, 4]),
            "pp": st.integers(1, 5),
            "pp_interleave": st.integers(1, 3),
            "grad_accum": st.integers(1, 13),
            "sharding": st.sampled_from(["none", "zero1", "shard_grad_op", "full_shard", "hybrid_shard"]),
            "recompute": st.sampled_from(["none", "selective", "full"]),
            "vocab_size": st.sampled_from([128, 256_000]),
            "network_gbit_per_gpu": st.sampled_from([2.0, 400.0]),
            "launches": st.booleans(),
        }
    ),
    theta=st.lists(st.floats(-1, 1), min_size=len(PRIOR_WIDTHS), max_size=len(PRIOR_WIDTHS)),
)
def test_the_longest_path_is_the_closed_form(layout, theta):
    layout |= EXPERTS | {"ep": layout["dp"]} if layout["routed"] else {}
    schedule = on_paper(**layout, n_gpus=None, global_batch=None, theta=np.array(theta))
    assert graph_of(schedule).length_s == pytest.approx(schedule.step.item(), rel=1e-9)
    assert sum(schedule.by_part().values()).item() == pytest.approx(schedule.step.item(), rel=1e-9)


@pytest.mark.parametrize("gbit", [0.5, 400.0])
@pytest.mark.parametrize("seq_len", [8, 4096])
def test_the_time_by_part_is_that_of_the_critical_path(gbit, seq_len):
    layout = {"n_gpus": 16, "tp": 2, "global_batch": 16, "sharding": "full_shard", "attention_kernel": "unfused"}
    schedule = on_paper(**layout, launches=True, network_gbit_per_gpu=gbit, seq_len=seq_len)
    on_path = critical_parts(graph_of(schedule))
    for part, seconds in schedule.by_part().items():
        assert on_path[part] == pytest.approx(seconds.item(), abs=1e-12)


def test_the_bubble_is_the_wait_of_the_last_stage():
    schedule = on_paper(n_gpus=4, pp=4, global_batch=8, tied_embeddings=False)
    graph = graph_of(schedule)
    busy = sum(node.seconds for node in graph.nodes if node.lane == "island, stage 3")
    assert graph.length_s - busy == pytest.approx(3 * schedule.stage.item())


def test_a_large_step_is_drawn_in_blocks_of_the_same_length(monkeypatch):
    schedule = on_paper(n_gpus=2, pp=2, global_batch=4, launches=True)
    detailed = graph_of(schedule)
    monkeypatch.setattr(step_graph, "MOST_LAYER_PASSES", 10)
    blocks = graph_of(schedule)
    assert len(blocks.nodes) < len(detailed.nodes) / 2
    assert blocks.length_s == pytest.approx(detailed.length_s)


def test_a_step_too_large_to_draw_is_refused():
    with pytest.raises(CalibError, match="smaller batch"):
        graph_of(on_paper(global_batch=1_000_000))


def test_no_two_slices_of_a_stream_overlap_in_the_chrome_trace():
    schedule = on_paper(n_gpus=16, tp=2, pp=2, pp_interleave=2, global_batch=16, sharding="full_shard", launches=True)
    events = graph_of(schedule).chrome_trace()["traceEvents"]
    tracks = defaultdict(list)
    for event in (event for event in events if event["ph"] == "X"):
        tracks[event["pid"], event["tid"]].append((event["ts"], event["ts"] + event["dur"]))
    assert set(tracks) == {(event["pid"], event["tid"]) for event in events if event["name"] == "thread_name"}
    assert all(end <= start + 1e-6 for track in tracks.values() for (_, end), (start, _) in pairwise(sorted(track)))
    assert max(end for track in tracks.values() for _, end in track) == pytest.approx(1e6 * schedule.step.item())


@pytest.mark.parametrize(("overlap", "stride"), [(0, 1), (2, 5), (5, 5), (2, 500)])
def test_a_diloco_stall_is_what_the_overlap_does_not_hide(overlap, stride):
    slow, fast = on_paper(global_batch=2), on_paper()
    step_s = slow.step.item()
    settings = Diloco(link_gbit=1, stride_steps=stride, overlap_steps=overlap)
    graph = diloco.stride_graph(settings, 7 * step_s, {"slow": slow, "fast": fast})
    stalls = {node.lane: node.seconds for node in graph.nodes if node.name == "stall"}
    assert stalls == pytest.approx({"slow": (7 - overlap) * step_s, "fast": 7 * step_s - overlap * fast.step.item()})
    assert graph.length_s == pytest.approx((7 + stride - overlap) * step_s)
    assert graph.length_s == pytest.approx(stride * diloco.mean_step_s(settings, 7 * step_s, step_s).item())
