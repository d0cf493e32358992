"""An execution graph: timed work on streams, its longest path, and its form as a Chrome trace."""

import math
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

After = tuple[int, ...]  # the nodes that something waits for
Waits = Iterable[tuple[int, float]]  # the same, each with the seconds that must pass after its end

US_PER_S = 1e6
NS_DIGITS = 3


class Node(NamedTuple):
    """One piece of work, which starts as soon as all that it waits for has ended."""

    name: str
    part: str
    lane: str  # what holds the streams: a rank, a pipeline stage or a link
    stream: str
    start_s: float
    seconds: float
    cause: int | None  # the node that it waited for longest

    @property
    def end_s(self) -> float:
        """When it ends."""
        return self.start_s + self.seconds


class Graph:
    """Nodes in an order that respects their dependencies."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def add(self, name: str, part: str, lane: str, stream: str, seconds: float, after: After) -> After:
        """Add work, and return what its successors must wait for. Work that takes no time is left out."""
        if seconds <= 0:
            return after
        return (self.place(name, part, lane, stream, seconds, *self.earliest((index, 0.0) for index in after)),)

    def earliest(self, waits: Waits) -> tuple[float, int | None]:
        """When something that has these waits can start, and the node that decides it."""
        start_s, cause = 0.0, None
        for index, delay_s in waits:
            node = self.nodes[index]
            ready_s = node.start_s + node.seconds + delay_s
            if cause is None or ready_s > start_s:
                start_s, cause = ready_s, index
        return start_s, cause

    def place(
        self, name: str, part: str, lane: str, stream: str, seconds: float, start_s: float, cause: int | None
    ) -> int:
        """Add a node at the start that `earliest` gave, and return its index."""
        self.nodes.append(Node(name, part, lane, stream, start_s, seconds, cause))
        return len(self.nodes) - 1

    @property
    def length_s(self) -> float:
        """The length of the longest path."""
        return max((node.end_s for node in self.nodes), default=0.0)

    def critical_path(self, last: int | None = None, since_s: float = -math.inf) -> list[int]:
        """The chain of causes, in order, that leads from a moment to a node. By default, the longest path."""
        if last is None:
            last = max(range(len(self.nodes)), key=lambda index: self.nodes[index].end_s, default=None)
        path: list[int] = []
        while last is not None:
            path.append(last)
            last = self.nodes[last].cause if self.nodes[last].start_s > since_s else None
        return path[::-1]

    def chrome_trace(
        self, shown: Iterable[int] | None = None, critical: Collection[int] | None = None
    ) -> dict[str, Any]:
        """Some nodes or all in the Trace Event Format, with a process for each lane and a thread for each stream."""
        nodes = dict(enumerate(self.nodes)) if shown is None else {index: self.nodes[index] for index in shown}
        critical = set(self.critical_path() if critical is None else critical)
        threads = dict.fromkeys((node.lane, node.stream) for node in nodes.values())
        lanes = {lane: number for number, lane in enumerate(dict.fromkeys(lane for lane, _ in threads), 1)}
        streams = {name: number for number, name in enumerate(dict.fromkeys(name for _, name in threads), 1)}
        names = [_name("process_name", pid, 0, lane) for lane, pid in lanes.items()]
        names += [_name("thread_name", lanes[lane], streams[stream], stream) for lane, stream in threads]
        slices = [
            _slice(node, lanes[node.lane], streams[node.stream], index in critical) for index, node in nodes.items()
        ]
        return {"displayTimeUnit": "ms", "traceEvents": names + slices}


def _name(kind: str, pid: int, tid: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": {"name": name}}


def _slice(node: Node, pid: int, tid: int, critical: bool) -> dict[str, Any]:
    # Rounding the ends, not the length, keeps neighbours from overlapping by a nanosecond: Perfetto drops such slices.
    start_us, end_us = (round(seconds * US_PER_S, NS_DIGITS) for seconds in (node.start_s, node.end_s))
    return {
        "ph": "X",
        "name": node.name,
        "cat": node.part,
        "pid": pid,
        "tid": tid,
        "ts": start_us,
        "dur": round(end_us - start_us, NS_DIGITS),
        "args": {"critical": critical},
    }
