"""Figures that say how far they can be trusted."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, get_args

import polars as pl

from calib.warehouse.columns import REAL, TEXT, Schema

Evidence = Literal["exact", "measured", "estimate", "bound"]  # from the strongest

FIGURE_COLUMNS: Schema = {
    "figure": TEXT,
    "island": TEXT,
    **dict.fromkeys(("value", "low", "high"), REAL),
    **dict.fromkeys(("unit", "evidence", "basis"), TEXT),
}
SECONDS_PER_HOUR = 3600


@dataclass(frozen=True, slots=True)
class Figure:
    """One row of a forecast. A 90% interval, where there is one, is value / spread to value × spread."""

    name: str
    value: float
    unit: str
    evidence: Evidence
    basis: str
    spread: float | None = None
    island: str | None = None

    @property
    def interval(self) -> tuple[float | None, float | None]:
        """Its ends. However unsure a fraction is, its interval stops at the whole."""
        if self.spread is None:
            return None, None
        most = max(1.0, self.value) if self.unit == "fraction" else math.inf
        return self.value / self.spread, min(most, self.value * self.spread)


Finding = Figure | str  # a figure, or a warning


def weakest(*evidence: Evidence) -> Evidence:
    """The evidence for a figure with these inputs."""
    return max(evidence, key=get_args(Evidence).index)


def as_frame(figures: Iterable[Figure]) -> pl.DataFrame:
    """One row for each figure."""
    rows = [
        (each.name, each.island, float(each.value), *each.interval, each.unit, each.evidence, each.basis)
        for each in figures
    ]
    return pl.DataFrame(rows, FIGURE_COLUMNS, orient="row")
