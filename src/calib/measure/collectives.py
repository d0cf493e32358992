"""Collectives timed in a loop, as nccl-tests times them, among the processes that torchrun starts."""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import distributed

from calib.measure.groups import Group, Process, message_sizes
from calib.measure.machine import TORCH_DTYPES, Machine, host_name
from calib.measure.tables import Row, timestamp
from calib.warehouse.errors import CalibError

WARM_UP_CALLS, TIMED_CALLS = 3, 10
US_PER_S = 1e6
NAMES_BYTES = 1024  # room for a node's and a host's name
# Recent releases of PyTorch renamed these, and a cluster's own build is often older.
FORMER_NAMES = {"all_gather_single": "all_gather_into_tensor", "reduce_scatter_single": "reduce_scatter_tensor"}
# Each takes the whole buffer, a second one and the group. The second is one rank's share, or as large as the first.
CALLS: dict[str, Callable[[torch.Tensor, torch.Tensor, object], object]] = {
    "all_reduce": lambda whole, share, group: distributed.all_reduce(whole, group=group),
    "all_gather": lambda whole, share, group: _renamed("all_gather_single")(whole, share, group=group),
    "reduce_scatter": lambda whole, share, group: _renamed("reduce_scatter_single")(share, whole, group=group),
    "all_to_all": lambda whole, received, group: distributed.all_to_all_single(received, whole, group=group),
    "send_recv": lambda whole, received, group: _pass_around(whole, received, group),
}
RECEIVING_WHOLE = ("all_to_all", "send_recv")


def _pass_around(whole: torch.Tensor, received: torch.Tensor, group: object) -> None:
    """Send to the next rank of a ring, and receive from the one before."""
    ranks, own = distributed.get_process_group_ranks(group), distributed.get_rank(group)
    send = distributed.P2POp(distributed.isend, whole, ranks[(own + 1) % len(ranks)], group)
    receive = distributed.P2POp(distributed.irecv, received, ranks[own - 1], group)
    for request in distributed.batch_isend_irecv([send, receive]):
        request.wait()


def _renamed(name: str) -> Any:
    return getattr(distributed, name, None) or getattr(distributed, FORMER_NAMES[name])


@dataclass(frozen=True, slots=True)
class Job:
    """This process's part in the job. Every method must be called by all ranks together."""

    machine: Machine
    rank: int
    processes: list[Process]
    # Kept to the end: in PyTorch 2.4, freeing a gloo group straight after its last call can deadlock.
    used_groups: list[object] = field(default_factory=list)

    def leader_says(self, wanted: bool) -> bool:
        """Rank 0's answer. Only its clock and its files count, since nodes may share neither."""
        answer = torch.tensor([int(wanted)], device=self.machine.device)
        distributed.broadcast(answer, src=0)
        return bool(answer)

    def sweep(self, op: str, group: Group, max_mib: float) -> list[Row] | None:
        """An operation table of one collective over the message sizes; None on the ranks outside the group."""
        handle = distributed.new_group(list(group.ranks))
        self.used_groups.append(handle)
        if self.rank not in group.ranks:
            return None
        sizes = message_sizes(max_mib, len(group.ranks))
        times_us = [self._time_us(op, size, len(group.ranks), handle) for size in sizes]
        distributed.destroy_process_group(handle)
        labels: Row = {
            "op": op,
            "device": self.machine.name,
            "dtype": self.machine.dtype,
            "ranks": len(group.ranks),
            "nodes": group.nodes,
            "hosts": ",".join(group.hosts),
            "version": self.machine.nccl_version() or str(torch.__version__),  # gloo is part of PyTorch
            "measured_at": timestamp(),
        }
        return [{**labels, "bytes": size, "time_us": took} for size, took in zip(sizes, times_us, strict=True)]

    def _time_us(self, op: str, size_bytes: int, ranks: int, handle: object) -> float:
        """The mean over calls and over ranks."""
        dtype, device = TORCH_DTYPES[self.machine.dtype], self.machine.device
        whole = torch.zeros(size_bytes // dtype.itemsize, dtype=dtype, device=device)
        second = torch.zeros(len(whole) // (1 if op in RECEIVING_WHOLE else ranks), dtype=dtype, device=device)
        for calls in (WARM_UP_CALLS, TIMED_CALLS):  # the warm-up also brings the ranks into step
            start = time.perf_counter()
            for _ in range(calls):
                CALLS[op](whole, second, handle)
            self.machine.synchronise()
        total_s = torch.tensor(time.perf_counter() - start, device=device)
        distributed.all_reduce(total_s, group=handle)
        return round(US_PER_S * float(total_s) / (ranks * TIMED_CALLS), 2)


def _all_processes(machine: Machine) -> list[Process]:
    """Sent as text in a tensor, since PyTorch needs NumPy to send objects."""
    own = json.dumps(Process(node=os.environ.get("GROUP_RANK", host_name()), host=host_name()))
    sent = torch.tensor(list(own.encode().ljust(NAMES_BYTES)), dtype=torch.uint8, device=machine.device)
    received = [torch.empty_like(sent) for _ in range(distributed.get_world_size())]
    distributed.all_gather(received, sent)
    return [Process(*json.loads(bytes(text.tolist()))) for text in received]


@contextmanager
def joined(machine: Machine) -> Iterator[Job]:
    """Join the other processes: with NCCL (or RCCL) on GPUs, and gloo on CPUs."""
    try:
        device = machine.device if machine.on_gpu else None
        distributed.init_process_group("nccl" if machine.on_gpu else "gloo", device_id=device)
    except (ValueError, RuntimeError) as error:
        raise CalibError(f"can't join the other ranks: {error}. Start every node's processes with torchrun.") from None
    try:
        job = Job(machine, distributed.get_rank(), _all_processes(machine))
        yield job
        distributed.barrier()
    except RuntimeError as error:
        raise CalibError(f"a collective failed: {error}. Run the same command again to go on from there.") from None
    # Not after a failure or an interruption: it would wait for ranks that may be gone.
    distributed.destroy_process_group()
