"""The layouts that an island of a given size could use, and the best of them for each share of the batch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from calib.forecast.correction.forecaster import AppliedCorrection, Forecast, Forecaster
from calib.forecast.report.batch_split import Staircase, staircase
from calib.forecast.report.job_step import lines_of
from calib.forecast.report.warnings import stages_are_even
from calib.forecast.scenario.defaults import SETTLED_BY, resolve_plans
from calib.forecast.scenario.job import Job, ResolvedIsland
from calib.forecast.step.memory import activations_gib, state_gib, usable_gib
from calib.warehouse.errors import InputError

col = pl.col

MICRO_BATCHES = (1, 2, 4, 8, 16, 32)
SHARDINGS = ("none", "zero1", "shard_grad_op", "full_shard")
INTERLEAVES = (1, 2, 4)
DESCRIBED = ("dp", "tp", "pp", "pp_interleave", "sharding", "recompute", "micro_batch")


@dataclass(frozen=True, slots=True)
class Option:
    """An island that a pool could give."""

    pool: int
    nodes: int
    stairs: Staircase
    layouts: pl.DataFrame  # the columns of DESCRIBED, and each layout's `spread`
    correction: AppliedCorrection


def _choices(job: Job, pool: ResolvedIsland) -> dict[str, Sequence[Any]]:
    """The values to try of each setting that the scenario leaves open. Tensor parallelism stays inside a node."""
    layers = job.architecture.n_layers if job.architecture else 1
    unfused = job.plan(pool.run)["attention_kernel"].item() == "unfused"
    choices: dict[str, Sequence[Any]] = {
        "tp": [tp for tp in range(1, pool.gpus_per_node + 1) if pool.gpus_per_node % tp == 0],
        "pp": [pp for pp in range(1, layers + 1) if stages_are_even(layers, pp)],
        "pp_interleave": INTERLEAVES,
        "sharding": SHARDINGS,
        "recompute": ("none", "selective", "full") if unfused else ("none", "full"),  # flash keeps no scores anyway
        "micro_batch": MICRO_BATCHES,
    }
    stated = {column.name for column in pool.run if column.count()}
    return {name: values for name, values in choices.items() if not {name, SETTLED_BY.get(name)} & stated}


def _candidates(job: Job, pool: ResolvedIsland, sizes: Sequence[int], batch: int) -> pl.DataFrame:
    """Resolved plans with a full pipeline, for each size of island and each layout that divides it."""
    rows = pool.run.with_columns(grad_accum=None)
    tp, pp, cp = (col(name).fill_null(1) for name in ("tp", "pp", "cp"))
    gpus = [min(nodes * pool.gpus_per_node, pool.n_gpus) for nodes in sizes]
    for name, values in {"n_gpus": gpus, **_choices(job, pool)}.items():
        rows = rows.drop(name).join(pl.DataFrame({name: values}), how="cross", maintain_order="left_right")
        rows = rows.filter(col("n_gpus") % (tp * pp * cp) == 0)
    plans = resolve_plans(
        rows.with_columns(global_batch=col("n_gpus") // (tp * cp) * col("micro_batch")), job.catalogue
    )
    every_replica_works = col("dp") * col("micro_batch") <= batch
    every_chunk_has_a_layer = col("pp_interleave") * col("pp") <= col("n_layers")
    return plans.filter(every_replica_works, every_chunk_has_a_layer).unique(
        ("n_gpus", *DESCRIBED), maintain_order=True
    )


def _fitting(job: Job, pool: ResolvedIsland, forecast: Forecast, batch: int) -> np.typing.NDArray[np.bool_]:
    """Whether each plan fits in memory, even if it is given the whole batch."""
    usable, plans = usable_gib(pool.device), forecast.costed.plans
    if usable is None:
        raise InputError(f"island {pool.name}: a search needs its memory. Add memory_gib to [island.datasheet].")
    state = forecast.costed.rows.select(state_gib(job.n_params or 0, job.scenario.training.state_bytes_per_param))
    busiest = replace(plans, micro_batches=np.ceil(batch / (plans.dp * plans.micro_batch)))
    return np.asarray(state.to_series().to_numpy() + activations_gib(busiest) <= usable)


def island_options(
    job: Job, pool_number: int, sizes: Sequence[int], forecaster: Forecaster, batch: int
) -> list[Option]:
    """An option for each number of nodes on which some layout fits."""
    pool = job.sites[pool_number]
    candidates = _candidates(job, pool, sizes, batch)
    forecasts, refused = forecaster.forecast(candidates)
    if not forecasts and not refused.is_empty():
        raise InputError(f"island {pool.name}: {refused['refusal'][0]}.")
    options = []
    for forecast in forecasts:
        lines, fits = lines_of(forecast), _fitting(job, pool, forecast, batch)
        layouts = forecast.costed.rows.select(DESCRIBED).with_columns(spread=forecast.spread)
        for nodes in sizes:
            kept = fits & (np.ceil(forecast.costed.plans.n_gpus / pool.gpus_per_node) == nodes)
            if kept.any():
                stairs = staircase(lines.only(kept), batch)
                options.append(Option(pool_number, nodes, stairs, layouts.filter(kept), forecast.correction))
    return options
