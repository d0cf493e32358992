"""The text that nccl-tests and rccl-tests print. Lines are searched, not matched, so any prefix is passed over."""

import re
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime

from calib.ingest.nccl.date_lines import DATE_LINE, date_of
from calib.ingest.nccl.lines import DebugText, numbered_lines
from calib.ingest.nccl.sweep import Member, Output, Sweep, command_modes, library_version, timing_modes
from calib.ingest.nccl.table import (
    TYPES,
    US_PER_MS,
    RowStart,
    Table,
    guess_columns,
    header_columns,
    split_rows,
    timestamp_in,
)
from calib.warehouse.errors import UnknownFormatError

_MARKS = {
    b"nThread": re.compile(rb"nThread\W+\d+\W+nGpus"),
    b"busbw": re.compile(rb"time[ \t\xc2\xa0]+algbw[ \t\xc2\xa0]+busbw[ \t\xc2\xa0]+(?:#wrong|error|res)\b"),
    b"Collective test starting": re.compile(rb"Collective test starting: "),
}
_BARE_ROW = re.compile(rf"\d \d+ (?:{TYPES})(?: [a-z]+)?(?: -?\d+)? [\d.]+ \d+\.\d\d \d+\.\d\d ".encode())
_BARE_ROW_WINDOW_BYTES = 1 << 14

_LIBRARY_VERSION = re.compile(r"[NR]CCL version (?:: )?(\d+\.\d+\.\d+)")
_DRIVER = re.compile(r"cudaDriverVersion (\d{1,3})(\d\d)0\b")
_SETTING = re.compile(r"(agg iters|graph): (\d{1,9})")


def recognises(head: bytes) -> bool:
    """Whether some text has a run's settings, its header, or rows that have lost both."""
    if any(mark in head and pattern.search(head) for mark, pattern in _MARKS.items()):
        return True
    return _BARE_ROW.search(b" ".join(head[:_BARE_ROW_WINDOW_BYTES].split())) is not None


def parse(text: str) -> Output:
    """The runs of a log."""
    parser = _Parser()
    for number, line in numbered_lines(text):
        parser.feed(number, line)
    return parser.finish()


class _Run:
    """A sweep, and how far its printing has got."""

    def __init__(self, sweep: Sweep) -> None:
        self.sweep = sweep
        self.settings: str | None = None
        self.table: Table | None = None
        self.has_header = False
        self.footers = 0
        self.failure: str | None = None
        self.unread_rows = 0

    @property
    def starting(self) -> bool:
        return self.table is None and not self.failure and not self.footers

    @property
    def finished(self) -> bool:
        return self.footers >= self.sweep.copies


