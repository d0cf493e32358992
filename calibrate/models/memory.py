"""Every other operator: a launch, and the bytes that it moves."""

import numpy as np

from calib.calibrate.models.physics import Array, Columns, Physics, Term, kilobytes


def _amounts(shape: Columns, sms: int) -> dict[str, Array]:
    return {"launch": np.ones_like(shape["bytes"]), "move": kilobytes(shape["bytes"])}


def _features(shape: Columns, sms: int) -> dict[str, Array]:
    return {"bytes": np.log2(shape["bytes"])}


# The starting values are assumed: a kernel's launch, and 80% of the datasheet's bandwidth.
# Stored models refer to these terms and features. To change one, add an upgrade in calibrate/prediction/document.py.
MEMORY = Physics(
    terms={"launch": Term("overhead", 2.5), "move": Term("memory", 1.25, "memory_gb_per_s")},
    amounts=_amounts,
    features=_features,
    start_sharpness=2.0,
    category="operator",
)
