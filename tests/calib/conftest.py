import pytest

from tests.calib.store import Store


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "calib.duckdb")


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"
