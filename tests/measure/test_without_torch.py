import sys

import pytest

from calib import Warehouse
from calib.warehouse.errors import CalibError


def test_without_pytorch_the_command_says_how_to_install_it(cli, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "calib.measure.campaign", raising=False)
    done = cli("measure", "--out", "out")
    assert done.status == 1
    assert "[measure]" in done.err
    assert list(tmp_path.iterdir()) == []
    assert cli("measure", "--export", "record.py").status == 0
    assert [path.name for path in tmp_path.iterdir()] == ["record.py"]


@pytest.mark.parametrize(
    ("option", "value"),
    [("minutes", 0), ("minutes", float("nan")), ("configurations", 201), ("max_step_s", -1), ("max_mib", 0.5)],
)
def test_impossible_options_are_refused_by_name(cli, option, value):
    flag = f"--{option.replace('_', '-')}"
    assert cli("measure", "--out", "out", flag, value).status == 2
    with pytest.raises(CalibError, match=flag):
        Warehouse().measure("out", **{option: value})
