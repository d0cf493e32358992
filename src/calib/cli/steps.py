"""`calib steps`."""

from enum import StrEnum
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from calib.cli.hints import FIT, ONWARD, STEPS, Hint, suggest
from calib.cli.messages import say
from calib.cli.options import AllOption, DbOption, Format, FormatOption

if TYPE_CHECKING:
    import polars as pl

app = typer.Typer()

SHOWN_STEPS = 50
SHOWN_JOBS = 5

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
    KERNEL = "kernel"
    SHAPE = "shape"


@app.command()
def steps(
    by: Annotated[By, typer.Option("--by", help="What to list the time by.")] = By.STEP,
    source: SourceOption = None,
    step: StepOption = None,
    show_all: AllOption = False,
    db: DbOption = None,
    format: FormatOption = Format.TABLE,
) -> None:
    """Show where each traced step's time went: compute, communication, waiting or idling, and what is to gain."""
    from calib.api import Warehouse
    from calib.cli import step_views as views
    from calib.cli.output import DEFAULT_ROWS, emit, print_note

    warehouse = Warehouse(db)
    rows = warehouse.steps(by.value, source=source or None, step=step)
    if rows.is_empty():
        emit(rows, format)
        wanted = {By.COLLECTIVE: "collectives of a job with several ranks", By.KERNEL: "kernels"}.get(by, "timed work")
        say(f"No trace has {wanted}{'' if step is None else f' in step {step}'}.")
        suggest(db, STEPS, Hint("ingest", "TRACES"))
        return
    in_table, has_headroom = format is Format.TABLE, by in (By.KERNEL, By.SHAPE)
    shown = None if show_all else SHOWN_STEPS if by is By.STEP else DEFAULT_ROWS
    if in_table and has_headroom:
        views.print_paragraph(views.headroom_sentence(rows))
    if in_table and by is By.STEP and (sentence := views.step_sentence(rows)):
        say(views.wrapped(sentence))
    if has_headroom and in_table and shown:  # so that the trace with most at stake is shown, however many there are
        stake = "recoverable_us" if by is By.SHAPE else "time_us"
        rows = rows.sort(stake, descending=True, nulls_last=True, maintain_order=True)
    closer = _closer_look(by, rows, step)
    if in_table and shown and by not in (By.STEP, By.COLLECTIVE):
        rows = views.share_rows(rows)
    view = {
        By.STEP: views.step_view,
        By.COLLECTIVE: views.collective_view,
        By.KERNEL: views.kernel_view,
        By.SHAPE: views.shape_view,
    }.get(by, partial(views.operator_view, title=by.value))
    emit(rows, format, view=lambda frame: view(frame, shown), limit=shown)
    if in_table and has_headroom:
        for hint, number in views.hints(rows, shown).items():
            print_note(f"[{number}] {hint}")
    if in_table and by is By.STEP and rows["straggler"].count():
        jobs = warehouse.stragglers(source=source or None)
        _name_stragglers(jobs.join(rows.drop_nulls("straggler"), on="job", how="semi", maintain_order="left"))
    suggest(db, *closer, *ONWARD)


def _closer_look(by: By, rows: "pl.DataFrame", step: int | None) -> list[Hint]:
    """At the trace of the first row that has work."""
    if by is By.STEP:
        rows = rows.filter(rows["compute_us"] + rows["communication_us"] > 0)
    if rows.is_empty():
        return []
    first = rows.row(0, named=True)
    trace = {"source": first["source_id"], "step": step}
    match by:
        case By.STEP:
            return [Hint("steps", by="operator", **trace)]
        case By.OPERATOR | By.ANNOTATION if not rows["predicted_us"].count():
            predictions = Hint("fit", why="to see predicted times beside these", needs=FIT.needs)
            return [predictions, Hint("steps", by="shape", **trace)]
        case By.OPERATOR | By.ANNOTATION | By.KERNEL:
            return [Hint("steps", by="shape", **trace)]
        case By.SHAPE if first["op"]:
            halved = Hint(
                "replay", by="step", **trace, scale=f"{first['op']}=0.5", why="what halving its time does to the step",
                needs=lambda status: first["source_id"] in status["replayable_ids"],
            )  # fmt: skip
            return [halved]
    return []


def _name_stragglers(jobs: "pl.DataFrame") -> None:
    for job in jobs.head(SHOWN_JOBS).iter_rows(named=True):
        among = "" if job["ranks_seen"] == job["ranks"] else f" among the {job['ranks_seen']} ranks seen"
        say(
            f"{job['job']}: over all steps, the straggler{among} is rank {job['straggler']}, which caused "
            f"{job['caused_pct']:.0f}% of the waiting.\n"
            f"  Longest wait: rank {job['rank']} spent {job['waiting_us']:,.0f} us of a "
            f"{job['time_us']:,.0f} us {job['op']} waiting for rank {job['waited_for']}."
        )
