"""`calib forecast` and `calib search`."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from calib.cli.fitting import CalibrationOption
from calib.cli.hints import FIT, Hint, say_next, suggest
from calib.cli.options import (
    AllOption,
    DbOption,
    DecimalOption,
    Format,
    FormatOption,
    MapOption,
    SetOption,
    pairs,
)

if TYPE_CHECKING:
    import polars as pl

OWN_RUNS = Hint("ingest", "RUNS.csv", why="each run that you time improves the forecasts")

app = typer.Typer()


@app.command()
def forecast(
    scenario: Annotated[Path | None, typer.Argument(metavar="[SCENARIO]", help="A TOML file; see examples/.")] = None,
    table: Annotated[Path | None, typer.Option(metavar="FILE", help="Forecast each row of a run table.")] = None,
    sweep: Annotated[bool, typer.Option("--sweep", help="Show the scenario's step at each batch size.")] = False,
    trace: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the step as a Chrome trace.")] = None,
    as_run: Annotated[
        list[str] | None,
        typer.Option(metavar="TRACES", help="Give stored traces of this scenario as a run table: an id, job or path."),
    ] = None,
    calibration: CalibrationOption = None,
    renames: MapOption = None,
    constants: SetOption = None,
    decimal: DecimalOption = None,
    everything: AllOption = False,
    db: DbOption = None,
    format: FormatOption = Format.TABLE,
) -> None:
    """Forecast a training run: step time, bottleneck, memory, failures and cost, each with its evidence."""
    if (scenario is None) == (table is None):
        raise typer.BadParameter("give either a SCENARIO or --table FILE.")
    if scenario and (renames or constants or decimal):
        raise typer.BadParameter("--map, --set and --decimal go with --table.")
    if (table is not None) + sweep + (trace is not None) + bool(as_run) > 1:
        raise typer.BadParameter("choose one of --table, --sweep, --trace and --as-run.")
    from calib.api import Warehouse
    from calib.cli import forecasting_views as views
    from calib.cli.output import emit

    rows = Warehouse(db).forecast(
        scenario,
        table=table,
        sweep=sweep,
        trace=trace,
        calibration=calibration,
        map=pairs(renames, "--map"),
        set=pairs(constants, "--set"),
        decimal=decimal.value if decimal else None,
        as_run=as_run or None,
    )
    if as_run:
        emit(rows, format, view=lambda runs: runs.select("run_id", "gpu", "n_gpus", "measured_at", "step_time_s"))
        suggest(db, Hint("ingest", "RUNS.csv", why="once --format csv has saved these runs there"))
    elif table:
        views.show_runs(rows, format, everything=everything)
        suggest(db, FIT, OWN_RUNS)
    elif sweep:
        views.show_sweep(rows, format)
        suggest(db, FIT, OWN_RUNS)
    else:
        views.show_figures(rows, format)
        if trace:
            say_next(f"open {shlex.quote(str(trace))} in Perfetto")
        else:
            suggest(db, FIT, *_what_ifs(scenario, rows, calibration))


def _what_ifs(scenario: Path | None, figures: "pl.DataFrame", calibration: int | None) -> Iterator[Hint]:
    """Both need a modelled step. A search also needs prices, and a layout that fits."""
    if "bottleneck" in figures["figure"]:
        if "cost_usd" in figures["figure"] and figures.filter(figure="fits")["value"].min():
            yield Hint("search", scenario, calibration=calibration, why="the fastest and cheapest layouts")
        yield Hint("forecast", scenario, "--sweep", calibration=calibration, why="at other batch sizes")


@app.command()
def search(
    scenario: Annotated[Path, typer.Argument(metavar="SCENARIO", help="A TOML file whose islands are pools of nodes.")],
    keep: Annotated[
        float, typer.Option(min=0, max=1, help="The share of the best throughput that the cheapest plan must keep.")
    ] = 0.99,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the front in an HTML file.")] = None,
    calibration: CalibrationOption = None,
    everything: AllOption = False,
    db: DbOption = None,
    format: FormatOption = Format.TABLE,
) -> None:
    """Find the deployments that no other beats in both throughput and cost."""
    from calib.api import Warehouse
    from calib.cli.forecasting_views import show_front

    show_front(
        Warehouse(db).search(scenario, keep=keep, plot=plot, calibration=calibration), format, everything=everything
    )
    suggest(db, FIT, Hint("forecast", "SCENARIO", why="with a plan's islands and layouts written into it"))
