import json
import logging
import os
import shutil
from functools import partial
from pathlib import Path

import pytest
from hypothesis import settings

import calib
from calib.cli import main

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def corpus():
    folder = os.environ.get("CALIB_CORPUS")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set CALIB_CORPUS to a corpus of real measurements")
    return Path(folder).resolve()


@pytest.fixture(autouse=True)
def own_settings(monkeypatch):
    for name in ("CALIB_DB", "CALIB_CONFIG", "CALIB_WAIT_S"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def empty_warehouse(tmp_path_factory):
    empty = calib.open(tmp_path_factory.mktemp("empty") / "calib.duckdb")
    empty.ingest(jobs=1)
    return empty.path


@pytest.fixture(autouse=True, scope="module")
def schema_built_once(request, empty_warehouse):
    """A new warehouse's draft is a copy of the first. The store's own tests, and subprocesses, build theirs."""
    with pytest.MonkeyPatch.context() as patch:
        if request.path.parent.name not in ("warehouse", "released"):
            patch.setattr("calib.warehouse.store.database.write_empty", partial(shutil.copyfile, empty_warehouse))
        yield


class Finished:
    def __init__(self, status, out, err):
        self.status, self.out, self.err = status, out, err

    @property
    def rows(self):
        return json.loads(self.out)


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs `calib ARGS...` in this process, in `tmp_path`, and returns its status, out, err and JSON rows."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(*args):
        monkeypatch.setattr("sys.argv", ["calib", *map(str, args)])
        capsys.readouterr()
        try:
            with pytest.raises(SystemExit) as stopped:
                main()
        finally:
            logging.getLogger("calib").handlers.clear()
        return Finished(stopped.value.code or 0, *capsys.readouterr())

    return run
