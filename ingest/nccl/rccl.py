"""The CSV and JSON files of rccl-tests (`-Z`): one record for each size and placement, and no device's name."""

import csv
import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import msgspec

from calib.ingest.nccl.json_text import Scanner, convert
from calib.ingest.nccl.lines import numbered_lines
from calib.ingest.nccl.report import Count, Size
from calib.ingest.nccl.sweep import REDUCTIONS, Half, Output, Row, Sweep
from calib.warehouse.errors import InputError

_JSON_OPENING = re.compile(rb"\s*[\[{]")
_HEADER_WORDS = ("collective", "size", "redop", "inplace", "time", "algbw", "busbw")
_HEADER_WINDOW_BYTES = 1 << 12
_ALIASES = {"collective": "name", "#wrong": "wrong"}
_DECIMAL_COMMA = re.compile(r"\d+,\d+(?:[eE][+-]?\d+)?")


class _Record(msgspec.Struct):
    name: str
    size: Size
    inplace: bool
    time: float
    algbw: float
    busbw: float
    wrong: str | float | None = None
    type: str = "unknown"
    redop: str = ""
    gpus: Count | None = None
    ranks: Count | None = None  # processes
    gpusperrank: Count = 1
    rankspernode: Count | None = None
    nodes: Count | None = None

    def job(self) -> tuple[str, int | None, int | None]:
        """The program, its ranks and its nodes."""
        if self.ranks is None:
            return self.name, self.gpus, 1 if self.gpus else None
        nodes = self.nodes or (-(-self.ranks // self.rankspernode) if self.rankspernode else None)
        return self.name, self.ranks * self.gpusperrank, nodes


def recognises(head: bytes) -> bool:
    """Whether some text opens either kind of file."""
    start = head[:_HEADER_WINDOW_BYTES]
    if _JSON_OPENING.match(start) and b'"inPlace"' in start and b'"busBw"' in start:
        return True
    return any(map(_is_header, start.decode("ascii", errors="ignore").splitlines()))


def _is_header(line: str) -> bool:
    lower = line.lower()
    return "inplace" in lower and set(_HEADER_WORDS) <= set(re.findall(r"\w+", lower))


def parse(text: str) -> Output:
    """A sweep for each stretch of records from one job."""
    output = Output()
    is_json = text.lstrip().startswith(("[", "{"))
    found = _json_records(text, output.warnings) if is_json else _csv_records(text, output.warnings)
    records = [(place, convert(fields, _Record, place)) for place, fields in found]
    for (name, ranks, nodes), group in groupby(records, key=lambda item: item[1].job()):
        places, of_job = zip(*group, strict=True)
        rows = [_row(record) for record in of_job]
        output.sweeps.append(Sweep(place=places[0], program=name, stated_ranks=ranks, stated_nodes=nodes, rows=rows))
    return output


def _row(record: _Record) -> Row:
    verdict = str(record.wrong).strip().upper()
    wrong = None if verdict in ("N/A", "NONE") else verdict not in ("0", "0.0")
    half = Half(record.inplace, record.time, record.algbw, record.busbw, wrong)
    return Row(record.size, None, record.type, record.redop in REDUCTIONS, False, [half])


def _key(name: str) -> str:
    return _ALIASES.get(name.strip().lower(), name.strip().lower())


def _json_records(text: str, warnings: list[str]) -> Iterator[tuple[str, Any]]:
    """A list of records, or one record a line, as earlier builds wrote them."""
    scanner = Scanner(text)
    records: list[Any] = []
    while not scanner.at_end() and not scanner.broken_at:
        records += scanner.items() if scanner.takes("[") else filter(None, [scanner.value()])
    warnings += scanner.warnings()
    for number, record in enumerate(records, start=1):
        fields = {_key(name): value for name, value in record.items()} if isinstance(record, dict) else record
        yield f"record {number}", fields


def _csv_records(text: str, warnings: list[str]) -> Iterator[tuple[str, Any]]:
    names: list[str] = []
    delimiter = ","
    lines = list(numbered_lines(text.replace("\t", ";")))
    for number, line in lines:
        if _is_header(line):
            delimiter = max(",;|", key=line.count)
            names = [_key(name) for name in _cells(number, line, delimiter)]
        elif names and any(cells := _cells(number, line, delimiter)):
            columns = _columns(names, cells)
            if len(cells) < len(columns) and number == lines[-1][0]:
                warnings.append(f"line {number}: the last record is cut short, and was not read.")
            elif len(cells) < len(columns) or any(cells[len(columns) :]):
                raise InputError(f"line {number}: {len(cells)} cells under {len(names)} names. Correct or remove it.")
            else:
                yield f"line {number}", {name: cell for name, cell in zip(columns, cells, strict=False) if cell}


def _columns(names: list[str], cells: list[str]) -> list[str]:
    """The names of a record's cells. Builds with MPI write the node count before `ranks`, and leave it unnamed."""
    named = [name for name in names if name]
    if "ranks" not in named or "nodes" in named or "type" not in named:
        return names
    type_cell = cells[names.index("type") :][:1]
    if type_cell and type_cell[0].isdigit():
        return [*names[: names.index("ranks")], "nodes", *names[names.index("ranks") : names.index(named[-1]) + 1]]
    return names


def _cells(number: int, line: str, delimiter: str) -> list[str]:
    try:
        cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error as error:
        raise InputError(f"line {number}: {error}. Correct or remove it.") from None
    # rccl-tests writes no thousands separators, so a comma in a file saved with semicolons is a decimal mark.
    return [cell.replace(",", ".") if delimiter == ";" and _DECIMAL_COMMA.fullmatch(cell) else cell for cell in cells]