class _Parser:
    """Reads lines one at a time. Any of a run's lines may be missing, so several kinds can begin a run."""

    def __init__(self) -> None:
        self._runs: list[_Run] = []
        self._debug = DebugText()
        self._number = 0
        self._command = ""
        self._placement_line = ""
        self._version: str | None = None
        self._driver: str | None = None
        self._date: datetime | None = None
        self._warnings: list[str] = []

    def feed(self, number: int, line: str) -> None:
        self._number = number
        if "ersion" in line:
            self._note_versions(line)
        if not (line := self._debug.cut(line)):
            return
        before, starts = split_rows(line)
        if self._runs and (table := self._runs[-1].table):
            table.resume(before)
        printed_at = timestamp_in(line) if starts else None
        for start in starts:
            self._row(start, printed_at)
        text = starts[-1].rest if starts else line
        for mark, pattern, handle in _LINE_KINDS:
            if mark in text and (match := pattern.search(text)):
                handle(self, match)
                return

    def finish(self) -> Output:
        if not any(run.settings or run.sweep.program or run.sweep.members or run.sweep.rows for run in self._runs):
            raise UnknownFormatError("mentions nccl-tests' columns, but holds no run of it.")
        warnings = [warning for run in self._runs for warning in _losses(run)] + self._warnings
        for run in self._runs:
            run.sweep.timing_modes += command_modes(run.sweep.command)
        return Output([run.sweep for run in self._runs], warnings, self._driver)

    def _begin(self) -> _Run:
        sweep = Sweep(place=f"line {self._number}", command=self._command, measured_at=self._date)
        self._runs.append(_Run(sweep))
        self._placement_line = ""
        return self._runs[-1]

    def _run_if(self, continues: Callable[[_Run], object]) -> _Run:
        return self._runs[-1] if self._runs and continues(self._runs[-1]) else self._begin()

    def _note_versions(self, line: str) -> None:
        if match := _LIBRARY_VERSION.search(line):
            self._version = match[1]
        elif match := _DRIVER.search(line):
            self._driver = f"cuda-{match[1]}.{int(match[2])}"

    def _row(self, start: RowStart, printed_at: datetime | None) -> None:
        def continues(run: _Run) -> bool:
            restarted = not run.has_header and run.sweep.rows and start.size < run.sweep.rows[-1].size
            return not restarted and (run.has_header or not run.finished)

        columns = guess_columns(start) if not self._runs or not self._runs[-1].has_header else None
        if not self._runs and columns is None:
            return
        run = self._run_if(continues)
        if run.table is None and columns is not None:
            run.table = Table(columns)
        if run.table is None:
            run.unread_rows += 1
            return
        sweep = run.sweep
        if not sweep.rows:
            sweep.version = self._version
            sweep.old_layout = not run.table.columns.counts_wrong
            sweep.blank_redop = run.table.columns.has_redop and start.redop is None
            sweep.launch_times = run.table.columns.launch_times
        sweep.rows.append(run.table.start_row(start, printed_at, sweep.copies))

    def on_banner(self, match: re.Match[str]) -> None:
        run = self._run_if(lambda run: run.starting and run.sweep.program == match[1])
        run.sweep.program = match[1]

    def on_settings(self, match: re.Match[str]) -> None:
        run = self._run_if(lambda run: run.starting and run.settings in (None, match[0]))
        run.sweep.copies += run.settings is not None
        run.settings = match[0]
        run.sweep.ranks_per_process = int(match[1]) * int(match[2])
        values = {name: int(value) for name, value in _SETTING.findall(match[0])}
        run.sweep.timing_modes = timing_modes(
            graph_launches=values.get("graph", 0), aggregated=values.get("agg iters", 1), blocking=False
        )

    def on_blocking(self, _: re.Match[str]) -> None:
        if self._runs:
            self._runs[-1].sweep.timing_modes += timing_modes(graph_launches=0, aggregated=1, blocking=True)

    def on_rank(self, match: re.Match[str]) -> None:
        rank, group, pid, host, slot, device = match.groups()
        run = self._run_if(lambda run: run.starting or (run.sweep.copies > 1 and not run.finished))
        run.sweep.members.append(Member(int(rank), int(group or 0), host, device, 1, int(pid) if pid else None, slot))
        run.sweep.members_trail_off = False
        self._debug.learn(host)

    def on_dots(self, _: re.Match[str]) -> None:
        if self._runs and self._runs[-1].starting:
            self._runs[-1].sweep.members_trail_off = True

    def on_placement(self, match: re.Match[str]) -> None:
        self._placement_line = match.string

    def on_header(self, match: re.Match[str]) -> None:
        if " type " not in match[0]:
            raise UnknownFormatError(
                f"line {self._number}: a table with no `type` column, as MSCCL++ prints, is not one of nccl-tests. "
                "Write its times as an operation table."
            )
        columns = header_columns(match[0], self._placement_line)
        run = self._run_if(lambda run: run.starting or (run.sweep.copies > 1 and not run.finished))
        run.table = run.table or Table(columns)
        run.has_header = True

    def on_milliseconds(self, _: re.Match[str]) -> None:
        if self._runs and (table := self._runs[-1].table):
            table.columns = replace(table.columns, us_per_unit=US_PER_MS)

    def on_footer(self, match: re.Match[str]) -> None:
        if not self._runs:
            return
        run = self._runs[-1]
        if run.finished and len(self._runs) > 1:
            self._absorb_earlier_copy(run)
        run.footers += 1
        run.sweep.failed_validation |= match[1] == "FAILED"

    def _absorb_earlier_copy(self, run: _Run) -> None:
        """A spare footer shows that a copy which started earlier was still printing its rows among this run's."""
        earlier = next((other for other in self._runs[-2::-1] if not other.finished and not other.failure), None)
        if earlier and earlier.settings == run.settings:
            earlier.footers += 1
            run.sweep.copies += 1
            run.sweep.members += earlier.sweep.members

    def on_failure(self, match: re.Match[str]) -> None:
        if self._runs and not (run := self._runs[-1]).failure:
            run.failure = f"line {self._number}: the run stopped with `{match[0]}`."
            if run.table and run.sweep.copies == 1:
                run.table.abandon()

    def on_library(self, match: re.Match[str]) -> None:
        self._version = library_version(int(match[1]))

    def on_date(self, match: re.Match[str]) -> None:
        self._date = date_of(match)
        if self._date is None:
            self._warnings.append(
                f"line {self._number}: the date can't be read, and isn't used. Print it with `date -Is`."
            )

    def on_command(self, match: re.Match[str]) -> None:
        self._command = match.string


