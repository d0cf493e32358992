import shutil

import pytest

from tests.calib.store import Store


@pytest.fixture
def store(tmp_path, empty_warehouse):
    return Store(shutil.copy(empty_warehouse, tmp_path))


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"
