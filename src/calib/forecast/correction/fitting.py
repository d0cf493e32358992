"""One fit of the step model to all runs, and its errors on runs that it was not given."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any

import msgspec
import numpy as np
import polars as pl

from calib.calibrate.accuracy import CROSS_VALIDATION_WIDENING, Accuracy, summarise
from calib.calibrate.model_set import ModelSet
from calib.forecast.correction import pooling
from calib.forecast.correction.pooling import SITE, Design, Effect, Indices, Site
from calib.forecast.correction.posterior import Observations, fit_posterior, interval_quantile, noise_of
from calib.forecast.correction.stored import (
    DIGITS,
    RUN_RESULTS,
    Correction,
    Pooled,
    Theta,
    configuration_keys,
    describe_runs,
    named,
)
from calib.forecast.scenario.columns import PLAN_KEY
from calib.forecast.scenario.defaults import resolve_plans
from calib.forecast.step.config_arrays import Floats
from calib.forecast.step.layer_costs import PRIOR_WIDTHS
from calib.forecast.step.plan_groups import PlanGroup, cost_plans, joined
from calib.warehouse.columns import REAL, SERIES, TEXT, WHOLE, Schema
from calib.warehouse.devices import Catalogue
from calib.warehouse.runs import RUN_OP

col = pl.col

TIMING = "run"
MAX_FOLDS = 10
FEWEST_ARCHITECTURES = 3  # on a site with fewer, configurations are left out instead
LATEST_RUNS = 3  # whose median is the forecast of a configuration that was run
REASONS_SHOWN = 5
SMALL_GROUP = 200  # smaller ones are scheduled together; a larger one gains more by leaving out what it doesn't use
CASE = (*SITE, "age", *PLAN_KEY)  # runs that agree in all this are costed and scheduled as one
_ARCHITECTURE = ("n_layers", "d_model")

REPORT_COLUMNS: Schema = {
    **dict.fromkeys(SERIES, TEXT),
    **dict.fromkeys(("shapes", "calls"), WHOLE),
    **dict.fromkeys((field.name for field in fields(Accuracy)), REAL),
}


@dataclass(frozen=True, slots=True)
class FittedCorrections:
    """Corrections as plain JSON values, their rows of the accuracy report, and what was passed over."""

    corrections: list[dict[str, Any]]
    report: pl.DataFrame
    notes: tuple[str, ...]


def measured_step_s() -> pl.Expr:
    """A resolved run's step time, from whichever result it has."""
    tokens = col("global_batch").cast(REAL) * col("seq_len")
    return pl.coalesce(
        "step_time_s", tokens / col("tokens_per_s"), tokens / col("tokens_per_s_per_gpu") / col("n_gpus")
    )


def learn_corrections(
    runs: pl.DataFrame, models: ModelSet | None, catalogue: Catalogue, *, seed: int = 0
) -> FittedCorrections:
    """Fit the step model to a run table. Runs that it can't use are passed over, and `notes` says why."""
    if runs.is_empty():
        return FittedCorrections([], pl.DataFrame(schema=REPORT_COLUMNS), ())
    plans = _usable(resolve_plans(runs, catalogue))
    timed = pooling.with_ages(plans.filter(col("refusal").is_null()))
    rated = [name for name in timed["device"].unique() if catalogue.resolve(name).peak_tflops]
    timed = timed.with_columns(pooled=col("device").is_in(rated))
    groups, uncosted = cost_plans(timed.unique(CASE).sort(CASE), models, catalogue)
    uncosted = timed.select(CASE).join(uncosted, on=CASE, nulls_equal=True)
    notes = _notes(pl.concat([plans.select("refusal"), uncosted.select("refusal")]).drop_nulls())
    if not groups:
        return FittedCorrections([], pl.DataFrame(schema=REPORT_COLUMNS), notes)
    fit, corrections, report = _Fit(timed, groups, seed), [], []
    for site_runs in fit.runs.sort(SITE, maintain_order=True).partition_by(SITE):
        correction, scored = fit.correction(site_runs)
        corrections.append(correction)
        report.append(scored)
        notes += tuple(_mixture_warnings(correction, runs[site_runs["row"]]))
    table = pl.DataFrame(report, REPORT_COLUMNS).sort(SERIES)
    return FittedCorrections(msgspec.json.decode(msgspec.json.encode(corrections)), table, notes)


def _usable(plans: pl.DataFrame) -> pl.DataFrame:
    seconds = col("measured_s")
    unfinished = pl.when(col("status") == "failed").then(pl.lit("their status is failed"))
    untimed = pl.when(~(seconds.is_finite() & (seconds > 0)).fill_null(False)).then(
        pl.lit("no step_time_s, tokens_per_s or tokens_per_s_per_gpu above 0")
    )
    return plans.with_columns(measured_s=measured_step_s()).with_columns(
        refusal=pl.coalesce(unfinished, "refusal", untimed)
    )


