"""How far calls in real jobs lie from what a benchmark of their shapes predicts.

A benchmark runs one kernel alone, on warm caches and in the library's best layout. A job does none of that.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated

import msgspec
import numpy as np

from calib.calibrate.models.model import Prediction
from calib.calibrate.models.physics import Array
from calib.calibrate.models.validation import COVERAGE
from calib.warehouse.shapes import Family

BAND_EDGES_US = (15.0, 100.0)  # of the benchmark's time: short calls differ most
# What to add to a 90% interval of log time, by band. They cover 90% of the 34 GEMMs in public H100 and B200 traces, as
# AIConfigurator's tables predict those (`benchmarks/accuracy.py --only spread`), and are assumed for other operations.
USUAL_REACHES = (0.7, 0.4, 0.4)
USUAL_REACH_CALLS = 10  # they count as this many of the warehouse's own calls

_Reach = Annotated[float, msgspec.Meta(ge=0)]


class Spreads(msgspec.Struct, frozen=True):
    """What to add in each band, for the families of which the warehouse has both benchmarks and traces."""

    log_reaches: dict[Family, tuple[_Reach, _Reach, _Reach]] = {}

    def widened(self, prediction: Prediction, family: Family) -> Prediction:
        """A benchmark's prediction, with an interval that holds for traced calls."""
        added = np.array(self.log_reaches.get(family, USUAL_REACHES))[_bands(prediction.log_us)]
        return replace(prediction, log_half_width=np.hypot(prediction.log_half_width, added))

    def describe(self, family: Family) -> str:
        """Where the spread comes from."""
        source = "as learnt here" if family in self.log_reaches else "as is usual"
        return f"widened by the spread between benchmarks and traces, {source}"


def _bands(log_us: Array) -> np.ndarray:
    return np.digitize(log_us, np.log(BAND_EDGES_US))


def learn_spreads(pairs: Iterable[tuple[Family, Prediction, Array]]) -> Spreads:
    """From benchmarks' predictions of traced calls, and the logs of those calls' times."""
    needs: dict[Family, list[Array]] = {}
    for family, prediction, log_us in pairs:
        needed = np.sqrt(np.maximum((log_us - prediction.log_us) ** 2 - prediction.log_half_width**2, 0))
        needs.setdefault(family, []).append(np.stack([needed, _bands(prediction.log_us)]))
    return Spreads({family: _reaches(*np.hstack(found)) for family, found in sorted(needs.items())})


def _reaches(needed: Array, bands: Array) -> tuple[float, float, float]:
    """Each band's conformal quantile. It takes many calls to narrow the usual figure, and few to widen it."""

    def quantile(values: Array) -> float:
        return float(np.quantile(values, min(COVERAGE * (1 + 1 / len(values)), 1)))

    def reach(band: int) -> float:
        own = needed[bands == band]
        found = quantile(own if len(own) else needed)
        return max(found, (len(own) * found + USUAL_REACH_CALLS * USUAL_REACHES[band]) / (len(own) + USUAL_REACH_CALLS))

    return reach(0), reach(1), reach(2)
