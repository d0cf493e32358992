"""Sharing a batch among islands, in whole micro-batches, so that the slowest of them ends as early as it can."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np
from numpy.typing import NDArray

from calib.forecast.step.config_arrays import Flags, Floats

Indices = NDArray[np.intp]

MOST_STAIRS = 4096  # a batch of more micro-batches than this is shared out a few at a time
UNABLE = -1e15  # the sequences of an island that can't finish even one micro-batch: no others can make up for it


@dataclass(frozen=True, slots=True, kw_only=True)
class StepLines:
    """Layouts of one island, each with a step time that is a line in its number of micro-batches."""

    each_s: Floats
    once_s: Floats
    sequences: Floats  # of one micro-batch on every replica
    fewest: Floats  # micro-batches

    def only(self, kept: Flags) -> "StepLines":
        """Some of the layouts."""
        return StepLines(**{field.name: getattr(self, field.name)[kept] for field in fields(self)})


@dataclass(frozen=True, slots=True)
class Staircase:
    """The most sequences that an island can train in a step of each length, and the layout that does it."""

    seconds: Floats
    sequences: Floats
    layouts: Indices

    def stair_at(self, seconds: Floats | float) -> Indices:
        """The highest stair that takes no longer; -1 if there is none."""
        return np.asarray(np.searchsorted(self.seconds, seconds, side="right") - 1)


def staircase(lines: StepLines, batch: int) -> Staircase:
    """An island's staircase, up to the whole batch."""
    stairs = []
    for size in np.unique(lines.sequences):
        alike = np.flatnonzero(lines.sequences == size)
        most = max(np.ceil(batch / size), lines.fewest[alike].min())
        counts = np.ceil(np.linspace(1, most, int(min(most, MOST_STAIRS))).round(6))[:, None]
        times = np.where(counts >= lines.fewest[alike], counts * lines.each_s[alike] + lines.once_s[alike], np.inf)
        stairs.append((times.min(axis=1), np.minimum(size * counts[:, 0], batch), alike[times.argmin(axis=1)]))
    seconds, sequences, layouts = (np.concatenate(column) for column in zip(*stairs, strict=True))
    order = np.lexsort((-sequences, seconds))
    rises = np.diff(np.maximum.accumulate(sequences[order]), prepend=0) > 0
    kept = order[rises & np.isfinite(seconds[order])]
    return Staircase(seconds[kept], sequences[kept], layouts[kept])


def shortest_steps(staircases: Sequence[Staircase], counts: Floats, batch: int) -> Floats:
    """The shortest step in which each row of `counts` islands, by staircase, trains the batch."""
    grid = np.unique(np.concatenate([each.seconds for each in staircases]))
    able = np.column_stack([np.append(each.sequences, UNABLE)[each.stair_at(grid)] for each in staircases])
    low, high = np.zeros(len(counts), int), np.full(len(counts), len(grid) - 1)
    while (low < high).any():
        middle = (low + high) // 2
        enough = np.einsum("ij,ij->i", counts, able[middle]) >= batch
        low, high = np.where(enough, low, middle + 1), np.where(enough, middle, high)
    return np.asarray(grid[high])
