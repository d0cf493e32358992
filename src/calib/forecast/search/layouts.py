"""The layouts that an island of a given size could use, and the best of them for each share of the batch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from calib.forecast.correction.forecaster import Forecaster
from calib.forecast.correction.selection import AppliedCorrection
from calib.forecast.report.batch_split import Staircase, staircase
from calib.forecast.report.footprint import job_state_gib
from calib.forecast.report.job_step import lines_of
from calib.forecast.report.warnings import stages_are_even
from calib.forecast.scenario.columns import DATA_RANKS, SETTLED_BY, ceil_div
from calib.forecast.scenario.defaults import resolve_plans
from calib.forecast.scenario.job import Job, ResolvedIsland
from calib.forecast.step.config_arrays import PlanArrays
from calib.forecast.step.memory import activations_gib, usable_gib
from calib.warehouse.errors import InputError

col = pl.col

MICRO_BATCHES = (1, 2, 4, 8, 16, 32)
SHARDINGS = ("none", "zero1", "shard_grad_op", "full_shard", "hybrid_shard")
INTERLEAVES = (1, 2, 4)
MOST_TP, MOST_CP = 16, 64
FEWEST_CP_TOKENS = 8192  # of a sequence on each rank: a shorter one is not split
# The settings of a plan, each with the value that goes without saying.
USUAL = {
    "dp": None, "tp": 1, "pp": 1, "cp": 1, "ep": 1, "pp_interleave": 1, "sequence_parallel": False, "sharding": "none",
    "recompute": "none", "micro_batch": None,
}  # fmt: skip
DESCRIBED = tuple(USUAL)


@dataclass(frozen=True, slots=True)
class Option:
    """An island that a pool could give."""

    pool: int
    nodes: int
    stairs: Staircase
    layouts: pl.DataFrame  # the columns of DESCRIBED, and each layout's `spread`
    correction: AppliedCorrection


def _divisors(count: int) -> list[int]:
    return [each for each in range(1, count + 1) if count % each == 0]


def _choices(job: Job, pool: ResolvedIsland) -> dict[str, Sequence[Any]]:
    """The values to try of each setting that the scenario leaves open. Tensor parallelism stays on NVLink."""
    shape, length = job.architecture, job.scenario.training.seq_len or 1
    layers, experts = (shape.n_layers + (shape.n_mtp_layers or 0), shape.n_experts or 1) if shape else (1, 1)
    powers = [2**power for power in range(MOST_CP.bit_length())]
    unfused = job.plan(pool.run)["attention_kernel"].item() == "unfused"
    choices: dict[str, Sequence[Any]] = {
        "tp": sorted(
            {*_divisors(pool.gpus_per_node), *(tp for tp in powers if tp <= min(MOST_TP, pool.nvlink_domain))}
        ),
        "pp": [pp for pp in range(1, layers + 1) if stages_are_even(layers, pp)],
        "cp": [cp for cp in powers if cp == 1 or (length % cp == 0 and length // cp >= FEWEST_CP_TOKENS)],
        "ep": _divisors(experts),
        "pp_interleave": INTERLEAVES,
        "sharding": SHARDINGS,
        "recompute": ("none", "selective", "full") if unfused else ("none", "full"),  # flash keeps no scores anyway
        "micro_batch": MICRO_BATCHES,
    }
    stated = {column.name for column in pool.run if column.count()}
    return {name: values for name, values in choices.items() if not {name, SETTLED_BY.get(name)} & stated}


def _candidates(job: Job, pool: ResolvedIsland, sizes: Sequence[int], batch: int) -> pl.DataFrame:
    """Resolved plans with a full pipeline, for each size of island and each layout that divides it."""
    gpus = [min(nodes * pool.gpus_per_node, pool.n_gpus) for nodes in sizes]
    choices = {"n_gpus": gpus, **_choices(job, pool)}
    rows = pool.run.select(*dict.fromkeys((*choices, *DESCRIBED, "n_layers", "n_heads")))
    tp, pp, cp, ep, chunks, micro_batch = (
        col(name).fill_null(1) for name in ("tp", "pp", "cp", "ep", "pp_interleave", "micro_batch")
    )
    replicas = col("n_gpus") // (tp * pp * cp)
    divides = (col("n_gpus") % (tp * pp * cp) == 0) & (col("n_gpus") // pp % ep == 0) & (col("n_heads") % tp == 0)
    every_chunk_has_a_layer = (chunks * pp <= col("n_layers")) & (
        (chunks == 1) | (pp > 1) | ("pp_interleave" not in choices)
    )
    for name, values in choices.items():
        rows = rows.drop(name).join(pl.DataFrame({name: values}), how="cross", maintain_order="left_right")
        rows = rows.filter(divides, every_chunk_has_a_layer)
    rows = rows.filter(replicas * micro_batch <= batch).with_columns(
        col("sequence_parallel").fill_null(tp > 1), global_batch=replicas * pp * micro_batch, grad_accum=None
    )
    plans = resolve_plans(rows.join(pool.run.drop(rows.columns), how="cross", maintain_order="left"), job.catalogue)
    # In one NVLink domain, hybrid sharding is full sharding.
    is_new = (col("sharding") != "hybrid_shard") | (col("fsdp_group") < DATA_RANKS) | ("sharding" not in choices)
    return plans.filter(is_new)


def _fitting(job: Job, pool: ResolvedIsland, plans: pl.DataFrame, batch: int) -> pl.DataFrame:
    """The plans that fit in memory, even if they are given the whole batch."""
    usable = usable_gib(pool.device)
    if usable is None:
        raise InputError(f"island {pool.name}: a search needs its memory. Add memory_gib to [island.datasheet].")
    busiest = PlanArrays.of(plans.with_columns(micro_batches=ceil_div(pl.lit(batch), col("dp") * col("micro_batch"))))
    return plans.filter(job_state_gib(job) + pl.Series(activations_gib(busiest)) <= usable)


def island_options(
    job: Job, pool_number: int, sizes: Sequence[int], forecaster: Forecaster, batch: int
) -> list[Option]:
    """An option for each number of nodes on which some layout fits."""
    pool = job.sites[pool_number]
    candidates = _candidates(job, pool, sizes, batch)
    sound = candidates.filter(col("refusal").is_null())
    forecasts, uncosted = forecaster.forecast(_fitting(job, pool, sound, batch))
    refusals = uncosted["refusal"] if len(sound) else candidates["refusal"]
    if not forecasts and len(refusals):
        raise InputError(f"island {pool.name}: {refusals[0]}.")
    options = []
    for forecast in forecasts:
        lines, node_counts = lines_of(forecast), np.ceil(forecast.costed.plans.n_gpus / pool.gpus_per_node)
        kept = {nodes: node_counts == nodes for nodes in sizes if nodes in node_counts}
        stairs = {nodes: staircase(lines.only(own), batch) for nodes, own in kept.items()}
        # Only a layout that is the best for some batch needs its interval.
        best, spread = np.zeros(len(node_counts), bool), np.full(len(node_counts), np.nan)
        for nodes, own in kept.items():
            best[np.flatnonzero(own)[stairs[nodes].layouts]] = True
        spread[best] = replace(forecast, costed=forecast.costed.only(best)).spread
        layouts = forecast.costed.rows.select(DESCRIBED).with_columns(spread=spread)
        options += [
            Option(pool_number, nodes, stairs[nodes], layouts.filter(own), forecast.correction)
            for nodes, own in kept.items()
        ]
    return options
