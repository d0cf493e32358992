"""What a job needs of its hardware: memory, traffic, storage and power."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import polars as pl

from calib.forecast.report.job_step import JobStep
from calib.forecast.report.metrics import Figure, Finding
from calib.forecast.report.reliability import checkpoint_bytes
from calib.forecast.scenario.job import Job, ResolvedIsland
from calib.forecast.step.config_arrays import ELEMENT_BYTES, EXPERT_SPLIT, PlanArrays
from calib.forecast.step.memory import USABLE_SHARE, activations_gib, state_gib, usable_gib
from calib.forecast.step.op_costs import BYTES_PER_GB
from calib.forecast.step.transfers import BYTES_PER_GBIT

BYTES_PER_TB = 1e12
WATTS_PER_MW = 1e6
ACTIVATIONS_DOUBT = 0.25  # of their estimate, which real runs often miss by this much and more


@dataclass(frozen=True, slots=True)
class Memory:
    """One rank's memory, in GiB. Activations are known only with an architecture and a micro-batch."""

    state: float
    activations: float | None
    usable: float | None

    @property
    def needed(self) -> float:
        """All that is known to be needed."""
        return self.state + (self.activations or 0)

    @property
    def fits(self) -> bool | None:
        """Whether that fits, if the device's memory is known."""
        return None if self.usable is None else self.needed <= self.usable

    @property
    def is_close(self) -> bool:
        """Whether an ordinary error in the activations would change the verdict."""
        return self.usable is not None and abs(self.usable - self.needed) < ACTIVATIONS_DOUBT * (self.activations or 0)


def job_state_gib(job: Job) -> pl.Expr:
    """Of a job's resolved plan: one rank's weights, gradients and optimizer state."""
    shape, total = job.architecture, float(job.n_params or 0)
    in_experts = shape.expert_share if shape else 0.0
    total += shape.mtp_params if shape else 0
    return state_gib(total, job.scenario.training.state_bytes_per_param, in_experts * total)


def memory_of(job: Job, site: ResolvedIsland, plan: pl.DataFrame) -> Memory:
    """The memory of one resolved plan."""
    state = plan.select(job_state_gib(job)).item()
    # With no batch, the pipeline is taken to be full.
    arrays = plan.with_columns(pl.col("micro_batches").fill_null(2 * pl.col("pp")))
    known = job.architecture and not job.has_unknown_experts and plan["seq_len"].item() and plan["micro_batch"].item()
    return Memory(state, activations_gib(PlanArrays.of(arrays)).item() if known else None, usable_gib(site.device))


def footprint_figures(job: Job, step: JobStep | None) -> Iterator[Finding]:
    """The checkpoint and the power of the job, then each island's memory and gradient traffic."""
    if size := checkpoint_bytes(job):
        yield Figure("checkpoint_tb", size / BYTES_PER_TB, "TB", "exact", "N × checkpoint_bytes_per_param")
    if job.sites and all(site.device.power_w for site in job.sites):
        watts = sum(site.n_gpus * (site.device.power_w or 0) for site in job.sites)
        yield Figure("gpu_power_mw", watts / WATTS_PER_MW, "MW", "bound", "GPUs × the datasheet's board power")
    if not job.n_params:
        return
    if not job.sites:
        yield from _state_alone(job)
    plans = (
        [island.forecast.costed.rows for island in step.islands] if step else [_plan(job, site) for site in job.sites]
    )
    findings = [
        _on_island(finding, site.name) if len(job.sites) > 1 else finding
        for site, plan in zip(job.sites, plans, strict=True)
        for finding in (*_memory_figures(job, memory_of(job, site, plan)), *_sync_figures(job, site, plan))
    ]
    fits = [each for each in findings if isinstance(each, Figure) and each.name == "fits"]
    if len(fits) == len(job.sites) > 1:
        yield replace(min(fits, key=lambda each: each.value), basis="on every island", island=None)
    yield from findings


def _plan(job: Job, site: ResolvedIsland) -> pl.DataFrame:
    return job.plan(site.run, global_batch=job.sequences if len(job.sites) == 1 else None)


def _on_island(finding: Finding, name: str) -> Finding:
    return replace(finding, island=name) if isinstance(finding, Figure) else f"Island {name}: {finding}"


def _state_figure(job: Job, gib: float) -> Figure:
    basis = f"N × {job.scenario.training.state_bytes_per_param:g} bytes over tp·pp, and over dp·cp where sharded"
    if job.architecture and job.architecture.n_experts:
        basis += "; experts over ep·pp"
    return Figure("state_gib_per_rank", gib, "GiB", "exact", basis)


def _state_alone(job: Job) -> Iterator[Figure]:
    """With no island, the state is known unless it is sharded over an unknown number of replicas."""
    gib = job.plan(job.run).select(job_state_gib(job))
    if gib.item() is not None:
        yield _state_figure(job, gib.item())


def _memory_figures(job: Job, memory: Memory) -> Iterator[Finding]:
    yield _state_figure(job, memory.state)
    if memory.activations is not None:
        basis = "kept for the backward pass on the fullest stage, with logits and FSDP's gathered weights"
        yield Figure("activations_gib_per_rank", memory.activations, "GiB", "estimate", basis)
    if memory.usable is None:
        return
    counted = "state alone, as activations aren't known" if memory.activations is None else "state and activations"
    yield Figure("usable_gib", memory.usable, "GiB", "estimate", f"{USABLE_SHARE:.0%} of the datasheet's memory")
    yield Figure("headroom_gib", memory.usable - memory.needed, "GiB", "estimate", f"usable_gib less {counted}")
    close = "; a close call, since activations are only roughly known: try a step" if memory.is_close else ""
    yield Figure("fits", bool(memory.fits), "yes/no", "estimate", f"{memory.needed:.4g} GiB of {counted}{close}")
    if not memory.fits:
        remedy = (
            "Shard the state, or raise tp, pp, ep or the number of GPUs"
            if memory.state > memory.usable
            else "Lower micro_batch, recompute, or shard more"
        )
        yield (
            f"The plan does not fit in memory: a rank needs {memory.needed:,.1f} GiB, which is "
            f"{memory.needed - memory.usable:,.1f} GiB more than the usable {memory.usable:,.1f}{close}. {remedy}."
        )


def _sync_figures(job: Job, site: ResolvedIsland, plan: pl.DataFrame) -> Iterator[Figure]:
    shape, element_bytes = job.architecture, plan.select(ELEMENT_BYTES).item()
    in_experts = shape.expert_share if shape else 0.0
    sent_bytes = 0.0
    for share, split in ((1 - in_experts, plan["tp"].item()), (in_experts, plan.select(EXPERT_SPLIT).item())):
        shards = split * plan["pp"].item()
        sent_bytes += 2 * (1 - shards / site.n_gpus) * element_bytes * share * (job.n_params or 0) / shards
    yardstick = "ring all-reduce of one rank's gradients; sharding moves more, at every micro-batch"
    yield Figure("gradient_sync_gb", sent_bytes / BYTES_PER_GB, "GB", "exact", yardstick)
    if site.n_gpus > site.nvlink_domain:
        gbit = plan["network_gbit_per_gpu"].item()
        rate, basis = (
            gbit * BYTES_PER_GBIT,
            f"at {'a' if plan['network_stated'].item() else 'an assumed'} line rate of {gbit:g} Gb/s",
        )
    else:
        rate, basis = (site.device.link_gb_per_s or 0) * BYTES_PER_GB, "at the datasheet's link rate"
    if rate:
        yield Figure("gradient_sync_s", sent_bytes / rate, "s", "bound", basis)
