"""JSON that a failed run left unfinished. Messages give positions, never text: a report holds the environment."""

import json
import re
from typing import Any, TypeVar

import msgspec

from calib.warehouse.errors import InputError

Model = TypeVar("Model")

_DECODER = json.JSONDecoder(strict=False)
_PUNCTUATION = re.compile(r"[\s,:]*")
_C_NON_NUMBER = re.compile(r'(?<=":)\s*-?(?:inf|nan)(?=\s*[,}])')  # as printf writes them


class Scanner:
    """Takes the values of a text one after another, for as long as they are whole."""

    def __init__(self, text: str, start: int = 0) -> None:
        self._text = _C_NON_NUMBER.sub("NaN", text)
        self._position = max(start, 0)
        self.broken_at: str | None = None

    def takes(self, bracket: str) -> bool:
        """Pass over a bracket, if it is what comes next."""
        self._skip_punctuation()
        found = self._text.startswith(bracket, self._position)
        self._position += found
        return found

    def at_end(self) -> bool:
        self._skip_punctuation()
        return self._position == len(self._text)

    def value(self) -> Any:
        """The next value; None, with `broken_at` set, if it isn't whole."""
        self._skip_punctuation()
        try:
            value, self._position = _DECODER.raw_decode(self._text, self._position)
        except (ValueError, RecursionError):
            line = self._text.count("\n", 0, self._position) + 1
            column = self._position - self._text.rfind("\n", 0, self._position)
            self.broken_at = f"line {line}, column {column}"
            return None
        return value

    def items(self) -> list[Any]:
        """The whole items of a list whose opening bracket has been taken."""
        items = []
        while not self.takes("]"):
            item = self.value()
            if self.broken_at:
                break
            items.append(item)
        return items

    def warnings(self) -> list[str]:
        if not self.broken_at:
            return []
        return [f"{self.broken_at}: the JSON breaks off, as when a run fails; nothing after that was read."]

    def _skip_punctuation(self) -> None:
        skipped = _PUNCTUATION.match(self._text, self._position)
        self._position = skipped.end() if skipped else self._position


def convert(value: object, model: type[Model], place: str) -> Model:
    """A value as a typed structure. Numbers and booleans may be written as strings."""
    try:
        return msgspec.convert(value, model, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{place}: {error}. Ingest the file as the benchmark wrote it, or its log.") from None
