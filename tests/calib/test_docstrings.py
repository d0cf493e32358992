import doctest
import inspect
import re
import shutil
from pathlib import Path

import polars as pl
import pytest

import calib
from calib.commands.server import PageServer
from tests.calib.files import gemm_table, write
from tests.released.inputs import write_inputs

PUBLIC = [
    calib.open,
    calib.load_models,
    calib.Warehouse,
    *(
        method
        for owner in (calib.Warehouse, calib.Models)
        for name, method in inspect.getmembers(owner, inspect.isfunction)
        if not name.startswith("_")
    ),
]
each_public_function = pytest.mark.parametrize("function", PUBLIC, ids=lambda function: function.__qualname__)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The folder that the examples are written for."""
    folder = tmp_path_factory.mktemp("project")
    warehouse = calib.open(folder / "calib.duckdb")
    warehouse.ingest(write_inputs(folder / "inputs"), jobs=1)
    warehouse.fit(jobs=1)
    warehouse.export(folder / "models.json")
    write(folder / "new.csv", gemm_table(device="h200"))
    return folder


@each_public_function
def test_the_docstring_describes_each_parameter(function):
    described = re.findall(r"^    (\w+): ", inspect.getdoc(function), re.MULTILINE)
    assert described == [name for name in inspect.signature(function).parameters if name != "self"]


@each_public_function
def test_the_docstring_has_an_example_that_runs(function, project, tmp_path, monkeypatch):
    if function is calib.Warehouse.measure:
        pytest.importorskip("torch")
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "copy"))
    monkeypatch.setattr(PageServer, "serve_forever", lambda _: None)
    names = {"calib": calib, "pl": pl, "Path": Path, "warehouse": calib.open()}
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(function), names, function.__qualname__, None, 0)
    report = []
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example, out=report.append)
    assert attempted
    assert not failed, "".join(report)
