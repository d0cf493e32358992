"""`calib diff`."""

import sys
from enum import StrEnum
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from calib.cli.hints import Hint, suggest
from calib.cli.messages import printable, say
from calib.cli.options import AllOption, DbOption, Format, FormatOption

if TYPE_CHECKING:
    import polars as pl

app = typer.Typer()

SHOWN_ROWS = 15
SHOWN_SWITCHES = 3
SIDE_HELP = "A source id, a stored trace's path, a folder of them, or a job such as job-9."


class By(StrEnum):
    """What a row is."""

    PART = "part"
    OPERATOR = "operator"
    KERNEL = "kernel"
    SHAPE = "shape"


@app.command()
def diff(
    before: Annotated[str, typer.Argument(metavar="BEFORE", help=SIDE_HELP)],
    after: Annotated[str, typer.Argument(metavar="AFTER", help="The same.")],
    by: Annotated[By, typer.Option("--by", help="What to compare the time by.")] = By.PART,
    show_all: AllOption = False,
    db: DbOption = None,
    format: FormatOption = Format.TABLE,
) -> None:
    """Show why a traced step got slower or faster, and whether the difference is beyond the noise."""
    from calib.api import Warehouse
    from calib.cli.output import emit
    from calib.cli.step_views import print_paragraph

    warehouse, shown = Warehouse(db), None if show_all else SHOWN_ROWS
    rows = warehouse.diff(before, after, by.value)
    if format is Format.TABLE and len(rows):
        for paragraph in rows.select("summary", "basis").drop_nulls().row(0):
            print_paragraph(paragraph)
    emit(rows, format, view=partial(_view, by=by, shown=shown), limit=shown)
    if format is Format.TABLE and by in (By.OPERATOR, By.SHAPE):
        _name_switches(rows.head(SHOWN_ROWS).drop_nulls("after_kernel").head(SHOWN_SWITCHES))
    if rows.is_empty():
        say("These traces have no kernels: they were timed on the host." if by is By.KERNEL else "Nothing was timed.")
    closer = partial(Hint, "diff", before, after)
    by_kernel = closer(by="kernel", needs=lambda status: status["traces_with_kernels"] == status["traces"])
    hints = {
        By.PART: [closer(by="operator")],
        By.OPERATOR: [by_kernel, closer(by="shape")],
        By.KERNEL: [closer(by="shape")],
        By.SHAPE: [Hint("steps", by="shape", why="what is left to gain")] if len(rows) else [],
    }
    suggest(db, *hints[by])


def _view(rows: "pl.DataFrame", by: By, shown: int | None) -> "pl.DataFrame":
    import polars as pl

    from calib.cli.output import PIPED_WIDTH, table_width
    from calib.cli.step_views import readable, with_names

    status = pl.col("status")
    verdict = pl.coalesce(
        pl.when(status.is_in(["added", "removed"])).then(status),
        pl.col("cause").str.strip_suffix(" kernels"),
        status.replace("unchanged", "within noise"),
    )
    old, new = (pl.col(f"{side}_calls").round(1).cast(pl.String).str.strip_suffix(".0") for side in ("before", "after"))
    columns = {
        by.value: readable(pl.col("name").str.strip_prefix("aten::")) if by is By.SHAPE else pl.col("name"),
        "before\nus": pl.col("before_us").round(),
        "after\nus": pl.col("after_us").round(),
        "change\nus": pl.col("delta_us").round().cast(pl.Int64).cast(pl.Float64),  # no negative zero
        "noise\n± us": (pl.col("delta_high_us") - pl.col("delta_us")).round(),
        "calls": pl.when(old == new).then(new).otherwise(pl.format("{}→{}", old, new)),
        "verdict": pl.concat_str(verdict, pl.format("rank {}", "rank"), separator=", ", ignore_nulls=True),
    }
    view = rows.select(**columns).drop(["noise\n± us"] * (not rows["delta_low_us"].count()))
    if by is By.PART:
        return view.drop("calls").sort(pl.col("part") != "step", maintain_order=True)
    view = view.drop(["after\nus"] * (table_width() < PIPED_WIDTH))
    return view if by is By.SHAPE else with_names(view, by.value, shown)


def _name_switches(rows: "pl.DataFrame") -> None:
    from calib.cli.output import table_width
    from calib.timeline.kernel_names import short_names

    for name, old, new in rows.select("name", "before_kernel", "after_kernel").iter_rows():
        short = short_names([name, old, new], table_width() - len("  from  switched kernels"))
        sys.stdout.write(printable(f"\n{short[name]} switched kernels\n  from {short[old]}\n  to   {short[new]}\n"))
    sys.stdout.flush()
