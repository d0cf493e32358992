import os
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests.calib.files import gemm_table, write

ROOT = Path(__file__).parents[2]
FOLDERS = ("calibrate", "dashboards", "ingest", "warehouse")


def build(target, source, out):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", target, "-d", out], cwd=source, check=True)
    (built,) = out.iterdir()
    return built


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the sdist, as pip and the package indexes do."""
    unpacked = tmp_path_factory.mktemp("unpacked")
    with tarfile.open(build("sdist", ROOT, tmp_path_factory.mktemp("sdist"))) as sdist:
        sdist.extractall(unpacked, filter="data")
    with zipfile.ZipFile(build("wheel", next(unpacked.iterdir()), tmp_path_factory.mktemp("wheel"))) as archive:
        yield archive


def test_the_wheel_holds_every_source_file_under_one_name(wheel):
    homes = {ROOT / "src": Path(), **{ROOT / name: Path("calib", name) for name in FOLDERS}}
    sources = {
        (inside / Path(folder, name).relative_to(home)).as_posix()
        for home, inside in homes.items()
        for folder, _, names in os.walk(home)
        for name in names
        if "__pycache__" not in folder and not name.startswith(".")
    }
    assert {name for name in wheel.namelist() if ".dist-info/" not in name} == sources


def test_the_wheel_runs_beside_a_users_modules_of_the_same_names(wheel, tmp_path):
    wheel.extractall(tmp_path / "site")
    for name in (*FOLDERS, "forecast", "measure"):
        write(tmp_path / f"{name}.py", "raise SystemExit('mine')")
    write(tmp_path / "gemm.csv", gemm_table())
    # Without `site`, the editable install can't stand in for a file that the wheel lacks.
    libraries = {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), sysconfig.get_path("purelib")])}
    command = [sys.executable, "-S", "-m", "calib", "recalibrate", "gemm.csv", "--out", "report", "--jobs", "1"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | libraries, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "report/index.html").is_file()
