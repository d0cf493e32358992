"""`calib replay`."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from calib.cli.fitting import ClusterOption, FrameworkOption
from calib.cli.hints import FIT, STEPS, Hint, suggest
from calib.cli.messages import say
from calib.cli.options import AllOption, DbOption, Format, FormatOption
from calib.cli.steps import SourceOption, StepOption

if TYPE_CHECKING:
    import polars as pl

app = typer.Typer()

PATH_WIDTH = 26
NOTABLE_PCT = 5
HOST_BOUND_PCT = 50


class By(StrEnum):
    """What a row is."""

    TRACE = "trace"
    OP = "op"
    STEP = "step"


@app.command()
def replay(
    device: Annotated[str | None, typer.Option("--device", help="The device to cost the calls on.")] = None,
    by: Annotated[By, typer.Option("--by", help="One row per trace, per operation and model, or per step.")] = By.TRACE,
    scale: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=FACTOR", help="Multiply the time of an op, operator or kernel pattern. Repeatable."),
    ] = None,
    trace: Annotated[Path | None, typer.Option(metavar="FILE", help="Write retimed steps as a Chrome trace.")] = None,
    source: SourceOption = None,
    step: StepOption = None,
    cluster: ClusterOption = None,
    framework: FrameworkOption = None,
    show_all: AllOption = False,
    db: DbOption = None,
    format: FormatOption = Format.TABLE,
) -> None:
    """Cost traces' calls on another device, or retime their steps after a change."""
    from calib.api import Warehouse
    from calib.cli.output import DEFAULT_ROWS, emit

    if by is not By.STEP and (scale or trace):
        raise typer.BadParameter("--scale and --trace retime steps, so they need --by step.")
    if by is not By.STEP and device is None:
        raise typer.BadParameter("name a device, or retime steps with --by step.", param_hint="--device")
    rows = Warehouse(db).replay(
        device, by=by.value, source=source or None, step=step, cluster=cluster, framework=framework,
        scale=_factors(scale or []), trace=trace,
    )  # fmt: skip
    emit(rows, format, view=_steps_view if by is By.STEP else _view, limit=None if show_all else DEFAULT_ROWS)
    if rows.is_empty():
        say("No trace has timed work to replay." if step is None else f"No trace has timed work in step {step}.")
        suggest(db, STEPS, Hint("ingest", "TRACES"))
    elif by is By.STEP:
        _explain_steps(rows, changed=bool(scale or device))
        if trace:
            say(f"Wrote {trace}. Open it in Perfetto; slices on the critical path are marked `critical`.")
        elif not (scale or device):
            suggest(
                db,
                Hint(
                    "replay",
                    by="step",
                    source=rows["source_id"][0],
                    scale="NAME=FACTOR",
                    why="with a factor such as gemm=0.5",
                ),
            )
    elif by is By.TRACE:
        say("Times are sums over the covered calls, with 90% intervals: no overlap or idling.")
        say("A traced collective includes its wait for other ranks, so the speed-up leaves collectives out.")
        first = rows["source_id"][0]
        suggest(
            db, Hint("replay", device=device, by="op", source=first, step=step, cluster=cluster, framework=framework)
        )
    else:
        suggest(db, FIT, Hint("report", why="the models' errors", needs=lambda status: status["series"]))


def _factors(options: list[str]) -> dict[str, float]:
    factors: dict[str, float] = {}
    for option in options:
        name, _, factor = (text.strip() for text in option.rpartition("="))  # a kernel's name may hold "="
        try:
            factors[name] = factors.get(name, 1.0) * float(factor)
        except ValueError:
            name = ""
        if not name:
            raise typer.BadParameter(f"{option!r} is not NAME=FACTOR, such as gemm=0.5.", param_hint="--scale")
    return factors


def _steps_view(rows: "pl.DataFrame") -> "pl.DataFrame":
    import polars as pl

    from calib.cli.output import with_interval

    def share(*parts: str) -> pl.Expr:
        return pl.sum_horizontal(f"critical_{part}_pct" for part in parts).round()

    return rows.with_columns(pl.col("traced_us", "predicted_us", "low_us", "high_us") / 1e3).select(
        pl.col("source_id").alias("id"),
        *(column for column in ("rank", "step") if rows[column].count()),
        pl.col("traced_us").alias("traced,\nms"),
        (
            with_interval("predicted_us", "low_us", "high_us", 2) if rows["low_us"].count() else pl.col("predicted_us")
        ).alias("predicted,\nms"),
        pl.col("speedup").round(2).alias("speed-\nup"),
        pl.col("retimed_pct").round().alias("retimed\n%"),
        share("compute").alias("compute\n%"),
        share("communication").alias("comm.\n%"),
        share("waiting").alias("wait\n%"),
        share("host").alias("host\n%"),
        share("copy", "launch", "unexplained").alias("other\n%"),
    )


def _explain_steps(rows: "pl.DataFrame", *, changed: bool) -> None:
    def mean_pct(column: str) -> float:
        return float((rows[column] * rows["predicted_us"]).sum()) / max(float(rows["predicted_us"].sum()), 1e-3)

    busy = rows.drop_nulls("retimed_pct")  # not the empty marker that a profiler leaves when it stops
    traced_us, predicted_us = (busy.select(each).mean().item() for each in ("traced_us", "predicted_us"))
    one_job = rows["job"].fill_null(rows["source_id"].cast(str)).n_unique() == 1
    if changed and not busy["retimed_pct"].sum() and (rows["traced_us"] - rows["predicted_us"]).abs().sum() < 1:
        say("No kernel's time was changed, so these are the steps as they were traced.")
    elif changed and one_job and traced_us:
        change = f"{predicted_us / traced_us - 1:+.1%}"
        say(f"The mean step goes from {traced_us / 1e3:,.2f} ms to {predicted_us / 1e3:,.2f} ms ({change}).")
    if changed and (host := mean_pct("critical_host_pct")) >= HOST_BOUND_PCT:
        say(f"The host's own work is {host:.0f}% of the critical path, and faster kernels don't shorten that.")
    say("Retimed is a share of the kernels' time; the later columns are shares of the predicted critical path.")
    if inferred := int(rows["inferred_waits"].sum()):
        waits = inferred + int(rows["recorded_waits"].sum())
        say(f"{inferred:,} of {waits:,} waits for a stream aren't recorded, and were inferred from order and timing.")
    if (unexplained := mean_pct("critical_unexplained_pct")) >= NOTABLE_PCT:
        say(f"For {unexplained:.0f}% of the time, the trace doesn't show what the device waited for. That time stays.")
    if changed and (no_op := mean_pct("no_op_pct")) >= NOTABLE_PCT:
        say(f"{no_op:.0f}% of kernel time has no op or shape. Only an operator's or kernel's name can retime it.")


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
