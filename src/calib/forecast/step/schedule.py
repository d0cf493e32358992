"""The step in closed form: the length of the execution graph's longest path, for many plans at once."""

from dataclasses import dataclass

import numpy as np

from calib.forecast.step.config_arrays import Floats, PlanArrays
from calib.forecast.step.layer_costs import Parts, Transfer

# What whole runs may correct, with the width of each normal prior. All but the last are logarithms of scales.
PRIOR_WIDTHS = {
    "step": 0.15,
    "attention": 0.7,
    "memory_bound": 0.3,
    "recomputation": 0.3,
    "head": 0.3,
    "host": 0.3,
    "inside_nodes": 0.7,
    "across_nodes": 0.7,
    "head_size_exponent": 0.3,
}
UNCORRECTED: Floats = np.zeros(len(PRIOR_WIDTHS))
USUAL_HEAD_SIZE = 128

# The host's time to launch one layer's kernels, and its work between steps.
FORWARD_LAUNCH_S, BACKWARD_LAUNCH_S, STEP_HOST_S = 1e-3, 1.5e-3, 5e-3
OVERLAP_PENALTY = 0.5  # of the shorter of two things that overlap: they share the SMs and the memory system

BOTTLENECKS = {
    "compute": ("gemm", "attention", "memory_bound", "recomputation", "head", "optimizer"),
    "communication": ("tp_all_reduce", "fsdp", "gradient_all_reduce"),
    "pipeline": ("pipeline_send", "pipeline_bubble"),
    "host": ("host",),
}


def overlapped_time(first: Floats, second: Floats) -> Floats:
    """The fourth-power norm: the time of two things that run side by side, and sometimes wait for each other."""
    return np.asarray(np.sqrt(np.sqrt((first**2) ** 2 + (second**2) ** 2)))  # much quicker than general powers


@dataclass(frozen=True, slots=True)
class Pass:
    """One layer's forward or backward pass on one micro-batch, in seconds."""

    device: dict[str, Floats]  # by part, in the order in which they run
    launch: Floats
    fsdp: Floats

    @property
    def busy(self) -> Floats:
        """The device's own work."""
        return np.asarray(sum(self.device.values()))

    @property
    def launched(self) -> Floats:
        """That work, with its waits for the host."""
        return overlapped_time(self.busy, self.launch)

    @property
    def total(self) -> Floats:
        """The whole pass, with FSDP's traffic beside it."""
        launched = self.launched
        return overlapped_time(launched, self.fsdp) + OVERLAP_PENALTY * np.minimum(launched, self.fsdp)

    def critical_path(self) -> dict[str, Floats]:
        """The pass by part. Of two things that run side by side, only the longer is on the path."""
        launched, busy = self.launched, self.busy
        leads = launched >= self.fsdp
        on_device = leads & (busy >= self.launch)
        return {
            **{part: on_device * seconds for part, seconds in self.device.items()},
            "host": leads * launched - on_device * busy,
            "fsdp": self.total - leads * launched,
        }


