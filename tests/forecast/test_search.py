from itertools import combinations_with_replacement, product

import numpy as np
import polars as pl
import pytest

from calib.forecast.search import deployments as search
from calib.forecast.search.deployments import search_deployments
from calib.forecast.search.layouts import island_options
from calib.warehouse.errors import InputError
from tests.forecast.builders import figures, job_of, predict, report_of, runs

BATCH, PARAMS = 12, 4e8
POOLS = {"h100": (2, 7.0), "a100": (2, 2.0)}  # nodes of two GPUs, and each node's price
MODEL = {"n_layers": 2, "d_model": 4096, "n_heads": 32, "vocab_size": 1024}
JOB = f"""
[model]
n_params = {PARAMS}
{chr(10).join(f"{key} = {value}" for key, value in MODEL.items())}
[training]
tokens = 1e9
seq_len = 2048
global_batch = {BATCH}
"""
DILOCO = "[diloco]\nlink_gbit = 100\nstride_steps = 4\noverlap_steps = 1\n[search]\nmax_islands = 3\n"


def pool(gpu, nodes, price):
    return f'[[island]]\ngpu = "{gpu}"\nnodes = {nodes}\ngpus_per_node = 2\nusd_per_node_hour = {price}\n'


def scenario(pools=POOLS, diloco=DILOCO):
    return JOB + diloco + "".join(pool(gpu, *terms) for gpu, terms in pools.items())


def found_in(text, keep=0.99):
    return search_deployments(*job_of(text), keep)


