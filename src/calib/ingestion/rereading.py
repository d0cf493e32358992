"""Reading stored sources again with today's readers."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from calib.ingest.labels import Labels
from calib.ingest.reading import ReadOptions
from calib.ingest.source import SourceContext
from calib.ingestion.discovery import Found, file_holding, members_of
from calib.ingestion.outcome import FileOutcome, Status
from calib.ingestion.rules import Rules, spelt_out, stored_options
from calib.ingestion.storing import batches, future_warning, overlap_note
from calib.ingestion.task import ReadFiles, ReadResult, ReadTask
from calib.warehouse.devices import Catalogue
from calib.warehouse.errors import InputError
from calib.warehouse.store import copies, files, revisions, sources
from calib.warehouse.store.copies import Overlap
from calib.warehouse.store.database import Connection, Database, transaction
from calib.warehouse.store.scratch import scratch_folder
from calib.warehouse.store.sources import StoredSource

ROWS_STAY = "Its stored rows stay."


class Rereader:
    """Replaces the rows of sources, each in a transaction of its own."""

    def __init__(self, database: Database, rules: Rules, catalogue: Catalogue, read: ReadFiles) -> None:
        self._database = database
        self._rules = rules
        self._catalogue = catalogue
        self._read = read
        self._outcomes: dict[int, FileOutcome] = {}

    def reread(self, wanted: Collection[StoredSource]) -> list[FileOutcome]:
        """Read each source from its path or, failing that, from a copy that was seen elsewhere."""
        copies_by_digest = defaultdict(list)
        with self._database.reading() as connection:
            for record in files.by_path(connection).values():
                copies_by_digest[record.digest].append(record.path)
        untried = {each: list(dict.fromkeys([each.path, *copies_by_digest[each.digest]])) for each in sorted(wanted)}
        for source in untried:
            self._note(source, "skipped", f"the file is gone. {ROWS_STAY}")
        with scratch_folder(self._database.path) as scratch:
            while attempts := [(source, paths.pop(0)) for source, paths in untried.items() if paths]:
                for located in _located(attempts, scratch):
                    for source in self._try(located, scratch):
                        del untried[source]
        return list(self._outcomes.values())

    def _try(self, located: Sequence[tuple[StoredSource, Found]], scratch: Path) -> Iterator[StoredSource]:
        """Read some files, and yield the sources for which there is no need to try another."""
        with closing(self._read([self._request(*each, scratch) for each in located])) as answers:
            for batch in batches(located, answers):
                with self._database.writing() as connection:
                    for (source, found), answer in batch:
                        self._settle(connection, source, found, answer)
                yield from (source for (source, _), answer in batch if answer.source)

    def _settle(self, connection: Connection, source: StoredSource, found: Found, answer: ReadResult) -> None:
        if answer.source:
            self._store(connection, source, found, answer)
        elif answer.failure:
            self._note(source, "refused", f"{answer.message} {ROWS_STAY}", answer.fault)
        elif found.text == source.path:
            self._note(source, "skipped", f"the file has changed since it was ingested. {ROWS_STAY}")

    def _read_with(self, source: StoredSource) -> ReadOptions:
        return self._rules.for_rereading(Path(source.path), source.read_options)

    def _request(self, source: StoredSource, found: Found, scratch: Path) -> ReadTask:
        options = self._read_with(source)
        if options.device == stored_options(source.read_options).device:  # an unnamed device keeps its id too
            options = replace(options, device=source.device or options.device)
        rows_have_dates = source.dated_by == "content" and source.kind != "pytorch_trace"
        labels = Labels(
            cluster=source.cluster,
            framework=source.framework,
            version=source.version,
            measured_at=None if rows_have_dates else source.measured_at,
        )
        return ReadTask(
            path=Path(source.path),  # whose folders may name the collective or the device
            unpacked_at=found.unpacked_at or found.path,
            options=options,
            context=SourceContext(
                labels=labels, device=options.device, catalogue=self._catalogue, ingested_at=source.ingested_at
            ),
            scratch=scratch,
            stored=source,
        )

    def _store(self, connection: Connection, source: StoredSource, found: Found, answer: ReadResult) -> None:
        try:
            with transaction(connection):
                if not sources.by_digest(connection, [source.digest]):
                    raise InputError("was forgotten or replaced meanwhile.")
                notes = self._replace(connection, source, answer)
        except InputError as error:
            self._note(source, "refused", f"{error} {ROWS_STAY}")
        else:
            copy = None if found.text == source.path else f"read from its copy {found.text}."
            self._note(source, "reread", " ".join(filter(None, (copy, *notes))) or None)
        answer.remove_spills()

    def _replace(self, connection: Connection, source: StoredSource, answer: ReadResult) -> list[str | None]:
        assert answer.source is not None
        this, row = source.source_id, {**answer.source.row, "read_options": spelt_out(self._read_with(source))}
        revisions.replace_rows(connection, this, row, answer.source.tables)
        notes = [row["message"], *map(future_warning, sources.exclude_future(connection, this, this).values())]
        if "sightings" in answer.source.tables:  # format 1 stored some copies twice
            notes.append(overlap_note(copies.count_once(connection, this, this, [this]).get(this, Overlap())))
        return notes

    def _note(self, source: StoredSource, status: Status, message: str | None, fault: str | None = None) -> None:
        outcome = FileOutcome(source.path, status, message, source.kind, source.source_id, fault=fault)
        self._outcomes[source.source_id] = outcome


def _located(attempts: Sequence[tuple[StoredSource, str]], scratch: Path) -> Iterator[list[tuple[StoredSource, Found]]]:
    """The sources whose paths lead to a file, with that file: first the plain ones, then the members of archives."""
    holders = {path: holder for _, path in attempts if (holder := file_holding(path))}
    yield [(source, Found(Path(path), False)) for source, path in attempts if holders.get(path) == Path(path)]
    archives = dict.fromkeys(holder for path, holder in holders.items() if holder != Path(path))
    for lot in members_of((Found(archive, False) for archive in archives), scratch):
        unpacked = {member.text: member for _, members, _ in lot for member in members if member.unpacked_at}
        yield [(source, unpacked[path]) for source, path in attempts if path in unpacked]
