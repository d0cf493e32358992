"""One run of `calib measure`: what is still to do, within the time that is left."""

import gc
import gzip
import math
import statistics
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path
from time import monotonic
from typing import Any

import torch

from calib.measure.catalogue import Configuration, catalogue
from calib.measure.collectives import CALLS, Job, joined
from calib.measure.groups import Group, groups
from calib.measure.journal import Entry, Journal, Write, folder_name, load_journal
from calib.measure.machine import find_machine, is_out_of_memory
from calib.measure.request import MeasureOptions, Recording, Status, launch_setting
from calib.measure.training import RECORDED_STEPS, WARM_UP_STEPS, Trainer
from calib.warehouse.errors import CalibError

S_PER_MINUTE = 60
COLLECTIVES_SHARE_OF_BUDGET = 0.5
MIN_STEP_FLOPS = 6e9  # however slow the device, the few smallest configurations remain
MAX_UNFINISHED_STARTS = 2  # one may be a power cut or the end of an allocation
GZIP_LEVEL = 4


class Campaign:
    """Measures into a folder of its own under `out`. Under torchrun only rank 0 writes, and only it has outcomes."""

    def __init__(self, request: MeasureOptions, write: Write) -> None:
        self._request, self._write = request, write
        self._started = monotonic()
        self._budget_s = math.inf if request.minutes is None else request.minutes * S_PER_MINUTE
        self._machine = find_machine(cpu=request.cpu, dtype=request.dtype, index=launch_setting("LOCAL_RANK", 0))
        self._software = self._machine.software()
        self._folder = request.out.absolute() / folder_name(self._machine.name, self._machine.dtype, self._software)
        self._leads, self._world = launch_setting("RANK", 0) == 0, launch_setting("WORLD_SIZE", 1)
        self.spans_nodes = self._world > launch_setting("LOCAL_WORLD_SIZE", self._world)
        self._journal = load_journal(self._folder) if self._leads else None
        if self._leads:
            self._journal = self._journal or self._new_journal()
            self._journal.save(self._folder, write)  # a folder that can't be written is better found now

    @property
    def unused_gpus(self) -> int:
        """The GPUs that a run without torchrun sees and leaves idle."""
        return int(torch.cuda.device_count()) - 1 if self._machine.on_gpu and self._world == 1 else 0

    def collectives(self) -> Iterator[Recording]:
        """Time each collective in each group of ranks."""
        if self._world == 1:
            return
        alone = self.spans_nodes or not self._request.configurations
        budget_s = self._budget_s * (1 if alone else COLLECTIVES_SHARE_OF_BUDGET)
        with joined(self._machine) as job:
            for group, op in product(groups(job.processes), CALLS):
                outcome = self._sweep(job, op, group, budget_s)
                if self._leads:
                    yield outcome

    def configurations(self) -> list[Configuration]:
        """This process's transformers. It has none in a job of several nodes, which would stand idle meanwhile."""
        if self._journal is None or self.spans_nodes or not self._request.configurations:
            return []
        step_flops = max(self._journal.flops_per_s * self._request.max_step_s, MIN_STEP_FLOPS)
        chosen = catalogue(self._request.configurations, memory_bytes=self._journal.memory_bytes, step_flops=step_flops)
        if not chosen:
            raise CalibError(
                f"{self._machine.name} has too little free memory for the smallest transformer. Free some, and "
                f"remove {self._folder} or choose another --out."
            )
        return chosen

    def train(self, configuration: Configuration) -> Recording:
        """Record one transformer, unless that is done or can't be."""
        assert self._journal is not None
        path = self._folder / "transformers" / f"{configuration.name}.json.gz"
        entry = self._journal.configurations.get(configuration.name, Entry())
        least_s = (WARM_UP_STEPS + RECORDED_STEPS) * configuration.step_flops / self._journal.flops_per_s
        status: Status
        message = None
        if path.is_file():
            status = "kept"
        elif entry.out_of_memory:
            status = "out_of_memory"
        elif entry.unfinished_starts >= MAX_UNFINISHED_STARTS:
            status, message = "failed", "twice, its process was killed (for lack of memory?) or the device broke down"
        elif self._spent_s() + least_s > self._budget_s:
            status = "out_of_time"
        else:
            self._journal.configurations[configuration.name] = entry
            status, message = self._attempt(configuration, entry, path)
        details = {"step_time_s": entry.step_time_s, "message": message}
        return self._outcome(configuration.name, status, path, kind="transformer", **details)

    def _attempt(self, configuration: Configuration, entry: Entry, path: Path) -> tuple[Status, str | None]:
        """The start is noted first: a process that the system kills can note nothing afterwards."""
        assert self._journal is not None
        entry.unfinished_starts += 1
        self._journal.save(self._folder, self._write)
        responds = True
        try:
            trace, seconds = Trainer(self._machine, configuration).record()
            self._write(path, gzip.compress(trace, GZIP_LEVEL))
            entry.step_time_s = statistics.median(seconds)
        except (RuntimeError, MemoryError) as error:
            cause, responds = str(error).partition("\n")[0], self._machine.responds()
            if not responds:  # every later configuration would fail too, in this run and in each one after it
                raise CalibError(
                    f"{configuration.name} left the device unusable: {cause}. Run the same command again to go on; "
                    "a configuration that does so twice is passed over."
                ) from None
            entry.out_of_memory = is_out_of_memory(error)
            return ("out_of_memory", None) if entry.out_of_memory else ("failed", cause)
        finally:
            entry.unfinished_starts -= responds
            self._journal.save(self._folder, self._write)
            gc.collect()
            with suppress(RuntimeError):  # some errors leave a GPU unusable until the process ends
                torch.cuda.empty_cache()
        return "measured", None

    def _sweep(self, job: Job, op: str, group: Group, budget_s: float) -> Recording:
        name = f"{op}-{len(group.ranks)}ranks-{group.nodes}nodes-{self._request.max_mib:g}mib"
        path = self._folder / "collectives" / f"{name}.csv"
        status: Status = "kept" if path.is_file() else "measured" if self._spent_s() < budget_s else "out_of_time"
        if job.leaders_word(status) == "measured":
            table = job.sweep(op, group, self._request.max_mib)
            if self._leads and table is not None:
                self._write(path, table.write_csv().encode())
        return self._outcome(name, status, path, kind="collective")

    def _outcome(self, name: str, status: Status, path: Path, **details: Any) -> Recording:
        written = str(path) if status in ("measured", "kept") else None
        machine = self._machine
        return Recording(name=name, status=status, device=machine.name, dtype=machine.dtype, path=written, **details)

    def _new_journal(self) -> Journal:
        return Journal(
            device=self._machine.name,
            dtype=self._machine.dtype,
            software=self._software,
            memory_bytes=self._machine.usable_memory_bytes(),
            flops_per_s=self._machine.flops_per_s(),
        )

    def _spent_s(self) -> float:
        return monotonic() - self._started
