"""The ranks of a process group, and the nodes that they span."""

from collections.abc import Sequence

from calib.ingest.trace.kineto.envelope import MAX_GROUP, Envelope
from calib.ingest.trace.kineto.schema import Args, loaded, whole_number

_ELLIPSIS = "..."


def group_members(args: Args, envelope: Envelope) -> Sequence[int] | None:
    """The ranks of a collective's group, if the trace tells them all."""
    size, listed = whole_number(loaded(args.group_size)), loaded(args.group_ranks)
    words = listed.strip("[] ").split(",") if isinstance(listed, str) else listed if isinstance(listed, list) else []
    words = [word.strip() if isinstance(word, str) else word for word in words]
    cut = words.index(_ELLIPSIS) if _ELLIPSIS in words else len(words)
    first, last = _numbers(words[:cut]), _numbers(words[cut + 1 :])
    if first and cut == len(words) and size in (None, len(first)):
        return first
    if size is None or not 0 < size <= MAX_GROUP:
        return None
    configured = envelope.groups.get(str(loaded(args.group_name)), ())
    if len(configured) == size and list(configured[: len(first)]) == first:
        return configured
    start, stride = whole_number(loaded(args.first_rank)), whole_number(loaded(args.rank_stride))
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


def nodes_spanned(members: Sequence[int] | None, envelope: Envelope) -> int | None:
    """None if it isn't known. A process that sees one GPU may share its node, so that tells nothing."""
    gpus = len(envelope.devices)
    return len({rank // gpus for rank in members}) if members and gpus > 1 else None


def nodes_of_pair(args: Args, members: Sequence[int] | None, envelope: Envelope) -> int | None:
    """The nodes of a send or a receive: from its peer, or else from a group in which every pair has the same."""
    peer = whole_number(loaded(args.destination or args.source))
    if peer is not None and envelope.rank is not None:
        return nodes_spanned((envelope.rank, peer), envelope)
    nodes = nodes_spanned(members, envelope)
    return min(nodes, 2) if nodes and nodes in (1, len(members or ())) else None