def fastest_steps():
    """The best time of each island for each share of the batch, from a table of every layout."""
    keys = ("gpu", "n_gpus", "tp", "pp", "sharding", "micro_batch", "global_batch")
    shardings = ("none", "zero1", "shard_grad_op", "full_shard", "hybrid_shard")
    grid = product(POOLS, (2, 4), (1, 2), (1, 2), shardings, (1, 2, 4, 8), range(1, 2 * BATCH + 1))
    table = predict(
        runs(
            *(
                MODEL
                | {"seq_len": 2048, "gpus_per_node": 2, "sequence_parallel": row[2] > 1}
                | dict(zip(keys, row, strict=True))
                for row in grid
            )
        )
    )
    table = table.filter(pl.col("n_gpus") // pl.col("tp") // pl.col("pp") * pl.col("micro_batch") <= BATCH)
    return {
        (gpu, nodes, share): rows.filter(pl.col("global_batch") >= share)["predicted_step_time_s"].min()
        for gpu, nodes in product(POOLS, (1, 2))
        for rows in [table.filter(gpu=gpu, n_gpus=2 * nodes)]
        for share in range(1, BATCH + 1)
    }


def brute_force():
    best, kinds = fastest_steps(), list(product(POOLS, (1, 2)))
    for islands in (each for count in (1, 2, 3) for each in combinations_with_replacement(kinds, count)):
        if any(sum(nodes for gpu, nodes in islands if gpu == name) > most for name, (most, _) in POOLS.items()):
            continue
        splits = (shares for shares in product(range(1, BATCH + 1), repeat=len(islands)) if sum(shares) == BATCH)
        inner = min(
            max(best[*island, share] for island, share in zip(islands, shares, strict=True)) for shares in splits
        )
        exchange = 2 * (len(islands) - 1) / len(islands) * 2 * PARAMS / 12.5e9
        rate = BATCH * 2048 / (inner + max(0, exchange - inner) / 4)
        yield rate, sum(nodes * POOLS[gpu][1] for gpu, nodes in islands) * 1e9 / rate / 3600


def test_the_front_is_that_of_brute_force():
    everything = set(brute_force())
    front = [
        (r, c) for r, c in everything if not any(r2 >= r and c2 <= c and (r2, c2) != (r, c) for r2, c2 in everything)
    ]
    assert len(front) > 2
    found = found_in(scenario()).front.select("tokens_per_s", "cost_usd").to_numpy()
    assert found == pytest.approx(np.array(sorted(front, reverse=True)))


def test_the_choice_is_the_cheapest_that_keeps_enough_and_flips_at_the_prices_given():
    def choice(price):
        front = found_in(scenario(POOLS | {"h100": (2, price)}), keep=0.3).front
        fast_enough = front.filter(pl.col("tokens_per_s") >= 0.3 * front["tokens_per_s"].max())
        assert front["choice"][0].startswith("fastest")
        assert fast_enough.sort("cost_usd")["choice"][0].endswith("cheapest")
        return fast_enough.sort("cost_usd").row(0, named=True)

    chosen = choice(7.0)
    fall = 1 + chosen["h100_sxm_flip_down_pct"] / 100
    assert choice(7 * fall * 1.001)["plan"] == chosen["plan"] != choice(7 * fall * 0.999)["plan"]


def test_a_price_flips_the_choice_where_two_bills_cross():
    bills = np.array([[60.0, 40.0], [90.0, 20.0], [20.0, 100.0]])
    assert search.price_flips(bills, bills[0], 0) == pytest.approx((-1 / 3, 0.5))
    assert search.price_flips(bills[:1], bills[0], 1) == (None, None)


def test_a_found_plan_written_as_a_scenario_gives_the_same_figures():
    failures = "[reliability]\nfailures_per_gpu_day = 0.01\ncheckpoint_s = 300\n"
    best = found_in(scenario({"h100": (2, 7.0)}, diloco=failures)).front.row(0, named=True)
    settings = (each.split("=") for each in best["plan"].partition("(")[2].partition(";")[0].split())
    layout = "".join(
        f"{key} = {value if value.isdigit() or value == 'true' else repr(value)}\n" for key, value in settings
    )
    again = figures(
        report_of(JOB + failures + pool("h100", best["h100_sxm_nodes"], 7.0) + "[island.layout]\n" + layout)
    )
    assert (again["tokens_per_s"], again["cost_usd"], again["fits"]) == pytest.approx(
        (best["tokens_per_s"], best["cost_usd"], 1)
    )


def test_settings_that_the_scenario_gives_stay_fixed():
    plans = found_in(scenario() + "[layout]\ntp = 2\nzero_stage = 3").front["plan"]
    assert plans.str.contains("tp=2").all()
    assert plans.str.contains("full_shard").all()


def test_plans_that_do_not_fit_are_left_out():
    front = found_in(scenario().replace("[training]", "[training]\nstate_bytes_per_param = 500")).front
    assert front["n_gpus"].min() == 4  # 186 GiB of state needs more than two GPUs
    assert not front["plan"].str.contains("1 node").any()


def test_without_diloco_there_is_one_island():
    found = found_in(scenario(diloco=""))
    assert found.front["islands"].max() == 1
    assert any("one island" in note for note in found.notes)


def test_a_large_pool_is_drawn_several_nodes_at_a_time(monkeypatch):
    monkeypatch.setattr(search, "MOST_SIZES", 2)
    found = found_in(scenario({"h100": (4, 7.0)}))
    assert set(found.front["h100_sxm_nodes"]) == {2, 4}
    assert any("2 at a time" in note for note in found.notes)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("usd_per_node_hour = 2.0", "", "needs usd_per_node_hour"),
        ("seq_len = 2048", "", "needs seq_len"),
        ("[training]", "[training]\nstate_bytes_per_param = 5000", "no layout fits"),
        ("[search]", "[reliability]\nfailures_per_gpu_day = 1\ncheckpoint_s = 1e6\n[search]", "failures come faster"),
    ],
)
def test_a_search_that_cannot_succeed_says_why(old, new, words):
    with pytest.raises(InputError, match=words):
        found_in(scenario().replace(old, new))


@pytest.mark.parametrize(("layers", "stages"), [(4, {1, 2, 4}), (6, {1, 2}), (15, {1, 2, 4})])
def test_stages_so_uneven_that_their_mean_flatters_them_are_not_tried(layers, stages):
    job, forecaster = job_of(JOB.replace("n_layers = 2", f"n_layers = {layers}") + pool("h100", 2, 1.0))
    (option,) = island_options(job, 0, [2], forecaster, BATCH)
    assert set(option.layouts["pp"]) == stages


def test_a_search_splits_experts_and_long_sequences_and_spans_nodes_inside_an_nvlink_domain():
    text = JOB.replace("[training]", "n_experts = 4\nexperts_per_token = 2\n[training]").replace("2048", "32768")
    job, forecaster = job_of(text + pool("gb200", 4, 1.0))
    (option,) = island_options(job, 0, [4], forecaster, BATCH)
    tried = {name: set(option.layouts[name]) for name in ("ep", "cp", "tp")}
    assert tried == {"ep": {1, 2, 4}, "cp": {1, 2, 4}, "tp": {1, 2, 4, 8}}
