"""`ingest`, `forget` and `prune`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from calib.cli import options as o
from calib.cli.hints import ONWARD, Hint, suggest
from calib.cli.messages import progress_bar, say
from calib.cli.options import ExitStatus, Format

if TYPE_CHECKING:
    from calib.ingestion.outcome import FileOutcome
    from calib.options import IngestOptions

app = typer.Typer()


@app.command()
def ingest(
    paths: Annotated[
        list[Path] | None, typer.Argument(metavar="PATH...", help="Files, folders and archives.", readable=False)
    ] = None,
    cluster: o.ClusterLabel = None,
    framework: o.FrameworkLabel = None,
    software_version: o.VersionLabel = None,
    measured_at: o.DateLabel = None,
    relabel: Annotated[bool, typer.Option("--relabel", help="Give the labels to stored sources too.")] = False,
    reread: Annotated[
        bool, typer.Option("--reread", help="Read stored files again with today's readers; with no PATH, all of them.")
    ] = False,
    device: o.DeviceFallback = None,
    collective: o.CollectiveFallback = None,
    map: o.MapOption = None,
    set: o.SetOption = None,
    decimal: o.DecimalOption = None,
    date_order: o.DateOrderOption = None,
    jobs: o.JobsOption = None,
    scheduler: o.SchedulerOption = None,
    show_all: o.AllOption = False,
    db: o.DbOption = None,
    format: o.FormatOption = Format.TABLE,
) -> None:
    """Read traces, nccl-tests logs and tables into the warehouse."""
    options = ingest_options(locals())
    if not (paths or reread):
        raise typer.BadParameter("name a file or a folder, or pass --reread.", param_hint="PATH...")
    from calib.api import Warehouse
    from calib.cli.output import DEFAULT_ROWS, emit
    from calib.cli.views import files_view

    outcomes: list[FileOutcome] = []
    warehouse = Warehouse(db, progress=progress_bar)
    files = warehouse.ingest(paths or (), relabel=relabel, reread=reread, on_ingested=outcomes.extend, **options)
    emit(files, format, view=files_view, limit=None if show_all else DEFAULT_ROWS)
    refused = [outcome for outcome in outcomes if outcome.status == "refused"]
    status = report_outcomes(outcomes, refused)
    added = [outcome for outcome in outcomes if outcome.status == "added"]
    if added and all(outcome.has_steps for outcome in added):
        first = added[0].source_id  # `steps` lists the oldest traces first, so where there are older ones, name it
        suggest(db, Hint("steps", source=None if first == 1 else first))
    elif any(outcome.source_id for outcome in outcomes):
        suggest(db, *ONWARD)
    elif paths and not refused:
        say("Nothing here is a PyTorch Profiler trace, an nccl-tests log, an operation table or a run table.")
    raise typer.Exit(status)


def ingest_options(arguments: Mapping[str, Any]) -> "IngestOptions":
    """The arguments of a command that ingests, as the API takes them."""
    from calib.options import IngestOptions

    options = {name: arguments[name] for name in IngestOptions.__optional_keys__}
    options |= {name: o.pairs(options[name], f"--{name}") for name in ("map", "set")}
    options |= {name: options[name] and options[name].value for name in ("decimal", "date_order")}
    return cast(IngestOptions, options)


def report_outcomes(outcomes: Sequence["FileOutcome"], refused: Sequence["FileOutcome"]) -> int:
    """Explain these refusals, count the files, and return the exit status that they call for."""
    for outcome in outcomes:
        if outcome.warning:
            say(f"warning: {outcome.path}: {outcome.warning}")
    for outcome in refused:
        say(f"{outcome.fault or ''}error: {outcome.path}: {outcome.message}")
    counts = Counter(outcome.status for outcome in outcomes)
    summary = ", ".join(f"{count:,} {status}" for status, count in counts.most_common())
    say(f"Files: {summary or 'none'}.")
    if any(outcome.fault for outcome in refused):
        return ExitStatus.FAULT
    return ExitStatus.REFUSED if refused else 0


@app.command()
def forget(
    source_ids: Annotated[list[int], typer.Argument(metavar="SOURCE_ID...", help="As `calib sources` lists them.")],
    db: o.DbOption = None,
    format: o.FormatOption = Format.TABLE,
) -> None:
    """Remove sources. Their files are ingested again only when named."""
    from calib.api import Warehouse
    from calib.cli.output import emit

    emit(Warehouse(db).forget(*source_ids), format, view=lambda rows: rows.select("source_id", "kind", "path"))
    suggest(db, *ONWARD)


@app.command()
def prune(
    older_than_days: Annotated[float, typer.Option(metavar="DAYS", min=0, help="Of traces measured this long ago.")],
    db: o.DbOption = None,
    format: o.FormatOption = Format.TABLE,
) -> None:
    """Delete old traces' raw events and shrink the file. Measurements and results stay."""
    from calib.api import Warehouse
    from calib.cli.output import emit

    pruned = Warehouse(db).prune(older_than_days=older_than_days)
    emit(pruned, format)
    if pruned.is_empty():
        say("No trace that old still has its events.")
    suggest(db, *ONWARD)
