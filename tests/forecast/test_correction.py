"""Learning from whole runs. The runs are synthetic, except where the corpus is named."""

import json
from datetime import datetime

import numpy as np
import polars as pl
import pytest
from scipy.optimize import minimize

from calib.forecast.correction import held_out_runs, learn_corrections, posterior
from calib.forecast.correction.pooling import WIDTHS, Design, with_ages
from calib.forecast.correction.posterior import Observations, Posterior, fit_posterior, interval_quantile
from calib.forecast.correction.stored import read_corrections
from calib.warehouse.errors import CalibError
from tests.forecast.builders import (
    CATALOGUE,
    EXPERTS,
    SCENARIO,
    learnt_from,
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


def observed(log_times, architectures):
    count = len(log_times)
    return Observations(np.arange(count), log_times, np.full(count, 0.05), np.zeros(count, int), architectures)


def test_one_sites_effects_sum_to_the_minimum_that_a_general_optimiser_finds_under_the_whole_prior(monkeypatch):
    monkeypatch.setattr(posterior, "LEAST_GAIN", 0)
    monkeypatch.setattr(posterior, "TOLERANCE", 1e-6)
    rng = np.random.default_rng(0)
    slopes = rng.uniform(0, 1, (80, len(WIDTHS)))
    measured = slopes @ (0.02 * rng.standard_normal(len(WIDTHS))) + 0.01 * rng.standard_normal(80)

    def loss(theta):
        return 2 * np.log1p(((slopes @ theta - measured) / 0.05) ** 2).sum() + np.sum((theta / WIDTHS) ** 2)

    case = {"device": "x", "cluster": "", "framework": "", "age": 0, "n_experts": 0, "n_layers": 1, "d_model": 1}
    design, sample = Design(pl.DataFrame([case | {"pooled": True}] * 80)), observed(measured, np.arange(80))
    fitted = fit_posterior(design, lambda thetas: ((thetas * slopes).sum(axis=1), slopes), sample, np.ones(80, bool))
    summing = design.summing(*design.places)
    assert summing @ fitted.coefficients == pytest.approx(minimize(loss, 0 * WIDTHS).x, abs=1e-3)
    precision = np.linalg.inv(summing @ fitted.covariance @ summing.T)
    assert precision == pytest.approx(slopes.T @ slopes / 0.05**2 + np.diag(WIDTHS**-2.0))


def test_runs_of_one_architecture_share_their_weight():
    weights = observed(np.zeros(13), np.array([0] * 12 + [1])).weights(np.arange(13) > 0)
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
        others["predicted_step_time_s"].to_list(), rel=2e-3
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


def labelled(table, **labels):
    return table.with_columns(**{name: pl.lit(value) for name, value in labels.items()})


def test_a_new_gpu_starts_from_its_frameworks_runs_on_the_others_and_says_so():
    sites = [(gpu, name, factor) for gpu in ("a100", "h100") for name, factor in (("slow", 1.5), ("quick", 0.9))]
    models = learnt_from(pl.concat(timed(labelled(TABLE[::2], gpu=gpu, framework=name), f) for gpu, name, f in sites))
    slow, quick, new = (labelled(UNSEEN, gpu="b200", framework=name) for name in ("slow", "quick", "new"))
    assert 0.9 < slowdown(quick, models) < slowdown(new, models) < 1.25 < slowdown(slow, models) < 1.5
    own, borrowed = (predict(labelled(slow, gpu=gpu), models).row(0, named=True) for gpu in ("h100", "b200"))
    assert "no runs on b200_sxm; correction borrowed from 12 runs on a100_sxm_80gb, h100_sxm" in borrowed["basis"]
    assert borrowed["high_s"] / borrowed["low_s"] > 1.2 * own["high_s"] / own["low_s"]


def test_unlabelled_runs_of_slow_software_say_nothing_about_a_named_framework():
    models = learnt_from(timed(TABLE, 2.0))
    assert slowdown(UNSEEN, models) == pytest.approx(2, rel=0.05)
    assert slowdown(labelled(UNSEEN, framework="new"), models) == 1


def test_unlabelled_runs_that_the_model_cannot_explain_move_a_forecast_less_than_labelled_ones():
    table = timed(TABLE, np.array([1, 9, 3, 5, 1, 3] * 2))
    unlabelled, ours = (slowdown(UNSEEN, learnt_from(each)) for each in (table, labelled(table, cluster="ours")))
    assert 1 < unlabelled < ours**0.25


def test_one_unlabelled_run_of_slow_software_is_believed():
    assert slowdown(UNSEEN, learnt_from(timed(TABLE[4], 1.5))) == pytest.approx(1.5, rel=0.05)


def test_a_new_release_starts_from_the_last_and_an_old_one_can_be_asked_for():
    routed = TABLE.with_columns(**EXPERTS)
    releases = {"25.9": 1.4, "25.11": 1.0}
    models = learnt_from(pl.concat(timed(labelled(routed, version=name), f) for name, f in releases.items()))
    asked = [labelled(UNSEEN.with_columns(**EXPERTS), version=name) for name in ("25.9", "25.11", "26.2")]
    old, last, new = (predict(each, models).row(0, named=True) for each in asked)
    assert old["predicted_step_time_s"] > 1.2 * last["predicted_step_time_s"] == 1.2 * new["predicted_step_time_s"]
    assert new["high_s"] > last["high_s"]


@pytest.mark.parametrize(
    "versions", [("1.9", "1.10"), ("2.0rc1", "2.0"), ("26.02", "26.02.01"), (None, "1"), ("v2.4.1+cu121", "v2.10.0")]
)
def test_numbered_releases_go_by_number_whenever_they_were_ingested(versions):
    dates = [datetime(2026, 2, 1), datetime(2026, 1, 1)]
    assert with_ages(pl.DataFrame({"framework": "x", "version": versions, "measured_at": dates})).sort("measured_at")[
        "age"
    ].to_list() == [0, 1]


def test_commits_go_by_date():
    table = pl.DataFrame(
        {"framework": "x", "version": ["9f", "1c"], "measured_at": [datetime(2026, 1, d) for d in (1, 2)]}
    )
    assert dict(with_ages(table).select("version", "age").rows()) == {"9f": 1, "1c": 0}


def test_a_configuration_that_was_run_is_forecast_from_its_latest_runs():
    dates = [datetime(2026, 1, day) for day in range(1, 9)]
    repeats = pl.concat([UNSEEN] * 8).with_columns(
        measured_at=pl.Series(dates), step_time_s=pl.Series([9.0] * 5 + [2.0, 2.2, 7.0])
    )
    row = predict(UNSEEN, learnt_from(pl.concat([timed(TABLE[::2]), repeats], how="diagonal"))).row(0, named=True)
    assert row["predicted_step_time_s"] == pytest.approx(2.2)
    assert row["basis"].startswith("the latest 3 runs of this configuration")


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


def test_a_mixture_of_unknown_experts_is_neither_fitted_nor_forecast_as_a_dense_model():
    table = timed(UNSEEN).with_columns(n_params=47 * 10**7)
    assert "mixture of experts" in predict(table.with_columns(n_active_params=pl.lit("13e7")))["basis"].item()
    assert learn_corrections(table.with_columns(n_active_params=13e7), None, CATALOGUE).corrections == []


def test_the_covariance_of_several_sites_is_the_inverse_of_their_whole_precision():
    sites = [("h100_sxm", "east", "nemo"), ("h100_sxm", "west", "nemo"), ("a100_sxm_80gb", None, None)]
    cases = pl.DataFrame(sites * 5, ["device", "cluster", "framework"], orient="row")
    design = Design(cases.with_columns(pooled=True, age=pl.int_range(15) % 2, n_experts=0, n_layers=2, d_model=64))
    rng, count = np.random.default_rng(0), len(design.widths)
    gradient, information = rng.normal(size=(15, len(WIDTHS))), rng.uniform(10, 400, 15)
    jacobian = np.column_stack([(design.thetas(unit) * gradient).sum(axis=1) for unit in np.eye(count)])
    expected = np.linalg.inv(np.diag(design.widths**-2) + jacobian.T * information @ jacobian)
    found = Posterior(design, np.zeros(count), np.zeros(15), gradient, information).covariance
    assert found == pytest.approx(expected, abs=1e-10)
