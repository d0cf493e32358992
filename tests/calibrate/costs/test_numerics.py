"""The hand-derived mathematics, against finite differences and scikit-learn."""

import numpy as np
import polars as pl
import pytest
from scipy.optimize import approx_fprime

from calib.calibrate.fitting.baseline import linear_held_out_us
from calib.calibrate.models import correction
from calib.calibrate.models.correction import Correction
from calib.calibrate.models.design import PHYSICS
from calib.calibrate.models.gp_covariance import LEAST_NOISE, Kernel, Points, _Blocks, fit_kernel
from calib.calibrate.models.roofline import evaluate, part_membership, starting_parameters
from calib.calibrate.models.shape_arrays import Shapes, sized_columns
from calib.warehouse.columns import SHAPE_COLUMNS, conform
from calib.warehouse.operations import FAMILIES
from tests.calibrate.costs.machines import gemms

KERNEL = Kernel(np.array([3.0, 9.0, 5.0]), 0.2, 0.03)


def uncategorised(features):
    return Points(features, np.zeros(len(features), dtype=np.intp))


def drawn(count, seed=0):
    rng = np.random.default_rng(seed)
    features = rng.uniform(0, 10, (count, 2))
    gaps = (features[:, None] - features) / KERNEL.lengths[:2]
    covariance = KERNEL.signal**2 * np.exp(-np.linalg.norm(gaps, axis=2)) + KERNEL.noise**2 * np.eye(count)
    return features, np.linalg.cholesky(covariance) @ rng.normal(size=count)


def peer(kernel, features, residuals):
    from sklearn.gaussian_process import GaussianProcessRegressor
    from sklearn.gaussian_process.kernels import Matern, WhiteKernel

    covariance = kernel.signal**2 * Matern(kernel.lengths[:2], nu=0.5) + WhiteKernel(kernel.noise**2 + LEAST_NOISE**2)
    return GaussianProcessRegressor(covariance, optimizer=None).fit(features, residuals)


def conditioned(features, residuals):
    return Correction(KERNEL, uncategorised(features), residuals, np.zeros((len(features), 1)))


@pytest.mark.parametrize("family", PHYSICS)
def test_the_slopes_of_a_base_match_finite_differences(family):
    physics = PHYSICS[family]
    terms_us, membership = np.random.default_rng(0).lognormal(size=(6, len(physics.terms))), part_membership(physics)
    start = starting_parameters(physics)
    expected = approx_fprime(start, lambda parameters: evaluate(parameters, terms_us, membership).log_us)
    assert evaluate(start, terms_us, membership).slopes == pytest.approx(expected, abs=1e-6)


def test_the_correction_matches_another_gaussian_process():
    features, residuals = drawn(50)
    elsewhere = features[:20] + 0.3
    mean, sd = peer(KERNEL, features, residuals).predict(elsewhere, return_std=True)
    found = conditioned(features, residuals).at(uncategorised(elsewhere))
    assert found.mean == pytest.approx(mean, abs=1e-6)
    assert np.sqrt(found.variance) == pytest.approx(sd, abs=1e-6)


@pytest.mark.parametrize(("exact_shapes", "tolerance"), [(600, 1e-6), (10, 0.01)], ids=["exact", "neighbours"])
def test_leaving_a_shape_out_equals_never_having_measured_it(monkeypatch, exact_shapes, tolerance):
    monkeypatch.setattr(correction, "EXACT_SHAPES", exact_shapes)
    features, residuals = drawn(120)
    found = conditioned(features, residuals).left_out(np.array([7]))
    others = peer(KERNEL, np.delete(features, 7, axis=0), np.delete(residuals, 7))
    [mean], [sd] = others.predict(features[7:8], return_std=True)
    assert (found.mean[0], np.sqrt(found.variance[0])) == pytest.approx((mean, sd), abs=tolerance)


def test_the_scales_of_a_known_process_are_recovered():
    features, residuals = drawn(250)
    found = fit_kernel(uncategorised(features), residuals, [np.arange(250)])
    likelihoods = [peer(kernel, features, residuals).log_marginal_likelihood_value_ for kernel in (found, KERNEL)]
    assert likelihoods[0] > likelihoods[1] - 1
    assert 2 < found.lengths[1] / found.lengths[0] < 4.5


def test_the_gradient_of_stacked_blocks_matches_finite_differences():
    features, residuals = drawn(90)
    features[1] = features[0]  # two shapes may differ in nothing that the correction sees
    points = Points(features, np.arange(90) // 2 % 3)
    blocks, logs = _Blocks(points, residuals, np.arange(90).reshape(3, 30), np.arange(3)), np.log([3, 9, 5, 0.2, 0.03])
    steps = 1e-4 * np.eye(5)
    expected = [(blocks.assess(logs + step, 4)[0] - blocks.assess(logs - step, 4)[0]) / 2e-4 for step in steps]
    assert blocks.assess(logs, 4)[1] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("shape", "dtype", "sizes"),
    [
        ({"op": "gemm", "m": 2, "n": 3, "k": 5, "batch": 7}, "fp8", {"flops": 420, "memory_bytes": 7 * (25 + 12)}),
        (
            {
                "op": "attention_backward",
                "heads": 2,
                "seq_q": 4,
                "head_dim": 6,
                "value_dim": 2,
                "causal": True,
                "window": 3,
            },
            "bf16",
            {"flops": 2.5 * 2 * 2 * (6 + 2) * (1 + 2 + 3 + 3), "memory_bytes": 2 * 2 * 2 * 4 * (6 + 6 + 2 + 2)},
        ),
        ({"op": "all_reduce", "bytes": 1000, "ranks": 4}, "bf16", {"link_bytes": 1500}),
    ],
    ids=["gemm", "attention", "collective"],
)
def test_arrays_of_shapes_have_their_sizes(shape, dtype, sizes):
    columns = sized_columns(Shapes.of(pl.DataFrame([shape])), FAMILIES[shape["op"]], dtype)
    assert {name: columns[name].item() for name in sizes} == sizes


def test_the_linear_baseline_predicts_each_shape_from_the_others():
    shapes = conform(gemms(12, noise=0.1), SHAPE_COLUMNS).with_columns(batch=1)
    m, n, k, time_us = (shapes[name].to_numpy().astype(float) for name in ("m", "n", "k", "time_us"))
    sizes = np.column_stack([np.ones(12), m * n * k / 1e9, (m * k + n * k + m * n) / 1e6])
    expected = [sizes[i] @ np.linalg.lstsq(np.delete(sizes, i, 0), np.delete(time_us, i))[0] for i in range(12)]
    assert linear_held_out_us(shapes) == pytest.approx(expected)


def test_many_shapes_at_once_get_the_corrections_that_they_get_in_parts():
    features, residuals = drawn(700)
    dense, asked = conditioned(features, residuals), np.random.default_rng(1).uniform(0, 10, (3000, 2))
    in_parts = [dense.at(uncategorised(part)).mean for part in np.split(asked, 3)]
    assert dense.at(uncategorised(asked)).mean == pytest.approx(np.concatenate(in_parts), abs=1e-12)
