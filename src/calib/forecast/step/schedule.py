"""The step in closed form: the length of the execution graph's longest path, for many plans at once."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from calib.forecast.step.config_arrays import Flags, Floats, PlanArrays
from calib.forecast.step.layer_costs import PRIOR_WIDTHS
from calib.forecast.step.operation import Behind, Beside, Operation, Operations, Phase, Transfer

UNCORRECTED: Floats = np.zeros(len(PRIOR_WIDTHS))
BOTTLENECKS = ("compute", "communication", "pipeline", "host")  # a stream of any other name is communication


def overlapped_time(first: Floats, second: Floats) -> Floats:
    """The fourth-power norm: the time of two things that run side by side, and sometimes wait for each other."""
    return np.asarray(np.sqrt(np.sqrt((first**2) ** 2 + (second**2) ** 2)))  # much quicker than general powers


class Slot(NamedTuple):
    """Operations of one phase that agree in all this are timed and drawn as one."""

    name: str
    part: str
    stream: str
    beside: Beside | None


@dataclass(frozen=True)
class Pass:
    """The corrected seconds of one phase's operations."""

    seconds: Mapping[Slot, Floats]

    @cached_property
    def in_line(self) -> dict[Slot, Floats]:
        """Those that run one after the other."""
        return {slot: seconds for slot, seconds in self.seconds.items() if slot.beside is None}

    def beside(self) -> Iterator[tuple[Slot, Floats, Floats]]:
        """Each of the others, with the length of the pass before it joins and after."""
        length = np.asarray(sum(self.in_line.values()))
        for slot, seconds in self.seconds.items():
            if slot.beside:
                joined = overlapped_time(length, seconds) + slot.beside.contention * np.minimum(length, seconds)
                yield slot, length, joined
                length = joined

    @cached_property
    def total(self) -> Floats:
        """The whole pass."""
        lengths = [joined for _, _, joined in self.beside()]
        return lengths[-1] if lengths else np.asarray(sum(self.in_line.values()))

    def critical_path(self) -> dict[Slot, Floats]:
        """Of two things that run side by side, only the longer is on the path. The later is charged for the wait."""
        path = self.in_line
        for slot, before, joined in self.beside():
            leads = before >= self.seconds[slot]
            path = {other: leads * seconds for other, seconds in path.items()} | {slot: joined - leads * before}
        return path


def repeats(plans: PlanArrays) -> dict[Phase, tuple[Floats | float, Floats | float]]:
    """How often a stage goes through each phase: for each micro-batch, and once in a step."""
    return {
        **dict.fromkeys(("forward", "backward"), (plans.stage_layers, 0.0)),
        **dict.fromkeys(("head_forward", "head_backward"), (1.0, 0.0)),
        **dict.fromkeys(("start", "embedding", "update"), (0.0, 1.0)),
        "send": (2 * plans.pp_interleave, 0.0),
    }


@dataclass(frozen=True)
class Schedule:
    """The corrected times of a step's phases, and how they add up."""

    plans: PlanArrays
    passes: Mapping[Phase, Pass]

    @cached_property
    def stage(self) -> Floats:
        """A stage's time for one micro-batch, without the head."""
        counts, phases = repeats(self.plans), list[Phase](("forward", "backward", "send"))
        return np.asarray(sum(counts[phase][0] * self.passes[phase].total for phase in phases))

    @property
    def bubble(self) -> Floats:
        """The time to fill and drain the pipeline."""
        return (self.plans.pp - 1) / self.plans.pp_interleave * self.stage

    def line(self) -> tuple[Floats, Floats]:
        """The step as a line in the number of micro-batches: the time of each, and the time that is spent once."""
        total = {phase: each.total for phase, each in self.passes.items()}
        each = self.stage + total["head_forward"] + total["head_backward"]
        return each, self.bubble + total["start"] + total["embedding"] + total["update"]

    @cached_property
    def step(self) -> Floats:
        """The whole step."""
        each, once = self.line()
        return self.plans.micro_batches * each + once

    def _critical_path(self) -> Iterator[tuple[str, str, Floats]]:
        for phase, (each, once) in repeats(self.plans).items():
            for slot, seconds in self.passes[phase].critical_path().items():
                yield slot.part, slot.stream, (self.plans.micro_batches * each + once) * seconds
        yield "pipeline_bubble", "pipeline", self.bubble

    def by_part(self) -> dict[str, Floats]:
        """The step's critical path by part, in the order of the bottlenecks. The parts sum to the step."""
        parts: dict[str, Floats] = defaultdict(lambda: np.zeros_like(self.step))
        for part, _, seconds in sorted(self._critical_path(), key=lambda each: BOTTLENECKS.index(_kind(each[1]))):
            parts[part] += seconds
        return parts

    def by_bottleneck(self) -> dict[str, Floats]:
        """The step's critical path as compute, communication, pipeline and host."""
        kinds = {kind: np.zeros_like(self.step) for kind in BOTTLENECKS}
        for _, stream, seconds in self._critical_path():
            kinds[_kind(stream)] += seconds
        return kinds


