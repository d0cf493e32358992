"""One training step as an execution graph: the schedule's parts, laid out on the streams of each pipeline stage."""

import math
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from calib.forecast.step.config_arrays import Floats
from calib.forecast.step.schedule import Pass, Schedule
from calib.timeline.graph import After, Graph
from calib.warehouse.errors import CalibError

MOST_LAYER_PASSES = 20_000  # above this, the layers of a chunk are drawn as one block
MOST_BLOCKS = 200_000
_STREAM_OF = {"tp_all_reduce": "tensor parallel"}


class PipelineAction(NamedTuple):
    """One pass of one micro-batch through one of a stage's chunks of layers."""

    backward: bool
    micro_batch: int
    chunk: int


def stage_order(stage: int, stages: int, chunks: int, micro_batches: int) -> list[PipelineAction]:
    """The 1F1B order of a stage's turns. With several chunks, micro-batches go round in groups of at least `stages`."""
    groups = np.array_split(np.arange(micro_batches), max(1, micro_batches // stages))
    visits = [(int(index), chunk) for group in groups for chunk in range(chunks) for index in group]
    forwards = [PipelineAction(False, index, chunk) for index, chunk in visits]
    backwards = [PipelineAction(True, index, chunks - 1 - chunk) for index, chunk in visits]
    later_stages = stages - stage - 1
    warm_up = min(len(visits), later_stages if chunks == 1 else 2 * later_stages + (chunks - 1) * len(groups[0]))
    steady = [turn for pair in zip(forwards[warm_up:], backwards, strict=False) for turn in pair]
    return forwards[:warm_up] + steady + backwards[len(visits) - warm_up :]


@dataclass(frozen=True, slots=True)
class _LayerPass:
    """A pass of one plan, as plain numbers. The two waits are what contention adds to the longer of two things."""

    way: str
    device: dict[str, float]
    launch: float
    launch_wait: float
    fsdp: float
    fsdp_wait: float

    @classmethod
    def of(cls, way: str, times: Pass) -> "_LayerPass":
        return cls(
            way,
            {part: seconds.item() for part, seconds in times.device.items()},
            times.launch.item(),
            (times.launched - np.maximum(times.busy, times.launch)).item() if times.launch.item() else 0.0,
            times.fsdp.item(),
            (times.total - np.maximum(times.launched, times.fsdp)).item() if times.fsdp.item() else 0.0,
        )


class _Step:
    """Adds the step of a schedule of one plan to a graph."""

    def __init__(self, graph: Graph, schedule: Schedule, island: str) -> None:
        plans = schedule.plans
        self.graph, self.schedule, self.island = graph, schedule, island
        self.stages, self.chunks = int(plans.pp.item()), int(plans.pp_interleave.item())
        self.micro_batches = int(plans.micro_batches.item())
        self.passes = _LayerPass.of("forward", schedule.forward), _LayerPass.of("backward", schedule.backward)
        turns, layers = 2 * self.stages * self.chunks * self.micro_batches, plans.stage_layers.item() / self.chunks
        if turns > MOST_BLOCKS:
            raise CalibError(f"The step has {turns:,} passes, too many for a trace. Draw it with a smaller batch.")
        # Uneven stages are drawn as the mean stage, whose last layer is a fraction.
        singly = [min(1.0, layers - index) for index in range(math.ceil(layers))]
        self.blocks = singly if turns * len(singly) <= MOST_LAYER_PASSES else [layers]

    def lane(self, stage: int) -> str:
        return f"{self.island}, stage {stage}" if self.stages > 1 else self.island

    def add(self, after: After) -> After:
        times, first = self.schedule, self.lane(0)
        start = self.graph.add("data and bookkeeping", "host", first, "host", times.host.item(), after)
        ends = self.pipeline(start)
        ends[0] = self.chain(first, ends[0], ("tied embedding", "pipeline_send", "pipeline", times.embedding_send))
        update = (
            ("gradient all-reduce", "gradient_all_reduce", "data parallel", times.gradient_all_reduce),
            ("optimizer", "optimizer", "compute", times.optimizer),
        )
        return tuple(node for stage, end in enumerate(ends) for node in self.chain(self.lane(stage), end, *update))

    def chain(self, lane: str, after: After, *nodes: tuple[str, str, str, Floats]) -> After:
        for name, part, stream, seconds in nodes:
            after = self.graph.add(name, part, lane, stream, seconds.item(), after)
        return after

    def pipeline(self, start: After) -> list[After]:
        """Give each stage its next turn once that turn's input has arrived, until none is left."""
        queues = [
            deque(stage_order(stage, self.stages, self.chunks, self.micro_batches)) for stage in range(self.stages)
        ]
        free, last = [start] * self.stages, self.stages * self.chunks - 1
        done: dict[tuple[bool, int, int], After] = {(False, index, -1): start for index in range(self.micro_batches)}
        while any(queues):
            waiting = sum(map(len, queues))
            for stage, queue in enumerate(queues):
                while queue:
                    backward, index, chunk = queue[0]
                    depth = chunk * self.stages + stage
                    source = (depth < last, index, min(depth + 1, last)) if backward else (False, index, depth - 1)
                    if source not in done:
                        break
                    after = tuple(dict.fromkeys(free[stage] + done[source]))
                    done[backward, index, depth] = free[stage] = self.turn(queue.popleft(), stage, depth == last, after)
            if sum(map(len, queues)) == waiting:
                raise AssertionError("the pipeline's order deadlocks")
        return free

    def turn(self, turn: PipelineAction, stage: int, has_head: bool, after: After) -> After:
        """The last chunk sets the pipeline's pace, so a micro-batch's exposed FSDP traffic is drawn there."""
        times, lane = self.schedule, self.lane(stage)
        if has_head and turn.backward:
            after = self.chain(lane, after, ("head, backward", "head", "compute", times.head_backward))
        if has_head and not turn.backward:
            after = self.chain(lane, after, ("exposed all-gathers", "fsdp", "data parallel", times.exposed_gathers))
        for layers in self.blocks:
            after = self.block(self.passes[turn.backward], f"micro-batch {turn.micro_batch}", layers, lane, after)
        if has_head and turn.backward:
            after = self.chain(lane, after, ("exposed reduce-scatter", "fsdp", "data parallel", times.exposed_scatter))
        if has_head and not turn.backward:
            head = ("head, forward", "head", "compute", times.head_forward), ("loss", "head", "compute", times.loss)
            after = self.chain(lane, after, *head)
        return self.chain(lane, after, ("send and receive", "pipeline_send", "pipeline", times.send))

    def block(self, times: _LayerPass, label: str, layers: float, lane: str, after: After) -> After:
        def add(name: str, part: str, stream: str, seconds: float, before: After) -> After:
            return self.graph.add(f"{name}, {times.way}, {label}", part, lane, stream, layers * seconds, before)

        device = after
        for part, seconds in times.device.items():
            device = add(part.replace("_", " "), part, _STREAM_OF.get(part, "compute"), seconds, device)
        launch = add("launch", "host", "host", times.launch, after) if times.launch else ()
        launched = add("waiting for the host", "host", "contention", times.launch_wait, device + launch)
        traffic = add("sharded weights", "fsdp", "data parallel", times.fsdp, after) if times.fsdp else ()
        return add("contention with FSDP", "fsdp", "contention", times.fsdp_wait, launched + traffic)


def add_step(graph: Graph, schedule: Schedule, island: str, after: After = ()) -> After:
    """Add the step of a schedule of one plan, and return its last nodes."""
    return _Step(graph, schedule, island).add(after)
