"""`fit`, `report`, `parameters`, `predict`, `score` and `export`."""

import inspect
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from calib.cli.hints import DASHBOARD, FIT, Hint, say_next, suggest
from calib.cli.messages import progress_bar, say
from calib.cli.options import (
    AllOption,
    DbOption,
    DecimalOption,
    Format,
    FormatOption,
    JobsOption,
    MapOption,
    SchedulerOption,
    SeedOption,
    SetOption,
    pairs,
)
from calib.warehouse.shapes import DIMENSIONS, ShapeColumn

if TYPE_CHECKING:
    import polars as pl

app = typer.Typer()

CalibrationOption = Annotated[
    int | None, typer.Option("--calibration", metavar="ID", help="An earlier calibration. [default: the latest]")
]
OpOption = Annotated[str | None, typer.Option("--op", help="The operation, such as gemm or all_reduce.")]
DeviceOption = Annotated[str | None, typer.Option("--device", help="The device, in any known spelling.")]
DtypeOption = Annotated[str | None, typer.Option("--dtype", help="The element type, such as bf16.")]
ClusterOption = Annotated[str | None, typer.Option("--cluster", help="Only this cluster's series.")]
FrameworkOption = Annotated[str | None, typer.Option("--framework", help="Only this framework's series.")]


def show_report(report: "pl.DataFrame", format: Format, *, everything: bool = False) -> None:
    """Print a report, as `fit`, `report` and `recalibrate` do."""
    from calib.cli.fitting_views import print_report
    from calib.cli.output import emit

    if format is Format.TABLE:
        print_report(report, everything=everything)
    else:
        emit(report, format)


@app.command()
def fit(
    seed: SeedOption = None,
    jobs: JobsOption = None,
    scheduler: SchedulerOption = None,
    everything: AllOption = False,
    db: DbOption = None,
    format: FormatOption = Format.TABLE,
) -> None:
    """Refit the cost models, store a calibration and print its accuracy."""
    from calib.api import Warehouse

    report = Warehouse(db, progress=progress_bar).fit(seed=seed, jobs=jobs, scheduler=scheduler)
    show_report(report, format, everything=everything)
    suggest(db, DASHBOARD, Hint("predict", table="FILE", needs=lambda status: status["parameters"]))


@app.command()
def report(
    op: OpOption = None,
    device: DeviceOption = None,
    dtype: DtypeOption = None,
    cluster: ClusterOption = None,
    framework: FrameworkOption = None,
    calibration: CalibrationOption = None,
    worst: Annotated[bool, typer.Option("--worst", help="Show each series' worst-predicted shapes.")] = False,
    generations: Annotated[
        bool, typer.Option("--generations", help="Show how well each generation's model predicts later ones.")
    ] = False,
    everything: AllOption = False,
    db: DbOption = None,
    format: FormatOption = Format.TABLE,
) -> None:
    """Show the held-out accuracy of the latest calibration."""
    if worst and generations:
        raise typer.BadParameter("it can't be combined with --generations.", param_hint="--worst")
    from calib.api import Warehouse
    from calib.cli.fitting_views import generations_view, worst_view
    from calib.cli.output import DEFAULT_ROWS, emit
    from calib.options import SeriesFilter

    only = SeriesFilter(op=op, device=device, dtype=dtype, cluster=cluster, framework=framework)
    rows = Warehouse(db).report(calibration=calibration, worst=worst, generations=generations, **only)
    if not (worst or generations):
        show_report(rows, format, everything=everything)
    else:
        emit(rows, format, view=worst_view if worst else generations_view, limit=None if everything else DEFAULT_ROWS)
        if rows.is_empty():
            say("No shapes were held out." if worst else "No operation is well measured on two generations.")
    rates = [] if worst else [Hint("parameters", needs=lambda status: status["parameters"])]
    suggest(db, FIT, *rates, DASHBOARD)


@app.command()
def parameters(
    op: OpOption = None,
    device: DeviceOption = None,
    dtype: DtypeOption = None,
    cluster: ClusterOption = None,
    framework: FrameworkOption = None,
    calibration: CalibrationOption = None,
    everything: AllOption = False,
    db: DbOption = None,
    format: FormatOption = Format.TABLE,
) -> None:
    """Show overheads, latencies and achieved rates, with their share of the datasheet's peak."""
    from calib.api import Warehouse
    from calib.cli.fitting_views import parameters_view
    from calib.cli.output import DEFAULT_ROWS, emit
    from calib.options import SeriesFilter

    only = SeriesFilter(op=op, device=device, dtype=dtype, cluster=cluster, framework=framework)
    rows = Warehouse(db).parameters(calibration=calibration, **only)
    emit(rows, format, view=parameters_view, limit=None if everything else DEFAULT_ROWS)
    if rows.is_empty():
        say("No model of an operation has parameters to show.")
    suggest(db, FIT, Hint("report", "--worst", needs=lambda status: status["held_out_shapes"]), DASHBOARD)


