"""Storing a batch of files that have been read, and saying what became of each."""

import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, TypeVar

import polars as pl

from calib.ingest.labels import Labels, date_in_path
from calib.ingest.reading import ReadOptions
from calib.ingestion.discovery import Found
from calib.ingestion.outcome import FileOutcome
from calib.ingestion.rules import spelt_out
from calib.ingestion.task import ReadResult
from calib.version import __version__
from calib.warehouse.store import copies, sources
from calib.warehouse.store.copies import Overlap
from calib.warehouse.store.database import Connection
from calib.warehouse.store.sources import StoredSource

# A visit to the warehouse stores whole sources. It is made when any of these is reached.
BATCH_FILES = 500
BATCH_BYTES = 64 << 20
BATCH_S = 5.0

File = TypeVar("File")


@dataclass(frozen=True, slots=True)
class Pending:
    """A file, with the labels and options that apply to it."""

    found: Found
    labels: Labels
    options: ReadOptions

    @property
    def tried_with(self) -> str:
        """All that could make a second reading differ from the first."""
        return f"{__version__} {spelt_out(self.options)}"


@dataclass(frozen=True, slots=True)
class Landing:
    """Where a file's measurements are."""

    digest: str  # of the source that has them, or had them until it was forgotten
    source: StoredSource | None = None  # None if it was forgotten
    is_new: bool = False
    message: str | None = None
    warning: str | None = None

    def added(self, file: Pending, answer: ReadResult) -> FileOutcome:
        """The outcome of a file that became a source."""
        assert self.source is not None
        steps = answer.source.tables.get("steps") if answer.source else None
        return FileOutcome(
            file.found.text,
            "added",
            self.message,
            self.source.kind,
            self.source.source_id,
            warning=self.warning,
            has_steps=isinstance(steps, pl.DataFrame) and not steps.is_empty(),
        )


def batches(files: Sequence[File], answers: Iterable[ReadResult]) -> Iterator[list[tuple[File, ReadResult]]]:
    """The files with their answers, in lots for one visit each."""
    batch, held_bytes, started = [], 0, time.monotonic()
    for file, answer in zip(files, answers, strict=True):
        batch.append((file, answer))
        for rows in answer.source.tables.values() if answer.source else ():
            held_bytes += int(rows.estimated_size()) if isinstance(rows, pl.DataFrame) else BATCH_BYTES
        if len(batch) >= BATCH_FILES or held_bytes >= BATCH_BYTES or time.monotonic() - started >= BATCH_S:
            yield batch
            batch, held_bytes, started = [], 0, time.monotonic()
    if batch:
        yield batch


def store_batch(
    connection: Connection, batch: Sequence[tuple[Pending, ReadResult]], forgotten: Collection[str]
) -> list[Landing | None]:
    """Each file's landing, or None if it gave no source. The caller holds the transaction."""
    # Another process may have stored some of them since this run began.
    present = sources.by_digest(connection, [answer.digest for _, answer in batch if answer.digest])
    first_id, tables, named = sources.next_id(connection), [], set()
    rows: list[dict[str, Any]] = []
    landings: list[Landing | None] = []
    for file, answer in batch:
        digest = answer.digest or ""
        if digest in present:
            landings.append(Landing(digest, present[digest]))
        elif digest in forgotten and not file.found.named:
            landings.append(Landing(digest))
        elif answer.source is None:
            landings.append(None)
        else:
            place = {
                "source_id": first_id + len(rows),
                "path": file.found.text,
                "read_options": spelt_out(file.options),
            }
            rows.append(row := {**answer.source.row, **place})
            tables.append(answer.source.tables)
            present[digest] = StoredSource._make(map(row.get, StoredSource._fields))
            landings.append(Landing(digest, present[digest], True, row["message"]))
        if file.found.named and digest in present:
            named.add(present[digest].source_id)
    if rows:
        sources.add(connection, rows, tables)
    if any(row["kind"] == "pytorch_trace" for row in rows):
        landings = _traces_once(connection, landings, first_id)
    landings = [each and _dated(connection, file, each) for (file, _), each in zip(batch, landings, strict=True)]
    if any(row["kind"] == "run_table" for row in rows):
        copies.continue_run_tables(connection, first_id)
    if not rows:
        return landings
    last_id, may_hold_copies = first_id + len(rows) - 1, any("sightings" in its_tables for its_tables in tables)
    future = sources.exclude_future(connection, first_id, last_id)
    overlaps = copies.count_once(connection, first_id, last_id, named) if may_hold_copies else {}
    return _counted_once(connection, landings, first_id, future, overlaps)


