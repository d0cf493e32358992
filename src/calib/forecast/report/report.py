"""All the figures of a scenario. Each appears when its inputs do."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import polars as pl

from calib.forecast.correction.forecaster import Forecaster
from calib.forecast.report.footprint import footprint_figures
from calib.forecast.report.job_step import JobStep, UncostedError, checked_plan, exchange_s, model_step
from calib.forecast.report.metrics import SECONDS_PER_HOUR, Figure, Finding, as_frame
from calib.forecast.report.reliability import reliability_figures
from calib.forecast.report.throughput import (
    Throughput,
    bill_figures,
    envelope_throughput,
    island_figures,
    measured_throughput,
    measurement_warnings,
    modelled_throughput,
    step_figures,
    throughput_figures,
    with_stalls,
)
from calib.forecast.report.warnings import batch_warnings, correction_warnings, input_warnings
from calib.forecast.scenario.job import Job
from calib.forecast.step import diloco
from calib.warehouse.errors import InputError

STALL_WORTH_A_WARNING = 0.01  # of the stride
AT_PEAK = "a lower bound at 100% MFU, which no run reaches: real ones take 2 to 5 times as long, or more"


@dataclass(frozen=True, slots=True)
class Report:
    """A scenario's figures and warnings, and its modelled step or the reason why it has none."""

    figures: pl.DataFrame
    warnings: tuple[str, ...]
    step: JobStep | None
    why_no_step: str | None


def check_islands(job: Job) -> None:
    """Refuse islands that can't train together."""
    if len(job.sites) > 1 and not job.scenario.diloco:
        raise InputError("several islands need a [diloco] table, with link_gbit and stride_steps at least.")
    for site in job.sites:
        checked_plan(job, site)


def forecast_job(job: Job, forecaster: Forecaster) -> Report:
    """Forecast a job."""
    check_islands(job)
    step, why_not = None, job.why_no_step()
    if why_not is None and job.sequences:
        try:
            step = model_step(job, forecaster, job.sequences)
        except UncostedError as error:
            why_not = str(error)
    warnings = [*input_warnings(job), *((*batch_warnings(step), *correction_warnings(step)) if step else ())]
    findings = [*warnings, *_findings(job, step, why_not)]
    figures = as_frame(each for each in findings if isinstance(each, Figure) and math.isfinite(each.value))
    return Report(figures, tuple(each for each in findings if isinstance(each, str)), step, why_not)


def _findings(job: Job, step: JobStep | None, why_no_step: str | None) -> Iterator[Finding]:
    measured, envelope = measured_throughput(job), envelope_throughput(job)
    modelled = modelled_throughput(step, job.batch_tokens) if step and job.batch_tokens else None
    speed = measured or modelled
    if speed:
        yield from _speed_figures(job, speed, step)
    if measured:
        yield from measurement_warnings(job, measured)
    if step and modelled:
        if measured:
            yield modelled.figure("modelled_step_time_s", step.seconds, "s", modelled.basis)
        yield from step_figures(step)
    # With no step and no assumed efficiency, nothing but the peaks stands behind a time or a cost: those come last.
    at_peak = speed is None and envelope is not None and job.scenario.assumed.mfu == 1
    best = speed or (envelope and with_stalls(job, envelope))
    if best and not at_peak:
        yield from bill_figures(job, best)
    yield from reliability_figures(job)
    if job.scenario.diloco:
        yield from _diloco_figures(job, step, envelope)
    yield from _flops_figures(job)
    if envelope and not at_peak:
        yield from _envelope_figures(job, envelope)
    yield from footprint_figures(job, step)
    if envelope and best and at_peak:
        bounds = [*_envelope_figures(job, envelope), *bill_figures(job, replace(best, caveat=AT_PEAK))]
        if bounds:
            yield f"Each time and cost here is {AT_PEAK}. Set mfu in [assumed], or model the step: {why_no_step}."
        yield from bounds
    if step and speed and len(step.islands) > 1:
        for island in step.islands:
            yield from island_figures(job, island, speed)


def _speed_figures(job: Job, speed: Throughput, step: JobStep | None) -> Iterator[Figure]:
    if job.batch_tokens:
        yield speed.figure("step_time_s", job.batch_tokens / speed.tokens_per_s, "s", speed.basis)
    by_size = [(site, site.n_gpus / job.n_gpus) for site in job.sites]
    yield from throughput_figures(
        job, speed, [(each.site, each.share) for each in step.islands] if step else by_size, None
    )
    if tokens := job.scenario.training.tokens:
        hours = tokens / speed.tokens_per_s / SECONDS_PER_HOUR
        yield speed.figure("runtime_h", hours, "h", "tokens / tokens_per_s, with no failures")


def _flops_figures(job: Job) -> Iterator[Figure]:
    tokens, flops, shape = job.scenario.training.tokens, job.flops_per_token, job.architecture
    if tokens and flops:
        basis = "(6·N + 12·L·d·s)·D" if job.attention_flops_per_token else "6·N·D"
        experts = ", with N the active parameters" * (job.n_params != job.n_active_params)
        predicting = " and the MTP layers" * bool(shape and shape.n_mtp_layers)
        yield Figure("training_flops", tokens * flops, "FLOP", "exact", basis + experts + predicting)


def _envelope_figures(job: Job, envelope: Throughput) -> Iterator[Figure]:
    tokens = job.scenario.training.tokens
    if job.batch_tokens:
        yield envelope.figure("envelope_step_time_s", job.batch_tokens / envelope.tokens_per_s, "s", envelope.basis)
    if tokens:
        hours = tokens / envelope.tokens_per_s / SECONDS_PER_HOUR
        yield envelope.figure("envelope_runtime_h", hours, "h", envelope.basis)
        yield envelope.figure("envelope_gpu_hours", hours * job.n_gpus, "GPU-h", "envelope_runtime_h × GPUs")


def _diloco_figures(job: Job, step: JobStep | None, envelope: Throughput | None) -> Iterator[Finding]:
    settings = job.scenario.diloco
    if settings is None or len(job.sites) == 1:
        yield "[diloco] has no effect on one island."
        return
    cycle = "fragments × stride_steps; its effect on the loss is not modelled"
    yield Figure("outer_cycle_steps", settings.fragments * settings.stride_steps, "steps", "exact", cycle)
    if not (job.n_params and job.sites):
        return
    exchange = exchange_s(job)
    ring = f"ring all-reduce of one fragment among {len(job.sites)} islands"
    yield Figure("exchange_s", exchange, "s", "estimate", ring)
    bounded_s = job.batch_tokens / envelope.tokens_per_s if envelope and job.batch_tokens else None
    inner_s = step.slowest.seconds if step else bounded_s
    if inner_s is None:
        return
    stall = diloco.stall_s(settings, exchange, inner_s).item()
    basis = f"once a stride: the exchange, less {settings.overlap_steps} overlapped steps of {inner_s:.3g} s"
    figure = Figure("stall_s", stall, "s", "estimate" if step else "bound", basis)
    share = stall / (stall + settings.stride_steps * inner_s)
    yield from (figure, replace(figure, name="stall_share", value=share, unit="fraction", basis="of the stride"))
    if share > STALL_WORTH_A_WARNING:
        cure = diloco.cure(settings, job.n_params, len(job.sites), inner_s)
        yield f"The islands stall for {share:.0%} of the time. {cure}"
