"""Which ranks to time collectives among, and at which sizes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

MIB = 1 << 20
# Even steps in the logarithm.
SIZES_MIB = (1, 1.5, 2.5, 4, 6, 10, 16, 25, 40, 64, 100, 150, 256, 400, 640, 1024, 1536, 2560, 4096)
SHARE_ALIGNMENT_BYTES = 16


class Process(NamedTuple):
    """Where a rank runs. Containers on different nodes may have one host name."""

    node: str
    host: str


@dataclass(frozen=True, slots=True)
class Group:
    """Some ranks, of which the first is rank 0."""

    ranks: tuple[int, ...]
    nodes: int
    hosts: tuple[str, ...]


def groups(processes: Sequence[Process]) -> list[Group]:
    """Inside the first node, 2, 4, ... ranks. Across 2, 4, ... nodes, all of their ranks and one of each."""
    by_node: dict[str, list[int]] = {}
    for rank, process in enumerate(processes):
        by_node.setdefault(process.node, []).append(rank)
    nodes = list(by_node.values())
    members = [nodes[0][:count] for count in _doublings(len(nodes[0]))]
    for count in _doublings(len(nodes)):
        members += [[rank for node in nodes[:count] for rank in node], [node[0] for node in nodes[:count]]]
    return [_group(ranks, processes) for ranks in dict.fromkeys(tuple(sorted(ranks)) for ranks in members)]


def message_sizes(max_mib: float, ranks: int) -> list[int]:
    """The bytes of each whole buffer, rounded down to equal shares."""
    unit = SHARE_ALIGNMENT_BYTES * ranks
    return [int(size * MIB) // unit * unit for size in SIZES_MIB if size <= max_mib]


def _doublings(most: int) -> list[int]:
    return sorted({min(2**power, most) for power in range(1, most.bit_length() + 1)} - {1})


def _group(ranks: tuple[int, ...], processes: Sequence[Process]) -> Group:
    members = [processes[rank] for rank in ranks]
    return Group(ranks, len({member.node for member in members}), tuple(sorted({member.host for member in members})))
