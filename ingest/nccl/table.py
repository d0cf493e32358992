"""The table of a log: its columns, and its rows put together again from the pieces in which they were printed."""

import re
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from calib.ingest.nccl.sweep import REDUCTIONS, Half, Row, disagreement, moment

US_PER_MS = 1000
HALF_FIELDS = 4
PER_ITERATION_FIELDS = 4
MAX_FIELDS = 1 + 2 * (HALF_FIELDS + PER_ITERATION_FIELDS)  # the root, and two halves
# Old all_gather bandwidths count (n-1)/n of the size, which is a half at two ranks.
MAX_DISAGREEMENT_OF_A_PIECE = 2.2

TYPES = r"u?int(?:8|32|64)?|char|half|float|double|bfloat16|f8e4m3|f8e5m2|b?fp8_\w{4}|bf8"
_NUMBER = r"(?:\d{1,20}(?:\.\d{1,20})?(?:[eE][+-]\d{1,3})?|-?nan|inf)"
_FIELDS = rf"({_NUMBER}) ({_NUMBER}) ({_NUMBER}) (N/A|{_NUMBER}\*?)"
_START = re.compile(rf"(?<![\w.])(\d{{1,18}}) (\d{{1,18}}) ({TYPES})(?: ({'|'.join(REDUCTIONS)}|none)|\b)")
_ROOT = re.compile(r" (-1|\d{1,6})")
_HALF = re.compile(f" {_FIELDS}")
# A half that resumes a row stands at the start of a line, or after a label, a time or a tag.
_RESUMED_HALF = re.compile(rf"(?:^|(?:[:\]>),|Z]|[+-]\d\d:?\d\d) ){_FIELDS}")
_SPARE_FIELD = re.compile(rf" (?:N/A|-1|{_NUMBER})(?= |$)")
_TIMESTAMP = re.compile(r"20\d\d-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:\.\d+)?(?:Z|[+-]\d\d:?\d\d)?")
_MILLISECONDS = re.compile(r"\d+\.\d{3}")


@dataclass(frozen=True, slots=True, kw_only=True)
class Columns:
    """What a table's rows hold."""

    has_redop: bool
    has_root: bool
    counts_wrong: bool  # older tables give the largest deviation instead, which is rarely zero
    placements: tuple[bool, ...] = (False, True)  # whether each half is in place
    spare_fields: int = 0  # after each half
    us_per_unit: int = 1
    launch_times: bool = False


def header_columns(header: str, placement_line: str) -> Columns:
    """The columns that a header names. The line above it says which placement a lone half is."""
    words = header.split()
    times = [index for index, word in enumerate(words) if word in ("time", "cputime")]
    only_in_place = "in-place" in placement_line and "out-of-place" not in placement_line
    return Columns(
        has_redop="redop" in words or "op" in words,
        has_root="root" in words,
        counts_wrong="#wrong" in words,
        placements=(False, True) if len(times) > 1 else (only_in_place,),
        spare_fields=max(0, times[1] - times[0] - HALF_FIELDS) if len(times) > 1 else 0,
        us_per_unit=US_PER_MS if "res" in words else 1,
        launch_times="cputime" in words,
    )


class RowStart(NamedTuple):
    """The columns before a row's timings, and the text up to the next row's."""

    size: int
    elements: int
    dtype: str
    redop: str | None
    rest: str


def split_rows(line: str) -> tuple[str, list[RowStart]]:
    """The text before the first row that starts on a line, and those rows."""
    before, *parts = _START.split(line)
    fields = zip(*[iter(parts)] * len(RowStart._fields), strict=True)
    return before, [RowStart(int(size), int(count), dtype, redop, rest) for size, count, dtype, redop, rest in fields]


def timestamp_in(line: str) -> datetime | None:
    """The time that a launcher put before a row, or `-S 1` after it."""
    stamp = _TIMESTAMP.search(line)
    return moment(stamp[0]) if stamp else None


def guess_columns(start: RowStart) -> Columns | None:
    """The columns of a table whose header is lost, from a row that is whole."""
    fields: list[str] = []
    while len(fields) < MAX_FIELDS and (match := _SPARE_FIELD.match(start.rest, sum(map(len, fields)))):
        fields.append(match[0])
    halves, roots = divmod(len(fields), HALF_FIELDS)
    if not halves or roots > 1:
        return None
    return Columns(
        has_redop=start.redop is not None,
        has_root=bool(roots),
        counts_wrong=bool(roots) and (fields[0] == " -1" or start.redop == "none" or "e" not in fields[HALF_FIELDS]),
        spare_fields=PER_ITERATION_FIELDS if halves > 2 else 0,
        us_per_unit=US_PER_MS if _MILLISECONDS.fullmatch(fields[roots].strip()) else 1,
    )


class Table:
    """Rows in the order of their starts. Each copy of a run may have one that still waits for a half."""

    def __init__(self, columns: Columns) -> None:
        self.columns = columns
        self._waiting: list[Row] = []

    def start_row(self, start: RowStart, printed_at: datetime | None, copies: int) -> Row:
        """Begin a row, and give it the halves that follow on its line."""
        root = _ROOT.match(start.rest) if self.columns.has_root else None
        row = Row(start.size, start.elements, start.dtype, start.redop in REDUCTIONS, bool(root and root[1] != "-1"))
        row.measured_at = printed_at
        self._waiting = [*self._waiting, row][-copies:]
        self._take_halves(start.rest, root.end() if root else 0)
        return row

    def resume(self, text: str) -> None:
        """Look for the missing halves of waiting rows in text that starts no row."""
        position = 0
        while self._waiting and (match := _RESUMED_HALF.search(text, position)):
            if not self._place(match, MAX_DISAGREEMENT_OF_A_PIECE):
                return
            position = self._take_adjoining(text, self._skip_spares(text, match.end()))

    def abandon(self) -> None:
        """Give up on the rows that wait, so that no later half is taken for theirs."""
        self._waiting = []

    def _take_halves(self, text: str, position: int) -> None:
        position = self._take_adjoining(text, position)
        if self._waiting and _SPARE_FIELD.match(text, position):
            self._waiting.pop()  # a half with a field missing: the next half mustn't take its place
        elif self._waiting:
            self.resume(text[position:])

    def _take_adjoining(self, text: str, position: int) -> int:
        while self._waiting and (match := _HALF.match(text, position)):
            self._place(match, float("inf"))
            position = self._skip_spares(text, match.end())
        return position

    def _skip_spares(self, text: str, position: int) -> int:
        for _ in range(self.columns.spare_fields):
            if spare := _SPARE_FIELD.match(text, position):
                position = spare.end()
        return position

    def _place(self, fields: re.Match[str], max_disagreement: float) -> bool:
        """Give a half to the waiting row whose size its bandwidth bears out best, the newest if several do."""
        time, algbw, busbw, verdict = fields.groups()
        wrong = None if verdict == "N/A" else "*" in verdict or (self.columns.counts_wrong and float(verdict) != 0)
        half = Half(False, float(time) * self.columns.us_per_unit, float(algbw), float(busbw), wrong)
        misfit, age = min((disagreement(row.size, half), age) for age, row in enumerate(reversed(self._waiting)))
        if misfit > max_disagreement:
            return False
        row = self._waiting[-1 - age]
        row.halves.append(half._replace(in_place=self.columns.placements[len(row.halves)]))
        if len(row.halves) == len(self.columns.placements):
            del self._waiting[-1 - age]
        return True
