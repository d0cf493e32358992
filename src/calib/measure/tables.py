"""Rows as the operation tables that `calib ingest` reads."""

import csv
import io
from collections.abc import Sequence
from datetime import datetime, timezone

Row = dict[str, str | int | float | None]


def as_csv(rows: Sequence[Row], *, header: bool = True) -> str:
    """Rows that all have the same columns."""
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    if header:
        writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def timestamp() -> str:
    """The present moment, for `measured_at`."""
    return datetime.now(timezone.utc).isoformat(timespec="seconds")
