import shutil

import pytest

from tests.calib.store import Store


@pytest.fixture(scope="session")
def empty_warehouse(tmp_path_factory):
    empty = Store(tmp_path_factory.mktemp("empty") / "calib.duckdb")
    empty.statuses()
    return empty.path


@pytest.fixture
def store(tmp_path, empty_warehouse):
    return Store(shutil.copy(empty_warehouse, tmp_path))


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"
