"""`calib steps`."""

from enum import StrEnum
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from calib.cli.messages import say, suggest
from calib.cli.options import AllOption, DbOption, Format, FormatOption

if TYPE_CHECKING:
    import polars as pl

app = typer.Typer()

SHOWN_STEPS = 50
RATE_DIGITS = 3  # significant: a CPU's TFLOP/s are hundredths
SHOWN_JOBS = 5
SHOWN_PER_TRACE = 5
NAME_WIDTH = 32

SourceOption = Annotated[
    list[int] | None, typer.Option("--source", metavar="SOURCE_ID", help="Only this trace. Repeatable.")
]
StepOption = Annotated[int | None, typer.Option("--step", min=0, max=2**63 - 1, help="Only this step.")]


class By(StrEnum):
    """What a row is."""

    STEP = "step"
    OPERATOR = "operator"
    ANNOTATION = "annotation"
    COLLECTIVE = "collective"


@app.command()
def steps(
    by: Annotated[By, typer.Option("--by", help="What to list the time by.")] = By.STEP,
    source: SourceOption = None,
    step: StepOption = None,
    show_all: AllOption = False,
    db: DbOption = None,
    format: FormatOption = Format.TABLE,
) -> None:
    """Show where each traced step's time went: compute, communication, waiting for other ranks, or idling."""
    from calib.api import Warehouse
    from calib.cli.output import DEFAULT_ROWS, emit

    warehouse = Warehouse(db)
    rows = warehouse.steps(by.value, source=source or None, step=step)
    view, limit = {
        By.STEP: (_step_view, SHOWN_STEPS),
        By.COLLECTIVE: (_collective_view, DEFAULT_ROWS),
    }.get(by, (partial(_operator_view, by=by, show_all=show_all), DEFAULT_ROWS))
    emit(rows, format, view=view, limit=None if show_all else limit)
    if rows.is_empty():
        wanted = "collectives of a job with several ranks" if by is By.COLLECTIVE else "timed work"
        say(f"No trace has {wanted}{'' if step is None else f' in step {step}'}.")
        suggest("calib ingest TRACES")
    elif by is By.STEP:
        if format is Format.TABLE and rows["straggler"].count():
            held_up = rows.drop_nulls("straggler")
            jobs = warehouse.stragglers(source=source or None)
            _name_stragglers(jobs.join(held_up, on="job", how="semi", maintain_order="left"))
        suggest(f"calib steps --by operator --source {rows['source_id'][0]}")
    elif by is not By.COLLECTIVE and not rows["predicted_us"].count():
        suggest("calib fit, to see predicted times beside these")
    else:
        suggest("calib dashboard --out report.html")


def _name_stragglers(jobs: "pl.DataFrame") -> None:
    for job in jobs.head(SHOWN_JOBS).iter_rows(named=True):
        among = "" if job["ranks_seen"] == job["ranks"] else f" among the {job['ranks_seen']} ranks seen"
        say(
            f"{job['job']}: over all steps, the straggler{among} is rank {job['straggler']}, which caused "
            f"{job['caused_pct']:.0f}% of the waiting.\n"
            f"  Longest wait: rank {job['rank']} spent {job['waiting_us']:,.0f} us of a "
            f"{job['time_us']:,.0f} us {job['op']} waiting for rank {job['waited_for']}."
        )


def _shortened(text: "pl.Expr", width: int) -> "pl.Expr":
    import polars as pl

    return pl.when(text.str.len_chars() > width).then(text.str.head(width - 1) + "…").otherwise(text)


def _step_view(rows: "pl.DataFrame") -> "pl.DataFrame":
    import polars as pl

    file = pl.col("path").str.extract(r"([^/\\]*?)(?:\.pt\.trace)?(?:\.json)?(?:\.gz)?$")
    times = {"compute": "compute", "communication": "comm", "exposed_communication": "exposed", "waiting": "waiting"}
    return rows.select(
        pl.col("source_id").alias("id"),
        _shortened(file, 14).alias("trace"),
        "rank",
        "step",
        *(pl.col(f"{name}_us").alias(f"{short}\nus") for name, short in (times | {"idle": "idle"}).items()),
        pl.col("waited_for").alias("waited\nfor"),
        pl.col("bottleneck").replace("communication", "comm").alias("bound\nby"),
    )


def _operator_view(rows: "pl.DataFrame", by: By, show_all: bool) -> "pl.DataFrame":
    """The rows that fit are shared among the traces."""
    import polars as pl

    from calib.cli.output import DEFAULT_ROWS

    if not show_all:
        rows = rows.sort(pl.int_range(pl.len()).over("source_id") // SHOWN_PER_TRACE, maintain_order=True)
        rows = rows.sort(pl.int_range(pl.len()) >= DEFAULT_ROWS, "source_id", maintain_order=True)
    return rows.select(
        pl.col("source_id").alias("id"),
        _shortened(pl.col("name").fill_null("(none)"), NAME_WIDTH).alias(by.value),
        "calls",
        pl.col("share_pct").round(1).alias("share\n%"),
        pl.col("time_us").alias("measured\nus"),
        pl.col("predicted_us").alias("predicted\nus"),
        pl.col("predicted_pct").round().alias("for\n%"),
        pl.col("tflop_per_s").round_sig_figs(RATE_DIGITS).alias("TFLOP/s"),
        pl.col("gb_per_s").round_sig_figs(RATE_DIGITS).alias("GB/s"),
    )


def _collective_view(rows: "pl.DataFrame") -> "pl.DataFrame":
    return rows.select("job", "rank", "step", "op", "bytes", "time_us", "transfer_us", "waiting_us", "waited_for")
