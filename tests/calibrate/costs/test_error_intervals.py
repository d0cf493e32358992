import numpy as np
import pytest
from scipy import stats

from calib.calibrate.accuracy import CROSS_VALIDATION_WIDENING, median_draws, median_interval, summarise
from calib.calibrate.models import fit_and_validate
from tests.calibrate.costs.machines import H100, gemms, mape


def test_the_figures_of_a_worked_example():
    found = summarise([110, 80, 300, 1000], [100, 100, 200, 1000], calls=[1, 1, 1, 6])
    assert (found.mape, found.median_error, found.bias, found.p90_error) == pytest.approx((20, 15, 10, 41))
    assert found.weighted_error == pytest.approx(100 * 130 / 6400)


@pytest.mark.parametrize("shapes", [15, 100])
def test_95_percent_intervals_cover_the_truth_of_skewed_errors(shapes):
    rng, truth = np.random.default_rng(0), stats.expon(scale=8)
    found = [summarise(100 + truth.rvs(shapes, random_state=rng), np.full(shapes, 100), seed=i) for i in range(300)]
    assert 0.91 <= np.mean([each.mape_low <= truth.mean() <= each.mape_high for each in found]) <= 0.985
    assert 0.9 <= np.mean([each.median_error_low <= truth.median() <= each.median_error_high for each in found]) <= 0.99


def test_cross_validated_intervals_cover_the_error_that_the_final_model_then_makes():
    held = []
    for seed in range(30):
        train, test = gemms(30, seed, noise=0.08), gemms(1000, seed + 100, noise=0.08)
        model, held_out = fit_and_validate(train, H100)
        found = summarise(held_out["predicted_us"], train["time_us"], widening=CROSS_VALIDATION_WIDENING)
        held.append(found.mape_low <= mape(model.predict_us(test), test) <= found.mape_high)
    assert np.mean(held) >= 0.9


@pytest.mark.parametrize("size", [40, 41])
def test_the_medians_interval_matches_a_plain_bootstrap(size):
    values = np.linspace(0, 100, size)
    expected = stats.bootstrap((values,), np.median, method="percentile", rng=0).confidence_interval
    assert median_interval(values, median_draws(len(values), np.random.default_rng(0))) == pytest.approx(
        expected, abs=2.6
    )


def test_the_seed_decides_the_interval():
    predicted = np.linspace(50, 190, 30)
    first, again, other = (summarise(predicted, np.full(30, 100), seed=seed) for seed in (1, 1, 2))
    assert first == again != other


def test_one_wild_error_leaves_the_interval_inside_what_was_seen():
    found = summarise([101, 102, 103, 104, 105, 900], [100] * 6)
    assert 0 < found.mape_low < found.mape < found.mape_high <= 800


def test_perfect_predictions_and_too_few_of_them():
    assert summarise([5] * 9, [5] * 9).mape_high == 0
    assert summarise([1, 2], [2, 2]).mape_low is None
