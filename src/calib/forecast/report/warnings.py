"""Inputs that are possible, but more likely mistakes."""

import math
from collections.abc import Iterator

from calib.forecast.report.job_step import JobStep
from calib.forecast.report.throughput import BEST_PLAUSIBLE_MFU
from calib.forecast.scenario.job import Job, ResolvedIsland
from calib.warehouse.errors import InputError

FEWEST_PARAMS = 1e5
SHAPE_TOLERANCE = 0.1  # between n_params and the count that the shape gives
MOST_FAILURES_PER_GPU_DAY = 0.02  # forty times Llama 3's rate
USD_PER_GPU_HOUR = (0.05, 50.0)
NETWORK_GBIT = (1.0, 3200.0)
# Far wider than real accelerators' figures: only a wrong unit falls outside.
DATASHEET_RANGES = {
    "peak_tflops": (0.01, 1e5),
    "memory_gib": (1.0, 1e4),
    "memory_gb_per_s": (50.0, 1e5),
    "link_gb_per_s": (5.0, 2e4),
    "power_w": (10.0, 1e4),
}
WORST_STAGE_EXCESS = 0.1  # of the deepest pipeline stage over the mean one
END_CHUNKS = 2  # the embedding and the head may each have a pipeline chunk with no layer
WORST_IDLE_SHARE = 0.02  # of a step's places for sequences


def input_warnings(job: Job) -> Iterator[str]:
    """A warning for each input that is implausible."""
    scenario, params, shape = job.scenario, job.n_params, job.architecture
    tokens, failures = scenario.training.tokens, scenario.reliability.failures_per_gpu_day
    if params and params < FEWEST_PARAMS:
        yield f"n_params = {params:g} is implausible: it is a plain count, such as 70e9."
    elif params and shape and not job.has_unknown_experts and abs(params / shape.n_params - 1) > SHAPE_TOLERANCE:
        yield f"n_params is {params:.4g}, but the shape has {shape.n_params:.4g}. Only the step follows the shape."
    if tokens and tokens < (job.batch_tokens or FEWEST_PARAMS):
        yield f"tokens = {tokens:g} is implausible, being less than a batch: it is a plain count, such as 15e12."
    if BEST_PLAUSIBLE_MFU < scenario.assumed.mfu < 1:
        yield f"[assumed] mfu = {scenario.assumed.mfu:g} is implausible: large runs reach 0.3 to 0.55."
    if failures and failures > MOST_FAILURES_PER_GPU_DAY:
        yield f"failures_per_gpu_day = {failures:g} is implausible: it is one GPU's rate, and Llama 3's was 0.00047."
    if (scenario.reliability.replay_fraction or 0) >= 1:
        yield "replay_fraction is implausible at 1 or more: it is a fraction, such as 0.01."
    if scenario.measured.step_time_s and not job.batch_tokens:
        yield "[measured] step_time_s is not used: it needs batch_tokens, or global_batch and seq_len."
    if scenario.measured.tokens_per_s_per_gpu and not job.sites:
        yield "[measured] tokens_per_s_per_gpu is not used: it needs an [[island]]."
    yield from _head_warnings(job)
    for island, site in zip(scenario.island, job.sites, strict=True):
        warnings = (*_island_warnings(job, site), *(_datasheet_warnings(site) if island.datasheet else ()))
        yield from (f"Island {site.name}: {warning}" for warning in warnings)


def _head_warnings(job: Job) -> Iterator[str]:
    shape = job.architecture
    if shape and shape.n_heads % shape.n_kv_heads:
        yield f"n_kv_heads = {shape.n_kv_heads} is implausible: it doesn't divide the {shape.n_heads} heads."
    if shape and shape.d_model % shape.n_heads and not (job.run["head_dim"].item() or shape.kv_lora_rank):
        yield f"{shape.n_heads} heads don't divide d_model {shape.d_model}, so head_dim is taken as {shape.head_size}."


def _island_warnings(job: Job, site: ResolvedIsland) -> Iterator[str]:
    price = (site.usd_per_node_hour or 0) / site.gpus_per_node
    if price and not USD_PER_GPU_HOUR[0] <= price <= USD_PER_GPU_HOUR[1]:
        yield f"${price:.3g} a GPU-hour is implausible. Is the price a node's or a GPU's?"
    gbit = site.stated("network_gbit_per_gpu")
    if gbit and not NETWORK_GBIT[0] <= gbit <= NETWORK_GBIT[1]:
        yield f"network_gbit_per_gpu = {gbit:g} is implausible. It is one GPU's, in Gb/s."
    if site.stated("tp", 1) > site.nvlink_domain:
        yield "tp spans nodes, so every layer waits for the network."
    if job.architecture:
        yield from _stage_warnings(
            job.architecture.n_layers + (job.architecture.n_mtp_layers or 0),
            site.stated("pp", 1),
            site.stated("pp_interleave", 1),
        )


def stages_are_even(n_layers: int, pp: int) -> bool:
    """Whether the mean stage, which the step is timed with, may stand for the deepest."""
    return math.ceil(n_layers / pp) * pp / n_layers - 1 <= WORST_STAGE_EXCESS


def _stage_warnings(n_layers: int, pp: int, chunks: int) -> Iterator[str]:
    if not stages_are_even(n_layers, pp):
        yield (
            f"the deepest stage has {math.ceil(n_layers / pp)} layers, but the step is timed with the mean of "
            f"{n_layers / pp:.3g}, so it is too fast. Choose a pp that divides the layers more evenly."
        )
    if pp > 1 and pp * chunks > n_layers + END_CHUNKS:
        yield f"pp {pp} × pp_interleave {chunks} is implausible, being more chunks than the {n_layers} layers."


def _datasheet_warnings(site: ResolvedIsland) -> Iterator[str]:
    for name, (least, most) in DATASHEET_RANGES.items():
        figure = getattr(site.device, name)
        values = figure.values() if isinstance(figure, dict) else [figure]
        if odd := [value for value in values if value and not least <= value <= most]:
            yield f"{name} = {odd[0]:g} is implausible. Is it in the unit that its name gives?"


def correction_warnings(step: JobStep) -> Iterator[str]:
    """A warning if the runs that correct the step are not those that were asked for, or don't agree."""
    corrections = (island.forecast.correction for island in step.islands)
    yield from dict.fromkeys(f"The step is {each.in_full}." for each in corrections if each.warns)


def batch_warnings(step: JobStep) -> Iterator[str]:
    """A warning if the batch leaves replicas idle, and an error if it contradicts `grad_accum`."""
    plans = [island.forecast.costed.plans for island in step.islands]
    places = sum(int((plan.dp * plan.micro_batch * plan.micro_batches).item()) for plan in plans)
    training, sequences = step.job.scenario.training, step.job.sequences or 0
    first = plans[0]
    if len(plans) == 1 and training.micro_batch and training.grad_accum not in (None, first.micro_batches.item()):
        raise InputError(
            f"dp {first.dp.item():.0f} × micro_batch {training.micro_batch} × grad_accum {training.grad_accum} is not "
            f"the batch of {sequences:,} sequences. Leave grad_accum out."
        )
    if 1 - sequences / places > WORST_IDLE_SHARE:
        yield (
            f"The batch of {sequences:,} sequences doesn't divide evenly into the replicas' micro-batches: "
            f"global_batch = {places:,} would take no longer."
        )