def _kind(stream: str) -> str:
    return stream if stream in BOTTLENECKS else "communication"


def schedule(plans: PlanArrays, operations: Operations, theta: Floats = UNCORRECTED) -> Schedule:
    """Lay out plans' operations under a correction. `theta` may have leading axes, of trials and plans."""
    logs = dict(zip(PRIOR_WIDTHS, np.moveaxis(np.atleast_2d(theta), -1, 0), strict=True))
    scale = cache(lambda name: np.exp(logs[name]))

    def scale_to(name: str, power: Floats | Flags | float) -> Floats:
        """A parameter's scale to a power. Nearly all are 1 or a flag, which need no new exponentials."""
        if isinstance(power, np.ndarray) and power.dtype == bool:
            return np.where(power, scale(name), 1.0)
        return np.asarray(scale(name) if np.all(power == 1) else np.exp(logs[name] * power))

    whole = scale("step") * scale_to("routed_step", plans.routed)
    inside, across = scale("inside_nodes"), scale("across_nodes")

    def corrected(operation: Operation) -> Floats:
        cost, overlap = operation.cost, operation.overlap
        seconds = (
            np.maximum(inside * cost.inside[0], across * cost.across[0]) if isinstance(cost, Transfer) else cost[0]
        )
        for name, power in operation.scaled_by.items():
            seconds = seconds * scale_to(name, power) if np.any(power) else seconds
        if isinstance(overlap, Behind) and overlap.enabled.any():
            hidden = (
                seconds * overlap.enabled / (1 + scale(overlap.parameter) * overlap.exposed / (1 - overlap.exposed))
            )
            seconds = seconds - hidden + (overlapped_time(overlap.work_s, hidden) - overlap.work_s).clip(min=0)
        return np.asarray(seconds * whole)

    def timed(phase: list[Operation]) -> Pass:
        seconds: dict[Slot, Floats] = {}
        for each in phase:
            beside = each.overlap if isinstance(each.overlap, Beside) else None
            slot = Slot(each.name or each.part.replace("_", " "), each.part, each.stream, beside)
            seconds[slot] = seconds.get(slot, 0.0) + corrected(each)
        return Pass(seconds)

    return Schedule(plans, {name: timed(phase) for name, phase in operations.items()})


def parameters_used(plans: PlanArrays, operations: Operations) -> set[str]:
    """The parameters of the correction that some plan's time depends on."""
    used = {"step", "routed_step"} if plans.routed.any() else {"step"}
    for each in (each for phase in operations.values() for each in phase):
        used |= {name for name, power in each.scaled_by.items() if np.any(power)}
        if isinstance(each.cost, Transfer):
            used |= {"inside_nodes", "across_nodes"}
        if isinstance(each.overlap, Behind) and each.overlap.enabled.any():
            used.add(each.overlap.parameter)
    return used


def calibrated_share(plans: PlanArrays, operations: Operations) -> Floats:
    """The share of a step's operation time, overlapped or not, that comes from calibrated models."""
    total, calibrated = np.sum(
        [
            (plans.micro_batches * each + once) * operation.uncorrected
            for phase, (each, once) in repeats(plans).items()
            for operation in operations[phase]
            if operation.stream != "host"
        ],
        axis=0,
    )
    return np.asarray(calibrated / total)
