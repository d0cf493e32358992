"""How fast a job goes: measured, modelled or bounded, and the figures that follow from that."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from calib.forecast.report.job_step import IslandStep, JobStep, exchange_s
from calib.forecast.report.metrics import SECONDS_PER_HOUR, Evidence, Figure, Finding, weakest
from calib.forecast.report.reliability import overhead
from calib.forecast.scenario.job import FLOPS_PER_PARAM, PASSES, Job, ResolvedIsland
from calib.forecast.step import diloco
from calib.forecast.step.config_arrays import RECOMPUTED

BEST_PLAUSIBLE_MFU = 0.75  # above any published run of a dense transformer in 16 bits
LEAST_PLAUSIBLE_MFU = 0.01
LONG_CONTEXT_SHARE = 0.25  # of the FLOPs in attention, above which the two ways to count MFU are far apart
BILLING = "whole nodes × price × wall_clock_h"


@dataclass(frozen=True, slots=True)
class Throughput:
    """Tokens a second, and the evidence for them."""

    tokens_per_s: float
    evidence: Evidence
    basis: str
    spread: float | None = None
    caveat: str | None = None

    def figure(self, name: str, value: float, unit: str, basis: str, island: str | None = None) -> Figure:
        """A figure that is in proportion to the pace, or to its inverse."""
        return Figure(name, value, unit, self.evidence, basis, self.spread, island)


def measured_throughput(job: Job) -> Throughput | None:
    """The pace that `[measured]` gives."""
    measured = job.scenario.measured
    rates = {
        "tokens_per_s": measured.tokens_per_s,
        "tokens_per_s_per_gpu": (measured.tokens_per_s_per_gpu or 0) * job.n_gpus,
        "step_time_s": measured.step_time_s and (job.batch_tokens or 0) / measured.step_time_s,
    }
    return next((Throughput(rate, "measured", f"[measured] {key}") for key, rate in rates.items() if rate), None)


def envelope_throughput(job: Job) -> Throughput | None:
    """The pace of the datasheets' peaks, at the assumed efficiencies."""
    peak, flops, assumed = job.peak_flops(job.sites), job.flops_per_token, job.scenario.assumed
    if not (peak and flops):
        return None
    basis = (
        f"FLOPs / (GPUs × dense {job.precision} peak × mfu {assumed.mfu:g} × scaling {assumed.scaling_efficiency:g}); "
        "not a forecast"
    )
    return Throughput(peak * assumed.mfu * assumed.scaling_efficiency / flops, "bound", basis)


def with_stalls(job: Job, speed: Throughput) -> Throughput:
    """The pace of inner steps, slowed by DiLoCo's stalls."""
    if not (job.scenario.diloco and job.batch_tokens):
        return speed
    step_s = diloco.mean_step_s(job.scenario.diloco, exchange_s(job), job.batch_tokens / speed.tokens_per_s).item()
    return replace(speed, tokens_per_s=job.batch_tokens / step_s)


def _basis(island: IslandStep) -> str:
    return str(island.forecast.table()["basis"].item())


def modelled_throughput(step: JobStep, batch_tokens: float) -> Throughput:
    """The pace of the execution graph."""
    caveats = dict.fromkeys(
        each.forecast.correction.in_full for each in step.islands if each.forecast.correction.caveat
    )
    several = f"the slowest island, {step.slowest.site.name}, and its share of the stall"
    basis = several if len(step.islands) > 1 else f"critical path; {_basis(step.slowest)}"
    return Throughput(batch_tokens / step.seconds, "estimate", basis, step.spread, "; ".join(caveats) or None)


def _recomputed_flops(job: Job, site: ResolvedIsland) -> float:
    """A token's FLOPs that are done twice."""
    again = job.plan(site.run).select(**RECOMPUTED).row(0, named=True)
    if again["recomputes_all"]:
        return (job.flops_per_token or 0) / PASSES
    mlps, experts = job.architecture.active_mlp_params if job.architecture else (0, 0)
    params = again["recomputes_mlp"] * mlps + again["recomputes_experts"] * experts
    return float(FLOPS_PER_PARAM * params + again["recomputes_attention"] * job.attention_flops_per_token) / PASSES


