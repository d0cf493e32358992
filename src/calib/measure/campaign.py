"""One run of `calib measure`: what is still to do, within the time that is left."""

import gc
import gzip
import logging
import math
import statistics
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice, product, zip_longest
from pathlib import Path
from time import monotonic
from typing import Any

import torch

from calib.files import replace_atomically
from calib.measure.catalogue import Configuration, catalogue
from calib.measure.collectives import CALLS, Job, joined
from calib.measure.groups import Group, groups
from calib.measure.journal import Entry, Journal, folder_name, load_journal
from calib.measure.machine import find_machine, host_name, is_out_of_memory
from calib.measure.options import MeasureOptions, Recording, Status, launch_setting
from calib.measure.sweeps import Trial, sweep_names, time_us, trials
from calib.measure.tables import as_csv, timestamp
from calib.measure.training import RECORDED_STEPS, WARM_UP_STEPS, Trainer
from calib.warehouse.errors import CalibError

S_PER_MINUTE = 60
COLLECTIVES_SHARE_OF_BUDGET = 0.5
OPERATIONS_SHARE_OF_BUDGET = 0.5  # of what the collectives leave
CALLS_PER_STEP = 20  # a single operation may take this part of --max-step-s
MIN_STEP_FLOPS = 6e9  # however slow the device, the few smallest configurations remain
MAX_UNFINISHED_STARTS = 2  # one may be a power cut or the end of an allocation
GZIP_LEVEL = 4

log = logging.getLogger("calib")


def record(
    options: MeasureOptions, progress: Callable[[Any, int, str], Iterable[Any]] | None = None
) -> list[Recording]:
    """Measure collectives, single operations and transformers, in that order. Only rank 0 has results."""
    campaign = Campaign(options)
    outcomes = list(campaign.collectives())
    if chosen := campaign.configurations():
        outcomes += campaign.operations()
        trained = map(campaign.train, chosen)
        outcomes += progress(trained, len(chosen), "Measuring") if progress else trained
    if outcomes:
        _advise(campaign, outcomes)
    return outcomes


