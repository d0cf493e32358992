"""`calib measure`."""

import shlex
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from calib.cli.messages import progress_bar, suggest
from calib.cli.options import DbOption, ExitStatus, Format, FormatOption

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
    out: Annotated[Path, typer.Option("--out", metavar="DIR", help="Where to write. What it holds is not redone.")],
    minutes: Annotated[
        float | None, typer.Option(callback=_positive, help="Start nothing that would end after this long.")
    ] = None,
    configurations: Annotated[int, typer.Option(min=0, max=200, help="How many transformers to record.")] = 200,
    max_step_s: Annotated[
        float, typer.Option(callback=_positive, help="Leave out transformers whose arithmetic takes longer a step.")
    ] = 1.0,
    max_mib: Annotated[float, typer.Option(min=1, max=150, help="The largest collective.")] = 150,
    dtype: Annotated[Precision | None, typer.Option(help="[default: bf16 on a GPU that has it, fp32 on a CPU]")] = None,
    cpu: Annotated[bool, typer.Option("--cpu", help="Measure the CPU even if there is a GPU.")] = False,
    db: DbOption = None,
    format: FormatOption = Format.TABLE,
) -> None:
    """Record a catalogue of transformers on this machine, and under torchrun its collectives."""
    from calib.api import Warehouse
    from calib.cli.output import emit
    from calib.measure.request import launch_setting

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
        suggest(shlex.join(["calib", "ingest", str(out), *(["--db", str(db)] if db else [])]))
    elif not configurations and outcomes.is_empty():
        raise typer.BadParameter("0 leaves only collectives, which need torchrun.", param_hint="--configurations")
    elif "failed" in outcomes["status"] or "out_of_memory" in outcomes["status"]:
        raise typer.Exit(ExitStatus.REFUSED)


def _counts(outcomes: "pl.DataFrame") -> "pl.DataFrame":
    return outcomes.group_by("device", "dtype", "kind", "status", maintain_order=True).len("count")
