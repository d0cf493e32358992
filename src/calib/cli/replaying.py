"""`calib replay`."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from calib.cli.fitting import ClusterOption, FrameworkOption
from calib.cli.messages import say, suggest
from calib.cli.options import AllOption, DbOption, Format, FormatOption
from calib.cli.steps import SourceOption, StepOption

if TYPE_CHECKING:
    import polars as pl

app = typer.Typer()

PATH_WIDTH = 26


class By(StrEnum):
    """What a row is."""

    TRACE = "trace"
    OP = "op"


@app.command()
def replay(
    device: Annotated[str, typer.Option("--device", help="The device to cost the calls on.")],
    by: Annotated[By, typer.Option("--by", help="One row per trace, or per operation and model.")] = By.TRACE,
    source: SourceOption = None,
    step: StepOption = None,
    cluster: ClusterOption = None,
    framework: FrameworkOption = None,
    show_all: AllOption = False,
    db: DbOption = None,
    format: FormatOption = Format.TABLE,
) -> None:
    """Cost traces' calls with another device's models."""
    from calib.api import Warehouse
    from calib.cli.output import DEFAULT_ROWS, emit

    rows = Warehouse(db).replay(
        device, by=by.value, source=source or None, step=step, cluster=cluster, framework=framework
    )
    emit(rows, format, view=_view, limit=None if show_all else DEFAULT_ROWS)
    if rows.is_empty():
        say("No trace has timed work to replay.")
        suggest("calib ingest TRACES")
    elif by is By.TRACE:
        say("Times are sums over the covered calls, with 90% intervals: no overlap or idling.")
        say("A traced collective includes its wait for other ranks, so the speed-up leaves collectives out.")
        suggest(f"calib replay --device {rows['target_device'][0]} --by op --source {rows['source_id'][0]}")
    else:
        suggest(f"calib report --device {rows['target_device'][0]}")


def _view(rows: "pl.DataFrame") -> "pl.DataFrame":
    import polars as pl

    from calib.calibrate.replay import TIMES
    from calib.cli.output import with_interval
    from calib.cli.views import path_tail

    in_ms = rows.with_columns(pl.col(*TIMES, "covered_us", "time_us") / 1e3)
    there = with_interval(*TIMES, decimals=2).alias("there, ms")
    if "op" in rows.columns:
        return in_ms.select(
            pl.col("source_id").alias("id"), "op", "dtype", pl.col("time_us").alias("here, ms"), there, "basis"
        )
    return in_ms.select(
        pl.col("source_id").alias("id"),
        path_tail(PATH_WIDTH),
        pl.col("covered_pct").floor().alias("covered\n%"),
        pl.col("covered_us").alias("here, ms"),
        there,
        pl.col("speedup").round(2).alias("speed-\nup"),
        pl.col("extrapolated_pct").round().alias("extra-\npolated %"),
    )
