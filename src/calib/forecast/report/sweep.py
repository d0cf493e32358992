"""The step at a range of batch sizes: where communication gives way to compute."""

from dataclasses import replace
from typing import Any

import polars as pl

from calib.forecast.correction.forecaster import Forecaster
from calib.forecast.report.footprint import memory_of
from calib.forecast.report.job_step import JobStep, checked_plan, model_step
from calib.forecast.report.report import check_islands
from calib.forecast.scenario.columns import LARGEST_COUNT
from calib.forecast.scenario.job import Job
from calib.forecast.step.schedule import BOTTLENECKS
from calib.warehouse.columns import FLAG, REAL, TEXT, WHOLE, Schema
from calib.warehouse.errors import InputError

FEWEST_DOUBLINGS = 7
BEYOND_THE_SCENARIO = 4  # times its batch

SWEEP_COLUMNS: Schema = {
    **dict.fromkeys(("global_batch", "batch_tokens", "micro_batch"), WHOLE),
    **dict.fromkeys(("step_time_s", "low_s", "high_s", "tokens_per_s", "mfu"), REAL),
    **{f"{kind}_s": REAL for kind in BOTTLENECKS},
    "bottleneck": TEXT,
    "fits": FLAG,
}


def sweep_batch(job: Job, forecaster: Forecaster) -> pl.DataFrame:
    """The step as the batch doubles from one sequence for each replica."""
    check_islands(job)
    if why_not := job.why_no_step(needs_batch=False):
        raise InputError(f"there is no step to sweep: {why_not}.")
    replicas = sum(checked_plan(job, site)["dp"].item() for site in job.sites)
    own = max(replicas, job.sequences or 0)
    doublings = max(FEWEST_DOUBLINGS, (BEYOND_THE_SCENARIO * own // replicas).bit_length())
    batches = sorted({own, *(replicas << times for times in range(doublings))})
    rows = [
        _row(model_step(_with_micro_batches_up_to(job, batch // replicas), forecaster, batch), batch)
        for batch in batches
        if batch <= LARGEST_COUNT
    ]
    return pl.DataFrame(rows, SWEEP_COLUMNS)


def _with_micro_batches_up_to(job: Job, most: int) -> Job:
    """The micro-batch grows with the batch, until it is the scenario's."""
    smaller = pl.col("micro_batch").clip(upper_bound=most)
    return replace(job, sites=tuple(replace(site, run=site.run.with_columns(smaller)) for site in job.sites))


def _row(step: JobStep, batch: int) -> dict[str, Any]:
    job, kinds = step.job, step.by_bottleneck()
    tokens, peak = batch * (job.scenario.training.seq_len or 0), job.peak_flops(job.sites)
    fits = [memory_of(job, island.site, island.forecast.costed.rows).fits for island in step.islands]
    return {
        "global_batch": batch,
        "batch_tokens": tokens,
        "micro_batch": step.slowest.forecast.costed.rows["micro_batch"].item(),
        "step_time_s": step.seconds,
        "low_s": step.seconds / step.spread,
        "high_s": step.seconds * step.spread,
        "tokens_per_s": tokens / step.seconds,
        "mfu": peak and tokens * (job.flops_per_token or 0) / step.seconds / peak,
        **{f"{kind}_s": seconds for kind, seconds in kinds.items()},
        "bottleneck": max(kinds, key=kinds.__getitem__),
        "fits": None if None in fits else all(fits),
    }
