"""Collectives timed in a loop, as nccl-tests times them, among the processes that torchrun starts."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, TypeVar

import polars as pl
import torch
from torch import distributed

from calib.measure.groups import Group, Process, message_sizes
from calib.measure.machine import TORCH_DTYPES, Machine, host_name
from calib.warehouse.errors import CalibError

Value = TypeVar("Value")

WARM_UP_CALLS, TIMED_CALLS = 3, 10
US_PER_S = 1e6
# Recent releases of PyTorch renamed these, and a cluster's own build is often older.
FORMER_NAMES = {"all_gather_single": "all_gather_into_tensor", "reduce_scatter_single": "reduce_scatter_tensor"}
# Each takes the whole buffer, one rank's share of it, and the group.
CALLS: dict[str, Callable[[torch.Tensor, torch.Tensor, object], object]] = {
    "all_reduce": lambda whole, share, group: distributed.all_reduce(whole, group=group),
    "all_gather": lambda whole, share, group: _renamed("all_gather_single")(whole, share, group=group),
    "reduce_scatter": lambda whole, share, group: _renamed("reduce_scatter_single")(share, whole, group=group),
}


def _renamed(name: str) -> Any:
    return getattr(distributed, name, None) or getattr(distributed, FORMER_NAMES[name])


@dataclass(frozen=True, slots=True)
class Job:
    """This process's part in the job. Every method must be called by all ranks together."""

    machine: Machine
    rank: int
    processes: list[Process]

    def leaders_word(self, value: Value) -> Value:
        """Rank 0's value. Only its clock and its files count, since nodes may share neither."""
        box = [value]
        distributed.broadcast_object_list(box, src=0)
        return box[0]

    def sweep(self, op: str, group: Group, max_mib: float) -> pl.DataFrame | None:
        """An operation table of one collective over the message sizes; None on the ranks outside the group."""
        handle = distributed.new_group(list(group.ranks))
        if self.rank not in group.ranks:
            return None
        sizes = message_sizes(max_mib, len(group.ranks))
        times_us = [self._time_us(op, size, len(group.ranks), handle) for size in sizes]
        distributed.destroy_process_group(handle)
        labels = {
            "op": op,
            "device": self.machine.name,
            "dtype": self.machine.dtype,
            "ranks": len(group.ranks),
            "nodes": group.nodes,
            "hosts": ",".join(group.hosts),
            "version": self.machine.nccl_version() or str(torch.__version__),  # gloo is part of PyTorch
            "measured_at": datetime.now(UTC).isoformat(timespec="seconds"),
        }
        return pl.DataFrame({**labels, "bytes": sizes, "time_us": times_us})

    def _time_us(self, op: str, size_bytes: int, ranks: int, handle: object) -> float:
        """The mean over calls and over ranks."""
        dtype, device = TORCH_DTYPES[self.machine.dtype], self.machine.device
        whole = torch.zeros(size_bytes // dtype.itemsize, dtype=dtype, device=device)
        share = torch.zeros(len(whole) // ranks, dtype=dtype, device=device)
        for calls in (WARM_UP_CALLS, TIMED_CALLS):  # the warm-up also brings the ranks into step
            start = time.perf_counter()
            for _ in range(calls):
                CALLS[op](whole, share, handle)
            self.machine.synchronise()
        total_s = torch.tensor(time.perf_counter() - start, device=device)
        distributed.all_reduce(total_s, group=handle)
        return round(US_PER_S * float(total_s) / (ranks * TIMED_CALLS), 2)


@contextmanager
def joined(machine: Machine) -> Iterator[Job]:
    """Join the other processes: with NCCL (or RCCL) on GPUs, and gloo on CPUs."""
    try:
        device = machine.device if machine.on_gpu else None
        distributed.init_process_group("nccl" if machine.on_gpu else "gloo", device_id=device)
    except (ValueError, RuntimeError) as error:
        raise CalibError(f"can't join the other ranks: {error}. Start every node's processes with torchrun.") from None
    try:
        own = Process(node=os.environ.get("GROUP_RANK", host_name()), host=host_name())
        processes = [own] * distributed.get_world_size()
        distributed.all_gather_object(processes, own)
        yield Job(machine, distributed.get_rank(), processes)
    except RuntimeError as error:
        raise CalibError(f"a collective failed: {error}. Run the same command again to go on from there.") from None
    # Not after a failure or an interruption: it would wait for ranks that may be gone.
    distributed.destroy_process_group()
