"""Failures and checkpoints: how much of the wall clock trains the model."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from calib.forecast.report.metrics import SECONDS_PER_HOUR, Evidence, Figure, Finding
from calib.forecast.scenario.job import Job
from calib.forecast.step.op_costs import BYTES_PER_GB

HOURS_PER_DAY = 24
FIRST_ORDER_GOODPUT = 0.75  # below this, failures during saves and restarts matter, and the formula ignores them


@dataclass(frozen=True, slots=True)
class Overhead:
    """The wall clock over the runtime. It is infinite if the run never gets anywhere."""

    factor: float
    evidence: Evidence
    basis: str


def checkpoint_bytes(job: Job) -> float | None:
    """The size of one checkpoint."""
    return job.n_params and job.n_params * job.scenario.training.checkpoint_bytes_per_param


def _save_s(job: Job) -> float | None:
    settings, size = job.scenario.reliability, checkpoint_bytes(job)
    if settings.storage_gb_per_s and size:
        return size / BYTES_PER_GB / settings.storage_gb_per_s
    return settings.checkpoint_s


def _mtbf_s(job: Job, n_gpus: int) -> float | None:
    failures_per_day = n_gpus * (job.scenario.reliability.failures_per_gpu_day or 0)
    return HOURS_PER_DAY * SECONDS_PER_HOUR / failures_per_day if failures_per_day else None


def _interval_and_goodput(job: Job, n_gpus: int) -> tuple[float, float] | None:
    """Young and Daly's best interval between checkpoints, and the share of the time that it leaves for training."""
    save_s, mtbf_s = _save_s(job), _mtbf_s(job, n_gpus)
    if not (save_s and mtbf_s and math.isfinite(mtbf_s)):
        return None
    interval_s = math.sqrt(2 * save_s * mtbf_s)
    return interval_s, max(
        0.0, 1 - save_s / interval_s - (interval_s / 2 + job.scenario.reliability.restart_s) / mtbf_s
    )


def overhead(job: Job, n_gpus: int) -> Overhead:
    """What failures add to a run on so many GPUs."""
    replay = job.scenario.reliability.replay_fraction
    if replay is not None:
        return Overhead(1 + replay, "exact", "× (1 + replay_fraction)")
    if found := _interval_and_goodput(job, n_gpus):
        return Overhead(1 / found[1] if found[1] else math.inf, "estimate", "/ goodput")
    return Overhead(1.0, "exact", "with no failures counted")


def reliability_figures(job: Job) -> Iterator[Finding]:
    """The time between failures, the best checkpoint interval and the goodput."""
    mtbf_s, found = _mtbf_s(job, job.n_gpus), _interval_and_goodput(job, job.n_gpus)
    if mtbf_s:
        yield Figure("mtbf_h", mtbf_s / SECONDS_PER_HOUR, "h", "exact", "24 / (GPUs × failures_per_gpu_day)")
    if found is None:
        if mtbf_s and job.scenario.reliability.replay_fraction is None:
            yield "Failures are not in the wall clock or the cost: add checkpoint_s to [reliability]."
        return
    interval_s, goodput = found
    save = f"Young and Daly: √(2 × save × MTBF), with a save of {_save_s(job):.4g} s"
    yield Figure("checkpoint_interval_s", interval_s, "s", "exact", save)
    first_order = "1 − save/interval − (interval/2 + restart)/MTBF, to first order"
    yield Figure("goodput", goodput, "fraction", "estimate", first_order)
    if not goodput:
        yield "Failures outpace recovery, so the run has no wall clock and no cost. Save and restart faster."
    elif goodput < FIRST_ORDER_GOODPUT:
        yield f"Failures cost {1 - goodput:.0%} of the time. Past a quarter, this first-order goodput is rough."
