"""How much a whole period moves by chance. All its shapes share its clocks and temperature, so more don't help."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import takewhile
from statistics import NormalDist, median_low

import numpy as np

from calib.calibrate.drift.periods import Array, Series, robust_sd
from calib.calibrate.drift.ratios import WHOLE
from calib.calibrate.drift.state import Move, SeriesState

LEAST_WEEKLY_SD = 0.01  # assumed, not fitted
LEAST_QUIET_MOVES = 4
LEAST_MOVES = 8  # from here a few real changes can't move the median of them all
LEAST_CREEP = 3
LEAST_PEERS = 10
LEAST_FEW_PEERS, LEAST_FEW_PEERS_WEEKS = 4, 3
MAD_SHORTFALL = 0.8  # the median deviation of n values is too small by about this over n
PEER_WEEKS = 9
NOISY_PEERS_SD = 0.015  # less is what the least weekly noise and the shapes' own give together
CALMER_BY_CHANCE = 0.01
ONE_SD_BELOW = NormalDist().cdf(-1)


class WeeklyNoise:
    """The standard deviation of a period's log time, from the earlier weeks of its series and of series like it.

    The moves of `this_week` serve only series whose peers have no earlier ones.
    """

    def __init__(self, states: Iterable[SeriesState], this_week: Iterable[tuple[Series, Move]] = ()) -> None:
        sizes: dict[tuple[str, str], dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
        moves = [(series, 0, move) for series, move in this_week]
        for state in states:
            recent = state.moves.get(WHOLE, ())[: -PEER_WEEKS - 1 : -1]
            moves += [(state.series, back, move) for back, move in enumerate(recent, 1)]
        for series, back, move in moves:
            if not move.was_upgrade:  # a move between versions is no chance
                sizes[series.op, series.timing][back].append(move.size)
        self._of_peers = {kind: sd for kind, weeks in sizes.items() if (sd := _peers_sd(weeks)) >= NOISY_PEERS_SD}

    def sd(self, state: SeriesState, band: str) -> float:
        """For one band of a series' shapes."""
        moves = _before_any_creep(state.moves.get(band, ()))
        borrowed = self._of_peers.get((state.series.op, state.series.timing), 0.0)
        return max(LEAST_WEEKLY_SD, 0.0 if _is_calmer(moves, borrowed) else borrowed, _own_sd(moves))


def _own_sd(moves: Sequence[Move]) -> float:
    quiet = [move.size for move in moves if not move.was_change]
    spreads = [robust_sd(np.array(quiet))] if len(quiet) >= LEAST_QUIET_MOVES else []
    # A noisy series' large moves are all called changes, so its quiet ones would never show how noisy it is.
    if len(moves) >= LEAST_MOVES and len(quiet) < len(moves):
        spreads.append(robust_sd(np.array([move.size for move in moves])))
    return max(spreads, default=0.0)


def _before_any_creep(moves: Sequence[Move]) -> Sequence[Move]:
    """Without a closing run of moves in one direction: taken for noise, a creep would hide itself."""
    run = len(list(takewhile(lambda move: not move.was_change and move.size * moves[-1].size > 0, reversed(moves))))
    return moves[:-run] if run >= LEAST_CREEP else moves


def _is_calmer(moves: Sequence[Move], peers_sd: float) -> bool:
    """Whether a series' own moves are too small for it to be as noisy as its peers."""
    quiet = [move.size for move in moves if not move.was_change]
    if not peers_sd or len(quiet) < LEAST_QUIET_MOVES:
        return False
    from scipy.special import chdtr

    return bool(chdtr(len(quiet), np.square(quiet).sum() / peers_sd**2) < CALMER_BY_CHANCE)


def _peers_sd(sizes_by_weeks_back: dict[int, list[float]]) -> float:
    """The spread across series in a usual recent week. A change that they share doesn't widen it."""
    weeks = {back: np.array(sizes) for back, sizes in sizes_by_weeks_back.items() if len(sizes) >= LEAST_PEERS}
    earlier = [sizes for back, sizes in weeks.items() if back]
    if len(earlier) > 1:
        return median_low(map(robust_sd, earlier))
    return _spread_both_ways(weeks[max(weeks)]) if weeks else _few_peers_sd(sizes_by_weeks_back)


def _few_peers_sd(sizes_by_weeks_back: dict[int, list[float]]) -> float:
    """A few series tell little in one week, so it takes more weeks."""
    spreads = [
        robust_sd(np.array(sizes)) / (1 - MAD_SHORTFALL / len(sizes))
        for back, sizes in sizes_by_weeks_back.items()
        if back and len(sizes) >= LEAST_FEW_PEERS
    ]
    return median_low(spreads) if len(spreads) >= LEAST_FEW_PEERS_WEEKS else 0.0


def _spread_both_ways(sizes: Array) -> float:
    """For a week that may hold a real change of many series: that goes one way, while chance goes both."""
    low, high = np.quantile(sizes, [ONE_SD_BELOW, 1 - ONE_SD_BELOW])
    return float(min(robust_sd(sizes), -low, high))