def _notes(refused: pl.DataFrame) -> tuple[str, ...]:
    reasons = refused.group_by("refusal").len().sort("len", "refusal", descending=[True, False]).rows()
    if others := sum(count for _, count in reasons[REASONS_SHOWN:]):
        reasons[REASONS_SHOWN:] = [("other reasons, which `calib forecast --table FILE` gives for each row", others)]
    return tuple(f"The training-step fit leaves out {describe_runs(count)}: {why}." for why, count in reasons)


def _mixture_warnings(correction: Correction, runs: pl.DataFrame) -> Iterator[str]:
    """Runs that the model can't explain widen the intervals of all that share their labels."""
    if correction.misfit <= 1 or "source_id" not in runs.columns or runs["source_id"].n_unique() == 1:
        return
    counts = runs.group_by("source_id").len().sort("len", "source_id", descending=[True, False]).rows()
    sources = ", ".join(f"{source} ({describe_runs(count)})" for source, count in counts[:REASONS_SHOWN])
    yield (
        f"The step model explains the runs on {correction.place} poorly (held-out MAPE {correction.mape:.0f}%), so "
        f"forecasts get wide intervals. They come from sources {sources}{' and more' * (len(counts) > REASONS_SHOWN)}. "
        "If those differ in software or cluster, ingest each with --relabel and its own --framework or --cluster, "
        "and name that label in scenarios."
    )


def _numbers(runs: pl.DataFrame, *columns: str | pl.Expr) -> Indices:
    """A number from 0 for each distinct combination."""
    return runs.select(pl.struct(*columns).rank("dense") - 1).to_series().to_numpy().astype(int)


def _folds(runs: pl.DataFrame, seed: int) -> Indices:
    """Each run's fold. An architecture leaves all sites together, and each site's are spread over the folds."""
    few = pl.struct(_ARCHITECTURE).n_unique().over(SITE) < FEWEST_ARCHITECTURES
    alone = pl.struct(_ARCHITECTURE).n_unique().over("framework") < FEWEST_ARCHITECTURES
    units = _numbers(runs, *_ARCHITECTURE, pl.when(few & alone).then("configuration").otherwise(pl.lit("")))
    sites = _numbers(runs, *SITE)
    taken, folds = np.zeros((MAX_FOLDS, sites.max() + 1)), np.empty(units.max() + 1, int)
    for unit in np.random.default_rng(seed).permutation(len(folds)):
        own = np.unique(sites[units == unit])
        folds[unit] = np.lexsort((taken.sum(axis=1), taken[:, own].sum(axis=1)))[0]
        taken[folds[unit], own] += 1
    return folds[units]


