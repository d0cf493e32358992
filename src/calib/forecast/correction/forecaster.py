"""Step times with intervals, from the best evidence that there is for each device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from calib.calibrate.model_set import ModelSet
from calib.forecast.correction.fitting import (
    POOR_MAPE,
    Correction,
    Labels,
    as_array,
    describe_runs,
    matching,
    read_corrections,
    shared_labels,
)
from calib.forecast.correction.posterior import NORMAL_QUANTILE, PRIOR, Posterior
from calib.forecast.scenario.defaults import resolve_plans
from calib.forecast.step.config_arrays import Floats
from calib.forecast.step.plan_groups import PlanGroup, cost_plans
from calib.forecast.step.schedule import Schedule, calibrated_share, schedule
from calib.warehouse.columns import REAL, TEXT, WHOLE, Schema
from calib.warehouse.devices import Catalogue, Device

FORECAST_COLUMNS: Schema = {
    **dict.fromkeys(("predicted_step_time_s", "low_s", "high_s"), REAL),
    **dict.fromkeys(("bottleneck", "basis"), TEXT),
}
RUNS_FAST = "such forecasts tend to be too fast"
EITHER_WAY = "such forecasts can be too fast or too slow"
ASK_FOR_RUNS = "ingest a few runs of your own software and run `calib fit`"


@dataclass(frozen=True, slots=True)
class AppliedCorrection:
    """What whole runs say about a device: its own, another generation's, or none."""

    posterior: Posterior
    quantile: float
    basis: str
    caveat: str | None = None
    own_runs: bool = False

    @property
    def in_full(self) -> str:
        """The basis, and any caveat."""
        return f"{self.basis}: {self.caveat}" if self.caveat else self.basis


@dataclass(frozen=True)
class Forecast:
    """The steps of plans that share a device and a calibration."""

    costed: PlanGroup
    correction: AppliedCorrection

    @cached_property
    def schedule(self) -> Schedule:
        """The corrected operations."""
        return schedule(self.costed.plans, self.costed.operations, self.correction.posterior.theta)

    @cached_property
    def spread(self) -> Floats:
        """The factor from each step time to either end of its 90% interval."""
        _, deviations = self.correction.posterior.predict(self.costed.log_times)
        return np.exp(self.correction.quantile * deviations)

    @cached_property
    def calibrated_share(self) -> Floats:
        """The share of each step's operation time that calibrated models gave."""
        return calibrated_share(self.costed.plans, self.costed.operations)

    def sources(self) -> list[str]:
        """For each plan, where its operations' costs came from."""
        used = self.costed.costs.used
        if not used:
            return ["operations from the datasheet"] * len(self.costed.rows)
        models = ", ".join(f"{op} of {labels}" if labels else op for op, labels in used.items())
        return [
            f"operations {share:.0%} from calibrated models ({models}), {1 - share:.0%} from the datasheet"
            for share in self.calibrated_share
        ]

    def table(self) -> pl.DataFrame:
        """The plans with their forecasts."""
        step, kinds = self.schedule.step, self.schedule.by_bottleneck()
        assumed = pl.format("assumed {}", "assumed")
        return self.costed.rows.with_columns(
            predicted_step_time_s=step,
            low_s=step / self.spread,
            high_s=step * self.spread,
            bottleneck=pl.Series(np.array(list(kinds))[np.argmax(list(kinds.values()), axis=0)]),
            basis=pl.Series(self.sources()),
        ).with_columns(
            basis=pl.concat_str("basis", pl.lit(self.correction.in_full), assumed, separator="; ", ignore_nulls=True)
        )


def _describe_labels(labels: Sequence[Labels]) -> str:
    named = (
        " with ".join(f"{name} {value}" for name, value in zip(("cluster", "framework"), each, strict=True) if value)
        for each in labels
    )
    return ", ".join(each or "no label" for each in named)


