"""Where a sweep ran: its ranks, nodes, hosts and device."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, replace

from calib.ingest.nccl.collective import SHARDED, fastest_half, shares
from calib.ingest.nccl.sweep import BANDWIDTH_ROUNDING, Member, Sweep

MOST_ALIKE_IN_A_NODE = 8  # ranks that each see one GPU, and so print the same number and perhaps bus id


@dataclass(frozen=True, slots=True, kw_only=True)
class Placement:
    """What is known of one communicator."""

    ranks: int | None = None
    nodes: int | None = None
    hosts: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()
    interleaved: bool = False


def listed_placement(sweep: Sweep) -> Placement:
    """The placement according to the rank lines."""
    if not sweep.members:
        return Placement(ranks=sweep.stated_ranks, nodes=sweep.stated_nodes, interleaved=sweep.copies > 1)
    members = list({member.rank: member for member in sweep.members}.values())  # a rank listed twice: the later line
    devices = tuple(sorted({member.device for member in members}))
    listed = sum(member.ranks for member in members)
    world = max(member.rank + member.ranks for member in members)
    if len(members) < len(sweep.members) and world == sweep.ranks_per_process:
        # Without MPI every process is a job of its own, and a row can't be traced to its host.
        hosts = _hosts(sweep.members)
        return Placement(ranks=world, nodes=1, hosts=hosts * (len(hosts) == 1), devices=devices, interleaved=True)
    group = [member for member in members if member.group == members[0].group]
    if listed < world or sweep.members_trail_off:
        last_is_listed = len(group) == len(members) and not sweep.members_trail_off
        return Placement(ranks=world if last_is_listed else None, devices=devices)
    # NCCL_TESTS_SPLIT runs several groups at once. Sizes are those of the first, and times a mean over all.
    ranks = sum(member.ranks for member in group)
    return Placement(ranks=ranks, nodes=_nodes(group), hosts=_hosts(members), devices=devices)


def checked_placement(listed: Placement, sweep: Sweep, collective: str) -> Placement:
    """The placement once the table has had its say: people delete rank lines."""
    ranks = _ranks_by_table(listed.ranks, sweep, collective)
    if ranks is not None and ranks < (sweep.ranks_per_process or 1):
        ranks = None
    if sweep.members_trail_off and (whole := listed_placement(replace(sweep, members_trail_off=False))).ranks == ranks:
        return whole  # the dots stood for something else, such as debug text
    placement = listed if ranks == listed.ranks else replace(listed, ranks=ranks, nodes=None, hosts=())
    if placement.nodes is None and ranks is not None and _on_one_host(sweep, ranks):
        return replace(placement, nodes=1, hosts=_hosts(sweep.members)[:1])
    return placement


def _hosts(members: list[Member]) -> tuple[str, ...]:
    return tuple(sorted({member.host for member in members}))


def _nodes(members: list[Member]) -> int | None:
    """Names are cut at their first dot, so nodes may share one. No two ranks share a GPU, so its list then repeats."""
    uses: dict[str, Counter[str]] = defaultdict(Counter)
    for member in members:
        uses[member.host][member.slot] += 1
    counts = [slots.values() for slots in uses.values()]
    if any(len(its) == 1 and max(its) > MOST_ALIKE_IN_A_NODE for its in counts):
        return None
    return sum(max(its) if len(its) > 1 else 1 for its in counts)


def _on_one_host(sweep: Sweep, ranks: int) -> bool:
    ends_listed = {0, ranks - 1} <= {member.rank for member in sweep.members}
    return _nodes(sweep.members) in (0, 1) and (ends_listed or ranks == sweep.ranks_per_process)


def _ranks_by_table(listed: int | None, sweep: Sweep, collective: str) -> int | None:
    if collective in SHARDED and (parts := shares(sweep)) and (parts > 1 or listed is None):
        return parts
    half = fastest_half(sweep)
    if collective != "all_reduce" or half is None or not 0 <= half.busbw < 2 * half.algbw:
        return listed
    # busbw / algbw is 2(n-1)/n, and each of the two is rounded.
    lowest = (half.busbw - BANDWIDTH_ROUNDING) / (half.algbw + BANDWIDTH_ROUNDING)
    highest = (half.busbw + BANDWIDTH_ROUNDING) / (half.algbw - BANDWIDTH_ROUNDING)
    fewest = math.ceil(2 / (2 - lowest)) if lowest < 2 else None
    if fewest is None or (listed is not None and listed >= fewest):
        return listed
    return fewest if highest < 2 and 2 / (2 - highest) < fewest + 1 else None
