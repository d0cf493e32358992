import numpy as np
import polars as pl
import pytest
from scipy.stats import bootstrap

from calib.calibrate.runs import default_grouping, default_metrics, grouping_columns, numeric_metrics, summarise_runs
from calib.warehouse.columns import LABEL_COLUMNS, TEXT, conform
from calib.warehouse.errors import CalibError
from calib.warehouse.runs import RUN_COLUMNS


def runs_of(**columns):
    return conform(pl.DataFrame(columns), {"device": TEXT, **LABEL_COLUMNS, **RUN_COLUMNS})


def test_quartiles_are_type_7():
    # R: quantile(c(1, 2, 4, 8, 16, 32), type = 7)
    summary = summarise_runs(runs_of(tokens_per_s=[8, 1, None, 32, 2, 16, 4]), [], ["tokens_per_s"])
    assert summary.select("runs", "q1", "median", "q3").rows() == [(6, 2.5, 6, 14)]


def test_the_interval_is_the_percentile_bootstrap_of_the_median():
    values = np.random.default_rng(1).lognormal(size=180)
    ours = summarise_runs(runs_of(tokens_per_s=values), [], ["tokens_per_s"]).select("median_low", "median_high").row(0)
    theirs = bootstrap((values,), np.median, method="percentile", n_resamples=4000, rng=0).confidence_interval
    assert ours == pytest.approx(theirs, abs=0.15 * (theirs.high - theirs.low))


def test_intervals_cover_the_true_median_about_95_times_in_100():
    values = np.random.default_rng(2).lognormal(size=400 * 30)
    summary = summarise_runs(runs_of(group=np.arange(len(values)) // 30, mfu_pct=values), ["group"], ["mfu_pct"])
    assert 0.91 <= ((summary["median_low"] <= 1) & (summary["median_high"] >= 1)).mean() <= 0.98


def test_a_groups_interval_depends_on_the_seed_and_not_on_order_or_other_groups():
    runs = runs_of(tp=[1, 2] * 100, tokens_per_s=np.random.default_rng(3).normal(size=200))

    def last(rows, seed):
        return summarise_runs(rows, ["tp"], ["tokens_per_s"], seed=seed).row(-1)

    assert last(runs, 0) == last(runs.filter(tp=2).reverse(), 0) != last(runs, 1)


def test_small_empty_and_unlabelled_groups_all_have_a_row():
    runs = runs_of(tp=[8, 8, 2, None], tokens_per_s=[1, 3, None, 5])
    summary = summarise_runs(runs, ["tp"], ["tokens_per_s"]).select("tp", "runs", "median", "median_low")
    assert summary.rows() == [(2, 0, None, None), (8, 2, 2, None), (None, 1, 5, None)]


def test_columns_are_found_in_any_spelling_and_may_share_a_statistics_name():
    runs = runs_of(**{"params.lr": [0.1], "metric": ["a"], "peakGiB": [39.5]})
    summary = summarise_runs(runs, ["LR", "metric"], ["peak_gib"])
    assert summary.select("params.lr", "by_metric", "metric", "median").row(0) == (0.1, "a", "peakGiB", 39.5)


@pytest.mark.parametrize(
    ("by", "metric", "message"),
    [
        ("methd", "tokens_per_s", "Did you mean 'method'"),
        ("method", "method", "holds 'sync', which is not a number"),
        ("method", "mfu_pct", "No run has a value of 'mfu_pct'. The metrics are tokens_per_s"),
    ],
)
def test_a_wrong_column_is_refused_with_the_right_ones(by, metric, message):
    with pytest.raises(CalibError, match=message):
        summarise_runs(runs_of(method=["sync"], tokens_per_s=[1]), [by], [metric])


def test_defaults_keep_the_campaigns_three_rates_apart():
    runs = runs_of(
        method=["a", "b"], horizon=[20, 40], tokens_per_s=3, steady=3.0, training=2.0, elapsed=1.0, peakGiB=9.5
    )
    assert default_metrics(runs) == ["steady", "training", "elapsed", "peakGiB"]
    assert default_grouping(runs) == ["method", "horizon"]


def test_defaults_follow_what_the_runs_have():
    runs = runs_of(
        device="h100", model=["a", "b"] * 2, n_gpus=8, seed=[1, 1, 2, 2], loss=[0.5, 0.6, 0.7, 0.8], step_time_s=2
    )
    assert default_grouping(runs) == ["device", "model"]
    assert grouping_columns(runs) == ["device", "model", "seed"]
    assert default_metrics(runs) == ["step_time_s"]
    assert numeric_metrics(runs) == ["step_time_s", "loss", "seed"]


@pytest.mark.parametrize(
    ("metric", "quartiles"),
    [("rate_median_k", ("rate_q1_k", "rate_q3_k")), ("tokens_per_s", ("q1 tokens/s", "q3 tokens/s"))],
)
def test_a_row_that_sums_up_runs_counts_as_all_of_them_and_keeps_its_quartiles(metric, quartiles):
    figures = dict(zip((metric, *quartiles), ([10.0, 20.0], [9.0, 18.0], [12.0, 21.0]), strict=True))
    runs = runs_of(tp=[1, 2], runs=[72, 180], peak_gib=[3.0, 4.0], **figures)

    def summary(by, metric):
        return summarise_runs(runs, by, [metric]).select("runs", "q1", "median", "q3").rows()

    assert summary(["tp"], metric) == [(72, 9, 10, 12), (180, 18, 20, 21)]
    assert summary(["tp"], "peak_gib") == [(72, None, 3, None), (180, None, 4, None)]
    assert summary([], metric) == [(252, None, 15, None)]


def test_a_column_named_runs_does_not_by_itself_make_a_summary():
    assert summarise_runs(runs_of(runs=[5, 6], mfu_pct=[1.0, 2.0]), [], ["mfu_pct"])["runs"].item() == 2