def throughput_figures(
    job: Job, speed: Throughput, shares: Sequence[tuple[ResolvedIsland, float]], island: str | None
) -> Iterator[Figure]:
    """The rates of some islands, given each one's share of the job's tokens."""
    sites = [site for site, _ in shares]
    rate = speed.tokens_per_s * (sum(share for _, share in shares) if shares else 1.0)
    source = "[measured]" if speed.evidence == "measured" else "batch tokens / step_time_s"
    yield speed.figure("tokens_per_s", rate, "tokens/s", f"{source} × batch_share" if island else source, island)
    if sites:
        gpus = sum(site.n_gpus for site in sites)
        yield speed.figure("tokens_per_s_per_gpu", rate / gpus, "tokens/s", f"over {gpus:,} GPUs", island)
    peak, flops = job.peak_flops(sites), job.flops_per_token
    if peak and flops:
        again = speed.tokens_per_s * sum(share * _recomputed_flops(job, site) for site, share in shares)
        mfu, basis = rate * flops / peak, f"training FLOPs / dense {job.precision} peak"
        if (in_attention := job.attention_flops_per_token / flops) > LONG_CONTEXT_SHARE:
            basis += f"; {mfu * (1 - in_attention / 2):.2f} if causal attention counts half"
        yield speed.figure("mfu", mfu, "fraction", basis, island)
        yield speed.figure("hfu", (rate * flops + again) / peak, "fraction", "as mfu, with recomputation", island)


def measurement_warnings(job: Job, speed: Throughput) -> Iterator[str]:
    """A warning if the measured pace is one that the hardware makes unlikely."""
    peak, flops = job.peak_flops(job.sites), job.flops_per_token
    if peak and flops and not LEAST_PLAUSIBLE_MFU <= (mfu := speed.tokens_per_s * flops / peak) <= BEST_PLAUSIBLE_MFU:
        verdict = "implausible, and beyond the hardware" if mfu > 1 else "implausible"
        yield (
            f"{speed.basis} implies {mfu:.1%} MFU, which is {verdict}. Check n_params and the GPUs, and that "
            "tokens_per_s is the whole job's."
        )


def step_figures(step: JobStep) -> Iterator[Figure]:
    """Where the critical path goes, and where its costs came from."""
    yield _bottleneck(step.by_bottleneck(), None)
    for part, seconds in step.by_part().items():
        if seconds > 0:
            share = f"{seconds / step.seconds:.1%} of the critical path"
            yield Figure(f"time_{part}_s", seconds, "s", "estimate", share)
    if len(step.islands) == 1:
        yield _calibrated_share(step.slowest, None)


def island_figures(job: Job, island: IslandStep, speed: Throughput) -> Iterator[Figure]:
    """One of several islands' share, inner step and rates."""
    name, forecast = island.site.name, island.forecast
    yield Figure("batch_share", island.share, "fraction", "estimate", "by speed, in whole micro-batches", island=name)
    basis = f"inner step; {_basis(island)}"
    yield Figure("step_time_s", island.seconds, "s", "estimate", basis, forecast.spread.item(), name)
    shared = replace(speed, evidence=weakest(speed.evidence, "estimate"))
    yield from throughput_figures(job, shared, [(island.site, island.share)], name)
    yield _bottleneck({kind: seconds.item() for kind, seconds in forecast.schedule.by_bottleneck().items()}, name)
    yield _calibrated_share(island, name)


def _bottleneck(kinds: dict[str, float], island: str | None) -> Figure:
    largest = max(kinds, key=kinds.__getitem__)
    return Figure("bottleneck", kinds[largest] / sum(kinds.values()), "fraction", "estimate", largest, island=island)


def _calibrated_share(island: IslandStep, name: str | None) -> Figure:
    share, basis = island.forecast.calibrated_share.item(), island.forecast.sources()[0]
    return Figure("calibrated_share", share, "fraction", "estimate", basis, island=name)


def usd_per_hour(sites: Sequence[ResolvedIsland]) -> float | None:
    """The price of all nodes, if every island has one."""
    prices = [site.nodes * site.usd_per_node_hour for site in sites if site.usd_per_node_hour is not None]
    return sum(prices) if sites and len(prices) == len(sites) else None


def bill_figures(job: Job, speed: Throughput) -> Iterator[Finding]:
    """The wall clock and the cost of the whole run."""
    tokens, failures, price = job.scenario.training.tokens, overhead(job, job.n_gpus), usd_per_hour(job.sites)
    if not tokens or math.isinf(failures.factor):
        return
    hours = tokens / speed.tokens_per_s / SECONDS_PER_HOUR * failures.factor
    billed = replace(speed, evidence=weakest(speed.evidence, failures.evidence))
    warning = f"; {speed.caveat}" if speed.caveat and speed.evidence == "bound" else ""
    runtime = "the envelope's runtime" if speed.evidence == "bound" else "runtime_h"
    yield billed.figure("wall_clock_h", hours, "h", f"{runtime} {failures.basis}{warning}")
    if price is not None:
        yield billed.figure("cost_usd", hours * price, "USD", "; ".join(filter(None, (BILLING, speed.caveat))))
    elif any(site.usd_per_node_hour is not None for site in job.sites):
        yield "There is no cost, because not every island has a price."
