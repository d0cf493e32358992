"""One run of ingestion. Files are read outside the warehouse's lock, and stored in short visits to it."""

import os
import re
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import polars as pl

from calib.ingest.labels import Labels
from calib.ingest.reading import ReadOptions
from calib.ingest.source import SourceContext
from calib.ingestion.discovery import Found
from calib.ingestion.outcome import FileOutcome, Status
from calib.ingestion.rules import Rules
from calib.ingestion.task import ReadResult, ReadTask
from calib.version import __version__
from calib.warehouse.devices import Catalogue
from calib.warehouse.store import files, sources
from calib.warehouse.store.database import Connection, Database, transaction
from calib.warehouse.store.files import FileRecord
from calib.warehouse.store.scratch import scratch_folder
from calib.warehouse.store.sources import StoredSource

# A visit stores whole sources in one transaction. It is made when any of these is reached.
BATCH_FILES = 500
BATCH_BYTES = 64 << 20
BATCH_S = 5.0

_ARCHIVED = re.compile(r"(?:[.-][\d-]+)?(?:\.gz)?$")  # what gzip and log rotation add to a name

FORGOTTEN = "forgotten earlier. Name the file itself to ingest it again."


@dataclass(frozen=True, slots=True)
class Pending:
    """A file, with the labels and options that apply to it."""

    found: Found
    labels: Labels
    options: ReadOptions

    @property
    def tried_with(self) -> str:
        """All that could make a second reading differ from the first."""
        return f"{__version__} {self.options!r}"


