"""What every command works with: the warehouse file, the settings and a way to show progress."""

import os
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import msgspec

from calib.options import PathLike, Progress, no_progress
from calib.settings import Settings, load_settings
from calib.warehouse.devices import Catalogue
from calib.warehouse.errors import CalibError
from calib.warehouse.store import devices
from calib.warehouse.store.database import DEFAULT_WAIT_S, Connection, Database
from calib.workers import run_tasks

DEFAULT_WAREHOUSE = "calib.duckdb"
LARGEST_SEED = 2**63 - 1

Result = TypeVar("Result")
Args = ParamSpec("Args")


@dataclass(frozen=True)
class Context:
    """A warehouse and its settings, which are read when first needed. It holds no connection."""

    database: Database
    read_settings: Callable[[], Settings]
    progress: Progress

    @classmethod
    def at(cls, path: PathLike | None, progress: Progress = no_progress) -> Self:
        """The warehouse at `path`, else at `$CALIB_DB`, else in the working folder."""
        file = Path(path or os.environ.get("CALIB_DB") or DEFAULT_WAREHOUSE).expanduser().absolute()
        return cls(Database(file, _wait_s()), partial(load_settings, file), progress)

    @property
    def path(self) -> Path:
        """The warehouse's file."""
        return self.database.path

    @cached_property
    def settings(self) -> Settings:
        """What `calib.toml` says."""
        return self.read_settings()

    @cached_property
    def catalogue(self) -> Catalogue:
        """The built-in devices and the user's, under the ids that this warehouse has for them."""
        return self.settings.catalogue().continuing(self.read(devices.kept_ids) if self.database.exists() else ())

    def with_settings(self, **overrides: float | None) -> Self:
        """The same warehouse, with those settings replaced that aren't None."""
        given = {name: value for name, value in overrides.items() if value is not None}
        try:
            settings = msgspec.convert(msgspec.to_builtins(self.settings) | given, Settings)
        except msgspec.ValidationError as error:
            raise CalibError(f"Bad option: {error}.") from None
        return replace(self, read_settings=lambda: settings)

    def seed(self, seed: int | None) -> int:
        """The seed that was given, else that of the settings."""
        chosen = self.settings.seed if seed is None else seed
        if not (isinstance(chosen, int) and 0 <= chosen <= LARGEST_SEED):
            raise CalibError(f"The seed must be a whole number from 0 to {LARGEST_SEED}, not {chosen!r}.")
        return chosen

    def read(
        self, reader: Callable[Concatenate[Connection, Args], Result], *args: Args.args, **kwargs: Args.kwargs
    ) -> Result:
        """Call one of the store's functions with a read-only connection."""
        with self.database.reading() as connection:
            return reader(connection, *args, **kwargs)

    def run_tasks(
        self,
        task: Callable[[Any], Result],
        items: Iterable[Any],
        *,
        total: int,
        label: str,
        jobs: int | None = None,
        scheduler: str | None = None,
        if_fatal: Callable[[Any], Result] | None = None,
    ) -> Generator[Result]:
        """Apply a module-level function to each item in worker processes. Items are drawn lazily, in order."""
        jobs = self.settings.jobs if jobs is None else jobs
        scheduler = scheduler or self.settings.scheduler
        with closing(run_tasks(task, items, total=total, jobs=jobs, scheduler=scheduler, if_fatal=if_fatal)) as results:
            yield from self.progress(results, total, label)


def _wait_s() -> float:
    text = os.environ.get("CALIB_WAIT_S")
    try:
        return float(text) if text else DEFAULT_WAIT_S
    except ValueError:
        raise CalibError(f"CALIB_WAIT_S is {text!r}; set it to a number of seconds.") from None
