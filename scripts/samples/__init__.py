"""The synthetic part of sample_traces/: three made-up clusters over six weeks. It uses nothing from calib."""

from collections.abc import Iterator

from scripts.samples import nccl_logs, runs, traces
from scripts.samples.machines import MACHINES, SLOW_KERNEL, WEEKS

JOB_WEEKS = 4  # of the job that gets the slow kernel; the others are traced once


def synthetic_files() -> Iterator[tuple[str, str]]:
    """Each file's path under sample_traces/synthetic/, and its text before any compression."""
    for machine in MACHINES:
        yield f"{machine.key}/runs.csv", runs.run_table(machine)
        for week in WEEKS:
            folder = f"{machine.key}/{week:%G-W%V}"
            yield f"{folder}/nccl.log", nccl_logs.weekly_log(machine, week)
            yield f"{folder}/sweep.json.gz", traces.sweep(machine, week)
            if week in (WEEKS[-JOB_WEEKS:] if machine.key == SLOW_KERNEL[0] else WEEKS[-1:]):
                for rank, trace in enumerate(traces.job(machine, week)):
                    yield f"{folder}/job/rank{rank}.json.gz", trace
