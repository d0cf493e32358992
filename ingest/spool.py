"""Tables of any length in bounded memory: what doesn't fit waits in the scratch folder."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile
from threading import Lock
from typing import IO, TypeVar
from uuid import uuid4

import polars as pl

MEMORY_BYTES = 32 << 20  # of one finished table
TABLES_PER_SPILL = 6  # the memory of a spill, which holds all of a trace's tables in the making
SLICE_ROWS = 1 << 18
LAST_EDGE = 2**63 - 1

_SAMPLES_PER_SLICE = 256

Piece = TypeVar("Piece")
Table = pl.DataFrame | Path  # a folder of Arrow IPC streams, named in their order


class SpillStore(ExitStack):
    """Keeps frames while it is open: the first in memory, the rest in a file that has no name.

    Its `thread` is for work on them that can go on beside the caller's.
    """

    def __init__(self, scratch: Path) -> None:
        super().__init__()
        self.scratch = scratch
        self._bytes = 0
        self._file = self.enter_context(TemporaryFile(dir=scratch, buffering=0))  # noqa: SIM115
        self._lock = Lock()  # on the file's position
        self.thread = self.enter_context(ThreadPoolExecutor(1))  # is waited for before the file closes

    def one_ahead(self, pieces: Iterator[Piece]) -> Iterator[Piece]:
        """The pieces, each made in a thread while the one before is used. Polars alone would leave cores idle."""
        piece = next(pieces, None)
        while piece is not None:
            following = self.thread.submit(next, pieces, None)
            yield piece
            piece = following.result()

    def keep(self, frame: pl.DataFrame) -> Callable[[], pl.DataFrame]:
        """Put a frame away. The function returned fetches it."""
        self._bytes += int(frame.estimated_size())
        if self._bytes <= TABLES_PER_SPILL * MEMORY_BYTES or frame.is_empty():
            return lambda: frame
        with self._lock:
            offset = self._file.seek(0, os.SEEK_END)
            _write(frame, self._file)
            length = self._file.tell() - offset

        def fetch() -> pl.DataFrame:
            with self._lock:
                self._file.seek(offset)
                stream = self._file.read(length)
            return pl.read_ipc_stream(stream)

        return fetch


class Spool:
    """The batches of one table, in order. It needs one batch, if only an empty one, to have columns."""

    def __init__(self, spill: SpillStore, batches: Iterable[pl.DataFrame] = ()) -> None:
        self.spill = spill
        self.rows = 0
        self._fetchers: list[Callable[[], pl.DataFrame]] = []
        for batch in batches:
            self.append(batch)

    def __iter__(self) -> Iterator[pl.DataFrame]:
        return (fetch() for fetch in self._fetchers)

    def append(self, batch: pl.DataFrame) -> None:
        """Add rows at the end."""
        self._fetchers.append(self.spill.keep(batch))
        self.rows += len(batch)

    def followed_by(self, batches: Iterable[pl.DataFrame]) -> "Spool":
        """A longer spool, which shares this one's batches."""
        longer = Spool(self.spill, batches)
        longer._fetchers[:0] = self._fetchers
        longer.rows += self.rows
        return longer

    def collect(self, reduce: Callable[[pl.DataFrame], pl.DataFrame] = lambda batch: batch) -> pl.DataFrame:
        """What a function leaves of each batch, as one frame."""
        return pl.concat(map(reduce, self))

    def split(self, key: pl.Expr, edges: pl.Series) -> list["Spool"]:
        """The rows whose key is below the first edge, those below the second, and so on, and last the rest."""
        nothing = next(iter(self)).clear()
        parts = [Spool(self.spill, [nothing]) for _ in range(len(edges) + 1)]
        for fetch in self._fetchers:
            if (batch := fetch()).is_empty():
                continue
            keys = batch.select(key).to_series()
            first, last = edges.search_sorted(pl.Series([keys.min(), keys.max()], dtype=keys.dtype), side="right")
            if first == last:  # as for most batches, since events are written roughly in order
                parts[first]._fetchers.append(fetch)
                parts[first].rows += len(batch)
                continue
            numbered = batch.with_columns(_part=edges.search_sorted(keys, side="right"))
            for (part,), rows in numbered.partition_by("_part", as_dict=True, include_key=False).items():
                parts[part].append(rows)
        return parts


def slices(column: str, *spools: Spool) -> Iterator[tuple[int, list[pl.DataFrame]]]:
    """Some spools side by side, about `SLICE_ROWS` at a time, in rising ranges of an integer column.

    Each slice comes with the edge that its values lie below. Its rows keep their order.
    """
    if sum(spool.rows for spool in spools) <= SLICE_ROWS:
        yield LAST_EDGE, [spool.collect() for spool in spools]
        return
    key, stride = pl.col(column).fill_null(0), max(SLICE_ROWS // _SAMPLES_PER_SLICE, 1)
    sample = pl.concat(batch.select(key.gather_every(stride)) for spool in spools for batch in spool)[column]
    edges = sample.sort().gather_every(SLICE_ROWS // stride, offset=SLICE_ROWS // stride).unique(maintain_order=True)
    for edge, *parts in zip([*edges, LAST_EDGE], *(spool.split(key, edges) for spool in spools), strict=True):
        yield edge, [part.collect() for part in parts]


def table_of(batches: Iterable[pl.DataFrame], scratch: Path) -> Table:
    """Batches as one frame, or if they are too large for that, as a folder with a file for each."""
    rest, first, held_bytes = iter(batches), [], 0
    for batch in rest:
        first.append(batch)
        held_bytes += int(batch.estimated_size())
        if held_bytes > MEMORY_BYTES and len(batch):
            break
    else:
        return pl.concat(first)

    folder = scratch / uuid4().hex  # other files share the scratch folder
    folder.mkdir()
    for number, batch in enumerate(chain(first, rest)):
        if len(batch):
            _write(batch, folder / f"{number:08}.arrows")
    return folder


def _write(frame: pl.DataFrame, file: IO[bytes] | Path) -> None:
    try:
        frame.write_ipc_stream(file, compression="lz4")  # which is quicker than filling fresh pages
    except OSError as error:  # Polars gives the number, by which a full disk is known, only as text
        if number := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(number[1]), os.strerror(int(number[1]))) from None
        raise


def batches_of(table: Table) -> Iterator[pl.DataFrame]:
    """A table, a part at a time."""
    return iter([table]) if isinstance(table, pl.DataFrame) else map(pl.read_ipc_stream, sorted(table.iterdir()))
