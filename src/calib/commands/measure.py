"""Measuring the machine that calib runs on."""

import logging
from dataclasses import asdict, fields
from typing import TYPE_CHECKING

import polars as pl

from calib.commands.context import Context
from calib.files import replace_atomically
from calib.measure.request import MeasureOptions, Recording
from calib.warehouse.columns import REAL, TEXT
from calib.warehouse.errors import CalibError

if TYPE_CHECKING:
    from calib.measure.campaign import Campaign

_log = logging.getLogger("calib")
_COLUMNS = {field.name: TEXT for field in fields(Recording)} | {"step_time_s": REAL}


def measure(context: Context, request: MeasureOptions) -> pl.DataFrame:
    """Record transformers, and under torchrun collectives. Gives one row for each."""
    campaign = _start(request)
    outcomes = list(campaign.collectives())
    chosen = campaign.configurations()
    outcomes += context.progress(map(campaign.train, chosen), len(chosen), "Measuring") if chosen else []
    if outcomes:
        _advise(campaign, outcomes)
    return pl.DataFrame([asdict(outcome) for outcome in outcomes], schema=_COLUMNS)


def _start(request: MeasureOptions) -> "Campaign":
    try:
        from calib.measure.campaign import Campaign
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise CalibError(
            "measuring needs PyTorch. Install the build for your device (see pytorch.org), or calib's extra: "
            "`pip install '.[measure]'` in its checkout."
        ) from None
    return Campaign(request, replace_atomically)


def _advise(campaign: "Campaign", outcomes: list[Recording]) -> None:
    if failed := [outcome for outcome in outcomes if outcome.status == "failed"]:
        _log.warning(
            "%d of the configurations failed. The first, %s: %s", len(failed), failed[0].name, failed[0].message
        )
    if left := sum(outcome.status == "out_of_time" for outcome in outcomes):
        _log.info("The time ran out with %d still to measure. The same command goes on from here.", left)
    if campaign.spans_nodes:
        _log.info("A job of several nodes measures only collectives. For the transformers, run it on one node.")
    if campaign.unused_gpus:
        _log.info("For collectives too: torchrun --standalone --nproc-per-node gpu -m calib measure --out DIR")
