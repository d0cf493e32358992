"""A log's lines, freed of what launchers, terminals and the library's own debug text add to them."""

import re
from collections.abc import Iterator

from calib.warehouse.errors import InputError

MAX_LINE_CHARS = 1 << 20

_LINE = re.compile(r"[^\n]*\n|[^\n]+")
# mpirun --tag-output repeats its tag inside rows. Open MPI 5 puts a job name in it.
_DECORATION = re.compile(r"\[[\w@.-]{1,200},\d{1,9}\]<std(?:out|err)>:|\x1b\[[\d;?]{0,40}[A-Za-z]")
_DEBUG_ORIGIN = re.compile(r":\d{1,10}:\d{1,10} \[-?\d{1,4}\] ")  # follows the host's name
_MAX_HOST_CHARS = 255


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """The lines that hold something, with single spaces between their words."""
    for number, match in enumerate(_LINE.finditer(text), start=1):
        if match.end() - match.start() > MAX_LINE_CHARS:
            raise InputError(
                f"line {number} is longer than the limit of {MAX_LINE_CHARS:,} characters, which no nccl-tests line "
                "comes near. Remove that line, or restore the file's line ends."
            )
        line = match[0]
        if "<std" in line or "\x1b" in line:
            line = _DECORATION.sub("", line)
        if line := " ".join(line.split()):
            yield number, line


class DebugText:
    """Cuts off `HOST:pid:tid [device] NCCL INFO ...`, which can follow a piece of a row with no space between."""

    def __init__(self) -> None:
        self._hosts: set[str] = set()

    def learn(self, host: str) -> None:
        """Note a host's name: one that starts with a digit fuses with the number before it."""
        self._hosts.add(host)

    def cut(self, line: str) -> str:
        """What the benchmark itself printed on a line."""
        origin = _DEBUG_ORIGIN.search(line) if "] " in line else None
        if origin is None:
            return line
        before, _, word = line[: origin.start()].rpartition(" ")
        if not before:
            self.learn(word)
            return ""
        for start in range(max(0, len(word) - _MAX_HOST_CHARS), len(word)):
            if word[start:] in self._hosts:
                return f"{before} {word[:start]}".rstrip()
        return f"{before} {word}"
