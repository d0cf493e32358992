"""The command that summarises training runs."""

from typing import Annotated

import typer

from calib.cli.hints import FIT, Hint, suggest
from calib.cli.messages import say
from calib.cli.options import AllOption, DbOption, Format, FormatOption, SeedOption

app = typer.Typer()

ByOption = Annotated[
    list[str] | None,
    typer.Option("--by", metavar="COLUMN,...", help="Group by these columns. [default: device, model and n_gpus]"),
]
MetricOption = Annotated[
    list[str] | None,
    typer.Option("--metric", metavar="NAME", help="Summarise this column. Repeatable. [default: the speeds]"),
]


@app.command()
def runs(
    by: ByOption = None,
    metric: MetricOption = None,
    seed: SeedOption = None,
    show_all: AllOption = False,
    db: DbOption = None,
    format: FormatOption = Format.TABLE,
) -> None:
    """Summarise training runs: medians, quartiles and an interval of each median, by any columns."""
    from calib.api import Warehouse
    from calib.cli.output import DEFAULT_ROWS, emit
    from calib.cli.runs_table import metric_per_row, metrics_side_by_side

    summary = Warehouse(db).runs(by or None, metric, seed=seed)
    if summary.is_empty():
        emit(summary, format)
        suggest(db, Hint("ingest", "RUNS.csv"))
        return
    shown, legend = (
        (summary, None) if format is not Format.TABLE else (metric_per_row if metric else metrics_side_by_side)(summary)
    )
    emit(shown, format, limit=None if show_all else DEFAULT_ROWS)
    if legend:
        say(legend)
    if metric:
        suggest(db, FIT, Hint("forecast", "SCENARIO"))
    else:
        groups = [word for name in by or () for word in ("--by", name)]
        suggest(db, Hint("runs", *groups, metric=summary["metric"][0], why="its quartiles and interval"))
