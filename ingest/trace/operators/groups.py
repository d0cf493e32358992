"""The ranks of a process group, and the nodes that they span."""

from collections.abc import Sequence
from functools import lru_cache

from calib.ingest.trace.kineto.envelope import MAX_GROUP, Envelope
from calib.ingest.trace.kineto.schema import Args, loaded, whole_number

_ELLIPSIS = "..."


def nodes_of_group(args: Args, envelope: Envelope) -> int | None:
    """The nodes that a collective's group spans; None if the trace doesn't tell."""
    recorded = (args.group_size, args.group_ranks, args.group_name, args.first_rank, args.rank_stride)
    return _nodes_of_group(envelope, *map(bytes, recorded))


@lru_cache(maxsize=64)  # a trace has many collectives, and few groups
def _nodes_of_group(envelope: Envelope, *recorded: bytes) -> int | None:
    size, listed, name, start, stride = map(loaded, recorded)
    members = _members(envelope, listed, str(name), *map(whole_number, (size, start, stride)))
    return _nodes_spanned(members, envelope)


def _members(
    envelope: Envelope, listed: object, name: str, size: int | None, start: int | None, stride: int | None
) -> Sequence[int] | None:
    words = listed.strip("[] ").split(",") if isinstance(listed, str) else listed if isinstance(listed, list) else []
    words = [str(word).strip() for word in words]
    cut = words.index(_ELLIPSIS) if _ELLIPSIS in words else len(words)
    first, last = _numbers(words[:cut]), _numbers(words[cut + 1 :])
    if first and cut == len(words) and size in (None, len(first)):
        return first
    if size is None or not 0 < size <= MAX_GROUP:
        return None
    configured = envelope.groups.get(name, ())
    if len(configured) == size and list(configured[: len(first)]) == first:
        return configured
    if size == envelope.world_size:
        return range(size)
    if start is not None and stride:
        return range(start, start + size * stride, stride)
    return _continued(first, last, size)


def _numbers(words: Sequence[object]) -> list[int]:
    numbers = [number for number in map(whole_number, words) if number is not None]
    return numbers if len(numbers) == len(words) else []


def _continued(first: list[int], last: list[int], size: int) -> list[int] | None:
    """The profiler shortens a list of over 30 ranks. Those of a device mesh repeat a pattern, which gives the rest."""
    for period in range(1, len(first) // 2 + 1):
        stride = first[period] - first[0]
        members = [first[place % period] + place // period * stride for place in range(size)]
        if members[: len(first)] == first and members[size - len(last) :] == last:
            return members
    return None


def _nodes_spanned(members: Sequence[int] | None, envelope: Envelope) -> int | None:
    """None if it isn't known. A process that sees one GPU may share its node, so that tells nothing."""
    gpus = len(envelope.devices)
    return len({rank // gpus for rank in members}) if members and gpus > 1 else None


def nodes_of_pair(args: Args, envelope: Envelope) -> int | None:
    """The nodes of a send or a receive: from its peer, or else from a group in which every pair has the same."""
    peer = whole_number(loaded(args.destination or args.source))
    if peer is not None and envelope.rank is not None:
        return _nodes_spanned((envelope.rank, peer), envelope)
    nodes = nodes_of_group(args, envelope)
    return min(nodes, 2) if nodes and nodes in (1, whole_number(loaded(args.group_size))) else None
