"""What whole runs teach: a correction of the step model for each device, cluster and framework."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import msgspec
import numpy as np
import polars as pl

from calib.calibrate.accuracy import CROSS_VALIDATION_WIDENING, Accuracy, summarise
from calib.calibrate.model_set import ModelSet
from calib.forecast.correction.posterior import Posterior, architecture_weights, fit_posterior, interval_quantile
from calib.forecast.scenario.defaults import PLAN_KEY, resolve_plans
from calib.forecast.step.config_arrays import Floats
from calib.forecast.step.layer_costs import PRIOR_WIDTHS
from calib.forecast.step.plan_groups import PlanGroup, cost_plans
from calib.warehouse.columns import REAL, SERIES, TEXT, WHOLE, Schema
from calib.warehouse.devices import Catalogue, Positive
from calib.warehouse.errors import CalibError

Labels = tuple[str | None, str | None]  # cluster and framework
col = pl.col

OP, TIMING = "training_step", "run"
MAX_FOLDS = 10
FEWEST_ARCHITECTURES = 3  # with fewer, configurations are left out instead
REASONS_SHOWN = 5
POOR_MAPE = 20.0  # no better than a datasheet
# The first release stored its covariances in this order, and didn't say so.
FIRST_PARAMETERS = (
    "step", "attention", "memory_bound", "recomputation", "head", "host", "inside_nodes", "across_nodes",
    "head_size_exponent",
)  # fmt: skip

REPORT_COLUMNS: Schema = {
    **dict.fromkeys(SERIES, TEXT),
    **dict.fromkeys(("shapes", "calls"), WHOLE),
    **dict.fromkeys((field.name for field in fields(Accuracy)), REAL),
}
_RUN_COLUMNS: Schema = {
    "run": TEXT,
    "n_gpus": WHOLE,
    **dict.fromkeys(("step_time_s", "predicted_step_time_s", "low_s", "high_s"), REAL),
}
HELD_OUT_COLUMNS: Schema = {**dict.fromkeys(("device", "cluster", "framework"), TEXT), **_RUN_COLUMNS}


class Correction(msgspec.Struct, frozen=True, kw_only=True):
    """The correction that one device's runs with certain labels give."""

    device: str
    labels: list[Labels]
    runs: int
    theta: dict[str, float]
    covariance: list[list[float]]  # rows and columns in the order of `parameters`
    parameters: tuple[str, ...] = FIRST_PARAMETERS
    quantile: Positive  # a 90% interval reaches this many standard deviations
    mape: float  # held out
    datasheet_theta: dict[str, float] | None  # refitted without operation models, for lending to a device that has none
    held_out: dict[str, list[Any]]  # by column; empty if several labels are pooled, since each has its own

    @property
    def place(self) -> str:
        """The device, with the labels that all of its runs share."""
        return "/".join(filter(None, (self.device, *shared_labels(self.labels))))

    @property
    def posterior(self) -> Posterior:
        """The parameters and their uncertainty, as arrays. One that was added since the fit has its prior."""
        names, covariance = list(PRIOR_WIDTHS), np.diag(np.square(list(PRIOR_WIDTHS.values())))
        places = [names.index(name) for name in self.parameters]
        covariance[np.ix_(places, places)] = self.covariance
        return Posterior(as_array(self.theta), covariance)


@dataclass(frozen=True, slots=True)
class FittedCorrections:
    """Corrections as plain JSON values, their rows of the accuracy report, and what was passed over."""

    corrections: list[dict[str, Any]]
    report: pl.DataFrame
    notes: tuple[str, ...]


def as_array(theta: Mapping[str, float]) -> Floats:
    """Named parameters in the schedule's order."""
    return np.array([theta.get(name, 0.0) for name in PRIOR_WIDTHS])


def _named(theta: Floats) -> dict[str, float]:
    return dict(zip(PRIOR_WIDTHS, theta.tolist(), strict=True))


def read_corrections(stored: Sequence[Mapping[str, Any]]) -> list[Correction]:
    """Corrections from their JSON form."""
    try:
        return msgspec.convert(stored, list[Correction])
    except msgspec.ValidationError as error:
        raise CalibError(f"The stored correction from whole runs is unreadable ({error}). Run `calib fit`.") from None


