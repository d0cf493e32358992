"""One run of ingestion. Files are read outside the warehouse's lock, and stored in short visits to it."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from calib.ingest.content import COMPRESSED_SUFFIXES
from calib.ingest.source import SourceContext
from calib.ingestion.discovery import Found, file_holding, members_of
from calib.ingestion.outcome import FileOutcome, Status
from calib.ingestion.rules import Rules, overlaid, spelt_out, stored_options
from calib.ingestion.storing import Landing, Pending, batches, store_batch
from calib.ingestion.task import ReadFiles, ReadResult, ReadTask
from calib.warehouse.devices import Catalogue, built_in_catalogue
from calib.warehouse.store import devices, files, sources
from calib.warehouse.store.database import Database, transaction
from calib.warehouse.store.files import FileRecord
from calib.warehouse.store.scratch import scratch_folder
from calib.warehouse.store.sources import StoredSource

FORGOTTEN = "forgotten earlier. Name the file itself to ingest it again."
OVERTAKEN = "its source was replaced or forgotten during this run. The next run looks at it again."


class Loader:
    """Brings a list of files into a warehouse, using `read` for those that must be opened."""

    def __init__(
        self, database: Database, rules: Rules, catalogue: Catalogue, read: ReadFiles, *, relabel: bool
    ) -> None:
        self._database = database
        self._rules = rules
        self._catalogue = catalogue
        self._read = read
        self._relabel = relabel
        self._now = datetime.now(UTC).replace(tzinfo=None)
        self._outcomes: dict[Path, FileOutcome] = {}
        self._members: dict[Path, list[Path]] = {}  # of each archive
        self._to_relabel: dict[Path, tuple[Pending, StoredSource]] = {}
        # Nothing here may start Polars' threads, or the workers can't be forked.
        self._records: dict[str, FileRecord] = {}
        self._stored: dict[str, StoredSource] = {}
        self._forgotten: set[str] = set()
        self._has_catalogue = devices.as_json(catalogue) == devices.as_json(built_in_catalogue())  # as a new one does
        if database.exists():
            with database.reading() as connection:
                self._records = files.by_path(connection)
                self._stored = sources.by_digest(connection)
                self._forgotten = sources.forgotten_digests(connection)
                self._has_catalogue = devices.is_stored(connection, catalogue)
        self._paths_by_stamp = defaultdict(list)  # a member has the stamp of its archive
        for record in self._records.values():
            self._paths_by_stamp[record.stamp].append(record.path)

    def load(self, found: Sequence[Found]) -> list[FileOutcome]:
        """Store what is new among the files. An archive gives way to its members, unless it is at fault."""
        if unread := self._unread(found):
            with scratch_folder(self._database.path) as scratch:
                for lot in members_of(self._load(unread, scratch), scratch):
                    self._load(self._unread(member for _, members, _ in lot for member in members), scratch)
                    self._close_archives(lot)
        self._finish()
        paths = (path for file in found for path in (*self._members.get(file.path, ()), file.path))
        return [self._outcomes[path] for path in paths if path in self._outcomes]

    def _pending(self, found: Found) -> Pending:
        return Pending(found, *self._rules(found.path))

    def _unread(self, found: Iterable[Found]) -> list[Pending]:
        return [file for file in map(self._pending, found) if not self._recall(file)]

    def _recall(self, file: Pending) -> bool:
        """Settle a file without opening it, if that can be done."""
        found, record = file.found, self._records.get(file.found.text)
        if found.skip:
            self._fail(file, "skipped", found.skip)
        elif found.fault and found.named:
            self._fail(file, "refused", found.fault)
        elif record is None or record.stamp != found.stamp:
            return False
        elif record.status == "unpacked":
            inside = [Path(path) for path in self._paths_by_stamp[found.stamp] if path.startswith(f"{found.text}/")]
            self._members[found.path] = sorted(inside)
            return not self._unread(Found(path, False, found.stamp) for path in inside)
        elif record.status != "stored":
            if record.tried_with != file.tried_with:
                return False
            self._fail(file, record.status, record.message)
        elif record.digest in self._stored:
            self._keep(file, self._stored[record.digest], record.message)
        elif record.digest in self._forgotten and not found.named:
            self._fail(file, "skipped", FORGOTTEN)
        else:
            return False
        return True

    def _load(self, unread: Sequence[Pending], scratch: Path) -> list[Found]:
        """Read and store some files, and return those that turn out to be archives."""
        archives = []
        with closing(self._read([self._request(file, scratch) for file in unread])) as answers:
            for batch in batches(unread, self._creating(answers)):
                archives += [file.found for file, answer in batch if answer.is_archive]
                if read := [(file, answer) for file, answer in batch if not answer.is_archive]:
                    self._store(read)
        return archives

    def _creating(self, answers: Iterable[ReadResult]) -> Iterator[ReadResult]:
        """A new warehouse is made once the workers have been forked, and while they read."""
        for answer in answers:
            self._database.create()
            yield answer

    def _request(self, file: Pending, scratch: Path) -> ReadTask:
        context = SourceContext(
            labels=file.labels, device=file.options.device, catalogue=self._catalogue, ingested_at=self._now
        )
        # A file that was only touched or compressed is much quicker to hash than to read.
        paths = {file.found.text.removesuffix(suffix) for suffix in ("", *COMPRESSED_SUFFIXES)}
        digests = (self._records[path].digest or "" for path in paths if path in self._records)
        return ReadTask(
            path=file.found.path,
            unpacked_at=file.found.unpacked_at,
            options=file.options,
            context=context,
            scratch=scratch,
            known_digests=tuple(digest for digest in digests if digest in self._stored),
        )

    def _keep(self, file: Pending, source: StoredSource, note: str | None) -> None:
        """Settle a file whose measurements are stored already."""
        notes = [note] if note else [] if source.path == file.found.text else [f"the same content as {source.path}."]
        labels = file.labels.given()
        if self._relabel and labels:
            self._to_relabel[file.found.path] = file, source
        elif any(
            labels.get(name, stored) != stored
            for name, stored in (("cluster", source.cluster), ("framework", source.framework))
        ):
            notes.append("keeps its labels; --relabel changes them.")
        read_with = stored_options(source.read_options)
        if spelt_out(overlaid(read_with, file.options)) != spelt_out(read_with):
            notes.append("was read with other options; pass these with --reread to apply them.")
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
            landings = store_batch(connection, batch, self._forgotten)
            records = [self._settle(*read, landing) for read, landing in zip(batch, landings, strict=True)]
            files.remember(connection, records, self._now)
        for _, answer in batch:
            answer.remove_spills()

    def _settle(self, file: Pending, answer: ReadResult, landing: Landing | None) -> FileRecord:
        """Note a file's outcome, and return the record that spares opening it again."""
        found = file.found
        if landing is None and answer.failure is None:
            answer = ReadResult(failure="skipped", message=OVERTAKEN, worth_retrying=True)
        if landing is None:
            status = answer.failure or "refused"
            self._fail(file, status, answer.message, answer.fault)
            tried_with = None if answer.worth_retrying else file.tried_with
            return FileRecord(found.text, found.stamp, status, None, answer.message, tried_with)
        if landing.source is None:
            self._fail(file, "skipped", FORGOTTEN)
        elif landing.is_new:
            self._outcomes[found.path] = landing.added(file, answer)
        else:
            self._keep(file, landing.source, landing.message)
        note = landing.message if landing.digest != answer.digest else None
        return FileRecord(found.text, found.stamp, "stored", landing.digest, note, file.tried_with)

    def _close_archives(self, lot: Iterable[tuple[Found, list[Found], str | None]]) -> None:
        """An archive is recorded after its members, so that a run that is stopped in between unpacks it again."""
        records = []
        for archive, members, fault in lot:
            self._members[archive.path] = [member.path for member in members]
            if fault or all(member.skip for member in members):
                failure = ReadResult(
                    failure="refused" if fault else "skipped",
                    message=fault or "an archive with no file to read.",
                    worth_retrying=bool(fault),
                )
                records.append(self._settle(self._pending(archive), failure, None))
            else:
                records.append(FileRecord(archive.text, archive.stamp, "unpacked"))
        self._database.create()
        with self._database.writing() as connection, transaction(connection):
            files.remember(connection, records, self._now)

    def _finish(self) -> None:
        """Relabel, drop the refusals of files that are gone, and bring the `devices` view up to date."""
        self._database.create()
        gone = [path for path, record in self._records.items() if record.status != "stored" and self._is_gone(record)]
        if self._has_catalogue and not (gone or self._to_relabel):
            return
        with self._database.writing() as connection, transaction(connection):
            devices.store(connection, self._catalogue)
            files.drop(connection, gone)
            for path, (file, source) in self._to_relabel.items():
                if sources.relabel(connection, source.source_id, file.labels.given()):
                    self._outcomes[path] = replace(self._outcomes[path], status="relabelled")

    def _is_gone(self, record: FileRecord) -> bool:
        if os.path.lexists(record.path):
            return False
        archive = file_holding(record.path)
        return archive is None or (archive in self._members and Path(record.path) not in self._outcomes)
