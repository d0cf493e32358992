"""Brief connections to the warehouse file. DuckDB's writer locks everyone else out, so nobody stays connected."""

import logging
import os
import random
import re
import shutil
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import duckdb
import polars as pl

from calib.warehouse.errors import WarehouseError
from calib.warehouse.store import migrations
from calib.warehouse.store.scratch import scratch_folder

Connection = duckdb.DuckDBPyConnection

DEFAULT_WAIT_S = 600.0
QUIET_WAIT_S = 1.0  # shorter waits aren't worth a message
CONFIG: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "storage_compatibility_version": "v1.4.0",  # pinned, so that an upgrade of DuckDB doesn't change the file
    "memory_limit": "1GB",
}
LITTLE_MEMORY, FEW_THREADS = "256MB", 2
_LOCK_HOLDER = re.compile(r"held in (.+? \(PID \d+\))")
_STORAGE_FAULTS = (duckdb.IOException, duckdb.FatalException, duckdb.TransactionException, duckdb.OutOfMemoryException)
_INTERRUPTED = "Query interrupted"  # what DuckDB raises in place of a signal handler's exception
_STORAGE_ADVICE = "What was stored before is intact; mend the cause (a full disk?) and run the command again."
# The file lock belongs to the process, so its threads must take turns by themselves.
_THREAD_LOCKS: dict[Path, threading.RLock] = {}
_OPEN: Counter[Path] = Counter()

log = logging.getLogger("calib")


class Database:
    """A warehouse file, which may not exist yet."""

    def __init__(self, path: Path, wait_s: float = DEFAULT_WAIT_S) -> None:
        self.path = path
        self.wait_s = wait_s
        self._known: str | None = None  # its stamp when this object last found it to be a warehouse

    def exists(self) -> bool:
        """Whether there is a file at the path."""
        return self.path.exists()

    def files(self) -> tuple[Path, Path]:
        """The warehouse, and the log of writes that lies beside it while it is written, or after a crash."""
        return self.path.resolve(), Path(f"{self.path.resolve()}.wal")

    def stamp(self) -> str:
        """Text that changes whenever the warehouse does. It takes no lock."""
        marks = [0]  # never empty, even with no file
        for path in self.files():
            with suppress(OSError):
                status = path.stat()
                marks += status.st_ino, status.st_size, status.st_mtime_ns
        return "-".join(map(str, marks))

    def create(self) -> None:
        """Make an empty warehouse, unless the file exists. It appears whole or not at all."""
        if self.exists():
            return
        with scratch_folder(self.path) as scratch:
            draft = scratch / "draft.duckdb"
            try:
                write_empty(draft)
                _publish(draft, self.path.resolve())
                self._known = self.stamp()
            except (OSError, *_STORAGE_FAULTS) as error:
                raise WarehouseError(f"{self.path}: can't create the warehouse: {error}") from None

    def compact(self) -> None:
        """Give the space of deleted rows back. DuckDB only reuses it, so the file is written anew."""
        with scratch_folder(self.path) as scratch, self.writing() as connection:
            # The log of the old file must not be replayed on the new one.
            connection.execute("checkpoint")
            draft = scratch / "draft.duckdb"
            migrations.copy_database(connection, draft)
            shutil.copymode(self.path, draft)
            draft.replace(self.path.resolve())

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """A read-only connection. It sees one state of the warehouse, as do any that are opened inside it."""
        with self._connected(read_only=True) as connection:
            if migrations.stored_version(connection, self.path) == migrations.current_version():
                self._known = self.stamp()
                yield connection
                return
        with self.writing():  # which migrates it
            pass
        with self._connected(read_only=True) as connection:
            yield connection

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        """A connection that may write. Put each whole change in a `transaction`."""
        # Opening for writing can change a file, so first see that it is ours.
        if self.stamp() != self._known:
            with self._connected(read_only=True) as connection:
                migrations.stored_version(connection, self.path)
        with self._connected(read_only=False) as connection:
            migrations.upgrade(connection, self.path)
            yield connection
        self._known = self.stamp()

    @contextmanager
    def _connected(self, *, read_only: bool) -> Iterator[Connection]:
        file = self.path.resolve()
        with _THREAD_LOCKS.setdefault(file, threading.RLock()):
            if not _OPEN[file]:  # closing any descriptor of the file would release an outer connection's lock
                self._check_header()
            connection = self._connect_when_free(read_only)
            try:
                _OPEN[file] += 1
                with connection:
                    connection.execute("set enable_progress_bar = false")
                    yield connection
            except _STORAGE_FAULTS as error:
                raise WarehouseError(f"{self.path}: {error}. {_STORAGE_ADVICE}") from None
            except RuntimeError as error:
                if str(error) == _INTERRUPTED:
                    raise KeyboardInterrupt from None
                raise
            finally:
                _OPEN[file] -= 1

    def _check_header(self) -> None:
        """DuckDB would open a CSV or SQLite file as if it were a database."""
        try:
            with self.path.open("rb") as file:
                magic = file.read(12)[8:]
        except FileNotFoundError:
            raise WarehouseError(
                f"{self.path}: there is no warehouse. Run `calib ingest PATH` first, or name one with --db."
            ) from None
        except OSError as error:
            raise WarehouseError(f"{self.path}: can't open the warehouse: {error.strerror}.") from None
        if magic != b"DUCK":
            raise migrations.not_a_warehouse(self.path)

    def _connect_when_free(self, read_only: bool) -> Connection:
        started, announced = time.monotonic(), False
        while True:
            try:
                inode = self.path.stat().st_ino
                connection = duckdb.connect(self.path, read_only=read_only, config=CONFIG)
                if self.path.stat().st_ino == inode:
                    return connection
                connection.close()  # `compact` replaced the file in between
                continue
            except duckdb.Error as error:
                holder = _lock_holder(error)
                if holder is None:
                    raise WarehouseError(f"{self.path}: can't open the warehouse: {error}") from None
            waited_s = time.monotonic() - started
            if waited_s >= self.wait_s:
                raise WarehouseError(
                    f"{self.path}: still in use by {holder} after {self.wait_s:g} s. Close that, or raise CALIB_WAIT_S."
                )
            if waited_s >= QUIET_WAIT_S and not announced:
                log.warning("%s is in use by %s; waiting for up to %g s.", self.path, holder, self.wait_s)
                announced = True
            time.sleep(random.uniform(0.01, 0.05))


