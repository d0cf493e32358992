"""An execution graph: timed work on streams, its longest path, and its form as a Chrome trace."""

from dataclasses import dataclass
from typing import Any

After = tuple[int, ...]  # the nodes that something waits for

US_PER_S = 1e6
NS_DIGITS = 3


@dataclass(frozen=True, slots=True)
class Node:
    """One piece of work, which starts as soon as all that it waits for has ended."""

    name: str
    part: str
    lane: str  # what holds the streams: a rank, a pipeline stage or a link
    stream: str
    start_s: float
    seconds: float
    after: After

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
        start_s = max((self.nodes[index].end_s for index in after), default=0.0)
        self.nodes.append(Node(name, part, lane, stream, start_s, seconds, after))
        return (len(self.nodes) - 1,)

    @property
    def length_s(self) -> float:
        """The length of the longest path."""
        return max((node.end_s for node in self.nodes), default=0.0)

    def critical_path(self) -> list[int]:
        """The nodes of the longest path, in order."""
        path: list[int] = []
        candidates = tuple(range(len(self.nodes)))
        while candidates:
            path.append(max(candidates, key=lambda index: self.nodes[index].end_s))
            candidates = self.nodes[path[-1]].after
        return path[::-1]

    def chrome_trace(self) -> dict[str, Any]:
        """The graph in the Trace Event Format, with a process for each lane and a thread for each stream."""
        lanes = {lane: number for number, lane in enumerate(dict.fromkeys(node.lane for node in self.nodes), 1)}
        streams = {name: number for number, name in enumerate(dict.fromkeys(node.stream for node in self.nodes), 1)}
        threads = dict.fromkeys((lanes[node.lane], node.stream) for node in self.nodes)
        critical = set(self.critical_path())
        names = [_name("process_name", pid, 0, lane) for lane, pid in lanes.items()]
        names += [_name("thread_name", pid, streams[stream], stream) for pid, stream in threads]
        slices = [
            _slice(node, lanes[node.lane], streams[node.stream], index in critical)
            for index, node in enumerate(self.nodes)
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
