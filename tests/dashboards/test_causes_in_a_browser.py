"""A synthetic job becomes 30% slower, and one scale of an all-reduce takes twice as long."""

import gzip
import json
from pathlib import Path

import holoviews as hv
import pytest

import calib
from calib.dashboards.views import SHEETS
from tests.dashboards.made_up import WEEKS, all_reduces, contents, write_csv

JOB = Path(__file__).parents[2] / "sample_traces" / "synthetic" / "h100" / "2026-W52" / "job"


def write_job(folder, slowness):
    folder.mkdir()
    for file in sorted(JOB.glob("rank[01].json.gz")):
        trace = json.loads(gzip.decompress(file.read_bytes()))
        for event in trace["traceEvents"]:
            event |= {key: round(slowness * event[key], 3) for key in ("ts", "dur") if key in event}
        (folder / file.stem).write_text(json.dumps(trace))
    return folder


@pytest.fixture(scope="module")
def warehouse(tmp_path_factory):
    folder = tmp_path_factory.mktemp("causes")
    warehouse = calib.open(folder / "calib.duckdb")
    for name, week, slowness in (("before", WEEKS[1], 1), ("after", WEEKS[2], 1.3)):
        warehouse.ingest(write_job(folder / name, slowness), measured_at=week, jobs=1)
    sweeps = [
        row | {"measured_at": week, "ranks": 8 * nodes, "nodes": nodes, "time_us": row["time_us"] * slowness}
        for week in WEEKS
        for nodes, slowness in ((1, 1), (2, 2 if week == WEEKS[2] else 1))
        for row in all_reduces("h100_sxm")
    ]
    warehouse.ingest(write_csv(folder / "sweeps.csv", sweeps), jobs=1)
    warehouse.dashboard(folder / "page.html")
    return warehouse


def open_change(tab, warehouse, timing):
    change = warehouse.drift().filter(timing=timing).row(-1, named=True)
    assert change["verdict"] in ("drift", "local")
    tab.open(warehouse.path.with_name("page.html").as_uri(), view="cause", change=change["change_id"])
    assert change["summary"] in tab.page.inner_text("#verdict")


@pytest.mark.parametrize("by", ["operator", "kernel"])
def test_a_jobs_operators_and_kernels_are_those_of_diff(tab, warehouse, by):
    open_change(tab, warehouse, "step")
    diff = warehouse.diff(*(warehouse.path.with_name(side) for side in ("before", "after")), by=by)
    shown = tab.downloaded(f"{by}-diff")
    assert [row["name"] for row in shown] == diff["name"].to_list()
    for figure in ("before_us", "after_us", "delta_us", "delta_low_us"):
        assert [float(row[figure]) for row in shown] == pytest.approx(diff[figure].to_list())


def test_the_waterfall_leads_from_one_weeks_step_to_the_next(tab, warehouse):
    open_change(tab, warehouse, "step")
    diff = warehouse.diff(*(warehouse.path.with_name(side) for side in ("before", "after")))
    bars = {row["row"]: float(row["time_ms"]) for row in tab.downloaded("chart-waterfall")}
    assert bars["step after"] == pytest.approx(1.3 * bars["step before"], rel=1e-3)
    assert bars["compute"] == pytest.approx(diff.filter(name="compute")["delta_us"].item() / 1000, rel=1e-3)
    weekly = [float(row["step_ms"]) for row in tab.downloaded("chart-job_steps")]
    assert weekly == pytest.approx([bars["step before"], bars["step after"]], rel=1e-3)


def test_the_headroom_is_that_of_steps_by_shape(tab, warehouse):
    open_change(tab, warehouse, "step")
    [(source,)] = warehouse.sql("select min(source_id) from sources where path like '%after%'").rows()
    expected = warehouse.steps("shape", source=source).head(5)
    shown = tab.downloaded("headroom")[:5]
    assert [row["operator"] for row in shown] == expected["operator"].to_list()
    assert [float(row["recoverable_us"]) for row in shown] == pytest.approx(list(expected["recoverable_us"]), rel=1e-4)


def test_a_collective_opens_at_the_scale_that_changed_with_its_bus_bandwidth(tab, warehouse):
    open_change(tab, warehouse, "benchmark")
    assert tab.page.input_value("#pick-scale") == "16 ranks on 2 nodes"
    before = [2 * 15 / 16 * row["bytes"] / row["time_us"] / 1000 for row in all_reduces("h100_sxm")]
    assert tab.drawn("bandwidth_by_size", "y", layer=1) == pytest.approx(before, rel=1e-4)
    assert tab.drawn("bandwidth_by_size", "y") == pytest.approx([rate / 2 for rate in before], rel=1e-4)
    assert tab.drawn("ratio_by_size", "y") == pytest.approx([2] * len(before))
    assert tab.drawn("bandwidth_by_scale", "x") == pytest.approx([before[-1] * 14 / 15, before[-1] / 2], rel=1e-4)


def test_a_finding_leads_to_its_cause(tab, warehouse):
    tab.open(warehouse.path.with_name("page.html").as_uri(), view="trust")
    tab.page.click("#findings li:has-text('job ') a")
    tab.settle()
    assert tab.page.is_visible("#chart-waterfall")


@pytest.mark.parametrize("name", ["job_steps", "waterfall", "bandwidth_by_size", "bandwidth_by_scale"])
def test_a_notebook_gets_these_plots_too(warehouse, name):
    assert hv.render(warehouse.plot(name)).renderers


def test_what_the_parts_leave_unexplained_has_a_bar_of_its_own():
    deltas = {"step": 1000, "compute": 3000, "exposed_communication": 0, "idle": -500}
    step = {"change_id": "c", "by": "part", "before_us": 9000, "after_us": 10_000, "status": "changed"}
    bars = SHEETS["waterfall"](contents(diffs=[step | {"name": name, "delta_us": us} for name, us in deltas.items()]))
    assert bars["time_ms"].to_list() == [9, 3, 0, -0.5, -1.5, 10]
