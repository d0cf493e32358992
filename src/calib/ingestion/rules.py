"""The labels and reading options of each file: the command's, over those of the `calib.toml` rules that match it."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import date, datetime
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, TypeVar, cast

import msgspec

from calib.ingest.labels import Labels
from calib.ingest.reading import ReadOptions
from calib.ingest.tables.dates import parse_moment
from calib.options import IngestOptions
from calib.settings import SETTINGS_NAME, PathRule
from calib.warehouse.errors import CalibError, InputError
from calib.warehouse.operations import COLLECTIVES, canonical_op

Layer = TypeVar("Layer", Labels, ReadOptions)


def interpret(options: IngestOptions, origin: str = "") -> tuple[Labels, ReadOptions]:
    """Check the user's options, and sort them into labels and answers for the readers."""
    if unknown := sorted(options.keys() - IngestOptions.__optional_keys__):
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}")
    collective = options.get("collective")
    if collective is not None and canonical_op(collective) not in COLLECTIVES:
        raise CalibError(f"{origin}{collective!r} is not a collective. Choose from {', '.join(COLLECTIVES)}.")
    labels = Labels(
        cluster=options.get("cluster") or None,
        framework=options.get("framework") or None,
        version=options.get("software_version") or None,
        measured_at=_moment(options.get("measured_at"), options.get("date_order"), origin),
    )
    return labels, ReadOptions(
        device=options.get("device") or None,
        collective=collective and canonical_op(collective),
        renames=dict(options.get("map") or {}),
        constants={column: str(value) for column, value in (options.get("set") or {}).items()},
        decimal=options.get("decimal"),
        date_order=options.get("date_order"),
    )


def _moment(value: str | date | None, date_order: Literal["dmy", "mdy"] | None, origin: str) -> datetime | None:
    try:
        return parse_moment(value if isinstance(value, str) else value.isoformat(), date_order) if value else None
    except InputError as error:
        raise CalibError(f"{origin}--measured-at: {error}") from None


class Rules:
    """Answers, for any path, how to read and label it. A later rule outranks an earlier one."""

    def __init__(self, rules: Sequence[PathRule], labels: Labels, options: ReadOptions) -> None:
        self._layers = [(rule.path, *_layer(rule)) for rule in rules] + [("*", labels, options)]

    def __call__(self, path: Path) -> tuple[Labels, ReadOptions]:
        labels, options = Labels(), ReadOptions()
        for pattern, its_labels, its_options in self._layers:
            if _matches(path, pattern):
                labels, options = _overlaid(labels, its_labels), _overlaid(options, its_options)
        return labels, options


def _layer(rule: PathRule) -> tuple[Labels, ReadOptions]:
    options = {name: value for name, value in msgspec.structs.asdict(rule).items() if name != "path"}
    return interpret(cast(IngestOptions, options), f"{SETTINGS_NAME}, labels for {rule.path!r}: ")


def _matches(path: Path, pattern: str) -> bool:
    """A pattern matches the end of a path, or any folder on it."""
    pattern = pattern.removeprefix("./").rstrip("/").replace("**/", "*")
    anchored = pattern if pattern.startswith("/") else f"*/{pattern}"
    return fnmatchcase(path.as_posix(), anchored) or fnmatchcase(path.as_posix(), f"{anchored}/*")


def _overlaid(under: Layer, over: Layer) -> Layer:
    changes: dict[str, Any] = {
        name: {**getattr(under, name), **value} if isinstance(value, dict) else value
        for name, value in vars(over).items()
        if value
    }
    return replace(under, **changes) if changes else under
