"""What became of each file."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import polars as pl

Status = Literal["added", "unchanged", "relabelled", "reread", "skipped", "refused"]

COLUMNS = {"path": pl.String, "kind": pl.String, "status": pl.String, "message": pl.String, "source_id": pl.Int32}


@dataclass(frozen=True, slots=True)
class FileOutcome:
    """One row of `ingest`'s result."""

    path: str
    status: Status
    message: str | None = None
    kind: str | None = None
    source_id: int | None = None
    repeated: bool = False  # a refusal that an earlier run has reported
    fault: str | None = None  # the traceback, if the refusal is calib's own fault
    warning: str | None = None  # the part of the message that an unattended job should show
    has_steps: bool = False  # a trace that was just added, with rows in `steps`

    @property
    def is_new_refusal(self) -> bool:
        """Whether an unattended job should fail over this file."""
        return self.status == "refused" and not self.repeated


def as_frame(outcomes: Iterable[FileOutcome]) -> pl.DataFrame:
    """The public columns of some outcomes."""
    return pl.DataFrame([[getattr(outcome, name) for name in COLUMNS] for outcome in outcomes], COLUMNS, orient="row")
