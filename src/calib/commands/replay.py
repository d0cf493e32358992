"""What a traced job would cost on another device."""

from collections.abc import Iterable
from typing import Literal

import polars as pl

from calib.calibrate.replay import cost_calls, total_by
from calib.commands.calibration import models_of, required
from calib.commands.context import Context
from calib.commands.steps import trace_ids
from calib.warehouse.errors import CalibError
from calib.warehouse.store import traces
from calib.warehouse.store.traces import Selection

GROUPINGS = {"trace": (), "op": ("op", "dtype", "basis")}


def replay(
    context: Context,
    device: str,
    *,
    by: Literal["trace", "op"] = "trace",
    source: int | Iterable[int] | None = None,
    step: int | None = None,
    cluster: str | None = None,
    framework: str | None = None,
) -> pl.DataFrame:
    """The time that traces' calls would take on a device, with a 90% interval and the share of time covered."""
    if by not in GROUPINGS:
        raise CalibError(f"Can't replay by {by!r}. Choose trace or op.")
    models, target = models_of(context, required(context, None)), context.catalogue.resolve(device).id
    known = sorted({*context.catalogue.devices, *(series.device for series in models.series)})
    if target not in known:
        raise CalibError(f"{device!r} has neither measurements nor a datasheet. Choose from {', '.join(known)}.")
    for name, label in {"cluster": cluster, "framework": framework}.items():
        labels = sorted({each for series in models.series if (each := getattr(series, name))})
        if label is not None and label not in labels:
            raise CalibError(f"No model has the {name} {label!r}. Those in use: {', '.join(labels) or 'none'}.")
    selection = Selection(trace_ids(context, source), step)
    calls = context.read(traces.calls, "operator", selection, shapes=True)
    costed = cost_calls(calls, models.predict, {"device": target, "cluster": cluster, "framework": framework})
    return total_by(costed, *GROUPINGS[by])
