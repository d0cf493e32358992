"""Decodes a long list of events in several processes, for as long as it is valid JSON."""

import mmap
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from itertools import chain, cycle
from pathlib import Path
from typing import Any

from calib.ingest.trace.kineto.packing import Packed, Packer
from calib.ingest.trace.kineto.schema import BETWEEN_EVENTS, CHUNK_BYTES, UNDECODABLE, decode_events
from calib.workers.local import LocalPool
from calib.workers.pool import WorkerDiedError

PIECE_BYTES = 24 << 20


def packed_pieces(
    chunks: Iterator[bytes], folder: Path, processes: int
) -> Generator[Packed, None, tuple[int, Iterator[bytes]]]:
    """The events of some text that starts at one. Returns how many bytes they took, and the chunks that follow.

    The pieces go through files in `folder`, which costs less than a pipe, and least if the files are used again.
    """
    waiting: deque[tuple[Path, Any]] = deque()
    paths = cycle(folder / str(number) for number in range(processes + 1))
    used_bytes, rest, whole = 0, b"", True
    with closing(LocalPool(processes, plain_tasks=True)) as pool, suppress(WorkerDiedError):
        while True:
            while whole and len(waiting) <= processes:
                path = next(paths)
                rest, whole = _write_piece(chain([rest], chunks), path)
                waiting.append((path, pool.submit(_pack_piece, path) if whole else None))
            path, handle = waiting[0]
            if not (packed := handle and pool.result(handle)):
                break
            used_bytes += path.stat().st_size
            waiting.popleft()
            yield packed
    return used_bytes, filter(None, chain(*(_chunks_of(path) for path, _ in waiting), [rest], chunks))


def _write_piece(chunks: Iterator[bytes], path: Path) -> tuple[bytes, bool]:
    """Returns what is left of the last chunk, and whether the piece seems to end between two events."""
    path.touch()
    rest, cut = b"", None
    with path.open("r+b") as file:
        for chunk in chunks:
            if file.tell() >= PIECE_BYTES:
                end = cut.end() if (cut := BETWEEN_EVENTS.search(chunk)) else 0
                file.write(chunk[:end])
                rest = chunk[end:]
                break
            file.write(chunk)
        file.truncate()
    return rest, bool(cut)


def _chunks_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            yield chunk


def _pack_piece(path: Path) -> Packed | None:
    """None if the piece needs repair, runs past the list's end or was cut within an event."""
    packer, start = Packer(), 0
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text, suppress(*UNDECODABLE):
        while start < len(text):
            cut = BETWEEN_EVENTS.search(text, start + CHUNK_BYTES)
            stop, after = (cut.start(), cut.end()) if cut else (text.rfind(b"}"), len(text))
            packer.add(decode_events(b"[%b]" % text[start : stop + 1]))
            start = after
        return packer.packed()
    return None
