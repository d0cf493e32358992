import numpy as np
import polars as pl
import pytest

from calib.dashboards.looks import device_looks
from calib.dashboards.rows import share_of_budget
from calib.dashboards.theme import plain_text
from calib.dashboards.views import SHEETS, series
from tests.dashboards.made_up import SERIES, TEX, contents


def held_out(count, **columns):
    sizes = 64 * np.arange(1, count + 1)
    shapes = {"m": sizes, "n": 4096, "k": 4096, "batch": 1, "time_us": 100.0, "predicted_us": 101.0}
    return pl.DataFrame(SERIES | shapes | {"low_us": 80.0, "high_us": 125.0} | columns)


def test_a_dense_series_is_thinned_across_its_sizes_and_keeps_its_worst_shape():
    predicted_us = np.where(np.arange(3000) == 1234, 50.0, 101.0)
    drawn = SHEETS["shapes"](contents(held_out=held_out(3000, predicted_us=predicted_us)))
    assert series.MOST_POINTS <= len(drawn) <= series.MOST_POINTS + series.WORST_SHAPES
    assert drawn["error"].min() == -50
    assert drawn["size"].max() > 0.99 * 2 * 64 * 3000 * 4096**2


@pytest.mark.parametrize(
    ("counts", "share"), [([5, 5], 50), ([10, 1000, 1000], 45), ([1000] * 4, 25), ([1000] * 100, 3), ([], 50)]
)
def test_large_series_share_the_points_that_small_ones_leave(counts, share):
    assert share_of_budget(counts, budget=100, least=3, most=50) == share


def test_a_long_predicted_time_is_the_low_end_of_the_band_of_rates():
    [row] = SHEETS["shapes"](contents(held_out=held_out(1))).to_dicts()
    rates = [2 * 64 * 4096**2 / time_s / 1e12 for time_s in (125e-6, 100e-6, 80e-6)]
    assert [row["rate_low"], row["rate"], row["rate_high"]] == pytest.approx(rates, rel=1e-4)


def test_the_roofline_bends_where_the_datasheets_bandwidth_meets_its_peak():
    [roof] = SHEETS["roofs"](contents(held_out=held_out(100))).to_dicts()
    assert roof["along"][1] == pytest.approx(989 / 3.35, rel=1e-3)
    assert roof["rates"] == pytest.approx([3.35 * roof["along"][0], 989, 989], rel=1e-3)


def test_a_device_with_no_datasheet_has_no_roof():
    assert SHEETS["roofs"](contents(held_out=held_out(5, device="prototype"))).is_empty()


def test_the_margin_lies_around_each_periods_own_baseline():
    periods = [("a", 1.0, None), ("b", 2.0, 1.0), ("c", 2.0, 2.0)]
    rows = [
        SERIES | {"period": name, "cost": cost, "baseline_cost": base, "margin": 10.0} for name, cost, base in periods
    ]
    drawn = SHEETS["cost"](contents(cost=rows)).drop_nulls("previous_cost_at")
    assert drawn.select("previous_cost_at", "period").rows() == [("a", "b"), ("b", "c")]
    assert [*drawn["above"], *drawn["below"]] == pytest.approx([1.1, 2.2, 0.9, 1.8])


def test_a_steps_parts_stack_up_to_its_length():
    times = {"compute_us": 5000, "communication_us": 4000, "exposed_communication_us": 2000, "waiting_us": 3000}
    [row] = SHEETS["steps"](contents(steps=[{"source_id": 1, "path": "/t.json", "idle_us": 1000, **times}])).to_dicts()
    assert [row[f"{part}_to"] for part in ("compute", "exposed", "waiting", "idle")] == [5, 5.5, 7, 8]


def test_of_very_many_steps_those_of_the_latest_traces_are_kept(monkeypatch):
    monkeypatch.setattr("calib.dashboards.views.steps.MOST_STEPS", 20)
    traces = [{"source_id": number, "path": f"/{number}.json", "compute_us": 1} for number in range(25)]
    assert SHEETS["steps"](contents(steps=traces))["source_id"].sort().to_list() == list(range(5, 25))


def test_seventy_devices_each_have_a_look_of_their_own():
    looks = device_looks(contents(devices=[{"device": f"d{number}", "rows": 1} for number in range(70)]))
    assert len({tuple(look.values()) for look in looks.values()}) == 70


def test_a_device_keeps_its_look_when_others_arrive():
    def looks(*arrived):
        sources = [{"source_id": number, "device": device} for number, device in enumerate(arrived)]
        return device_looks(contents(devices=[{"device": device} for device in sorted(arrived)], sources=sources))

    early = looks("prototype", "h100_sxm")
    assert early.items() <= looks("prototype", "h100_sxm", "a100_sxm_80gb", "another").items()
    assert early["h100_sxm"] == looks("b200_sxm", "h100_sxm")["h100_sxm"]


def test_tex_markers_are_broken_without_a_visible_change():
    assert not any(marker in plain_text(TEX + "$$$\\[") for marker in ("$$", "\\(", "\\["))
    assert plain_text(TEX).replace("\u2060", "") == TEX
