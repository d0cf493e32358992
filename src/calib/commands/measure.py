"""Measuring the machine that calib runs on."""

from dataclasses import asdict, fields

import polars as pl

from calib.commands.context import Context
from calib.commands.outputs import safe_output
from calib.files import replace_atomically
from calib.measure.export import recorder_source
from calib.measure.options import MeasureOptions, Recording
from calib.options import PathLike
from calib.warehouse.columns import REAL, TEXT
from calib.warehouse.errors import CalibError

_COLUMNS = {field.name: TEXT for field in fields(Recording)} | {"step_time_s": REAL}


def measure(context: Context, options: MeasureOptions) -> pl.DataFrame:
    """Record operations, transformers, and under torchrun collectives. Gives one row for each."""
    try:
        from calib.measure.campaign import record
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise CalibError(
            "measuring needs PyTorch. Install the build for your device (see pytorch.org), or calib's extra: "
            "`pip install '.[measure]'` in its checkout. Or write the recorder with --export FILE, and run that "
            "where PyTorch is."
        ) from None
    return pl.DataFrame([asdict(recording) for recording in record(options, context.progress)], schema=_COLUMNS)


def export_recorder(context: Context, name: PathLike) -> pl.DataFrame:
    """Write the recorder as one file, and give its `path`."""
    path = safe_output(context, name)
    replace_atomically(path, recorder_source())
    return pl.DataFrame({"path": [str(path.absolute())]})