def held_out_runs(stored: Sequence[Mapping[str, Any]]) -> pl.DataFrame:
    """Each fitted run's measured step time, beside its forecast from a fit that left its architecture out."""
    frames = [
        pl.DataFrame(each.held_out, _RUN_COLUMNS).with_columns(
            device=pl.lit(each.device),
            cluster=pl.lit(each.labels[0][0], TEXT),
            framework=pl.lit(each.labels[0][1], TEXT),
        )
        for each in read_corrections(stored)
        if each.held_out
    ]
    return pl.concat([pl.DataFrame(schema=HELD_OUT_COLUMNS), *frames], how="diagonal")


def matching(labels: Sequence[Labels], request: Labels) -> list[Labels]:
    """The labels that agree with all that a request names."""
    return [each for each in labels if all(wanted in (None, own) for wanted, own in zip(request, each, strict=True))]


def shared_labels(labels: Sequence[Labels]) -> Labels:
    """The cluster and the framework, where all of the labels agree on one."""
    cluster, framework = (values[0] if len(set(values)) == 1 else None for values in zip(*labels, strict=True))
    return cluster, framework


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
    costed, refused = cost_plans(_usable(resolve_plans(runs, catalogue)), models, catalogue)
    corrections, report = [], []
    notes: list[str] = []
    for (device,), rows in pl.concat([refused.clear(), *(each.rows for each in costed)]).group_by("device"):
        for labels in _scopes(rows):
            sample = _Sample(_with_labels(rows, labels), models, catalogue)
            if not sample.runs.is_empty():
                correction, scored = sample.learn(str(device), labels, seed)
                corrections.append(correction)
                if len(labels) == 1:
                    report.append(scored)
                    notes += _mixture_warnings(correction, runs[sample.runs["row"]])
    corrections.sort(key=lambda each: (each.device, repr(each.labels)))
    table = pl.DataFrame(report, REPORT_COLUMNS).sort(SERIES)
    return FittedCorrections(
        msgspec.json.decode(msgspec.json.encode(corrections)), table, (*_notes(refused), *sorted(notes))
    )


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
    if correction.mape <= POOR_MAPE or "source_id" not in runs.columns or runs["source_id"].n_unique() == 1:
        return
    counts = runs.group_by("source_id").len().sort("len", "source_id", descending=[True, False]).rows()
    sources = ", ".join(f"{source} ({describe_runs(count)})" for source, count in counts[:REASONS_SHOWN])
    yield (
        f"The step model explains the runs on {correction.place} poorly (held-out MAPE {correction.mape:.0f}%), so "
        f"forecasts get wide intervals. They come from sources {sources}{' and more' * (len(counts) > REASONS_SHOWN)}. "
        "If those differ in software or cluster, ingest each with --relabel and its own --framework or --cluster, "
        "and name that label in scenarios."
    )


def describe_runs(count: int) -> str:
    """A number of runs, in words."""
    return f"{count:,} run{'s' * (count != 1)}"


def _scopes(rows: pl.DataFrame) -> Iterator[list[Labels]]:
    """Each set of labels that a request can select: by both labels, by one, or by neither."""
    labels: list[Labels] = rows.select("cluster", "framework").unique().sort(pl.all()).rows()
    requests = [(None, None), *((cluster, None) for cluster, _ in labels), *((None, name) for _, name in labels)]
    scopes = [(each,) for each in labels] + [tuple(matching(labels, request)) for request in requests]
    return map(list, dict.fromkeys(scopes))


def _with_labels(rows: pl.DataFrame, labels: list[Labels]) -> pl.DataFrame:
    """The runs with these labels, relabelled so that they are costed as a request for them all would be."""
    wanted = pl.DataFrame(labels, {"cluster": TEXT, "framework": TEXT}, orient="row")
    cluster, framework = shared_labels(labels)
    chosen = rows.join(wanted, on=wanted.columns, how="semi", nulls_equal=True)
    return chosen.with_columns(cluster=pl.lit(cluster, TEXT), framework=pl.lit(framework, TEXT))


