"""The labels and reading options of each file: the command's, over those of the `calib.toml` rules that match it."""

import ast
from collections.abc import Sequence
from dataclasses import replace
from datetime import date, datetime
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any, Literal, TypeVar, cast

import msgspec

from calib.ingest.labels import Labels
from calib.ingest.reading import ReadOptions
from calib.options import IngestOptions
from calib.settings import SETTINGS_NAME, PathRule
from calib.warehouse.errors import CalibError, InputError
from calib.warehouse.operations import COLLECTIVES, canonical_op

Layer = TypeVar("Layer", Labels, ReadOptions)

_STORED_OPTIONS = ("device", "collective", "renames", "constants", "decimal", "date_order")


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
    if not value:
        return None
    from calib.ingest.tables.dates import parse_moment

    try:
        return parse_moment(value if isinstance(value, str) else value.isoformat(), date_order)
    except InputError as error:
        raise CalibError(f"{origin}--measured-at: {error}") from None


class Rules:
    """Answers, for any path, how to read and label it. A later rule outranks an earlier one."""

    def __init__(self, rules: Sequence[PathRule], labels: Labels, options: ReadOptions) -> None:
        self._given = options
        self._layers = [(rule.path, *_layer(rule)) for rule in rules] + [("*", labels, options)]

    def __call__(self, path: Path) -> tuple[Labels, ReadOptions]:
        labels, options = Labels(), ReadOptions()
        for pattern, its_labels, its_options in self._layers:
            if _matches(path, pattern):
                labels, options = overlaid(labels, its_labels), overlaid(options, its_options)
        return labels, options

    def for_rereading(self, path: Path, read_with: str | None) -> ReadOptions:
        """The options that a source was read with rank between the rules and the command's."""
        return overlaid(overlaid(self(path)[1], stored_options(read_with)), self._given)


def _layer(rule: PathRule) -> tuple[Labels, ReadOptions]:
    options = {name: value for name, value in msgspec.structs.asdict(rule).items() if name != "path"}
    return interpret(cast(IngestOptions, options), f"{SETTINGS_NAME}, labels for {rule.path!r}: ")


def _matches(path: Path, pattern: str) -> bool:
    """A pattern matches the end of a path, or any folder on it."""
    pattern = pattern.removeprefix("./").rstrip("/").replace("**/", "*")
    anchored = pattern if pattern.startswith("/") else f"*/{pattern}"
    return fnmatchcase(path.as_posix(), anchored) or fnmatchcase(path.as_posix(), f"{anchored}/*")


def overlaid(under: Layer, over: Layer) -> Layer:
    """One set of labels or options, with those that another sets in their place."""
    changes: dict[str, Any] = {
        name: {**getattr(under, name), **value} if isinstance(value, dict) else value
        for name, value in vars(over).items()
        if value
    }
    return replace(under, **changes) if changes else under


def spelt_out(options: ReadOptions) -> str:
    """The user's options as they are stored, which is as format 1 stored them."""
    return f"ReadOptions({', '.join(f'{name}={getattr(options, name)!r}' for name in _STORED_OPTIONS)})"


@cache
def stored_options(text: str | None) -> ReadOptions:
    """The inverse of `spelt_out`. The text may start with a release's number."""
    call = cast(ast.Call, ast.parse(text[text.index("ReadOptions(") :] if text else "none()", mode="eval").body)
    return ReadOptions(**{str(each.arg): ast.literal_eval(each.value) for each in call.keywords})
