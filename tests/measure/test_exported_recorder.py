import ast
import json
import subprocess
import sys
from collections import Counter
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from calib.measure.export import recorder_source
from tests.measure.ranks import run_two_ranks


@pytest.fixture(scope="module")
def recorder():
    return ast.parse(recorder_source(), feature_version=(3, 10))


def test_it_imports_only_torch_and_the_standard_library(recorder):
    modules = [alias.name for node in ast.walk(recorder) if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in ast.walk(recorder) if isinstance(node, ast.ImportFrom)]
    assert {name.partition(".")[0] for name in modules} - sys.stdlib_module_names == {"torch"}


def test_no_name_has_two_meanings_in_it(recorder):
    meanings = set()
    for node in recorder.body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            meanings |= {(alias.asname or alias.name, getattr(node, "module", "")) for alias in node.names}
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            meanings.add((node.name, node.lineno))
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            stored = (each for each in ast.walk(node) if isinstance(getattr(each, "ctx", None), ast.Store))
            meanings |= {(each.id, ast.dump(node.value)) for each in stored if isinstance(each, ast.Name)}
    assert [name for name, count in Counter(name for name, _ in meanings).items() if count > 1] == []


def link_distribution(name, folder):
    """Make an installed distribution and those that it requires importable from a folder."""
    installed = distribution(name)
    for top in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}:
        if not (folder / top).exists():
            (folder / top).symlink_to(installed.locate_file(top))
    for requirement in map(Requirement, installed.requires or ()):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            link_distribution(requirement.name, folder)


def test_it_runs_on_two_ranks_with_only_pytorch_and_calib_fits_what_it_wrote(torch, cli, tmp_path):
    (site := tmp_path / "site").mkdir()
    link_distribution("torch", site)
    bare = {"PYTHONPATH": str(site)}
    for absent in ("numpy", "calib"):
        assert subprocess.run(
            [sys.executable, "-S", "-c", f"import {absent}"], env=bare, capture_output=True
        ).returncode

    assert cli("measure", "--export", "record.py").status == 0
    options = ["--out", "out", "--cpu", "--configurations", "2", "--max-step-s", "0.01", "--max-mib", "2.5"]
    rows = json.loads(run_two_ranks(torch, ["-S", "record.py", *options, "--format", "json"], nodes=1, **bare))
    assert {row["status"] for row in rows} == {"measured"}
    assert Counter(row["kind"] for row in rows) == {"collective": 5, "operation": 5, "transformer": 2}
    assert all(Path(row["path"]).is_file() for row in rows)

    assert cli("ingest", "out", "--jobs", 1).status == 0
    fitted = {(row["op"], row["timing"]) for row in cli("fit", "--jobs", 1, "--format", "json").rows}
    swept = ("gemm", "attention", "attention_backward", "norm", "all_reduce", "all_to_all", "send_recv")
    assert fitted >= {("gemm", "host"), *((op, "benchmark") for op in swept)}