class _Sample:
    """Runs to fit. Each configuration is costed and scheduled once, however often it was run."""

    def __init__(self, rows: pl.DataFrame, models: ModelSet | None, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self._groups, _ = cost_plans(rows.unique(PLAN_KEY).sort(PLAN_KEY), models, catalogue)
        configurations = pl.concat([rows.clear(), *(group.rows for group in self._groups)])
        numbered = configurations.select(PLAN_KEY).with_row_index("configuration")
        self.runs = rows.join(numbered, on=PLAN_KEY).sort("configuration", "measured_s", "run_id")
        self._configurations = self.runs["configuration"].to_numpy()
        self._architectures = (
            self.runs.select(pl.struct("n_layers", "d_model").rank("dense") - 1).to_series().to_numpy()
        )
        self._measured_log = np.log(self.runs["measured_s"].to_numpy())

    def _log_times(self, theta: Floats, groups: list[PlanGroup] | None = None) -> Floats:
        times = np.concatenate([group.log_times(theta) for group in groups or self._groups], axis=-1)
        return times[..., self._configurations]

    def _fit(self, used: Floats, groups: list[PlanGroup] | None = None) -> Posterior:
        weights = architecture_weights(self._architectures, used)
        return fit_posterior(lambda theta: self._log_times(theta, groups), self._measured_log, weights)

    def _held_out(self, seed: int) -> tuple[Floats, Floats]:
        """Each run's log time and its standard deviation, from a fit that never saw its like."""
        units = self._architectures if self._architectures.max() + 1 >= FEWEST_ARCHITECTURES else self._configurations
        folds = np.random.default_rng(seed).permutation(int(units.max()) + 1)[units] % MAX_FOLDS
        values = np.empty((2, len(folds)))
        for fold in np.unique(folds):
            left_out = folds == fold
            values[:, left_out] = np.array(self._fit(1.0 - left_out).predict(self._log_times))[:, left_out]
        return values[0], values[1]

    def _datasheet_theta(self) -> dict[str, float] | None:
        if not any(group.costs.used for group in self._groups):
            return None
        groups, refused = cost_plans(pl.concat(group.rows for group in self._groups), None, self._catalogue)
        return _named(self._fit(np.ones(len(self.runs)), groups).theta) if refused.is_empty() else None

    def learn(self, device: str, labels: list[Labels], seed: int) -> tuple[Correction, dict[str, Any]]:
        """The correction, and its row of the report."""
        posterior = self._fit(np.ones(len(self.runs)))
        log_times, deviations = self._held_out(seed)
        quantile = interval_quantile((log_times - self._measured_log) / deviations)
        held_out = self.runs.with_columns(
            run=pl.coalesce("run_id", pl.format("{} layers × {}, {} GPUs", "n_layers", "d_model", "n_gpus")),
            step_time_s="measured_s",
            predicted_step_time_s=np.exp(log_times),
            low_s=np.exp(log_times - quantile * deviations),
            high_s=np.exp(log_times + quantile * deviations),
        )
        scored = _score(held_out, seed)
        correction = Correction(
            device=device,
            labels=labels,
            runs=len(held_out),
            theta=_named(posterior.theta),
            covariance=posterior.covariance.tolist(),
            parameters=tuple(PRIOR_WIDTHS),
            quantile=quantile,
            mape=scored["mape"],
            datasheet_theta=self._datasheet_theta(),
            held_out=held_out.select(list(_RUN_COLUMNS)).to_dict(as_series=False) if len(labels) == 1 else {},
        )
        return correction, scored


def _score(held_out: pl.DataFrame, seed: int) -> dict[str, Any]:
    """A row of the report. Its shapes are configurations, and its calls are runs."""
    times = col("predicted_step_time_s", "step_time_s").median()
    shapes = held_out.group_by("configuration", maintain_order=True).agg(times, pl.len())
    predicted, measured, calls = (shapes[name].to_numpy() for name in ("predicted_step_time_s", "step_time_s", "len"))
    return {
        **held_out.select("device", "cluster", "framework").row(0, named=True),
        "op": OP,
        "dtype": "+".join(held_out["precision"].unique().sort()),
        "timing": TIMING,
        "shapes": len(shapes),
        "calls": len(held_out),
        **summarise(predicted, measured, seed=seed, calls=calls, widening=CROSS_VALIDATION_WIDENING).as_row(),
    }
