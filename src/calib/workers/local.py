"""Worker processes on this machine."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from calib.workers.pool import Task, WorkerDiedError

POLL_S = 0.2
BLAS_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
# Importing Polars starts these, and a child does without them. Its other threads would be waited for in vain.
FORK_SAFE_THREADS = ("jemalloc_bg_thd", "polars-ooc-clea")


def usable_cores() -> int:
    """The cores that this process may use, which a job scheduler may have limited."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class LocalPool:
    """Processes that start when first needed, and again after one of them dies.

    `plain_tasks` use no library that has threads, so Linux can fork their workers whichever threads are running.
    """

    def __init__(self, workers: int, *, plain_tasks: bool = False, niceness: int = 0) -> None:
        self.workers = workers
        self._always_fork = plain_tasks and sys.platform == "linux"
        self._niceness = niceness
        self._shared: Any = None
        self._alone: Any = None

    def submit(self, task: Task, item: Any) -> Future[Any]:
        if self._shared is not None:
            with suppress(BrokenExecutor):
                return self._shared.submit(task, item)  # type: ignore[no-any-return]
            _stop(self._shared)
        self._shared = _start(self.workers, self._always_fork, self._niceness)
        return self._shared.submit(task, item)  # type: ignore[no-any-return]

    def result(self, handle: Future[Any]) -> Any:
        # Polars' handler for Ctrl-C restarts a wait that has no time limit, so Python would never hear of it.
        while not handle.done():
            with suppress(TimeoutError):
                handle.exception(timeout=POLL_S)
        try:
            return handle.result()
        except BrokenExecutor:
            raise WorkerDiedError from None

    def retry(self, task: Task, item: Any) -> Any:
        self._alone = self._alone or _start(1, self._always_fork, self._niceness)
        try:
            return self.result(self._alone.submit(task, item))
        except WorkerDiedError:
            _stop(self._alone)
            self._alone = None
            raise

    def close(self) -> None:
        for executor in filter(None, (self._shared, self._alone)):
            _stop(executor)


def _start(workers: int, always_fork: bool, niceness: int) -> Any:
    environment = dict.fromkeys(BLAS_THREAD_VARIABLES, "1")
    environment["POLARS_MAX_THREADS"] = str(max(1, usable_cores() // workers))
    setup: dict[str, Any] = {"initializer": _prepare_worker, "initargs": (os.getpid(), environment, niceness)}
    if always_fork or _can_fork():  # which saves each worker the imports
        return ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), **setup)
    # Unlike multiprocessing's, loky's new interpreters don't run the user's script again.
    import loky

    return loky.ProcessPoolExecutor(workers, env=environment, **setup)


def _stop(executor: Any) -> None:
    # `kill_workers` is public only from Python 3.14.
    for process in list((executor._processes or {}).values()):
        with suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGKILL)
    executor.shutdown(wait=True)


def _can_fork() -> bool:
    try:
        names = [(task / "comm").read_text().strip() for task in Path("/proc/self/task").iterdir()]
    except OSError:
        return False
    return sum(name not in FORK_SAFE_THREADS for name in names) == 1


def _prepare_worker(parent_pid: int, environment: dict[str, str], niceness: int) -> None:
    os.nice(niceness)
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the parent does the stopping
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_when_orphaned, args=(parent_pid,), daemon=True).start()


def _exit_when_orphaned(parent_pid: int) -> None:
    while os.getppid() == parent_pid:
        time.sleep(POLL_S)
    os._exit(1)
