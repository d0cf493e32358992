"""The time and memory that a command takes."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Container
from pathlib import Path
from typing import NamedTuple

MAXRSS_PER_MB = 1e6 if sys.platform == "darwin" else 1e6 / 1024  # bytes there, KiB elsewhere


class Usage(NamedTuple):
    """`cpu_s` includes the command's workers. `peak_mb` is of the largest one process."""

    wall_s: float
    cpu_s: float
    peak_mb: float


def timed(*command: object, statuses: Container[int] = (0,)) -> Usage:
    """Run a command, and exit with its messages unless it ends with one of the `statuses`.

    Linux starts a child's peak at its parent's size, so keep the calling process small.
    """
    with tempfile.TemporaryFile("w+") as messages:
        started = time.perf_counter()
        with subprocess.Popen([str(part) for part in command], stdout=subprocess.DEVNULL, stderr=messages) as child:
            _, status, usage = os.wait4(child.pid, 0)
            child.returncode = os.waitstatus_to_exitcode(status)
        wall_s = time.perf_counter() - started
        if child.returncode not in statuses:
            messages.seek(0)
            sys.exit(f"{messages.read()}\n{command} failed with status {child.returncode}")
    return Usage(wall_s, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / MAXRSS_PER_MB)


def timed_calib(command: str, warehouse: Path, *arguments: object) -> Usage:
    """Run one of calib's commands on a warehouse."""
    return timed(sys.executable, "-m", "calib", command, "--db", warehouse, *arguments)
