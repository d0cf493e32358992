"""What to measure, and what came of it. Nothing here needs PyTorch."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from calib.measure.catalogue import MAX_CONFIGURATIONS
from calib.measure.groups import SIZES_MIB
from calib.warehouse.errors import CalibError

Status = Literal["measured", "kept", "out_of_memory", "failed", "out_of_time"]


@dataclass(frozen=True, kw_only=True)
class MeasureOptions:
    """The options of `calib measure`."""

    out: Path
    minutes: float | None
    configurations: int
    max_step_s: float
    max_mib: float
    dtype: str | None
    cpu: bool

    def __post_init__(self) -> None:
        rules = {
            "--minutes must be above 0": self.minutes is None or self.minutes > 0,
            f"--configurations must be from 0 to {MAX_CONFIGURATIONS}": 0 <= self.configurations <= MAX_CONFIGURATIONS,
            "--max-step-s must be a number above 0": 0 < self.max_step_s < math.inf,
            f"--max-mib must be from {SIZES_MIB[0]} to {SIZES_MIB[-1]}": SIZES_MIB[0] <= self.max_mib <= SIZES_MIB[-1],
        }
        for rule, holds in rules.items():
            if not holds:
                raise CalibError(f"{rule}.")


@dataclass(frozen=True, kw_only=True)
class Recording:
    """What became of one configuration, or of one collective's sweep."""

    name: str
    kind: Literal["transformer", "collective"]
    status: Status
    device: str
    dtype: str
    path: str | None = None
    step_time_s: float | None = None
    message: str | None = None


def launch_setting(name: str, default: int) -> int:
    """A number that torchrun gives each process, such as RANK."""
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else default
