"""Putting sources into the warehouse, listing them, and taking them out."""

import logging
import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import polars as pl

from calib.calibrate.steps_coverage import summarise_coverage
from calib.commands.context import Context
from calib.ingestion.discovery import discover
from calib.ingestion.loader import Loader
from calib.ingestion.outcome import FileOutcome
from calib.ingestion.rereading import Rereader
from calib.ingestion.rules import Rules, interpret
from calib.ingestion.task import ReadResult, ReadTask, killed_its_worker, read_file
from calib.options import IngestOptions, Paths
from calib.warehouse.errors import CalibError
from calib.warehouse.store import sources, traces
from calib.warehouse.store.database import transaction
from calib.warehouse.store.sources import StoredSource

MAX_AGE_DAYS = 100_000

log = logging.getLogger("calib")


def ingest(
    context: Context,
    paths: Iterable[Paths],
    options: IngestOptions,
    *,
    relabel: bool = False,
    reread: bool = False,
    outputs: Iterable[Path] = (),
) -> list[FileOutcome]:
    """Read files and folders into the warehouse, but not the `outputs` that may lie among them."""

    def read(requests: Sequence[ReadTask]) -> Generator[ReadResult]:
        return context.run_tasks(
            read_file,
            requests,
            total=len(requests),
            label="Reading",
            jobs=options.get("jobs"),
            scheduler=options.get("scheduler"),
            if_fatal=killed_its_worker,
        )

    labels, read_options = interpret(options)
    if relabel and not (labels.given() or context.settings.labels):
        raise CalibError("--relabel needs a label: --cluster, --framework, --software-version or --measured-at.")
    if labels.measured_at and labels.measured_at > datetime.now(UTC).replace(tzinfo=None) + sources.CLOCK_TOLERANCE:
        log.warning("--measured-at %s is in the future. It is used as given.", f"{labels.measured_at:%Y-%m-%d}")
    rules = Rules(context.settings.labels, labels, replace(read_options, operators=context.settings.operator_tables()))
    roots = [Path(path).expanduser() for path in _flattened(paths)]
    if reread and not roots and (relabel or labels.given()):
        raise CalibError("--reread keeps the labels of stored sources. To change them, name the files and --relabel.")
    is_stored = reread and (context.database.exists() or not roots)
    stored_before = {source.source_id for source in context.read(sources.by_digest).values()} if is_stored else set()
    if stored_before:
        from calib.commands.drift import settle

        settle(context)  # so that what a new reader changes in old weeks never holds the gate
    loader = Loader(context.database, rules, context.catalogue, read, relabel=relabel)
    outcomes = loader.load(discover(roots, context.path, outputs))
    if reread:
        stored = [source for source in context.read(sources.by_digest).values() if source.source_id in stored_before]
        again = Rereader(context.database, rules, context.catalogue, read).reread(_among(stored, roots, outcomes))
        covered = {(outcome.path, outcome.source_id) for outcome in again}
        outcomes = [*again, *(outcome for outcome in outcomes if (outcome.path, outcome.source_id) not in covered)]
    return outcomes


def _among(stored: list[StoredSource], roots: list[Path], outcomes: list[FileOutcome]) -> list[StoredSource]:
    """The sources that came from under some paths, or of which copies lie there. With no path, all."""
    found, folders = {outcome.source_id for outcome in outcomes}, {Path(os.path.abspath(root)) for root in roots}  # noqa: PTH100
    return [
        source
        for source in stored
        if not roots or source.source_id in found or folders & {Path(source.path), *Path(source.path).parents}
    ]


def list_sources(context: Context) -> pl.DataFrame:
    """One row per source, with its labels, its rows counted and, for a trace, the share of its time in them."""
    with context.database.reading() as connection:
        listed, coverage = sources.listing(connection), traces.coverage(connection)
    shares = summarise_coverage(coverage).select("source_id", "covered_pct", "advice")
    return listed.join(shares, on="source_id", how="left", maintain_order="left")


def forget(context: Context, *source_ids: int | Iterable[int]) -> pl.DataFrame:
    """Remove sources and all their rows, and return them. Their files are ingested again only when named."""
    ids = [int(source_id) for source_id in _flattened(source_ids)]
    with context.database.writing() as connection, transaction(connection):
        found = sources.by_id(connection, ids)
        if unknown := sorted(set(ids) - set(found["source_id"])):
            raise CalibError(f"There is no source {unknown[0]}, so nothing was forgotten. `calib sources` lists them.")
        heirs = sources.forget(connection, ids)
    for heir, rows in heirs.iter_rows():
        log.info(
            "%s measurements stay, since source %d holds them too. Forget it as well to drop them.", f"{rows:,}", heir
        )
    return found


def prune(context: Context, *, older_than_days: float) -> pl.DataFrame:
    """Delete the raw events of traces measured that long ago, and shrink the file. Returns one row per trace."""
    if not 0 <= older_than_days <= MAX_AGE_DAYS:
        raise CalibError(f"The age must be from 0 to {MAX_AGE_DAYS} days, not {older_than_days}.")
    before = datetime.now(UTC).replace(tzinfo=None) - timedelta(days=older_than_days)
    with context.database.writing() as connection, transaction(connection):
        pruned = sources.prune_events(connection, before)
    size_bytes = context.path.stat().st_size
    context.database.compact()
    log.info("%s went from %.1f to %.1f MB.", context.path.name, size_bytes / 1e6, context.path.stat().st_size / 1e6)
    return pruned


def _flattened(arguments: Iterable[Any]) -> Iterator[Any]:
    """Arguments given one by one, or in lists."""
    for argument in arguments:
        yield from argument if isinstance(argument, Iterable) and not isinstance(argument, str) else [argument]
