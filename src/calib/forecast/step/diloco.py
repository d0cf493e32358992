"""Streaming DiLoCo: islands train apart, and exchange the model one fragment at a time."""

import math
from collections.abc import Mapping

import numpy as np

from calib.forecast.scenario.schema import Diloco
from calib.forecast.step.config_arrays import Floats
from calib.forecast.step.graph import add_step
from calib.forecast.step.schedule import Schedule
from calib.forecast.step.transfers import BYTES_PER_GBIT
from calib.timeline.graph import After, Graph

MS_PER_S = 1e3
MOST_STEPS_DRAWN = 100  # more are drawn as one node
LINK = "between islands"


def exchange_s(diloco: Diloco, n_params: float, islands: Floats | int) -> Floats:
    """A ring all-reduce of one fragment. `link_gbit` is the rate that the link achieves."""
    fragment_bytes = n_params * diloco.bytes_per_param / diloco.fragments
    hop_s = fragment_bytes / islands / (diloco.link_gbit * BYTES_PER_GBIT) + diloco.latency_ms / MS_PER_S
    return np.asarray(2 * (islands - 1) * hop_s)


def stall_s(diloco: Diloco, exchange: Floats | float, inner_step_s: Floats | float) -> Floats:
    """How long an exchange outlasts the steps that it may overlap."""
    return np.asarray(np.maximum(0.0, exchange - diloco.overlap_steps * inner_step_s))


def mean_step_s(diloco: Diloco, exchange: Floats | float, inner_step_s: Floats | float) -> Floats:
    """An inner step with its share of the stride's stall."""
    return inner_step_s + stall_s(diloco, exchange, inner_step_s) / diloco.stride_steps


def cure(diloco: Diloco, n_params: float, islands: int, inner_step_s: float) -> str:
    """What would hide the whole exchange behind inner steps."""
    exchange, latency = exchange_s(diloco, n_params, islands).item(), exchange_s(diloco, 0, islands).item()
    steps = math.ceil(exchange / inner_step_s)
    cures = [f"overlap_steps = {steps}" + (" with a stride as long" if steps > diloco.stride_steps else "")]
    if (room_s := diloco.overlap_steps * inner_step_s - latency) > 0:
        cures.append(f"fragments = {math.ceil(diloco.fragments * (exchange - latency) / room_s)}")
    return f"Setting {' or '.join(cures)} would remove that; a longer stride alone only makes it rarer."


def stride_graph(diloco: Diloco, exchange: float, schedules: Mapping[str, Schedule]) -> Graph:
    """One stride of all islands. Each one's first step is drawn in full, and the others as a node each."""
    graph = Graph()
    exchanged = graph.add("all-reduce of one fragment", "diloco_exchange", LINK, "DiLoCo", exchange, ())
    for island, schedule in schedules.items():
        overlapped = _add_steps(graph, schedule, island, range(diloco.overlap_steps), ())
        waiting_s = stall_s(diloco, exchange, schedule.step).item()
        stalled = graph.add("stall", "diloco_stall", island, "DiLoCo", waiting_s, overlapped)
        _add_steps(graph, schedule, island, range(diloco.overlap_steps, diloco.stride_steps), stalled + exchanged)
    return graph


def _add_steps(graph: Graph, schedule: Schedule, island: str, steps: range, after: After) -> After:
    if steps and steps[0] == 0:
        after, steps = add_step(graph, schedule, island, after), steps[1:]
    if len(steps) > MOST_STEPS_DRAWN:
        name = f"inner steps {steps[0]} to {steps[-1]}"
        return graph.add(name, "inner_step", island, "compute", len(steps) * schedule.step.item(), after)
    for step in steps:
        after = graph.add(f"inner step {step}", "inner_step", island, "compute", schedule.step.item(), after)
    return after
