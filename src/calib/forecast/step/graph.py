"""One training step as an execution graph: the schedule's operations, on the streams of each pipeline stage."""

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from calib.forecast.step.operation import Phase
from calib.forecast.step.schedule import Schedule
from calib.timeline.graph import After, Graph
from calib.warehouse.errors import CalibError

MOST_LAYER_PASSES = 20_000  # above this, the layers of a chunk are drawn as one block
MOST_BLOCKS = 200_000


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


class _Step:
    """Adds the step of a schedule of one plan to a graph."""

    def __init__(self, graph: Graph, schedule: Schedule, island: str) -> None:
        plans = schedule.plans
        self.graph, self.island = graph, island
        self.stages, self.chunks = int(plans.pp.item()), int(plans.pp_interleave.item())
        self.micro_batches = int(plans.micro_batches.item())
        # As plain numbers, with what contention adds to the longer of two things that run side by side.
        self.in_line = {
            phase: [(slot, seconds.item()) for slot, seconds in each.in_line.items()]
            for phase, each in schedule.passes.items()
        }
        self.beside = {
            phase: [
                (slot, seconds, joined.item() - max(before.item(), seconds))
                for slot, before, joined in each.beside()
                if (seconds := each.seconds[slot].item())
            ]
            for phase, each in schedule.passes.items()
        }
        turns, layers = 2 * self.stages * self.chunks * self.micro_batches, plans.stage_layers.item() / self.chunks
        if turns > MOST_BLOCKS:
            raise CalibError(f"The step has {turns:,} passes, too many for a trace. Draw it with a smaller batch.")
        # Uneven stages are drawn as the mean stage, whose last layer is a fraction.
        singly = [min(1.0, layers - index) for index in range(math.ceil(layers))]
        self.blocks = singly if turns * len(singly) <= MOST_LAYER_PASSES else [layers]

    def lane(self, stage: int) -> str:
        return f"{self.island}, stage {stage}" if self.stages > 1 else self.island

    def add(self, after: After) -> After:
        ends = self.pipeline(self.phase("start", self.lane(0), after))
        ends[0] = self.phase("embedding", self.lane(0), ends[0])
        return tuple(node for stage, end in enumerate(ends) for node in self.phase("update", self.lane(stage), end))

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
        lane, way = self.lane(stage), "backward" if turn.backward else "forward"
        label = f", {way}, micro-batch {turn.micro_batch}"
        if has_head and turn.backward:
            after = self.phase("head_backward", lane, after, label)
        for layers in self.blocks:
            after = self.phase("backward" if turn.backward else "forward", lane, after, label, layers)
        if has_head and not turn.backward:
            after = self.phase("head_forward", lane, after, label)
        return self.phase("send", lane, after)

    def phase(self, phase: Phase, lane: str, start: After, label: str = "", count: float = 1.0) -> After:
        after = start
        for slot, seconds in self.in_line[phase]:
            after = self.graph.add(slot.name + label, slot.part, lane, slot.stream, count * seconds, after)
        for slot, seconds, wait_s in self.beside[phase]:
            after += self.graph.add(slot.name + label, slot.part, lane, slot.stream, count * seconds, start)
            after = self.graph.add(
                f"waiting for {slot.name}{label}", slot.part, lane, "contention", count * wait_s, after
            )
        return after


def add_step(graph: Graph, schedule: Schedule, island: str, after: After = ()) -> After:
    """Add the step of a schedule of one plan, and return its last nodes."""
    return _Step(graph, schedule, island).add(after)
