"""Workers of a Dask scheduler, which must see the same file system and have the same calib installed."""

import logging
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any

from calib.warehouse.errors import CalibError
from calib.workers.pool import Task, WorkerDiedError

CONNECT_S = 5
POLL_S = 2
NO_WORKERS_S = 120  # long enough for dead workers to be restarted

log = logging.getLogger("calib")


class ClusterPool:
    """A client of one scheduler."""

    def __init__(self, address: str) -> None:
        try:
            import distributed
        except ImportError:
            raise CalibError('--scheduler needs Dask. In calib\'s folder, run `pip install ".[cluster]"`.') from None
        self._address = address
        self._distributed = distributed
        try:
            self._client = distributed.Client(address, timeout=CONNECT_S, set_as_default=False, name="calib")
        except (OSError, ValueError) as error:
            raise CalibError(f"{address}: no Dask scheduler answers there ({error}). Check --scheduler.") from None
        self.workers = max(1, self._threads())

    def submit(self, task: Task, item: Any) -> Any:
        with self._scheduler_errors():
            return self._client.submit(task, item, pure=False)

    def result(self, handle: Any) -> Any:
        deserted_since = None
        with self._scheduler_errors():
            while not self._finished(handle):
                threads = self._threads()
                self.workers = max(1, threads)
                if threads:
                    deserted_since = None
                elif deserted_since is None:
                    deserted_since = time.monotonic()
                    log.warning("%s has no workers; waiting for up to %d s.", self._address, NO_WORKERS_S)
                elif time.monotonic() - deserted_since > NO_WORKERS_S:
                    raise CalibError(f"{self._address}: no workers for {NO_WORKERS_S} s. Start some, and run again.")
        try:
            return handle.result()
        except self._distributed.KilledWorker:
            raise WorkerDiedError from None
        except CancelledError as error:
            raise self._lost(error) from None

    def retry(self, task: Task, item: Any) -> Any:
        # A worker's other threads are blamed for its death too. Theirs have been given up on, or have moved on, by now.
        return self.result(self.submit(task, item))

    def close(self) -> None:
        self._client.close()

    def _finished(self, handle: Any) -> bool:
        try:
            handle.exception(timeout=POLL_S)
        except TimeoutError:
            return False
        return True

    def _threads(self) -> int:
        return int(sum(self._client.nthreads().values()))

    @contextmanager
    def _scheduler_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, CancelledError, self._distributed.client.ClosedClientError) as error:
            raise self._lost(error) from None

    def _lost(self, error: BaseException) -> CalibError:
        return CalibError(f"{self._address}: lost the scheduler ({error}). What was stored is kept; run again.")