def _traces_once(connection: Connection, landings: list[Landing | None], first_id: int) -> list[Landing | None]:
    if not (copied := copies.traces_saved_again(connection, first_id)):
        return landings
    sources.discard(connection, list(copied))
    stored = sources.by_digest(connection, list(copied.values()))
    moved = {source_id: _held_by(stored[digest]) for source_id, digest in copied.items()}
    return [moved.get(each.source.source_id, each) if each and each.source else each for each in landings]


def _held_by(source: StoredSource) -> Landing:
    return Landing(source.digest, source, message=f"its measurements are stored already, in {source.path}.")


def _dated(connection: Connection, file: Pending, landing: Landing) -> Landing:
    """A copy of a stored file may show that it was measured earlier."""
    source, date = landing.source, file.labels.measured_at or date_in_path(file.found.path)
    if source is None or source.path == file.found.text or date is None or date >= source.measured_at:
        return landing
    dated_by = "option" if file.labels.measured_at else "path"
    if not copies.date_by_copy(connection, source.source_id, file.found.text, date, dated_by):
        return landing
    return replace(landing, message=f"the same content as {source.path}, which it dates to {date:%Y-%m-%d}.")


def _counted_once(
    connection: Connection,
    landings: list[Landing | None],
    first_id: int,
    future: Mapping[int, datetime],
    overlaps: Mapping[int, Overlap],
) -> list[Landing | None]:
    warnings = {source_id: future_warning(date) for source_id, date in future.items()}
    idle = {source_id for source_id, its in overlaps.items() if not (its.counted or its.replaces)}
    if idle:
        sources.discard(connection, list(idle))
    for source_id, old_id in copies.corrected_tables(connection, first_id).items():
        correction = (
            f"overwrites source {old_id} with other times for the same shapes and dates, and both count. "
            f"If it is a correction, run `calib forget {old_id}`."
        )
        warnings[source_id] = _joined(warnings.get(source_id), correction)
    for source_id, warning in warnings.items():
        sources.add_message(connection, source_id, warning)
    holders = {source.source_id: source for source in sources.by_digest(connection).values()} if overlaps else {}
    heirs = {old_id: source_id for source_id, its in overlaps.items() for old_id in its.replaces}

    def settled(landing: Landing) -> Landing:
        if landing.source is None:
            return landing
        source_id = landing.source.source_id
        overlap = overlaps.get(source_id, Overlap())
        if source_id in idle and overlap.holder is None:
            return Landing(overlap.forgotten_self or landing.digest)
        if holder_id := overlap.holder if source_id in idle else heirs.get(source_id):
            return _held_by(holders[holder_id])
        if not landing.is_new:
            return landing
        warning = warnings.get(source_id)
        return replace(
            landing, message=_joined(landing.message, overlap_note(overlap), warning) or None, warning=warning
        )

    return [landing and settled(landing) for landing in landings]


def overlap_note(overlap: Overlap) -> str:
    """What a source shares with others, if anything."""
    notes = {
        f"has grown, and replaces source {', '.join(map(str, overlap.replaces))}.": overlap.replaces,
        f"{overlap.copies:,} of its measurements count in other sources, such as {overlap.holder}.": overlap.copies,
        f"{overlap.forgotten:,} were forgotten, and stay so unless the file is named.": overlap.forgotten,
    }
    return " ".join(note for note, applies in notes.items() if applies)


def future_warning(date: datetime) -> str:
    """What is said of a source with rows that can't have been measured yet."""
    return (
        f"{date:%Y-%m-%d} is in the future: measurements so dated are excluded, and runs take an earlier date. "
        "Correct it, or pass --measured-at DATE --relabel."
    )


def _joined(*messages: str | None) -> str:
    return " ".join(filter(None, messages))
