"""The modelled step of a job: each island's share of the batch and its schedule, and the exchange between them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from calib.forecast.correction.forecaster import Forecast, Forecaster
from calib.forecast.report.batch_split import StepLines, shortest_steps, staircase
from calib.forecast.scenario.job import Job, ResolvedIsland
from calib.forecast.step import diloco
from calib.forecast.step.graph import add_step
from calib.timeline.graph import Graph
from calib.warehouse.errors import CalibError, InputError

STALL = "diloco_stall"


class UncostedError(CalibError):
    """A device has neither the models nor the datasheet that a step needs."""


@dataclass(frozen=True, slots=True)
class IslandStep:
    """One island's step, as a forecast of one plan."""

    site: ResolvedIsland
    forecast: Forecast
    share: float  # of the batch

    @property
    def seconds(self) -> float:
        """The inner step."""
        return self.forecast.schedule.step.item()


@dataclass(frozen=True, slots=True)
class JobStep:
    """The step of all islands."""

    job: Job
    islands: tuple[IslandStep, ...]

    @property
    def slowest(self) -> IslandStep:
        """The island that sets the pace."""
        return max(self.islands, key=lambda island: island.seconds)

    @property
    def seconds(self) -> float:
        """The mean step, stalls included."""
        settings, inner_s = self.job.scenario.diloco, self.slowest.seconds
        return diloco.mean_step_s(settings, exchange_s(self.job), inner_s).item() if settings else inner_s

    @property
    def spread(self) -> float:
        """The factor to either end of the 90% interval: the widest of the islands', since each can hold up the rest."""
        return max(island.forecast.spread.item() for island in self.islands)

    def by_part(self) -> dict[str, float]:
        """The critical path by part."""
        parts = {part: seconds.item() for part, seconds in self.slowest.forecast.schedule.by_part().items()}
        return parts | {STALL: self.seconds - self.slowest.seconds}

    def by_bottleneck(self) -> dict[str, float]:
        """The critical path as compute, communication, pipeline and host."""
        kinds = {kind: seconds.item() for kind, seconds in self.slowest.forecast.schedule.by_bottleneck().items()}
        return kinds | {"communication": kinds["communication"] + self.seconds - self.slowest.seconds}

    def graph(self) -> Graph:
        """One step; with several islands, one stride."""
        schedules = {island.site.name: island.forecast.schedule for island in self.islands}
        if self.job.scenario.diloco and len(self.islands) > 1:
            return diloco.stride_graph(self.job.scenario.diloco, exchange_s(self.job), schedules)
        graph = Graph()
        add_step(graph, self.slowest.forecast.schedule, self.slowest.site.name)
        return graph


def exchange_s(job: Job) -> float:
    """The time of one exchange among the job's islands."""
    settings = job.scenario.diloco
    return diloco.exchange_s(settings, job.n_params or 0, max(1, len(job.sites))).item() if settings else 0.0


def checked_plan(job: Job, site: ResolvedIsland, **changes: int) -> pl.DataFrame:
    """An island's resolved row. A layout that doesn't work out is an error."""
    plan = job.plan(site.run, **changes)
    if fault := plan["fault"].item():
        raise InputError(f"island {site.name}: {fault}.")
    return plan


def lines_of(forecast: Forecast) -> StepLines:
    """The step times of a forecast's plans for any number of micro-batches."""
    plans, (each_s, once_s) = forecast.costed.plans, forecast.schedule.line()
    fewest = np.where(plans.pp_interleave > 1, plans.pp, 1.0)
    return StepLines(each_s=each_s, once_s=once_s, sequences=plans.dp * plans.micro_batch, fewest=fewest)


def _forecast(job: Job, site: ResolvedIsland, forecaster: Forecaster, **changes: int) -> Forecast:
    forecasts, refused = forecaster.forecast(checked_plan(job, site, **changes))
    if not forecasts:
        raise UncostedError(refused["refusal"].item())
    return forecasts[0]


def _shares(job: Job, forecaster: Forecaster, batch: int) -> Sequence[int]:
    """The sequences that each island has room for in the shortest step that trains the batch."""
    staircases = []
    for site in job.sites:
        plan, micro_batch = checked_plan(job, site), site.stated("micro_batch", 1)
        filling = (plan["dp"] * plan["pp"]).item() * micro_batch
        full_pipeline = _forecast(job, site, forecaster, micro_batch=micro_batch, global_batch=filling)
        staircases.append(staircase(lines_of(full_pipeline), batch))
    seconds = shortest_steps(staircases, np.ones((1, len(staircases))), batch).item()
    return [int(each.sequences[each.stair_at(seconds)]) for each in staircases]


def model_step(job: Job, forecaster: Forecaster, batch: int) -> JobStep:
    """The step that trains a batch of so many sequences."""
    shares = _shares(job, forecaster, batch) if len(job.sites) > 1 else [batch]
    islands = (
        IslandStep(site, _forecast(job, site, forecaster, global_batch=share), share / sum(shares))
        for site, share in zip(job.sites, shares, strict=True)
    )
    return JobStep(job, tuple(islands))