@dataclass(frozen=True, slots=True, kw_only=True)
class Schedule:
    """The corrected times of a step's parts, in seconds, and how they add up."""

    plans: PlanArrays
    forward: Pass
    backward: Pass
    head_forward: Floats
    loss: Floats
    head_backward: Floats
    exposed_gathers: Floats
    exposed_scatter: Floats
    send: Floats
    embedding_send: Floats
    gradient_all_reduce: Floats
    optimizer: Floats
    host: Floats

    @property
    def sends(self) -> Floats:
        """A stage's sends for one micro-batch."""
        return 2 * self.plans.pp_interleave * self.send

    @property
    def stage(self) -> Floats:
        """A stage's time for one micro-batch."""
        return self.plans.stage_layers * (self.forward.total + self.backward.total) + self.sends

    @property
    def head(self) -> Floats:
        """The head and the loss, both ways."""
        return self.head_forward + self.loss + self.head_backward

    def line(self) -> tuple[Floats, Floats]:
        """The step as a line in the number of micro-batches: the time of each, and the time that is spent once."""
        stage = self.stage
        each = stage + self.head + self.exposed_gathers + self.exposed_scatter
        tail = self.embedding_send + self.gradient_all_reduce + self.optimizer + self.host
        return each, self._bubble(stage) + tail

    def _bubble(self, stage: Floats) -> Floats:
        return (self.plans.pp - 1) / self.plans.pp_interleave * stage

    @property
    def step(self) -> Floats:
        """The whole step."""
        each, once = self.line()
        return self.plans.micro_batches * each + once

    def by_part(self) -> dict[str, Floats]:
        """The step's critical path by part. The parts sum to the step."""
        count = self.plans.micro_batches
        parts = {
            **{part: np.zeros_like(count) for parts in BOTTLENECKS.values() for part in parts},
            "head": count * self.head,
            "optimizer": self.optimizer,
            "fsdp": count * (self.exposed_gathers + self.exposed_scatter),
            "gradient_all_reduce": self.gradient_all_reduce,
            "pipeline_send": count * self.sends + self.embedding_send,
            "pipeline_bubble": self._bubble(self.stage),
            "host": self.host,
        }
        for each_pass in (self.forward, self.backward):
            for part, seconds in each_pass.critical_path().items():
                parts[part] = parts[part] + count * self.plans.stage_layers * seconds
        return parts


def schedule(plans: PlanArrays, parts: Parts, theta: Floats = UNCORRECTED) -> Schedule:
    """Lay out plans' parts under a correction. Several corrections, as rows of `theta`, give a row of times each."""
    logs = dict(zip(PRIOR_WIDTHS, np.moveaxis(theta, -1, 0)[..., None], strict=True))
    whole = np.exp(logs["step"])
    scale = {name: whole * np.exp(log) for name, log in logs.items()}
    attention = scale["attention"] * (plans.head_dim / USUAL_HEAD_SIZE) ** logs["head_size_exponent"]
    host = scale["host"] * parts.launches

    def transfer(part: Transfer) -> Floats:
        return part.seconds(scale["inside_nodes"], scale["across_nodes"])

    forward, backward = (
        {
            "gemm": whole * parts.gemms[way][0],
            "attention": attention * parts.attention[way][0],
            "memory_bound": scale["memory_bound"] * (parts.memory_bound[way][0] + way * parts.accumulation[0]),
        }
        for way in (0, 1)
    )
    again = np.where(plans.recomputes_all, sum(forward.values()), plans.recomputes_attention * forward["attention"])
    all_reduces = 2 * transfer(parts.tp_all_reduce)
    gather, scatter = transfer(parts.layer_gather), transfer(parts.layer_scatter)
    return Schedule(
        plans=plans,
        forward=Pass({**forward, "tp_all_reduce": all_reduces}, host * FORWARD_LAUNCH_S, gather),
        backward=Pass(
            {
                "recomputation": np.exp(logs["recomputation"]) * again,
                **backward,
                "tp_all_reduce": (1 + plans.recomputes_all) * all_reduces,
            },
            host * (BACKWARD_LAUNCH_S + plans.recomputes_all * FORWARD_LAUNCH_S),
            scatter + plans.shards_weights * gather,
        ),
        head_forward=scale["head"] * parts.head[0][0],
        loss=scale["memory_bound"] * parts.loss[0],
        head_backward=scale["head"] * parts.head[1][0],
        exposed_gathers=2 * transfer(parts.embedding_gather) + gather,
        exposed_scatter=scatter,
        send=transfer(parts.send),
        embedding_send=transfer(parts.embedding_send),
        gradient_all_reduce=transfer(parts.gradient_all_reduce),
        optimizer=whole * parts.optimizer[0],
        host=host * np.full_like(plans.pp, STEP_HOST_S),
    )
