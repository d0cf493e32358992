"""What the first release stored still forecasts as it did."""

import gzip
import json
import subprocess
import sys

import pytest

import calib
from tests.released import uses
from tests.released.freeze import HERE
from tests.released.test_formats import answered

FIRST = HERE / "warehouse1-models1"
# A new part of the step with a new parameter, as if they were written in layer_costs.py.
WITH_A_NEW_PART = """
import json, sys
from calib.forecast.step import layer_costs
from calib.forecast.step.op_costs import uncalibrated
from calib.forecast.step.operation import Operation

layer_costs.PRIOR_WIDTHS = {"added": 0.5, **dict(reversed(layer_costs.PRIOR_WIDTHS.items()))}
usual = layer_costs.step_operations

def step_operations(plans, costs):
    phases = usual(plans, costs)
    added = Operation("offload", uncalibrated(1e-6 + 0 * plans.pp), "PCIe", {"added": 1})
    return phases | {"update": [*phases["update"], added]}

layer_costs.step_operations = step_operations

import calib
from tests.released import uses

warehouse = calib.open(sys.argv[1])
scenario = {
    "model": {"preset": "smollm-360m"},
    "training": {"seq_len": 1024, "global_batch": 8},
    "island": {"gpu": "h100", "n_gpus": 1},
}
figures = warehouse.forecast(scenario, trace=sys.argv[2])["figure"].to_list()
print(json.dumps([uses.forecasts(warehouse, uses.some_runs(warehouse)), figures]))
"""


def unpacked(name, tmp_path):
    (tmp_path / name).write_bytes(gzip.decompress((FIRST / f"{name}.gz").read_bytes()))
    return tmp_path / name


def as_released(forecasts):
    return forecasts == [pytest.approx(row, rel=0.01) for row in answered(FIRST, "forecasts")]


def test_a_new_part_and_parameter_reach_the_report_and_the_graph_and_leave_a_released_correction_whole(tmp_path):
    command = [sys.executable, "-c", WITH_A_NEW_PART, unpacked("calib.duckdb", tmp_path), tmp_path / "step.json"]
    forecasts, figures = json.loads(subprocess.check_output(command, cwd=HERE.parents[1]))
    assert as_released(forecasts)
    assert "time_offload_s" in figures
    assert '"PCIe"' in (tmp_path / "step.json").read_text()


def test_a_released_export_forecasts_and_searches_as_its_warehouse_did(tmp_path):
    runs = uses.some_runs(calib.open(unpacked("calib.duckdb", tmp_path)))
    models = calib.load_models(unpacked("models.json", tmp_path))
    assert as_released(uses.forecasts(models, runs))
    assert uses.best_throughput(models, tmp_path) == pytest.approx(answered(FIRST, "best_throughput"), rel=0.01)


def test_a_released_export_lends_its_correction_to_a_device_that_it_never_heard_of(tmp_path):
    scenario = {
        "model": {"preset": "llama-3-8b"},
        "training": {"seq_len": 1024, "global_batch": 8},
        "island": {"gpu": "GB300", "nodes": 2},
    }
    basis = calib.load_models(unpacked("models.json", tmp_path)).forecast(scenario)["basis"][0]
    assert "borrowed from 72 runs on h100_sxm" in basis
    assert "nvlink_domain=72" in basis
