"""`calib measure`."""

import shlex
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from calib.cli.hints import Hint, say_next, suggest
from calib.cli.messages import progress_bar
from calib.cli.options import DbOption, ExitStatus, Format, FormatOption
from calib.measure.catalogue import MAX_CONFIGURATIONS
from calib.measure.groups import SIZES_MIB
from calib.measure.options import OPTION_HELP as HELP
from calib.measure.options import MeasureOptions, launch_setting

if TYPE_CHECKING:
    import polars as pl

app = typer.Typer()


class Precision(StrEnum):
    """The type that the catalogue trains in."""

    BF16 = "bf16"
    FP16 = "fp16"
    FP32 = "fp32"


def _positive(value: float | None) -> float | None:
    if value is not None and not value > 0:
        raise typer.BadParameter("must be above 0.")
    return value


@app.command()
def measure(
    out: Annotated[Path | None, typer.Option("--out", metavar="DIR", help=HELP["out"])] = None,
    minutes: Annotated[float | None, typer.Option(callback=_positive, help=HELP["minutes"])] = None,
    configurations: Annotated[
        int, typer.Option(min=0, max=MAX_CONFIGURATIONS, help=HELP["configurations"])
    ] = MeasureOptions.configurations,
    max_step_s: Annotated[float, typer.Option(callback=_positive, help=HELP["max_step_s"])] = MeasureOptions.max_step_s,
    max_mib: Annotated[float, typer.Option(min=1, max=SIZES_MIB[-1], help=HELP["max_mib"])] = MeasureOptions.max_mib,
    dtype: Annotated[Precision | None, typer.Option(help=HELP["dtype"])] = None,
    cpu: Annotated[bool, typer.Option("--cpu", help=HELP["cpu"])] = False,
    export: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the recorder as one file, which needs only PyTorch.")
    ] = None,
    db: DbOption = None,
    format: FormatOption = Format.TABLE,
) -> None:
    """Record this machine's operations and transformers, and under torchrun its collectives."""
    if (out is None) == (export is None):
        raise typer.BadParameter("give either --out DIR or --export FILE.")
    from calib.api import Warehouse
    from calib.cli.output import emit

    if export:
        emit(Warehouse(db).measure(export=export), format)
        say_next(f"where PyTorch is, {shlex.join(['python', export.name, '--out', 'measured/', '--minutes', '20'])}")
        return
    outcomes = Warehouse(db, progress=progress_bar).measure(
        out,
        minutes=minutes,
        configurations=configurations,
        max_step_s=max_step_s,
        max_mib=max_mib,
        dtype=dtype,
        cpu=cpu,
    )
    if launch_setting("RANK", 0) != 0:
        return
    emit(outcomes, format, view=_counts)
    if outcomes["path"].count():
        suggest(db, Hint("ingest", out))
    elif not configurations and outcomes.is_empty():
        raise typer.BadParameter("0 leaves only collectives, which need torchrun.", param_hint="--configurations")
    elif "failed" in outcomes["status"] or "out_of_memory" in outcomes["status"]:
        raise typer.Exit(ExitStatus.REFUSED)


def _counts(outcomes: "pl.DataFrame") -> "pl.DataFrame":
    return outcomes.group_by("device", "dtype", "kind", "status", maintain_order=True).len("count")
