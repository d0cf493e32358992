"""`recalibrate`."""

import shlex
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from calib.cli import options as o
from calib.cli.hints import db_option, say_next
from calib.cli.ingesting import ingest_options, report_outcomes
from calib.cli.messages import progress_bar, say
from calib.cli.options import ExitStatus, Format
from calib.warehouse.errors import GateError

app = typer.Typer()


@app.command()
def recalibrate(
    paths: o.PathsArgument,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write the page, the summaries and the models.")],
    gate: Annotated[bool, typer.Option("--gate", help="Exit with status 3 when something needs a person.")] = False,
    margin: o.MarginOption = None,
    max_mape: Annotated[
        float | None, typer.Option(metavar="PERCENT", help="The held-out MAPE above which a series trips the gate.")
    ] = None,
    seed: o.SeedOption = None,
    cluster: o.ClusterLabel = None,
    framework: o.FrameworkLabel = None,
    software_version: o.VersionLabel = None,
    measured_at: o.DateLabel = None,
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
    """The weekly job: ingest, test for drift, refit, and write the page."""
    options = ingest_options(locals())
    from calib.api import Warehouse
    from calib.cli.fitting import show_report

    warehouse = Warehouse(db, progress=progress_bar)
    statuses: list[int] = []
    reasons: list[str] = []
    with suppress(GateError):  # its reasons come after the report
        warehouse.recalibrate(
            paths,
            out=out,
            gate=gate,
            margin=margin,
            max_mape=max_mape,
            seed=seed,
            on_ingested=lambda files: statuses.append(report_outcomes(files, [f for f in files if f.is_new_refusal])),
            on_finding=lambda reason: reasons.append(reason + db_option(db) * (" calib accept " in reason)),
            **options,
        )
    show_report(warehouse.report(), format, everything=show_all)
    if reasons:
        say("\n  ".join(["The gate tripped:" if gate else "To look at (--gate would trip):", *reasons]))
    say_next(f"open {shlex.quote(str(out.expanduser().absolute() / 'index.html'))} in a browser")
    raise typer.Exit(max(*statuses, ExitStatus.GATE_TRIPPED if gate and reasons else 0))
