"""What the first release stored still forecasts as it did."""

import gzip

import pytest

import calib
from calib.forecast.correction import fitting as correction
from calib.forecast.step import layer_costs, schedule
from tests.released import uses
from tests.released.freeze import HERE
from tests.released.test_formats import answered

FIRST = HERE / "warehouse1-models1"


@pytest.fixture
def warehouse(tmp_path):
    (tmp_path / "old.duckdb").write_bytes(gzip.decompress((FIRST / "calib.duckdb.gz").read_bytes()))
    return calib.open(tmp_path / "old.duckdb")


def test_a_parameter_that_is_added_anywhere_leaves_a_released_correction_whole(warehouse, monkeypatch):
    widths = {"added": 0.5, **dict(reversed(layer_costs.PRIOR_WIDTHS.items()))}
    for module in (correction, schedule):
        monkeypatch.setattr(module, "PRIOR_WIDTHS", widths)
    monkeypatch.setattr(schedule.schedule, "__defaults__", (correction.as_array({}),))
    found = uses.forecasts(warehouse, uses.some_runs(warehouse))
    assert found == [pytest.approx(row, rel=0.01) for row in answered(FIRST, "forecasts")]
