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

OPTION_HELP = {
    "out": "Where to write. What it holds is not redone.",
    "minutes": "Start nothing that would end after this long.",
    "configurations": "How many transformers to record, and how many shapes of each single operation.",
    "max_step_s": "Leave out transformers whose arithmetic takes longer a step.",
    "max_mib": f"The largest collective, up to {SIZES_MIB[-1]}.",
    "dtype": "By default, bf16 on a GPU that has it, and fp32 on a CPU.",
    "cpu": "Measure the CPU even if there is a GPU.",
}


@dataclass(frozen=True, kw_only=True)
class MeasureOptions:
    """The options of `calib measure`."""

    out: Path
    minutes: float | None = None
    configurations: int = MAX_CONFIGURATIONS
    max_step_s: float = 1.0
    max_mib: float = 150
    dtype: str | None = None
    cpu: bool = False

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
    """What became of one transformer, or of one sweep of a collective or an operation."""

    name: str
    kind: Literal["transformer", "collective", "operation"]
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
