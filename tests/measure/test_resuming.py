"""The campaign's bookkeeping, with training replaced by a script of what each start does."""

from pathlib import Path

import pytest

from calib import Warehouse
from calib.warehouse.errors import CalibError


class Script:
    def __init__(self):
        self.events, self.started, self.clock_s = [], [], 0.0

    def start(self, machine, configuration):
        self.started.append(configuration.name)
        self.clock_s += 40
        if self.events and (event := self.events.pop(0)):
            event()
        return self

    def record(self):
        return b"{}", [0.1, 0.2, 0.9]


@pytest.fixture
def script(torch, monkeypatch):
    script = Script()
    monkeypatch.setattr("calib.measure.campaign.Trainer", script.start)
    monkeypatch.setattr("calib.measure.campaign.monotonic", lambda: script.clock_s)
    monkeypatch.setattr("calib.measure.campaign.sweep_names", lambda _: [])
    monkeypatch.setattr("calib.measure.campaign.gc.collect", lambda: None)
    monkeypatch.setattr("calib.measure.machine.Machine.flops_per_s", lambda _: 1e13)
    return script


@pytest.fixture
def measure(script, tmp_path):
    return lambda **options: Warehouse().measure(tmp_path / "out", **{"configurations": 3, "cpu": True} | options)


def raising(error):
    def event():
        raise error

    return event


def test_an_interrupted_run_goes_on_where_it_stopped(script, measure):
    script.events = [None, *[raising(KeyboardInterrupt())] * 3]
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            measure()
    outcomes = measure()
    assert outcomes["status", "step_time_s"].rows() == [("kept", 0.2), ("measured", 0.2), ("measured", 0.2)]
    assert script.started.count(outcomes["name"][0]) == 1


def test_the_budget_stops_a_run_and_the_next_does_the_rest(script, measure):
    assert measure(minutes=1)["status"].to_list() == ["measured", "measured", "out_of_time"]
    assert measure(minutes=1)["status"].to_list() == ["kept", "kept", "measured"]


@pytest.mark.parametrize("where", ["gpu", "cpu"])
def test_a_configuration_that_runs_out_of_memory_is_passed_over_and_not_tried_again(torch, script, measure, where):
    script.events = [raising(torch.OutOfMemoryError()) if where == "gpu" else lambda: torch.empty(2**60)]
    assert measure()["status"].to_list() == ["out_of_memory", "measured", "measured"]
    assert measure()["status"].to_list() == ["out_of_memory", "kept", "kept"]
    assert len(script.started) == 3


def test_any_other_failure_is_reported_and_tried_again(script, measure, caplog):
    script.events = [raising(RuntimeError("No available kernel.\nDetails"))]
    assert measure().row(0, named=True)["message"] == "No available kernel."
    assert "No available kernel." in caplog.text
    assert measure()["status"].to_list() == ["measured", "kept", "kept"]


def test_a_configuration_that_gets_its_process_killed_twice_is_given_up(script, measure, tmp_path):
    left_behind = {}

    def die():
        (journal,) = tmp_path.glob("out/*/journal.json")
        left_behind[journal] = journal.read_bytes()
        raise KeyboardInterrupt

    script.events = [die, die]
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            measure()
        Path.write_bytes(*left_behind.popitem())  # a killed process has no chance to tidy up
    assert measure()["status"].to_list() == ["failed", "measured", "measured"]


def test_the_catalogue_stays_the_same_when_the_machine_seems_slower_on_resuming(script, measure, monkeypatch):
    first = measure()
    monkeypatch.setattr("calib.measure.machine.Machine.flops_per_s", lambda _: 1e10)
    assert measure(configurations=4)["path"][:3].equals(first["path"])


def test_other_software_or_another_type_is_measured_afresh_beside_the_old(
    torch, script, measure, monkeypatch, tmp_path
):
    measure()
    assert set(measure(dtype="bfloat16")["status"]) == {"measured"}
    monkeypatch.setattr(torch, "__version__", "99.0")
    assert set(measure()["status"]) == {"measured"}
    assert len(list(tmp_path.glob("out/*/transformers/*.json.gz"))) == 9


def test_a_damaged_journal_and_an_unwritable_folder_are_refused_before_any_training(script, measure, tmp_path):
    measure(configurations=1)
    next(tmp_path.glob("out/*/journal.json")).write_text("{")
    with pytest.raises(CalibError, match=r"journal\.json.*Remove this file"):
        measure()
    (tmp_path / "file").touch()
    with pytest.raises(CalibError, match="can't write"):
        Warehouse().measure(tmp_path / "file", cpu=True)
    assert len(script.started) == 1


def test_the_command_fails_only_if_it_has_nothing_to_ingest(script, cli):
    script.events = [raising(RuntimeError("broken"))] * 2
    assert cli("measure", "--out", "out", "--cpu", "--configurations", 1).status == 1
    assert cli("measure", "--out", "out", "--cpu", "--configurations", 2).status == 0


def test_a_configuration_that_breaks_the_device_stops_the_run_and_is_given_up_in_the_end(script, measure, monkeypatch):
    illegal_access = raising(RuntimeError("an illegal memory access was encountered"))
    monkeypatch.setattr("calib.measure.machine.Machine.synchronise", lambda _: illegal_access())
    script.events = [illegal_access] * 2
    for _ in range(2):
        with pytest.raises(CalibError, match="left the device unusable: an illegal memory access"):
            measure()
    assert measure()["status"].to_list() == ["failed", "measured", "measured"]


def test_a_pytorch_that_is_too_old_is_refused(torch, measure, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.3.1+rocm6.0")
    with pytest.raises(CalibError, match=r"needs PyTorch 2\.4 or later"):
        measure()


@pytest.mark.parametrize("version", ["2.4.0a0+3bcc3cddb5.nv24.07", "2.5.0a0+nv24.10", "2.10.0.lw+rocm7.1"])
def test_a_vendors_build_is_taken(torch, measure, monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    assert set(measure()["status"]) == {"measured"}
