"""PyTorch Profiler traces of made-up training steps."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime, timedelta
from typing import Any

from scripts.samples.machines import Machine, generator, observed
from scripts.samples.workload import Call, Model, step

HOST_US_PER_CALL, LAUNCH_US, LAUNCH_DELAY_US, LOADING_US = 22, 5, 8, 900
COMPUTE_STREAM, COLLECTIVE_STREAM = 7, 20

SWEEP_WIDTHS = [
    (768, 64), (1024, 64), (1536, 96), (2048, 128), (2560, 80), (3072, 96), (3584, 128), (4096, 128), (5120, 128),
    (6144, 128),
]  # fmt: skip
SWEEP_BATCHES = [
    (512, 2), (1024, 3), (2048, 1), (512, 5), (1024, 7), (4096, 1), (512, 3), (2048, 3), (1024, 1), (512, 1),
    (4096, 4), (8192, 1), (1024, 10), (4096, 5), (2048, 7), (512, 9), (4096, 3), (8192, 3), (1024, 5), (2048, 4),
]  # fmt: skip
SWEEP = [
    Model(2, width, head_size, length, batch)
    for (width, head_size), (length, batch) in zip(SWEEP_WIDTHS * 2, SWEEP_BATCHES, strict=True)
]
JOB_RANKS, JOB_STEPS = 4, 5
# Each cluster's job shows something else: compute that hides the traffic, a slow data loader, and exposed traffic.
JOB_MODELS = {
    "a100": Model(4, 4096, 128, 2048, 4),
    "h100": Model(4, 4096, 128, 2048, 4),
    "b200": Model(4, 4096, 128, 512, 2),
}
SLOW_LOADER, SLOW_LOADING_US = ("h100", 2), 32_000


class Rank:
    """One process: a host thread that launches, and two streams that follow it. Clocks are in microseconds."""

    def __init__(self, machine: Machine, week: datetime, kind: str, rank: int) -> None:
        self.machine, self.week, self.rank = machine, week, rank
        self.noise = generator(machine.key, week.isoformat(), kind, rank)
        self.events: list[dict[str, Any]] = []
        self.host = self.compute = self.collective = 0.0
        self._launches = 0

    @contextmanager
    def annotated(self, name: str) -> Iterator[None]:
        start = self.host
        self.host += 1
        yield
        self.host += 1
        self._event("user_annotation", name, start, self.host - start, {})

    def load_batch(self) -> None:
        slow = (self.machine.key, self.rank) == SLOW_LOADER
        with self.annotated("load_batch"):
            self.host += (SLOW_LOADING_US if slow else LOADING_US) * self.noise.lognormvariate(0, 0.2)

    def run(self, call: Call) -> None:
        args = {"Input Dims": call.dims, "Input type": call.types}
        start = max(self.compute, self.host + LAUNCH_DELAY_US)
        self.compute = start + call.time_us * observed(
            self.machine, self.week, call.kernel, repr(call.dims), self.noise
        )
        self.launch(call.operator, args | ({"Concrete Inputs": call.values} if call.values else {}))
        self.kernel(call.kernel, start, self.compute, COMPUTE_STREAM, {})

    def launch(self, operator: str, args: dict[str, Any]) -> None:
        self._launches += 1
        self._event("cpu_op", operator, self.host, HOST_US_PER_CALL - 2, args)
        self._event("cuda_runtime", "cudaLaunchKernel", self.host + 2, LAUNCH_US, {"correlation": self._launches})
        self.host += HOST_US_PER_CALL

    def synchronise(self) -> None:
        self._launches += 1
        start, self.host = self.host, max(self.host, self.compute)
        self._event("cuda_runtime", "cudaDeviceSynchronize", start, self.host - start, {"correlation": self._launches})

    def kernel(self, name: str, start: float, end: float, stream: int, args: dict[str, Any]) -> None:
        args = {"device": self.rank, "stream": stream, "correlation": self._launches} | args
        self._event("kernel", name, start, end - start, args, pid=self.rank, tid=stream)

    def _event(self, category: str, name: str, start: float, duration: float, args: dict[str, Any], **row: int) -> None:
        process = 4000 + self.rank
        times = {"ts": round(start, 2), "dur": round(duration, 2)}
        self.events.append(
            {"ph": "X", "cat": category, "name": name, "pid": process, "tid": process, **row, **times, "args": args}
        )

    def text(self, started: datetime, **keys: Any) -> str:
        device = {"id": self.rank, "name": self.machine.device_name, "numSms": self.machine.sms}
        envelope = {"synthetic": True, "schemaVersion": 1, "deviceProperties": [device], "record_shapes": 1, **keys}
        envelope |= {"host_name": self.machine.host(0), "baseTimeNanoseconds": int(started.timestamp()) * 10**9}
        events = ",\n".join(map(json.dumps, self.events))
        return f'{json.dumps(envelope)[:-1]}, "traceEvents": [\n{events}\n]}}\n'


def sweep(machine: Machine, week: datetime) -> str:
    """One GPU, and a step of each of twenty models."""
    rank = Rank(machine, week, "sweep", 0)
    for number, model in enumerate(SWEEP):
        _train([rank], number, model)
    return rank.text(week)


def job(machine: Machine, week: datetime) -> list[str]:
    """The ranks of a data-parallel job on one node."""
    ranks = [Rank(machine, week, "job", rank) for rank in range(JOB_RANKS)]
    for number in range(JOB_STEPS):
        _train(ranks, number, JOB_MODELS[machine.key])
    return [
        rank.text(
            week + timedelta(hours=3), distributedInfo={"backend": "nccl", "rank": rank.rank, "world_size": JOB_RANKS}
        )
        for rank in ranks
    ]


@contextmanager
def _all_annotated(ranks: list[Rank], name: str) -> Iterator[None]:
    with ExitStack() as stack:
        for rank in ranks:
            stack.enter_context(rank.annotated(name))
        yield


def _train(ranks: list[Rank], number: int, model: Model) -> None:
    with _all_annotated(ranks, f"ProfilerStep#{number}"):
        for rank in ranks:
            rank.load_batch()
        for phase, calls in step(ranks[0].machine, model).items():
            with _all_annotated(ranks, phase):
                _run_phase(ranks, calls)
        for rank in ranks:
            rank.synchronise()  # the loop reads the loss


def _run_phase(ranks: list[Rank], calls: list[Call]) -> None:
    for call in calls:
        for rank in ranks:
            rank.run(call)
        if call.gradient_elements and len(ranks) > 1:
            _all_reduce(ranks, call.gradient_elements)
    for rank in ranks:
        rank.compute = max(rank.compute, rank.collective)


def _all_reduce(ranks: list[Rank], elements: int) -> None:
    """Each rank's kernel starts when its gradient is ready, and all end together."""
    machine, week = ranks[0].machine, ranks[0].week
    starts = [max(rank.compute, rank.collective, rank.host + LAUNCH_DELAY_US) for rank in ranks]
    transfer_us = machine.collective_us("all_reduce", 4 * elements, len(ranks), week)
    end = max(starts) + transfer_us * observed(machine, week, "all_reduce", elements, ranks[0].noise)
    args = {"Collective name": "allreduce", "In msg nelems": elements, "Out msg nelems": elements, "dtype": "Float"}
    args |= {"Group size": len(ranks), "Process Group Name": "0", "Process Group Ranks": str(list(range(len(ranks))))}
    for rank, start in zip(ranks, starts, strict=True):
        rank.collective = end
        rank.launch("record_param_comms", args)
        rank.kernel("ncclDevKernel_AllReduce_Sum_f32_RING_LL", start, end, COLLECTIVE_STREAM, args)
