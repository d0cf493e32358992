"""The commands that find changes and accept them."""

from typing import TYPE_CHECKING, Annotated

import typer

from calib.cli.hints import FIT, ONWARD, Hint, suggest
from calib.cli.messages import progress_bar, say
from calib.cli.options import AllOption, DbOption, ExitStatus, Format, FormatOption, MarginOption

if TYPE_CHECKING:
    import polars as pl

EXPLAINED = 10
BY_URGENCY = ("drift", "local", "suspect", "undecided", "stable")

app = typer.Typer()


@app.command()
def drift(
    margin: MarginOption = None,
    gate: Annotated[bool, typer.Option("--gate", help="Exit with 3 while a latest change is not accepted.")] = False,
    all_rows: AllOption = False,
    db: DbOption = None,
    format: FormatOption = Format.TABLE,
) -> None:
    """Compare each week and version of a series with those before it."""
    from calib.api import Warehouse
    from calib.cli.output import DEFAULT_ROWS, emit

    rows = Warehouse(db, progress=progress_bar).drift(margin=margin)
    emit(rows, format, view=_comparisons_view, limit=None if all_rows else DEFAULT_ROWS)
    if rows.is_empty():
        say("Nothing to compare yet. That takes two weeks or versions of a series, with dates or a --cluster.")
        suggest(db, Hint("ingest", "PATH", "--cluster", "NAME", "--measured-at", "DATE"))
        return
    tripping = _findings(rows.filter("gate"))
    _explain(rows, tripping)
    costliest = [Hint("accept", its_id, note="TEXT", why="if that is expected") for its_id in tripping["change_id"][:1]]
    suggest(db, *costliest, *ONWARD)
    if gate and len(tripping):
        raise typer.Exit(ExitStatus.GATE_TRIPPED)


@app.command()
def accept(
    change_ids: Annotated[list[str] | None, typer.Argument(metavar="CHANGE_ID...", help="From `calib drift`.")] = None,
    all_changes: Annotated[bool, typer.Option("--all", help="Accept every change that isn't yet.")] = False,
    note: Annotated[str | None, typer.Option("--note", help="Why it happened; the dashboards show it.")] = None,
    db: DbOption = None,
    format: FormatOption = Format.TABLE,
) -> None:
    """Mark changes as known, so that the gate passes."""
    if bool(change_ids) == all_changes:
        raise typer.BadParameter("name the changes, or pass --all, but not both.", param_hint="CHANGE_ID")
    from calib.api import Warehouse
    from calib.cli.output import emit

    rows = Warehouse(db, progress=progress_bar).accept(*change_ids or (), all=all_changes, note=note)
    emit(rows, format, view=lambda rows: rows.select("change_id", _series(), "after", "verdict", "note"))
    say(f"Accepted {len(rows):,}." if len(rows) else "There was nothing to accept.")
    may_be_more = not all_changes and rows["after"].count()  # a lost series may have had nothing to compare
    suggest(db, FIT, *([Hint("drift", why="what is left to review")] if may_be_more else ONWARD))


def _series() -> "pl.Expr":
    """A series in few words: its timing only where it isn't the usual one."""
    import polars as pl

    timing = pl.when(~pl.col("timing").is_in(["benchmark", "run", "step"])).then("timing")
    labels = pl.concat_str("op", "dtype", "device", "cluster", "framework", timing, separator=" ", ignore_nulls=True)
    return labels.replace("", "all series").alias("series")


def _by_cost(rows: "pl.DataFrame") -> "pl.DataFrame":
    """Slowdowns before speed-ups, and the most time first; then the newest."""
    import polars as pl

    keys = (pl.col("direction") == "slower", pl.col("delta_us").abs(), "week")
    return rows.sort(keys, descending=True, nulls_last=True, maintain_order=True)


def _findings(changes: "pl.DataFrame") -> "pl.DataFrame":
    """The change that leads each finding, the costliest first."""
    import polars as pl

    cause = pl.coalesce("cause_id", "change_id")
    leaders_first = _by_cost(changes).sort(cause != pl.col("change_id"), maintain_order=True)
    return _by_cost(leaders_first.filter(cause.is_first_distinct()))


def _comparisons_view(rows: "pl.DataFrame") -> "pl.DataFrame":
    """What holds the gate, then the other changes, then the rest."""
    import polars as pl

    from calib.cli.output import with_interval

    urgency = pl.col("verdict").replace_strict({"undecided": 1, "stable": 2}, default=0)
    is_effect = (pl.col("cause_id") != pl.col("change_id")).fill_null(False)
    ordered = _by_cost(rows).sort(~pl.col("gate"), urgency, is_effect, maintain_order=True)
    return ordered.select(
        _series(),
        "after",
        with_interval("ratio", "ratio_low", "ratio_high", decimals=2),
        pl.concat_str("verdict", pl.when("accepted").then(pl.lit("✓")), separator=" ", ignore_nulls=True),
        "change_id",
    )


def _explain(rows: "pl.DataFrame", tripping: "pl.DataFrame") -> None:
    counts = dict(rows["verdict"].value_counts().iter_rows())
    tally = ", ".join(f"{counts[verdict]:,} {verdict}" for verdict in BY_URGENCY if verdict in counts)
    say(f"\nAt a margin of {rows['margin'][0]:g}%: {tally}. Findings not yet accepted: {len(tripping):,}.")
    for row in tripping.head(EXPLAINED).with_columns(_series()).iter_rows(named=True):
        say(f"{row['change_id']} {row['series']}: {row['summary']}")
        if row["moved_most"]:
            say(f"    Moved most: {row['moved_most']}")
        if effects := len(rows.filter(cause_id=row["cause_id"])) - 1 if row["cause_id"] else 0:
            say(f"    It also shows in {effects:,} more series, which this id accepts too.")
    if (rows["method"] == "too few").all():
        say("Nothing could be compared: too few shapes or configurations were measured twice.")
    if "undecided" in counts:
        say("The `to_settle` column of --format csv says what would settle each undecided one.")
