"""Which collective a sweep timed. Only builds since 2025 print its name."""

import re
from pathlib import Path

from calib.ingest.nccl.sweep import Half, Sweep
from calib.warehouse.dtypes import DTYPES, canonical_dtype
from calib.warehouse.errors import InputError
from calib.warehouse.operations import COLLECTIVES, canonical_op

SHARDED = frozenset({"all_gather", "reduce_scatter", "all_to_all", "gather", "scatter", "hypercube"})
# Programs that no model covers: the collective that they are stored as, and why they aren't fitted.
UNMODELLED = {
    "hypercube": ("all_gather", "hypercube is not modelled"),
    "all_to_all_v": ("all_to_all", "alltoallv has uneven shares"),
}
NAMING_FOLDERS = 3  # a folder further up is more likely a user's or a project's name
CLEAR_BANDWIDTH = 0.1  # GB/s; below this, two decimals don't show the ratio of the two bandwidths
MIN_ALL_REDUCE_RATIO = 1.15  # between 1 (send_recv, or two ranks) and 4/3 (three ranks)

# Longer names come first, since they contain the shorter ones.
_SPELLINGS = {
    "all_to_all_v": r"all[-_ ]?(?:to|2)[-_ ]?allv(?![a-z])",
    "all_to_all": r"all[-_ ]?(?:to|2)[-_ ]?all",
    "reduce_scatter": r"reduce[-_ ]?scatter",
    "all_reduce": r"all[-_ ]?reduce",
    "all_gather": r"all[-_ ]?gather",
    "send_recv": r"send[-_ ]?recv",
    "broadcast": r"broadcast|bcast",
    "hypercube": r"hypercube",
    **{word: rf"(?<![a-z]){word}(?![a-z])" for word in ("reduce", "gather", "scatter")},
}
_NAME = re.compile("|".join(f"(?P<{name}>{spelling})" for name, spelling in _SPELLINGS.items()))
# By whether the table shows a reduction and a root.
_BY_COLUMNS = {
    (True, True): {"reduce"},
    (True, False): {"all_reduce", "reduce_scatter", "send_recv"},
    (False, True): {"broadcast", "gather", "scatter"},
    (False, False): {"all_gather", "all_to_all", "send_recv"},
}


def name_collective(sweep: Sweep, ranks: int | None, path: Path, chosen: str | None) -> str:
    """What the banner says; else what the command line, the path or the user says, if the table allows it."""
    if len(announced := _names_in(sweep.program or "")) == 1:
        return announced.pop()
    possible = _possible(sweep, ranks)
    allowed = possible | {"hypercube"} if "all_gather" in possible else possible
    if possible & {"all_to_all", "send_recv"} and not sweep.rows[0].reduces:
        allowed = allowed | {"all_to_all_v"}
    for hint in (sweep.command, *path.absolute().parts[: -NAMING_FOLDERS - 2 : -1]):
        if len(named := _names_in(hint) & allowed) == 1:
            return named.pop()
    if len(possible) == 1:
        return possible.pop()
    *others, last = sorted(possible)
    doubt = f"{sweep.place}: the table could be {', '.join(others)} or {last}, and nothing names it."
    if chosen is None:
        raise InputError(f"{doubt} Pass --collective, or put the collective in the file's name.")
    if (op := canonical_op(chosen)) is None or op not in possible:
        reason = "doesn't fit it" if op in COLLECTIVES else "is no collective"
        raise InputError(f"{doubt} --collective {chosen} {reason}: pass one of those.")
    return op


def shares(sweep: Sweep) -> int | None:
    """How many times `count` elements make up the size: the ranks of a sharded collective, else 1."""
    row = max(sweep.rows, key=lambda row: row.size)
    dtype = DTYPES.get(stored_dtype(row.dtype))
    if not row.count or not row.size or dtype is None:
        return None
    whole, rest = divmod(row.size, row.count * dtype.element_bytes)
    return None if rest else int(whole)


def fastest_half(sweep: Sweep) -> Half | None:
    """The half whose bandwidths show their ratio best, if any does."""
    clear = (half for row in sweep.rows for half in row.halves if CLEAR_BANDWIDTH <= half.algbw < float("inf"))
    return max(clear, key=lambda half: half.algbw, default=None)


def stored_dtype(spelling: str) -> str:
    """The stored name of a type as the benchmarks print it."""
    return canonical_dtype({"fp8_e5m2": "f8e5m2", "bf8": "f8e5m2"}.get(spelling, spelling))


def _names_in(text: str) -> set[str]:
    return {match.lastgroup or "" for match in _NAME.finditer(text.lower())}


def _possible(sweep: Sweep, ranks: int | None) -> set[str]:
    """The collectives that print such a table. A clue that would rule out all of them is set aside."""
    first = sweep.rows[0]
    possible = set(_BY_COLUMNS[first.reduces, first.rooted])
    for clue in (_by_layout(sweep), _by_shares(sweep, ranks), _by_validation(sweep), _by_bandwidths(sweep, ranks)):
        if clue is not None:
            possible = (possible & clue) or possible
    return possible


def _by_layout(sweep: Sweep) -> set[str] | None:
    if not sweep.old_layout:
        return None
    if sweep.blank_redop:
        return {"all_to_all"}
    return set(COLLECTIVES) - {"send_recv" if sweep.rows[0].reduces else "all_to_all"}


def _by_shares(sweep: Sweep, ranks: int | None) -> set[str] | None:
    parts = shares(sweep)
    if parts is None or (parts == 1 and ranks == 1):
        return None
    return set(SHARDED) if parts > 1 else set(COLLECTIVES) - SHARDED


def _by_validation(sweep: Sweep) -> set[str] | None:
    """all_to_all and send_recv never check their in-place half."""
    unchecked = {"all_to_all", "send_recv"}
    halves = [half for row in sweep.rows for half in row.halves]
    in_place = [half.wrong is not None for half in halves if half.in_place]
    if any(in_place):
        return set(COLLECTIVES) - unchecked
    return unchecked if in_place and any(half.wrong is not None for half in halves) else None


def _by_bandwidths(sweep: Sweep, ranks: int | None) -> set[str] | None:
    if (half := fastest_half(sweep)) is None:
        return None
    ratio = half.busbw / half.algbw
    if ratio > MIN_ALL_REDUCE_RATIO:
        return {"all_reduce"}
    if ratio == 0:
        return set(COLLECTIVES) - {"send_recv"}
    return set(COLLECTIVES) - {"all_reduce"} if ranks and ranks > 2 else None
