"""A trace's JSON, read a chunk at a time whatever its layout."""

from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any, TypeVar

import msgspec

from calib.ingest.trace.kineto.json_repair import SPACE, BeyondRepairError, Mender, StarvedError, TooDeepError
from calib.ingest.trace.kineto.packing import Packed
from calib.ingest.trace.kineto.schema import (
    BETWEEN_EVENTS,
    UNDECODABLE,
    Event,
    decode_event,
    decode_events,
    loaded,
    salvage,
)
from calib.warehouse.errors import InputError

MAX_VALUE_BYTES = 16 << 20  # one event, or one top-level value beside the events
EVENTS_KEY = "traceEvents"

_TAIL_BYTES = 4096
_MIXED_UP = (
    "The file is damaged beyond one value, as when several ranks write to one path. "
    "Give each rank its own file, and record or copy it again."
)

Value = TypeVar("Value")
# Packs the first events of some chunks, and returns the bytes that they took and the chunks that follow.
Shortcut = Callable[[Iterator[bytes]], Generator[Packed, None, tuple[int, Iterator[bytes]]]]


class TraceStream:
    """Yields a trace's complete events in batches. After the last, `envelope` has the other top-level values."""

    def __init__(self, chunks: Iterator[bytes], shortcut: Shortcut | None = None, shortcut_at: int = 0) -> None:
        self.envelope: dict[str, Any] = {}
        self.repairs: Counter[str] = Counter()
        self.has_events = False
        self._chunks = chunks
        self._shortcut = shortcut  # taken once, at the first event past that byte
        self._shortcut_at = shortcut_at
        self._text = b""
        self._position = 0
        self._offset = 0  # of `_text` in the file
        self._final = False

    def batches(self) -> Generator[list[Event] | Packed]:
        """Read the file to its end."""
        self._expect(b"{")
        while self._next_item(b"}"):
            key = loaded(self._mended(Mender.key))
            if key == EVENTS_KEY:
                yield from self._events()
            else:
                self.envelope[key] = loaded(self._mended(Mender.value))
        if self._peek():
            raise self._damaged(self._position, "more text follows the end of the trace")

    def _events(self) -> Iterator[list[Event] | Packed]:
        if self.has_events:
            raise self._damaged(self._position, f"a second {EVENTS_KEY} list begins")
        self.has_events = True
        self._expect(b"[")
        while self._next_item(b"]"):
            if self._shortcut and self._offset >= self._shortcut_at and not self._final:
                used_bytes, self._chunks = yield from self._shortcut(
                    chain([self._text[self._position :]], self._chunks)
                )
                self._offset += self._position + used_bytes
                self._text, self._position, self._shortcut = b"", 0, None
                continue
            if len(self._text) - self._position < _TAIL_BYTES:
                self._read_more()
            events = self._many_events()
            yield self._events_one_by_one() if events is None else events

    def _many_events(self) -> list[Event] | None:
        """The fast path: every whole event at hand, in one call of the decoder."""
        for start in (len(self._text) - _TAIL_BYTES, self._position):
            if cuts := list(BETWEEN_EVENTS.finditer(self._text, max(start, self._position))):
                with suppress(*UNDECODABLE):
                    piece = memoryview(self._text)[self._position : cuts[-1].start() + 1]
                    events = decode_events(b"".join((b"[", piece, b"]")))
                    self._position = cuts[-1].start() + 1
                    return events
                break
        return None

    def _events_one_by_one(self) -> list[Event]:
        """The slow path, up to the end of the list or of the text at hand."""
        events, stop = [self._one_event()], self._offset + len(self._text) - _TAIL_BYTES
        while self._offset + self._position < stop and self._peek() == b",":
            self._position += 1
            if self._peek() != b"{":
                break
            events.append(self._one_event())
        return [event for event in events if event is not None]

    def _one_event(self) -> Event | None:
        if cut := BETWEEN_EVENTS.search(self._text, self._position, self._position + _TAIL_BYTES):
            with suppress(*UNDECODABLE):
                event = decode_event(self._text[self._position : cut.start() + 1])
                self._position = cut.start() + 1
                return event
        if self._peek() != b"{":
            raise self._damaged(self._position, f"an entry of {EVENTS_KEY} is not an event")
        return self._mended(_mended_event)

    def _mended(self, scan: Callable[[Mender], Value]) -> Value:
        """Scan one value, reading on until all of it is at hand."""
        while True:
            mender = Mender(self._text, self._position, final=self._final)
            try:
                value = scan(mender)
            except StarvedError:
                self._feed_starved()
            except TooDeepError as error:
                raise InputError(f"{self._place(error.position)}: {error}. No profiler writes that.") from None
            except BeyondRepairError as error:
                raise self._damaged(error.position, str(error)) from None
            else:
                self._position = mender.position
                self.repairs.update(mender.faults)
                return value

    def _feed_starved(self) -> None:
        held = len(self._text) - self._position
        if held > MAX_VALUE_BYTES:
            raise InputError(
                f"{self._place(self._position)}: one event or value is larger than the limit of "
                f"{MAX_VALUE_BYTES >> 20} MiB. Remove it, or record the trace again."
            )
        if self._final:
            raise self._cut_short()
        self._read_more(min(held, MAX_VALUE_BYTES - held))  # doubling keeps the rescans linear

    def _read_more(self, at_least: int = 0) -> None:
        pieces, added = [self._text[self._position :]], 0
        while added <= at_least and not self._final:
            # A closing blank tells the scanner that the last word is whole.
            pieces.append(next(self._chunks, None) or self._finish())
            added += len(pieces[-1])
        self._offset += self._position
        self._text, self._position = b"".join(pieces), 0

    def _finish(self) -> bytes:
        self._final = True
        return b" "

    def _peek(self) -> bytes:
        """The next byte that isn't white space; empty at the end of the file."""
        while True:
            blank = SPACE.match(self._text, self._position)
            self._position = blank.end() if blank else self._position
            if self._position < len(self._text) or self._final:
                return self._text[self._position : self._position + 1]
            self._read_more()

    def _expect(self, mark: bytes) -> None:
        if not self._peek():
            raise self._cut_short()
        if self._peek() != mark:
            raise self._damaged(self._position, f"{mark.decode()!r} is missing")
        self._position += 1

    def _next_item(self, closer: bytes) -> bool:
        """Move to the next item of the envelope or the event list, or past its end. Commas carry no meaning here."""
        while (mark := self._peek()) == b",":
            self._position += 1
        if not mark:
            raise self._cut_short()
        self._position += mark == closer
        return mark != closer

    def _place(self, position: int) -> str:
        return f"byte {self._offset + position:,}"

    def _damaged(self, position: int, cause: str) -> InputError:
        return InputError(f"{self._place(position)}: {cause}. {_MIXED_UP}")

    def _cut_short(self) -> InputError:
        return InputError(
            f"{self._place(len(self._text) - 1)}: the trace is cut short (truncated), so events may be missing. "
            "Let the profiler finish writing, then copy or record it again."
        )


def _mended_event(mender: Mender) -> Event | None:
    start = mender.position
    mended = mender.value()
    with suppress(*UNDECODABLE):  # the fast path takes this event as it stands, so no repair is counted
        event = decode_event(mender.text[start : mender.position])
        mender.faults.clear()
        return event
    try:
        return decode_event(mended)
    except msgspec.ValidationError:
        mender.faults.add("a value of the wrong type")
        return salvage(mended, Event)