def _shape_option(column: ShapeColumn) -> inspect.Parameter:
    flag = f"--{column.name}".replace("_", "-")
    default = f"--{column.default}".replace("_", "-") if isinstance(column.default, str) else column.default
    text = column.meaning if default is None else f"{column.meaning} [default: {default}]"
    annotation = (
        Annotated[bool | None, typer.Option(f"{flag}/--no-{flag[2:]}", help=text)]
        if column.is_flag
        else Annotated[int | None, typer.Option(flag, min=0 if column.optional else 1, help=text)]
    )
    return inspect.Parameter(column.name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None, annotation=annotation)


def _with_shape_options(command: Any) -> Any:
    """Show Typer an option for each shape column, before `--operator`, in place of the command's `**shape`."""
    signature = inspect.signature(command)
    own, at = list(signature.parameters.values())[:-1], list(signature.parameters).index("operator")
    parameters = [*own[:at], *map(_shape_option, DIMENSIONS.values()), *own[at:]]
    command.__signature__ = signature.replace(parameters=parameters)
    return command


@app.command()
@_with_shape_options
def predict(
    table: Annotated[Path | None, typer.Option(metavar="FILE", help="An operation table without times.")] = None,
    op: OpOption = None,
    device: DeviceOption = None,
    dtype: DtypeOption = None,
    cluster: ClusterOption = None,
    framework: FrameworkOption = None,
    operator: Annotated[str | None, typer.Option(help="A memory-bound operator, such as aten::gelu.")] = None,
    timing: Annotated[
        str | None, typer.Option(help="kernel, for a call in a real job; benchmark, for one that runs alone.")
    ] = None,
    calibration: CalibrationOption = None,
    renames: MapOption = None,
    constants: SetOption = None,
    decimal: DecimalOption = None,
    everything: AllOption = False,
    db: DbOption = None,
    format: FormatOption = Format.TABLE,
    **shape: int | bool | None,
) -> None:
    """Predict the time of operations, with 90% intervals. With --table, other options fill the file's gaps."""
    if table is None and not (op and device):
        raise typer.BadParameter("give --table FILE, or one shape: --op, --device, --dtype and its dimensions.")
    from calib.api import Warehouse
    from calib.cli.fitting_views import show_predictions
    from calib.warehouse.columns import TIMINGS

    if timing not in (None, *TIMINGS):
        raise typer.BadParameter(f"choose from {', '.join(TIMINGS)}.", param_hint="--timing")
    columns = {"op": op, "device": device, "dtype": dtype, "cluster": cluster, "framework": framework, **shape}
    rows = Warehouse(db).predict(
        table,
        calibration=calibration,
        map=pairs(renames, "--map"),
        set=pairs(constants, "--set"),
        decimal=decimal.value if decimal else None,
        operator=operator,
        timing=timing,
        **columns,
    )
    show_predictions(rows, format, everything=everything)
    for_simulators = Hint("export", "models.json", calibration=calibration, writes="models.json", why="for a simulator")
    suggest(db, FIT, for_simulators)


@app.command()
def score(
    file: Annotated[Path, typer.Argument(help="time_us and predicted_us, or step_time_s and predicted_step_time_s.")],
    by: Annotated[str | None, typer.Option(metavar="COLUMN,...", help="Groups. [default: the series]")] = None,
    seed: SeedOption = None,
    renames: MapOption = None,
    constants: SetOption = None,
    decimal: DecimalOption = None,
    everything: AllOption = False,
    db: DbOption = None,
    format: FormatOption = Format.TABLE,
) -> None:
    """Judge another simulator's predictions by calib's statistics. Needs no warehouse."""
    from calib.api import Warehouse
    from calib.cli.fitting_views import score_view
    from calib.cli.output import DEFAULT_ROWS, emit

    rows = Warehouse(db).score(
        file,
        by=by,
        seed=seed,
        map=pairs(renames, "--map"),
        set=pairs(constants, "--set"),
        decimal=decimal.value if decimal else None,
    )
    emit(rows, format, view=score_view, limit=None if everything else DEFAULT_ROWS)


@app.command()
def export(
    path: Annotated[Path, typer.Argument(help="The JSON file to write.")],
    calibration: CalibrationOption = None,
    db: DbOption = None,
    format: FormatOption = Format.TABLE,
) -> None:
    """Write the models as JSON, for use without a warehouse."""
    from calib.api import Warehouse
    from calib.cli.output import emit

    emit(Warehouse(db).export(path, calibration=calibration), format)
    say_next(f"in Python, calib.load_models({str(path)!r})")