def write_empty(path: Path) -> None:
    """Write a warehouse that holds nothing yet."""
    with duckdb.connect(path, config=CONFIG) as connection:
        migrations.create_schema(connection)


def _lock_holder(error: duckdb.Error) -> str | None:
    message = str(error)
    if isinstance(error, duckdb.ConnectionException) and "different configuration" in message:
        return "another DuckDB connection of this process"
    if "Conflicting lock" not in message and "Resource temporarily unavailable" not in message:
        return None
    named = _LOCK_HOLDER.search(message)
    return named[1] if named else "another process"


def _publish(draft: Path, path: Path) -> None:
    """Give the draft its name, unless another process got there first."""
    try:
        os.link(draft, path)
    except OSError:  # the name is taken, or the file system has no hard links
        if not path.exists():
            draft.rename(path)


@contextmanager
def transaction(connection: Connection) -> Iterator[None]:
    """Commit everything inside, or nothing."""
    connection.begin()
    try:
        yield
    except BaseException:
        with suppress(duckdb.Error):  # a failed write may have ended it already
            connection.rollback()
        raise
    connection.commit()


@contextmanager
def little_memory(connection: Connection) -> Iterator[None]:
    """For a long insert. DuckDB keeps what it has written up to its limit, and needs a buffer for each thread."""
    [(threads,)] = connection.execute("select current_setting('threads')").fetchall()
    connection.execute(f"set memory_limit = '{LITTLE_MEMORY}'; set threads = {min(threads, FEW_THREADS)}")
    yield  # an error closes the connection, and the settings go with it
    connection.execute(f"set memory_limit = '{CONFIG['memory_limit']}'; set threads = {threads}")


def query(connection: Connection, sql: str, parameters: Sequence[Any] | Mapping[str, Any] = ()) -> pl.DataFrame:
    """The result of a query as a frame."""
    return pl.DataFrame(connection.sql(sql, params=parameters or None))


class _ArrowStream:
    """A frame as a bare Arrow stream. Given the frame itself, DuckDB imports PyArrow and NumPy, which takes 0.2 s."""

    def __init__(self, frame: pl.DataFrame) -> None:
        self.frame = frame.cast({pl.Null: pl.String}) if pl.Null in frame.dtypes else frame  # DuckDB rejects Null

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.frame.__arrow_c_stream__(requested_schema)


@contextmanager
def registered(connection: Connection, name: str, rows: pl.DataFrame) -> Iterator[None]:
    """Let SQL read a frame under a name."""
    connection.register(name, stream := _ArrowStream(rows))
    try:
        yield
    finally:
        with suppress(duckdb.Error):  # don't hide the error that aborted the transaction
            connection.unregister(name)
        del stream.frame  # DuckDB holds the stream until the transaction ends


def insert(connection: Connection, table: str, rows: pl.DataFrame) -> None:
    """Append a frame to one of calib's own tables, matching columns by name."""
    with registered(connection, "new_rows", rows):
        connection.execute(f"insert into _store.{table} by name select * from new_rows")
