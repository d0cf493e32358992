"""What the local pool and the cluster have in common."""

from collections.abc import Callable
from typing import Any, Protocol

Task = Callable[[Any], Any]


class WorkerDiedError(Exception):
    """A worker died while this task, or one beside it, was running."""


class Pool(Protocol):
    """Somewhere to run tasks."""

    workers: int

    def submit(self, task: Task, item: Any) -> Any:
        """Start a task, and return a handle on it."""

    def result(self, handle: Any) -> Any:
        """Wait for a task. The pool still takes tasks after a `WorkerDiedError`."""

    def retry(self, task: Task, item: Any) -> Any:
        """Run a task with no other beside it, so that a `WorkerDiedError` is this task's doing."""

    def close(self) -> None:
        """Stop whatever is still running."""