class Forecaster:
    """Forecasts from a calibration, or from datasheets if there is none."""

    def __init__(self, models: ModelSet | None, catalogue: Catalogue) -> None:
        self.models, self.catalogue = models, catalogue
        self._corrections = read_corrections(models.corrections if models else ())

    def forecast(self, plans: pl.DataFrame) -> tuple[list[Forecast], pl.DataFrame]:
        """Forecasts of the resolved plans, in groups, and the plans that were refused."""
        forecasts, refused = [], [plans.clear()]
        for (name, *labels), rows in plans.partition_by("device", "cluster", "framework", as_dict=True).items():
            request: Labels = (labels[0], labels[1])
            own = self._correction(name, request)
            # A correction holds for the operation models that it was fitted over.
            fitted = shared_labels(own.labels) if own else request
            cluster, framework = (pl.lit(asked or usual, TEXT) for asked, usual in zip(request, fitted, strict=True))
            costed, others = cost_plans(
                rows.with_columns(cluster=cluster, framework=framework), self.models, self.catalogue
            )
            forecasts += [
                Forecast(group, self._own(own, request) if own else self._borrowed(group)) for group in costed
            ]
            refused.append(others)
        return forecasts, pl.concat(refused)

    def table(self, runs: pl.DataFrame) -> pl.DataFrame:
        """The runs, in order, with their forecasts. One that can't be forecast has nulls, and the reason in `basis`."""
        forecasts, refused = self.forecast(resolve_plans(runs, self.catalogue))
        results = [each.table().select("row", *FORECAST_COLUMNS) for each in forecasts]
        empty = pl.DataFrame(schema={"row": WHOLE, **FORECAST_COLUMNS})
        ordered = pl.concat([empty, *results, refused.select("row", basis="refusal")], how="diagonal").sort("row")
        return runs.drop(list(FORECAST_COLUMNS), strict=False).hstack(ordered.drop("row"))

    def _correction(self, device_id: str | None, request: Labels) -> Correction | None:
        """The fit of the device's runs that have the request's labels; if none has, of all its runs."""
        fits = [each for each in self._corrections if each.device == device_id]
        everything = max(fits, key=lambda each: len(each.labels), default=None)
        wanted = matching(everything.labels, request) if everything else []
        return next((each for each in fits if each.labels == wanted), everything)

    def _own(self, correction: Correction, request: Labels) -> AppliedCorrection:
        place, labelled = correction.place, _describe_labels(correction.labels)
        basis = f"corrected by {describe_runs(correction.runs)} on {place} (held-out MAPE {correction.mape:.1f}%)"
        caveat = None
        if not matching(correction.labels, request):
            asked = "/".join(filter(None, request))
            caveat = f"none of them is labelled {asked}, so the interval may be too narrow (they have {labelled})"
        elif correction.mape > POOR_MAPE and len(correction.labels) > 1:
            caveat = f"the model explains them poorly together; name a cluster or framework (they have {labelled})"
        elif correction.mape > POOR_MAPE:
            caveat = "the model explains them poorly; if they mix software or clusters, label them apart"
        return AppliedCorrection(correction.posterior, correction.quantile, basis, caveat, own_runs=True)

    def _borrowed(self, costed: PlanGroup) -> AppliedCorrection:
        device = costed.costs.device
        labels: Labels = costed.rows.select("cluster", "framework").row(0)
        lender = self._correction(self._nearest(device), labels) if device.peak_tflops else None
        if lender is None or costed.costs.host_timed:
            warning = (
                "the interval rests on priors" if costed.costs.host_timed else f"{RUNS_FAST}, and the interval can miss"
            )
            caveat = f"{warning}; {ASK_FOR_RUNS}"
            return AppliedCorrection(PRIOR, NORMAL_QUANTILE, f"no runs on {device.id}", caveat)
        theta = lender.theta if costed.costs.used else lender.datasheet_theta or lender.theta
        # New hardware outruns its software, so an older generation's efficiency flatters it.
        older = (self.catalogue.resolve(lender.device).year or 0) < (device.year or math.inf)
        return AppliedCorrection(
            Posterior(as_array(theta), PRIOR.covariance),  # the lender's certainty is not the borrower's
            NORMAL_QUANTILE,
            f"no runs on {device.id}; correction borrowed from {describe_runs(lender.runs)} on {lender.device}",
            f"{RUNS_FAST if older else EITHER_WAY}; {ASK_FOR_RUNS}",
        )

    def _nearest(self, device: Device) -> str | None:
        """The device with runs whose generation is closest. One of unknown age is taken to be the newest."""
        runs = {each.device: each.runs for each in sorted(self._corrections, key=lambda each: each.runs)}
        years = {name: year for name in runs if (year := self.catalogue.resolve(name).year)}
        year = device.year or max(years.values(), default=0)

        def distance(name: str) -> tuple[bool, int, int, str]:
            return (
                self.catalogue.resolve(name).generation != device.generation,
                abs(years[name] - year),
                -runs[name],
                name,
            )

        return min(years, key=distance, default=None)
