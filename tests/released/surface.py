"""What a release promises, as lines of text. `python -m tests.released.surface` adds today's to surface.txt."""

import inspect
import re
import tempfile
import typing
from pathlib import Path

import polars as pl
import typer

import calib
from calib.cli import app
from tests.released.inputs import write_inputs

RECORD = Path(__file__).with_name("surface.txt")
EXAMPLES = Path(__file__).parents[2] / "examples"
STEP_GROUPINGS = ("step", "operator", "annotation", "collective", "kernel", "shape")


def command_line():
    for name, command in typer.main.get_command(app).commands.items():
        yield f"calib {name}"
        for parameter in command.params:
            yield from (f"calib {name} {option}" for option in (*parameter.opts, *parameter.secondary_opts))


def python_api():
    for name in calib.__all__:
        value = getattr(calib, name)
        yield f"calib.{name}"
        if inspect.isfunction(value):
            yield from _arguments(f"calib.{name}", value)
        elif inspect.isclass(value) and not issubclass(value, Exception):
            for member, definition in inspect.getmembers(value):
                if not member.startswith("_"):
                    yield f"calib.{name}.{member}"
                    yield from (
                        _arguments(f"calib.{name}.{member}", definition) if inspect.isfunction(definition) else ()
                    )


def _arguments(name, function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if typing.get_origin(parameter.annotation) is typing.Unpack:
            [keywords] = typing.get_args(parameter.annotation)
            yield from (f"{name}({keyword}=)" for keyword in keywords.__annotations__)
        elif parameter.kind is parameter.KEYWORD_ONLY:
            yield f"{name}({parameter.name}=)"
        elif parameter.kind is parameter.VAR_KEYWORD:
            yield f"{name}(**)"
        elif parameter.name != "self":
            yield f"{name}({parameter.name}, at {position})"


def columns(folder):
    warehouse = calib.open(folder / "calib.duckdb")
    inputs = write_inputs(folder / "inputs")
    shape = {"op": "gemm", "device": "h100", "dtype": "bf16", "m": 64, "n": 1024, "k": 512}
    results = {
        "ingest": warehouse.ingest(inputs, jobs=1),
        "sources": warehouse.sources(),
        "status": warehouse.status(),
        "drift": warehouse.drift(),
        "accept": warehouse.accept(all=True),
        "fit": warehouse.fit(jobs=1),
        "report": warehouse.report(),
        "report --worst": warehouse.report(worst=True),
        "report --generations": warehouse.report(generations=True),
        "parameters": warehouse.parameters(),
        "predict": warehouse.predict(**shape),
        "score": warehouse.score(pl.DataFrame({"time_us": [1.0, 2.0], "predicted_us": [1.1, 2.1]})),
        "export": warehouse.export(folder / "models.json"),
        "compare": warehouse.compare(),
        "runs": warehouse.runs(by="gpu"),
        **{f"steps --by {by}": warehouse.steps(by) for by in STEP_GROUPINGS},
        **{f"replay --by {by}": warehouse.replay("a100", by=by) for by in ("trace", "op", "step")},
        "diff": warehouse.diff(*warehouse.steps()["source_id"].unique().sort()[:2]),
        "stragglers": warehouse.stragglers(),
        "forecast": warehouse.forecast(EXAMPLES / "llama-3-8b.toml"),
        "forecast --table": warehouse.forecast(table=inputs / "runs.csv"),
        "search": warehouse.search(inputs.parent / "search.toml"),
        **{f"view {name}": warehouse.sql(f"from {name} limit 0") for name in warehouse.sql("show tables")["name"]},
        "prune": warehouse.prune(older_than_days=0),
        "forget": warehouse.forget(1),
    }
    for name, frame in results.items():
        yield from (f"{name}: {column}" for column in frame.columns)


def surface(folder):
    return {*command_line(), *python_api(), *columns(folder)}


def recorded():
    """The first release recorded a name and a position for `**` parameters, though no caller can use either."""
    return set(re.sub(r"\((shape|columns|where), at \d+\)", "(**)", RECORD.read_text()).splitlines())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        lines = {*RECORD.read_text().splitlines(), *(surface(Path(scratch)) - recorded())}
        RECORD.write_text("".join(f"{line}\n" for line in sorted(lines)))
