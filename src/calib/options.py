"""The types of the public methods' arguments."""

import os
from collections.abc import Iterable, Mapping
from datetime import date
from typing import Literal, Protocol, TypedDict, TypeVar

Item = TypeVar("Item")
PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike]
Decimal = Literal["point", "comma"]


class Progress(Protocol):
    """Passes items through, showing how far along they are."""

    def __call__(self, items: Iterable[Item], total: int, label: str) -> Iterable[Item]: ...


def no_progress(items: Iterable[Item], total: int, label: str) -> Iterable[Item]:
    """Show nothing."""
    return items


class IngestOptions(TypedDict, total=False):
    """The options that `ingest` and `recalibrate` share, named as on the command line."""

    cluster: str | None
    framework: str | None
    software_version: str | None
    measured_at: str | date | None
    device: str | None
    collective: str | None
    map: Mapping[str, str] | None
    set: Mapping[str, object] | None
    decimal: Decimal | None
    date_order: Literal["dmy", "mdy"] | None
    jobs: int | None
    scheduler: str | None


class SeriesFilter(TypedDict, total=False):
    """Which series to show, in any known spelling."""

    op: str | None
    device: str | None
    dtype: str | None
    cluster: str | None
    framework: str | None
