"""Learning from whole runs. The runs are synthetic, except where the corpus is named."""

import json

import numpy as np
import polars as pl
import pytest
from scipy.optimize import minimize

from calib.forecast.correction.fitting import held_out_runs, learn_corrections, read_corrections
from calib.forecast.correction.posterior import WIDTHS, architecture_weights, fit_posterior, interval_quantile
from calib.warehouse.errors import CalibError
from tests.forecast.builders import (
    CATALOGUE,
    SCENARIO,
    gemms,
    learnt_from,
    operation_model,
    predict,
    report_of,
    runs,
    timed,
)

TABLE = runs(
    *(
        {"d_model": width, "n_heads": width // 128, "seq_len": length}
        for width in (2048, 3072, 4096, 5120)
        for length in (1024, 2048, 8192)
    )
)
UNSEEN = runs({"d_model": 3584, "n_heads": 28, "seq_len": 4096})


def slowdown(table, models):
    return (predict(table, models)["predicted_step_time_s"] / predict(table)["predicted_step_time_s"]).item()


@pytest.fixture(scope="module")
def slower():
    return learnt_from(timed(TABLE, 1.3, noise=0.01))


def test_the_fit_finds_the_minimum_that_a_general_optimiser_finds():
    rng = np.random.default_rng(0)
    design, weights = rng.uniform(0, 1, (9, 40)), rng.uniform(0.3, 1, 40)
    measured = 0.05 * rng.standard_normal(9) @ design + 0.02 * rng.standard_t(2, 40)

    def loss(theta):
        return 2 * weights @ np.log1p(((theta @ design - measured) / 0.05) ** 2) + np.sum((theta / WIDTHS) ** 2)

    fitted = fit_posterior(lambda theta: theta @ design, measured, weights)
    assert fitted.theta == pytest.approx(minimize(loss, np.zeros(9)).x, abs=1e-3)
    assert np.linalg.inv(fitted.covariance) == pytest.approx(
        design * weights @ design.T / 0.05**2 + np.diag(WIDTHS**-2.0)
    )


def test_runs_of_one_architecture_share_their_weight():
    weights = architecture_weights(np.array([0] * 12 + [1]), np.array([0.0] + [1.0] * 12))
    assert weights == pytest.approx([0] + [0.5] * 11 + [1])


def test_the_intervals_quantile_moves_from_the_normal_to_the_conformal():
    assert interval_quantile(np.arange(-19.0, 0)) == pytest.approx(((10 * 1.645**2 + 19 * 18**2) / 29) ** 0.5)


def test_a_slowdown_is_learnt_and_narrows_the_interval(slower):
    before, after = (predict(UNSEEN, models).row(0, named=True) for models in (None, slower))
    assert slowdown(UNSEEN, slower) == pytest.approx(1.3, rel=0.02)
    assert after["high_s"] / after["low_s"] < 1.2 < 1.6 < before["high_s"] / before["low_s"]
    assert "corrected by 12 runs on a100_sxm_80gb" in after["basis"]


def test_the_interval_widens_where_no_run_has_been(slower):
    networked = UNSEEN.with_columns(n_gpus=64, global_batch=64, network_gbit_per_gpu=5.0)
    row = predict(networked, slower).row(0, named=True)
    assert row["high_s"] / row["low_s"] > 2


def test_one_wild_run_does_not_move_the_forecast():
    table = timed(TABLE, np.array([5.0] + [1.3] * 11))
    assert slowdown(UNSEEN, learnt_from(table)) == pytest.approx(1.3, rel=0.02)


def test_reported_errors_come_from_fits_without_the_architecture():
    odd = (TABLE["d_model"] == 5120).to_numpy()
    table = timed(TABLE, np.where(odd, 1.1, 1.0)).with_row_index("run_id")
    learnt = learn_corrections(table, None, CATALOGUE)
    held_out = held_out_runs(learnt.corrections).sort(pl.col("run").cast(pl.Int64))
    others = predict(TABLE.filter(odd), learnt_from(table.filter(~odd)))
    assert held_out.filter(odd)["predicted_step_time_s"].to_list() == pytest.approx(
        others["predicted_step_time_s"].to_list()
    )
    errors = 100 * (held_out["predicted_step_time_s"] / table["step_time_s"] - 1).abs()
    row = learnt.report.row(0, named=True)
    assert (row["op"], row["shapes"], row["mape"]) == ("training_step", 12, pytest.approx(errors.mean()))
    assert row["mape_low"] < row["mape"] < row["mape_high"]


def test_repeats_of_one_run_never_vouch_for_each_other():
    row = learn_corrections(timed(pl.concat([UNSEEN] * 20), 1.25), None, CATALOGUE).report.row(0, named=True)
    assert (row["shapes"], row["calls"], row["mape"]) == (1, 20, pytest.approx(20))


def test_clusters_are_fitted_apart_and_pooled_for_a_request_that_names_none():
    sites = [timed(TABLE[::2], factor).with_columns(cluster=pl.lit(name)) for name, factor in (("a", 1.1), ("b", 1.2))]
    models = learnt_from(pl.concat(sites))
    factors = [slowdown(UNSEEN.with_columns(cluster=pl.lit(name, pl.String)), models) for name in ("a", "b", None)]
    assert factors == pytest.approx([1.1, 1.2, 1.15], rel=0.02)
    assert "none of them is labelled c" in predict(UNSEEN.with_columns(cluster=pl.lit("c")), models)["basis"].item()
    assert len(held_out_runs(models.corrections)) == 12


def test_a_device_without_runs_borrows_from_the_nearest_generation_and_says_so():
    old, new = (
        timed(TABLE[::2].with_columns(gpu=pl.lit(gpu)), factor) for gpu, factor in (("v100", 0.9), ("h100", 1.3))
    )
    models, b200 = learnt_from(pl.concat([old, new])), UNSEEN.with_columns(gpu=pl.lit("b200"))
    row = predict(b200, models).row(0, named=True)
    assert slowdown(b200, models) == pytest.approx(1.3, rel=0.05)
    assert "borrowed from 6 runs on h100_sxm: such forecasts tend to be too fast" in row["basis"]
    assert row["high_s"] / row["low_s"] > 1.6
    assert "too fast or too slow" in predict(UNSEEN.with_columns(gpu=pl.lit("h200")), models)["basis"].item()


def test_what_is_lent_does_not_depend_on_the_lenders_operation_models():
    table, h100 = timed(TABLE[::2], 1.3), UNSEEN.with_columns(gpu=pl.lit("h100"))
    with_models = learnt_from(table, [operation_model(gemms(tflops=120))])
    assert slowdown(h100, with_models) == pytest.approx(slowdown(h100, learnt_from(table)))


def test_throughput_in_any_form_is_a_step_time():
    table = timed(UNSEEN, 1.2)
    rate = table.select(4096 / pl.col("step_time_s")).item()
    for column in ("tokens_per_s", "tokens_per_s_per_gpu"):
        stored = learnt_from(UNSEEN.with_columns(pl.lit(rate).alias(column))).corrections
        assert held_out_runs(stored)["step_time_s"].item() == pytest.approx(table["step_time_s"].item())


def test_runs_that_cannot_be_fitted_are_counted_with_their_reasons():
    time = {"step_time_s": 1.0}
    table = runs(time | {"gpu": None}, time | {"gpu": None}, time | {"status": "failed"}, time | {"d_model": None}, {})
    learnt = learn_corrections(table, None, CATALOGUE)
    assert learnt.corrections == []
    assert learnt.report.is_empty()
    for words in ("2 runs: no gpu", "1 run: their status is failed", "1 run: no d_model", "1 run: no step_time_s"):
        assert any(words in note for note in learnt.notes)


def test_corrections_are_plain_json_and_do_not_depend_on_the_order_of_the_runs(slower):
    reversed_order = learnt_from(timed(TABLE, 1.3, noise=0.01).reverse())
    assert json.loads(json.dumps(reversed_order.corrections, allow_nan=False)) == slower.corrections


def test_a_damaged_correction_asks_for_a_new_fit():
    with pytest.raises(CalibError, match="calib fit"):
        read_corrections([{"device": "a100"}])


@pytest.mark.parametrize(("name", "most_mape"), [("a100", 4.0), ("h100", 3.0)])
def test_llm_foundry_is_forecast_within_a_few_percent(corpus, name, most_mape):
    report = learn_corrections(pl.read_csv(corpus / f"runs/llm-foundry/{name}.csv"), None, CATALOGUE).report
    assert report["mape"].max() < most_mape


def test_sources_that_disagree_are_named_and_once_labelled_apart_their_labels_are_offered():
    table = pl.concat(timed(TABLE[::4], factor).with_columns(source_id=id) for id, factor in ((4, 1.1), (7, 3.0)))
    (note,) = learn_corrections(table, None, CATALOGUE).notes
    assert "sources 4 (3 runs), 7 (3 runs)" in note

    models = learnt_from(table.with_columns(framework=pl.format("stack{}", "source_id")))
    on_a100 = SCENARIO.replace("H100", "A100")
    assert "framework stack4, framework stack7" in " ".join(report_of(on_a100, models).warnings)
    assert "none of them is labelled stak4" in " ".join(report_of(on_a100 + "framework = 'stak4'", models).warnings)
    assert not report_of(on_a100 + "framework = 'stack4'", models).warnings


def test_a_mixture_of_experts_is_neither_fitted_nor_forecast_as_a_dense_model():
    table = timed(UNSEEN).with_columns(n_params=47 * 10**9)
    assert "mixture of experts" in predict(table.with_columns(n_active_params=pl.lit("13e9")))["basis"].item()
    stored = table.with_columns(extra=pl.lit('{"n_active_params": 13000000000}'))
    assert learn_corrections(stored, None, CATALOGUE).corrections == []
