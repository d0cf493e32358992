"""Running tasks in worker processes, on this machine or on a Dask cluster."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any, TypeVar

from calib.warehouse.errors import CalibError
from calib.workers.local import LocalPool, usable_cores
from calib.workers.pool import Pool, WorkerDiedError

Result = TypeVar("Result")

TASKS_PER_WORKER = 3  # in flight: enough to keep workers busy, and a bound on the results held in memory
BACKGROUND_NICENESS = 10


def run_tasks(
    task: Callable[[Any], Result],
    items: Iterable[Any],
    *,
    total: int,
    jobs: int | None,
    scheduler: str | None,
    if_fatal: Callable[[Any], Result] | None = None,
) -> Generator[Result]:
    """The results of a task on each item, in order. An item that kills its worker gets the result of `if_fatal`."""
    if _needs_no_pool(total, jobs, scheduler, may_die=if_fatal is not None):
        yield from map(task, items)
        return
    with closing(_open_pool(min(jobs or usable_cores(), total), scheduler)) as pool:
        in_flight: deque[tuple[Any, Any]] = deque()
        for item in items:
            in_flight.append((item, pool.submit(task, item)))
            if len(in_flight) >= TASKS_PER_WORKER * pool.workers:
                yield _collect(pool, task, *in_flight.popleft(), if_fatal)
        while in_flight:
            yield _collect(pool, task, *in_flight.popleft(), if_fatal)


@contextmanager
def background_tasks(
    task: Callable[[Any], Result], items: Sequence[Any], *, jobs: int | None, scheduler: str | None
) -> Iterator[Iterator[Result]]:
    """Start a task on every item, on whichever cores the caller leaves idle. Drawing the results waits for them."""
    if _needs_no_pool(len(items), jobs, scheduler, may_die=False):
        yield map(task, items)
        return
    with closing(_open_pool(min(jobs or usable_cores(), len(items)), scheduler, BACKGROUND_NICENESS)) as pool:
        started = [(item, pool.submit(task, item)) for item in items]
        yield (_collect(pool, task, item, handle, None) for item, handle in started)


def _needs_no_pool(total: int, jobs: int | None, scheduler: str | None, *, may_die: bool) -> bool:
    if jobs is not None and jobs < 1:
        raise CalibError(f"jobs is {jobs}; it must be at least 1.")
    return total == 0 or (scheduler is None and (jobs == 1 or (total == 1 and not may_die)))


def _open_pool(workers: int, scheduler: str | None, niceness: int = 0) -> Pool:
    if scheduler is None:
        return LocalPool(workers, niceness=niceness)
    from calib.workers.cluster import ClusterPool

    return ClusterPool(scheduler)


def _collect(
    pool: Pool, task: Callable[[Any], Any], item: Any, handle: Any, if_fatal: Callable[[Any], Any] | None
) -> Any:
    with suppress(WorkerDiedError):
        return pool.result(handle)
    try:
        return pool.retry(task, item)
    except WorkerDiedError:
        if if_fatal is None:
            raise CalibError("A worker process died twice on one task. Is there enough memory? Try --jobs 1.") from None
        return if_fatal(item)
