"""Points that fill a space of shapes evenly. They are the same everywhere, so two devices or weeks share shapes."""

import math
from collections.abc import Iterator, Sequence
from typing import TypeVar

Choice = TypeVar("Choice")

PRIMES = (2, 3, 5, 7, 11, 13, 17, 19)
MOST_POINTS = 262_144  # so that a search for shapes within a limit ends


def halton(dimensions: int) -> Iterator[list[float]]:
    """Halton's points in the unit cube. Any start of the sequence is as evenly spread as the whole."""
    return ([_mirrored(index, base) for base in PRIMES[:dimensions]] for index in range(MOST_POINTS))


def _mirrored(index: int, base: int) -> float:
    """The digits of a number, reversed behind the point."""
    value, place = 0.0, 1.0
    while index:
        index, digit = divmod(index, base)
        place /= base
        value += digit * place
    return value


def between(bounds: tuple[float, float], share: float) -> float:
    """The value at a share of the way from one bound to the other, in the logarithm."""
    low, high = bounds
    return low * math.pow(high / low, share)


def rounded(value: float, multiple: int) -> int:
    """The nearest multiple, but not zero."""
    return multiple * max(1, round(value / multiple))


def pick(choices: Sequence[Choice], share: float) -> Choice:
    """The choice at a share of the way through a list."""
    return choices[int(share * len(choices))]
