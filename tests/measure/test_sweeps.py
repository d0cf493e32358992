from itertools import islice

import polars as pl
import pytest

from calib import Warehouse


@pytest.fixture
def machine(torch):
    from calib.measure.machine import find_machine

    return find_machine(cpu=True, dtype="fp32")


def some_trials(name, machine, count):
    from calib.measure.sweeps import trials

    return list(islice(trials(name, machine, memory_bytes=2e7, call_flops=1e8), count))


@pytest.mark.parametrize(("name", "narrow"), [("gemm", "float32"), ("gemm-fp8", "float8_e4m3fn")])
def test_a_product_has_the_shape_and_type_that_its_row_says(torch, machine, name, narrow):
    for trial in some_trials(name, machine, 3):
        call, (m, n, k) = trial.prepare(), (trial.cells[side] for side in "mnk")
        assert [(each.shape, each.dtype) for each in call.args] == [
            (s, getattr(torch, narrow)) for s in [(m, k), (k, n)]
        ]
        assert call().shape == (m, n)


def test_each_expert_multiplies_its_own_rows(torch, machine):
    trial = some_trials("grouped-gemm", machine, 2)[-1]
    call = trial.prepare()
    by_expert = call.args[0].view(trial.cells["batch"], trial.cells["m"], trial.cells["k"])
    assert torch.allclose(call(), torch.bmm(by_expert, call.args[1]).flatten(0, 1), atol=1e-3)


def test_a_memory_bound_row_has_the_bytes_that_its_trace_would(torch, machine, tmp_path):
    chosen = {trial.cells["operator"]: trial for trial in some_trials("memory-bound", machine, 60)}
    calls = [trial.prepare() for trial in chosen.values()]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as session:
        for call in calls:
            call()
    session.export_chrome_trace(str(tmp_path / "trace.json"))
    warehouse = Warehouse(tmp_path / "calib.duckdb")
    warehouse.ingest(tmp_path / "trace.json", jobs=1)
    assert len(chosen) == 8
    assert sorted(warehouse.sql("select op, operator, bytes from measurements").rows()) == sorted(
        (each.cells["op"], operator, pytest.approx(each.cells["bytes"], rel=0.02)) for operator, each in chosen.items()
    )


@pytest.fixture
def sweep(torch, monkeypatch, tmp_path):
    """Runs the sweeps alone, on a clock that each shape moves by a second."""
    from calib.measure.campaign import Campaign
    from calib.measure.options import MeasureOptions

    timed = []
    monkeypatch.setattr("calib.measure.campaign.sweep_names", lambda _: ["gemm", "attention"])
    monkeypatch.setattr("calib.measure.campaign.monotonic", lambda: len(timed))
    monkeypatch.setattr("calib.measure.machine.Machine.flops_per_s", lambda _: 1e13)

    def run(fails_at=None, **options):
        def time_us(*_):
            timed.append(1)
            if len(timed) == fails_at:
                raise RuntimeError("no kernel")
            return 1.0

        monkeypatch.setattr("calib.measure.campaign.time_us", time_us)
        done = Campaign(MeasureOptions(out=tmp_path, cpu=True, configurations=10, **options)).operations()
        return [(each.status, pl.read_csv(each.path).drop("measured_at").n_unique(), each.message) for each in done]

    return run


def test_sweeps_share_half_of_the_budget_and_the_next_run_does_the_rest(sweep):
    assert sweep(minutes=0.25) == [("out_of_time", 4, None)] * 2
    assert sweep() == [("measured", 10, None)] * 2
    assert sweep() == [("kept", 10, None)] * 2


def test_a_shape_that_fails_is_named_and_passed_over(sweep):
    assert sweep(fails_at=1) == [("measured", 9, "no kernel"), ("measured", 10, None)]
    assert sweep() == [("kept", 9, None), ("kept", 10, None)]