class Loader:
    """Brings a list of files into a warehouse."""

    def __init__(self, database: Database, rules: Rules, catalogue: Catalogue, *, relabel: bool) -> None:
        self._database = database
        self._rules = rules
        self._catalogue = catalogue
        self._relabel = relabel
        self._now = datetime.now(UTC).replace(tzinfo=None)
        self._outcomes: dict[Path, FileOutcome] = {}
        self._to_relabel: list[tuple[Pending, StoredSource]] = []
        # Nothing here may start Polars' threads, or the workers can't be forked.
        self._records: dict[str, FileRecord] = {}
        self._stored: dict[str, StoredSource] = {}
        self._forgotten: set[str] = set()
        if database.exists():
            with database.reading() as connection:
                self._records = files.by_path(connection)
                self._stored = sources.by_digest(connection)
                self._forgotten = sources.forgotten_digests(connection)

    def load(
        self, found: Sequence[Found], read: Callable[[Sequence[ReadTask]], Generator[ReadResult]]
    ) -> list[FileOutcome]:
        """Store what is new among the files, using `read` for those that must be opened."""
        unread = [file for file in (Pending(each, *self._rules(each.path)) for each in found) if not self._recall(file)]
        if unread:
            with scratch_folder(self._database.path) as scratch:
                answers = read([self._request(file, scratch) for file in unread])
                with closing(answers):
                    for batch in _batches(zip(unread, answers, strict=True)):
                        self._store(batch)
        self._finish()
        return [self._outcomes[file.path] for file in found]

    def _recall(self, file: Pending) -> bool:
        """Settle a file without opening it, if that can be done."""
        found, record = file.found, self._records.get(file.found.text)
        if found.skip:
            self._fail(file, "skipped", found.skip)
        elif found.fault and found.named:
            self._fail(file, "refused", found.fault)
        elif record is None or record.stamp != found.stamp:
            return False
        elif record.status != "stored":
            if record.tried_with != file.tried_with:
                return False
            self._fail(file, record.status, record.message)
        elif record.digest in self._stored:
            self._keep(file, self._stored[record.digest], record.tried_with)
        elif record.digest in self._forgotten and not found.named:
            self._fail(file, "skipped", FORGOTTEN)
        else:
            return False
        return True

    def _request(self, file: Pending, scratch: Path) -> ReadTask:
        context = SourceContext(
            labels=file.labels, device=file.options.device, catalogue=self._catalogue, ingested_at=self._now
        )
        return ReadTask(
            path=file.found.path,
            options=file.options,
            context=context,
            scratch=scratch,
            earlier=self._earlier(file),
        )

    def _earlier(self, file: Pending) -> tuple[StoredSource, ...]:
        """The sources that this path held before, or the path from which the file was gzipped or rotated."""
        path = file.found.text
        paths = dict.fromkeys((path, path.removesuffix(".gz"), _ARCHIVED.sub("", path)))
        digests = (self._records[each].digest or "" for each in paths if each in self._records)
        return tuple(self._stored[digest] for digest in digests if digest in self._stored)

    def _keep(self, file: Pending, source: StoredSource, read_with: str | None = None) -> None:
        """Settle a file whose content is stored already."""
        notes = [] if source.path == file.found.text else [f"the same content as {source.path}."]
        labels = file.labels.given()
        if self._relabel and labels:
            self._to_relabel.append((file, source))
        elif any(
            labels.get(name, stored) != stored
            for name, stored in (("cluster", source.cluster), ("framework", source.framework))
        ):
            notes.append("keeps its labels; --relabel changes them.")
        if read_with and file.options != ReadOptions() and not read_with.endswith(repr(file.options)):
            notes.append(f"was read with other options; to apply these, `calib forget {source.source_id}` and name it.")
        self._outcomes[file.found.path] = FileOutcome(
            file.found.text, "unchanged", " ".join(notes) or None, source.kind, source.source_id
        )

    def _fail(self, file: Pending, status: Status, message: str | None, fault: str | None = None) -> None:
        found, record = file.found, self._records.get(file.found.text)
        repeated = record is not None and (record.stamp, record.message) == (found.stamp, message)
        final = "refused" if found.named else status
        self._outcomes[found.path] = FileOutcome(found.text, final, message, repeated=repeated, fault=fault)

    def _store(self, batch: Sequence[tuple[Pending, ReadResult]]) -> None:
        self._database.create()
        with self._database.writing() as connection, transaction(connection):
            self._store_sources(connection, batch)
            files.remember(connection, [self._record(file, answer) for file, answer in batch], self._now)
        for _, answer in batch:
            for rows in answer.source.tables.values() if answer.source else ():
                if isinstance(rows, Path):
                    rows.unlink()

    def _store_sources(self, connection: Connection, batch: Sequence[tuple[Pending, ReadResult]]) -> None:
        # Another process may have stored some of them since this run began.
        present = sources.by_digest(connection, [answer.digest for _, answer in batch if answer.digest])
        first_id, tables, superseded = sources.next_id(connection), [], []
        rows: list[dict[str, Any]] = []
        for file, answer in batch:
            if answer.digest in present:
                self._keep(file, present[answer.digest])
            elif answer.digest in self._forgotten and not file.found.named:
                self._fail(file, "skipped", FORGOTTEN)
            elif answer.source is None:
                self._fail(file, answer.failure or "skipped", answer.message or FORGOTTEN, answer.fault)
            else:
                row = {**answer.source.row, "source_id": first_id + len(rows), "path": file.found.text}
                rows.append(row)
                tables.append(answer.source.tables)
                present[row["digest"]] = new = StoredSource._make(map(row.get, StoredSource._fields))
                self._outcomes[file.found.path] = FileOutcome(
                    new.path, "added", row["message"], new.kind, new.source_id
                )
            # Also if a copy of the longer file was met first.
            outcome = self._outcomes[file.found.path]
            if answer.continued and outcome.source_id is not None:
                superseded.append((answer.continued, outcome.source_id))
                notes = (outcome.message, f"has grown, and replaces source {answer.continued.source_id}.")
                self._outcomes[file.found.path] = replace(outcome, message=" ".join(filter(None, notes)))
        if rows:
            sources.add(connection, rows, tables)
        for earlier, new_id in superseded:
            sources.supersede(connection, earlier, new_id)

    def _record(self, file: Pending, answer: ReadResult) -> FileRecord:
        found, outcome = file.found, self._outcomes[file.found.path]
        if answer.failure is None or outcome.source_id is not None:
            return FileRecord(found.text, found.stamp, "stored", answer.digest, None, file.tried_with)
        # A log caught in the middle of a write is still the successor of what the path held before.
        earlier = self._earlier(file)
        tried_with = None if answer.worth_retrying else file.tried_with
        return FileRecord(
            found.text, found.stamp, answer.failure, earlier[0].digest if earlier else None, answer.message, tried_with
        )

    def _finish(self) -> None:
        """Relabel, and drop the refusals of files that are gone."""
        self._database.create()
        gone = [
            path for path, record in self._records.items() if record.status != "stored" and not os.path.lexists(path)
        ]
        if not (gone or self._to_relabel):
            return
        with self._database.writing() as connection, transaction(connection):
            files.drop(connection, gone)
            for file, source in self._to_relabel:
                if sources.relabel(connection, source.source_id, file.labels.given()):
                    self._outcomes[file.found.path] = replace(self._outcomes[file.found.path], status="relabelled")


def _batches(results: Iterable[tuple[Pending, ReadResult]]) -> Iterator[list[tuple[Pending, ReadResult]]]:
    batch, held_bytes, started = [], 0, time.monotonic()
    for file, answer in results:
        batch.append((file, answer))
        for rows in answer.source.tables.values() if answer.source else ():
            held_bytes += int(rows.estimated_size()) if isinstance(rows, pl.DataFrame) else BATCH_BYTES
        if len(batch) >= BATCH_FILES or held_bytes >= BATCH_BYTES or time.monotonic() - started >= BATCH_S:
            yield batch
            batch, held_bytes, started = [], 0, time.monotonic()
    if batch:
        yield batch