class Campaign:
    """Measures into a folder of its own under `out`. Under torchrun only rank 0 writes, and only it has outcomes."""

    def __init__(self, options: MeasureOptions) -> None:
        self._options = options
        self._started = monotonic()
        self._budget_s = math.inf if options.minutes is None else options.minutes * S_PER_MINUTE
        self._machine = find_machine(cpu=options.cpu, dtype=options.dtype, index=launch_setting("LOCAL_RANK", 0))
        self._software = self._machine.software()
        self._folder = options.out.expanduser().absolute() / folder_name(
            self._machine.name, self._machine.dtype, self._software
        )
        self._leads, self._world = launch_setting("RANK", 0) == 0, launch_setting("WORLD_SIZE", 1)
        self.spans_nodes = self._world > launch_setting("LOCAL_WORLD_SIZE", self._world)
        self._journal = load_journal(self._folder) if self._leads else None
        if self._leads:
            self._journal = self._journal or self._new_journal()
            self._journal.save(self._folder)  # a folder that can't be written is better found now

    @property
    def unused_gpus(self) -> int:
        """The GPUs that a run without torchrun sees and leaves idle."""
        return int(torch.cuda.device_count()) - 1 if self._machine.on_gpu and self._world == 1 else 0

    def collectives(self) -> Iterator[Recording]:
        """Time each collective in each group of ranks."""
        if self._world == 1:
            return
        alone = self.spans_nodes or not self._options.configurations
        budget_s = self._budget_s * (1 if alone else COLLECTIVES_SHARE_OF_BUDGET)
        with joined(self._machine) as job:
            for group, op in product(groups(job.processes), CALLS):
                outcome = self._sweep_collective(job, op, group, budget_s)
                if self._leads:
                    yield outcome

    def configurations(self) -> list[Configuration]:
        """This process's transformers. It has none in a job of several nodes, which would stand idle meanwhile."""
        if self._journal is None or self.spans_nodes or not self._options.configurations:
            return []
        step_flops = self._step_flops()
        chosen = catalogue(self._options.configurations, memory_bytes=self._journal.memory_bytes, step_flops=step_flops)
        if not chosen:
            raise CalibError(
                f"{self._machine.name} has too little free memory for the smallest transformer. Free some, and "
                f"remove {self._folder} or choose another --out."
            )
        return chosen

    def operations(self) -> Iterator[Recording]:
        """Time single operations. The sweeps take turns, so that a budget cuts them all alike."""
        assert self._journal is not None
        tried, count = self._journal.shapes_tried, self._options.configurations
        deadline_s = self._spent_s() + OPERATIONS_SHARE_OF_BUDGET * (self._budget_s - self._spent_s())
        limits = {"memory_bytes": self._journal.memory_bytes, "call_flops": self._step_flops() / CALLS_PER_STEP}
        paths = {name: self._folder / "operations" / f"{name}.csv" for name in sweep_names(self._machine)}
        tried |= {name: tried.get(name, 0) if path.is_file() else 0 for name, path in paths.items()}
        left = [islice(trials(name, self._machine, **limits), tried[name], count) for name in paths]
        statuses: dict[str, Status] = dict.fromkeys(paths, "kept")
        causes: dict[str, str] = {}
        for turn in zip_longest(*left):
            for (name, path), trial in zip(paths.items(), turn, strict=True):
                if trial and self._spent_s() > deadline_s:
                    statuses[name] = "out_of_time"
                elif trial:
                    statuses[name] = "measured"
                    if cause := self._add_shape(name, trial, path):
                        causes[name] = cause
        for name, path in paths.items():
            status = "failed" if statuses[name] == "measured" and not path.is_file() else statuses[name]
            yield self._outcome(name, status, path, kind="operation", message=causes.get(name))

    def _add_shape(self, name: str, trial: Trial, path: Path) -> str | None:
        """Add a row to a sweep's table, or say why not. The start is noted first, so a fatal shape isn't repeated."""
        assert self._journal is not None
        self._journal.shapes_tried[name] += 1
        self._journal.save(self._folder)
        try:
            took_us = time_us(trial, self._machine)
        except (RuntimeError, MemoryError) as error:
            return _cause(error, f"a shape of {name}", responds=self._machine.responds())
        labels = {"version": self._software["torch"], "driver": self._software["driver"], "hosts": host_name()}
        row = {"device": self._machine.name, "dtype": self._machine.dtype, **trial.cells, "time_us": took_us, **labels}
        before = path.read_text(encoding="utf-8") if path.is_file() else ""
        replace_atomically(path, before + as_csv([{**row, "measured_at": timestamp()}], header=not before))
        return None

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
        self._journal.save(self._folder)
        responds = True
        try:
            trace, seconds = Trainer(self._machine, configuration).record()
            replace_atomically(path, gzip.compress(trace, GZIP_LEVEL))
            entry.step_time_s = statistics.median(seconds)
        except (RuntimeError, MemoryError) as error:
            responds = self._machine.responds()
            cause = _cause(error, configuration.name, responds=responds)
            entry.out_of_memory = is_out_of_memory(error)
            return ("out_of_memory", None) if entry.out_of_memory else ("failed", cause)
        finally:
            entry.unfinished_starts -= responds
            self._journal.save(self._folder)
            gc.collect()
            with suppress(RuntimeError):  # some errors leave a GPU unusable until the process ends
                torch.cuda.empty_cache()
        return "measured", None

    def _sweep_collective(self, job: Job, op: str, group: Group, budget_s: float) -> Recording:
        name = f"{op}-{len(group.ranks)}ranks-{group.nodes}nodes-{self._options.max_mib:g}mib"
        path = self._folder / "collectives" / f"{name}.csv"
        status: Status = "kept" if path.is_file() else "measured" if self._spent_s() < budget_s else "out_of_time"
        if job.leader_says(status == "measured"):
            table = job.sweep(op, group, self._options.max_mib)
            if self._leads and table is not None:
                replace_atomically(path, as_csv(table))
        return self._outcome(name, status, path, kind="collective")

    def _outcome(self, name: str, status: Status, path: Path, **details: Any) -> Recording:
        written = str(path) if path.is_file() else None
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

    def _step_flops(self) -> float:
        assert self._journal is not None
        return max(self._journal.flops_per_s * self._options.max_step_s, MIN_STEP_FLOPS)

    def _spent_s(self) -> float:
        return monotonic() - self._started


def _cause(error: Exception, what: str, *, responds: bool) -> str:
    """The first line of an error, unless it broke the device: then all that follows would fail too."""
    cause = str(error).partition("\n")[0]
    if not responds:
        raise CalibError(
            f"{what} left the device unusable: {cause}. Run the same command again to go on; "
            "whatever does so twice is passed over."
        ) from None
    return cause


def _advise(campaign: Campaign, outcomes: list[Recording]) -> None:
    if failed := [outcome for outcome in outcomes if outcome.status == "failed"]:
        log.warning("%d of the recordings failed. The first, %s: %s", len(failed), failed[0].name, failed[0].message)
    if left := sum(outcome.status == "out_of_time" for outcome in outcomes):
        log.info("The time ran out with %d still to measure. The same command goes on from here.", left)
    if campaign.spans_nodes:
        log.info("A job of several nodes measures only collectives. For the transformers, run it on one node.")
    if campaign.unused_gpus:
        log.info("For collectives too, start this under torchrun --standalone --nproc-per-node gpu")
