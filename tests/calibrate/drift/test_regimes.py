import numpy as np
import polars as pl
import pytest

from calib.calibrate.drift.state import pack, unpack
from tests.calibrate.drift.weeks import Judged, gemms, history, measured


def against(training, truth):
    joined = training.join(truth.select("m", "n", "k", true_us="time_us"), on=["m", "n", "k"])
    return joined.with_columns(ratio=pl.col("time_us") / pl.col("true_us"))


def exact(shapes, week, factor=1.0, **labels):
    return measured(shapes, week, np.random.default_rng(0), factor, call_sd=0, week_sd=0, **labels)


def test_a_fit_never_averages_across_a_change():
    shapes = gemms(30)
    training = Judged([exact(shapes, week, factor) for week, factor in enumerate([1, 1, 1, 1.3])]).training
    assert against(training, shapes)["ratio"].to_numpy() == pytest.approx(1.3)
    assert training["calls"].unique().to_list() == [1]


def test_weeks_without_a_change_are_pooled_by_their_median():
    shapes = gemms(30)
    training = Judged([exact(shapes, week, factor) for week, factor in enumerate([1, 1.03, 1.01])]).training
    assert against(training, shapes)["ratio"].to_numpy() == pytest.approx(1.01)
    assert training["calls"].unique().to_list() == [3]


def test_one_small_week_keeps_a_dense_grid_rescaled():
    shapes = gemms(6000)
    training = against(Judged([exact(shapes, 0), exact(shapes[:20], 1, 1.25)]).training, shapes)
    assert (len(training), training["rescaled"].sum()) == (6000, 5980)
    assert training["ratio"].to_numpy() == pytest.approx(1.25)


def test_older_shapes_move_as_shapes_of_their_size_did():
    shapes = gemms(600).sort("time_us")
    again = exact(shapes[::10], 1, np.repeat([1.3, 1, 1], 20))
    ratios = against(Judged([exact(shapes, 0), again]).training, shapes).filter("rescaled").sort("true_us")["ratio"]
    assert (ratios[0], ratios[-1]) == pytest.approx((1.3, 1), abs=0.02)


def test_the_shapes_that_are_remembered_are_bounded():
    shapes = gemms(18_020)
    weeks = [exact(pl.concat([shapes[:20], shapes[20 + week :: 6]]), week) for week in range(6)]
    assert len(Judged(weeks).training) == 6020  # the last two weeks are the fewest that make 5,000


def test_the_fit_follows_the_newest_version_and_a_rollback():
    shapes = gemms(30)
    weeks = [exact(shapes, 0, version="1"), exact(shapes, 1, version="1"), exact(shapes, 1, 1.4, version="2")]
    assert against(Judged(weeks).training, shapes)["ratio"].to_numpy() == pytest.approx(1.4)
    back = Judged([*weeks, exact(shapes, 2, version="1")])
    assert against(back.training, shapes)["ratio"].to_numpy() == pytest.approx(1)
    assert len(back.alarms) == 1


def test_shapes_that_only_a_version_beside_it_measures_are_fitted_at_the_current_level():
    shapes = gemms(60)
    weeks = [exact(shapes[:30], 0, version="1"), exact(shapes[:30], 0, 1.4, version="2")]
    weeks += [exact(shapes, 1, version="1"), exact(shapes[:30], 1, 1.4, version="2")]
    training = against(Judged(weeks).training, shapes)
    assert training["ratio"].to_numpy() == pytest.approx([1.4] * 60)


def test_a_state_survives_storage():
    [state] = Judged(history(gemms(30), [1, 1, 1.2], version="1", hosts="a,b", driver="550")).detector.states.values()
    again = unpack(pack(state))
    assert (again.series, again.versions) == (state.series, ("1",) * 3)
    assert again.evidence["all shapes"].own.tolist() == state.evidence["all shapes"].own.tolist()
    assert again.tracks[0].hosts == {"a", "b"}
    assert again.tracks[0].known.tobytes() == state.tracks[0].known.tobytes()
