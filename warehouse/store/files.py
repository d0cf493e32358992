"""The record of what was last found at each path."""

from collections.abc import Sequence
from datetime import datetime
from typing import Literal, NamedTuple

import polars as pl

from calib.warehouse.store.database import Connection, registered


class FileRecord(NamedTuple):
    """One row of `_store.files`."""

    path: str
    stamp: str
    status: Literal["stored", "skipped", "refused", "unpacked"]
    digest: str | None = None
    message: str | None = None
    tried_with: str | None = None


def by_path(connection: Connection) -> dict[str, FileRecord]:
    """Every record."""
    rows = connection.execute(f"select {', '.join(FileRecord._fields)} from _store.files").fetchall()
    return {record.path: record for record in map(FileRecord._make, rows)}


def remember(connection: Connection, records: Sequence[FileRecord], seen_at: datetime) -> None:
    """Replace the records of these paths."""
    rows = pl.DataFrame(records, schema=dict.fromkeys(FileRecord._fields, pl.String), orient="row")
    with registered(connection, "records", rows):
        connection.execute("delete from _store.files where path in (select path from records)")
        connection.execute("insert into _store.files by name select *, ? as seen_at from records", [seen_at])


def drop(connection: Connection, paths: Sequence[str]) -> None:
    """Remove the records of these paths."""
    connection.execute("delete from _store.files where path in (select unnest(?))", [list(paths)])
