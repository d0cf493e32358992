import json

import pytest

from calib.ingest import nccl
from calib.ingest.content import Content
from calib.ingest.reading import ReadOptions


def test_real_logs_give_their_known_totals(corpus, tmp_path):
    expected = json.loads((corpus / "nccl/expected.json").read_text())
    readable = {name: want for name, want in expected.items() if want["collective_from"] != "ambiguous"}
    assert readable
    for name, want in readable.items():
        rows = nccl.read(Content(corpus / "nccl" / name), ReadOptions(), tmp_path).tables["measurements"]
        out_of_place = rows.filter(in_place=False)
        assert len(out_of_place) == want["rows"], name
        assert out_of_place["time_us"].sum() == pytest.approx(want["out_of_place_time_us"]), name
        assert set(rows["device", "ranks", "nodes"].rows()) == {(want["device"], want["ranks"], want["nodes"])}, name