_RANK = r"Rank ?(\d{1,7})(?: Group ?(\d{1,7}))?(?: Pid ?(\d{1,12}))? on (\S+) device ?(\d+ \[[^\]]{0,40}\]) ?(.{0,200})"
_DOTS = re.compile(r"^[#>.… \[\]]+$|^[#> \[(<]*(?:\.\.\.|…)")  # perhaps with a remark, such as "(48 more)"
# A word that the line must hold, which is quicker to look for than the pattern.
_LINE_KINDS: tuple[tuple[str, re.Pattern[str], Callable[[_Parser, re.Match[str]], None]], ...] = (
    ("Rank", re.compile(_RANK), _Parser.on_rank),
    ("nThread", re.compile(r"nThread (\d{1,6}) nGpus (\d{1,6})\b.*"), _Parser.on_settings),
    ("starting:", re.compile(r"Collective test starting: (\S{1,200})"), _Parser.on_banner),
    ("concluded:", re.compile("Collective test concluded"), lambda parser, match: None),
    ("busbw", re.compile(r"\b(?:size count|bytes N) (?:\w+ ){0,3}(?:cpu)?time algbw busbw .*"), _Parser.on_header),
    ("-place", re.compile("out-of-place|in-place"), _Parser.on_placement),
    ("(ms)", re.compile(r"\(ms\) \(GB/s\)"), _Parser.on_milliseconds),
    ("bounds", re.compile(r"Out of bounds values ?: ?\d+ (OK|FAILED)"), _Parser.on_footer),
    ("Test ", re.compile(r"Test (?:(?:NCCL|CUDA|HIP) failure|timeout)"), _Parser.on_failure),
    ("Blocking", re.compile("Blocking Enabled"), _Parser.on_blocking),
    ("-library=", re.compile(r"[nr]ccl-library=(\d{4,6})"), _Parser.on_library),
    ("_perf", re.compile("[a-z]_perf"), _Parser.on_command),
    ("..", _DOTS, _Parser.on_dots),
    ("…", _DOTS, _Parser.on_dots),
    ("20", DATE_LINE, _Parser.on_date),
)


def _losses(run: _Run) -> list[str]:
    """What a run should have printed and didn't."""
    sweep = run.sweep
    fullest = max((len(row.halves) for row in sweep.rows), default=0)
    cut = run.unread_rows + sum(len(row.halves) < max(fullest, 1) for row in sweep.rows)
    losses = [run.failure] if run.failure else []
    if not (run.failure or run.finished):
        losses.append(f"{sweep.place}: the run has no footer, so it is unfinished or its log was cut.")
    if cut:
        losses.append(f"{sweep.place}: {cut} of the run's rows lost timings; only whole halves were read.")
    return losses
