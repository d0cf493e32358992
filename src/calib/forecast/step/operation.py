"""An operation of a step: the one record that the closed form, the graph and the report all read."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from calib.forecast.step.config_arrays import Flags, Floats

# Seconds, stacked on the part of them that calibrated models gave: sums and multiples then keep track of both.
Cost = Floats
Powers = Mapping[str, Floats | Flags | float]  # of the correction's parameters
# `forward` and `backward` are one layer's passes on one micro-batch. The head's two run on the last stage, a `send`
# follows each chunk of layers, and the rest happen once in a step.
Phase = Literal["start", "forward", "head_forward", "head_backward", "backward", "send", "embedding", "update"]


@dataclass(frozen=True, slots=True)
class Transfer:
    """A transfer's cost inside an NVLink domain and between domains. The two are pipelined, so the slower counts."""

    inside: Cost
    across: Cost

    def __add__(self, other: "Transfer") -> "Transfer":
        return Transfer(self.inside + other.inside, self.across + other.across)

    def __mul__(self, count: Floats | Flags | float) -> "Transfer":
        return Transfer(self.inside * count, self.across * count)


@dataclass(frozen=True, slots=True)
class Beside:
    """The operation runs beside its whole pass, and adds this share of the shorter of the two."""

    contention: float = 0.0


@dataclass(frozen=True, slots=True)
class Behind:
    """Where it is `enabled`, all but a share of the operation hides behind other work, for as long as that lasts."""

    work_s: Floats
    enabled: Flags
    exposed: float
    parameter: str  # corrects the log odds of the exposed share


@dataclass(frozen=True, slots=True)
class Operation:
    """Work of one kind, for many plans at once."""

    part: str  # reported as `time_PART_s`
    cost: Cost | Transfer
    stream: str = "compute"
    scaled_by: Powers = field(default_factory=dict)
    overlap: Beside | Behind | None = None  # with none, the pass waits for it
    name: str | None = None  # in the graph, if not its part's

    @property
    def uncorrected(self) -> Cost:
        """Its cost; of a transfer, the slower leg's."""
        cost = self.cost
        return (
            np.where(cost.across[0] > cost.inside[0], cost.across, cost.inside) if isinstance(cost, Transfer) else cost
        )

    def times(self, count: Floats | Flags | float) -> "Operation":
        """The same operation, so many times over."""
        return replace(self, cost=self.cost * count)


Operations = Mapping[Phase, list[Operation]]