class _Fit:
    """The posterior of all effects, and the runs with their held-out forecasts."""

    def __init__(self, timed: pl.DataFrame, groups: list[PlanGroup], seed: int) -> None:
        small = [group for group in groups if len(group.rows) < SMALL_GROUP]
        self._groups = [
            *(group for group in groups if len(group.rows) >= SMALL_GROUP),
            *([joined(small)] if small else []),
        ]
        self._seed, cases = seed, pl.concat(group.rows for group in self._groups)
        keys = cases.select(CASE).with_columns(configuration=pl.Series(configuration_keys(cases)))
        runs = timed.join(keys.with_row_index("case"), on=CASE, nulls_equal=True).sort("case", "measured_s", "run_id")
        routed = (col("n_experts") > 0).alias("routed")
        self._design = Design(cases)
        self._observed = Observations(
            cases=runs["case"].to_numpy().astype(int),
            log_times=np.log(runs["measured_s"].to_numpy()),
            noise=noise_of(runs["n_experts"].to_numpy() > 0),
            peers=_numbers(runs, *SITE, routed),
            architectures=_numbers(runs, *SITE, *_ARCHITECTURE),
        )
        self._posterior = fit_posterior(self._design, self._log_times, self._observed, np.ones(len(runs), bool))
        uncorrected, _ = self._log_times(np.zeros((len(cases), len(PRIOR_WIDTHS))))
        slowdowns = np.exp(self._observed.log_times - uncorrected[self._observed.cases])
        errors = np.abs(self._posterior.log_times[self._observed.cases] - self._observed.log_times)
        self.runs = (
            runs.with_columns(
                **self._held_out(_folds(runs, seed)), slowdown=slowdowns, noise=self._observed.noise, error=errors
            )
            .with_columns(scatter=(col("error") / col("noise")).median().over(SITE).clip(lower_bound=1))
            .with_columns(deviation=(col("variance") + (col("scatter") * col("noise")) ** 2).sqrt())
        )

    def _log_times(self, thetas: Floats) -> tuple[Floats, Floats]:
        parts = np.split(thetas, np.cumsum([len(group.rows) for group in self._groups])[:-1])
        values, gradients = zip(
            *(group.log_times(own) for group, own in zip(self._groups, parts, strict=True)), strict=True
        )
        return np.concatenate(values), np.concatenate(gradients)

    def _held_out(self, folds: Indices) -> dict[str, Floats]:
        """Each run's log time and the doubt about it, from a fit that never saw its like."""
        log_times, variances = np.empty((2, len(folds)))
        for fold in np.unique(folds):
            left_out = folds == fold
            fitted = fit_posterior(self._design, self._log_times, self._observed, ~left_out, self._posterior)
            cases = self._observed.cases[left_out]
            log_times[left_out], variances[left_out] = fitted.log_times[cases], fitted.variances()[cases]
        return {"log_time": log_times, "variance": variances}

    def _theta(self, *effects: Effect) -> Theta:
        return named(self._design.summing(*effects) @ self._posterior.coefficients)

    def _covariance(self, *effects: Effect, unknown_share: float = 0.0) -> list[list[float]]:
        summing = self._design.summing(*effects)
        covariance = summing @ self._posterior.covariance @ summing.T + unknown_share * np.diag(pooling.WIDTHS**2)
        return list((covariance.round(DIGITS) + 0.0).tolist())

    def _pooled(self, site: Site) -> Pooled:
        effects, shares = pooling.site_effects(site), pooling.LEVEL_SHARES
        software = effects["shared"], effects["software"]
        kin = self.runs.filter(col("framework").eq_missing(pl.lit(site[2], TEXT)))
        return Pooled(
            shared=self._theta(effects["shared"]),
            device=self._theta(effects["device"]),
            software=self._theta(*software),
            software_covariance=self._covariance(*software, unknown_share=shares["device"] + shares["site"]),
            architectures={
                name: self._theta(("architecture", site[2], name))
                for name in kin.select(pooling.ARCHITECTURE).to_series().drop_nulls().unique().sort()
            },
            releases=[
                (
                    version,
                    self._theta(*(each for since in range(age) for each in pooling.release_effects(site, since + 1))),
                )
                for age, version in kin.select("age", "version").unique().sort(pl.all()).rows()
            ],
        )

    def correction(self, runs: pl.DataFrame) -> tuple[Correction, dict[str, Any]]:
        """The correction of one site's runs, and its row of the report."""
        site: Site = runs.select(SITE).row(0)
        errors = (col("log_time") - col("measured_s").log()) / col("deviation")
        quantile = interval_quantile(runs.select(errors).to_series().to_numpy())
        held_out = runs.with_columns(
            run=pl.coalesce("run_id", pl.format("{} layers × {}, {} GPUs", "n_layers", "d_model", "n_gpus")),
            step_time_s="measured_s",
            predicted_step_time_s=col("log_time").exp(),
            low_s=(col("log_time") - quantile * col("deviation")).exp(),
            high_s=(col("log_time") + quantile * col("deviation")).exp(),
        )
        scored, effects = _score(held_out, self._seed), pooling.site_effects(site, pooled=runs["pooled"][0]).values()
        correction = Correction(
            device=site[0],
            labels=[site[1:]],
            runs=len(runs),
            theta=self._theta(*effects),
            covariance=self._covariance(*effects),
            parameters=tuple(PRIOR_WIDTHS),
            quantile=quantile,
            mape=scored["mape"],
            held_out=held_out.select(list(RUN_RESULTS)).to_dict(as_series=False),
            step_model=2,
            pooled=self._pooled(site) if runs["pooled"][0] else None,
            latest=_latest(runs),
            routed_share=runs.select((col("n_experts") > 0).mean()).item(),
            scatter=round(runs["scatter"][0], DIGITS),
            slowdown=round(runs.select(col("slowdown").median()).item(), DIGITS),
            repeat_sd=_repeat_sd(runs),
        )
        return correction, scored


def _latest(runs: pl.DataFrame) -> dict[str, tuple[float, int, int]]:
    """For each configuration, the median of the last few runs in the last release that ran it."""
    recent = col("measured_at").dt.epoch().fill_null(0).rank("min", descending=True) <= LATEST_RUNS
    last = runs.filter(col("age") == col("age").min().over("configuration")).filter(recent.over("configuration"))
    rows = last.group_by("configuration").agg(col("measured_s").median(), pl.len(), col("age").first())
    return {key: (seconds, count, age) for key, seconds, count, age in rows.sort("configuration").rows()}


def _repeat_sd(runs: pl.DataFrame) -> float:
    """How far repeats differ. With none, 0."""
    spreads = runs.group_by("case").agg(col("measured_s").log().var().alias("variance")).drop_nulls()
    return round(float(np.sqrt(spreads["variance"].sort().to_numpy().mean())), DIGITS) if len(spreads) else 0.0


def _score(held_out: pl.DataFrame, seed: int) -> dict[str, Any]:
    """A row of the report. Its shapes are configurations, and its calls are runs."""
    times = col("predicted_step_time_s", "step_time_s").median()
    shapes = held_out.group_by("configuration", maintain_order=True).agg(times, pl.len())
    predicted, measured, calls = (shapes[name].to_numpy() for name in ("predicted_step_time_s", "step_time_s", "len"))
    return {
        **held_out.select("device", "cluster", "framework").row(0, named=True),
        "op": RUN_OP,
        "dtype": "+".join(held_out["precision"].unique().sort()),
        "timing": TIMING,
        "shapes": len(shapes),
        "calls": len(held_out),
        **summarise(predicted, measured, seed=seed, calls=calls, widening=CROSS_VALIDATION_WIDENING).as_row(),
    }
