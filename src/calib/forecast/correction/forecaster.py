"""Step times with intervals, from the best evidence that there is for each device."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from calib.calibrate.model_set import ModelSet
from calib.forecast.correction.pooling import ARCHITECTURE, ARCHITECTURE_WIDTHS, SITE
from calib.forecast.correction.posterior import NORMAL_QUANTILE, noise_of
from calib.forecast.correction.selection import AppliedCorrection, choose
from calib.forecast.correction.stored import as_array, configuration_keys, read_corrections
from calib.forecast.scenario.defaults import resolve_plans
from calib.forecast.step.config_arrays import Floats
from calib.forecast.step.plan_groups import PlanGroup, cost_plans
from calib.forecast.step.schedule import Schedule, calibrated_share, schedule
from calib.warehouse.columns import REAL, TEXT, WHOLE, Schema
from calib.warehouse.devices import Catalogue

FORECAST_COLUMNS: Schema = {
    **dict.fromkeys(("predicted_step_time_s", "low_s", "high_s"), REAL),
    **dict.fromkeys(("bottleneck", "basis"), TEXT),
}
# Of a configuration's log time: between two runs, and between two releases of a dense model and of a mixture of
# experts. Chosen on Megatron-Bridge's published releases of 2025-26.
REPEAT_SD, DENSE_RELEASE_SD, ROUTED_RELEASE_SD = 0.025, 0.03, 0.13
BALANCED = (
    "mixtures of experts are less sure, and their published runs force the routing to balance: "
    "with routing = learned they took 9% to 24% longer"
)


@dataclass(frozen=True)
class Forecast:
    """The steps of plans that share a device and a calibration."""

    costed: PlanGroup
    correction: AppliedCorrection

    @cached_property
    def _architectures(self) -> pl.Series:
        return self.costed.rows.select(ARCHITECTURE).to_series()

    @cached_property
    def _modelled_theta(self) -> Floats:
        """The correction of each plan, with its architecture's own effect."""
        known = self.correction.architectures
        effects = (self._architectures.eq_missing(name).to_numpy()[:, None] * as_array(known[name]) for name in known)
        return np.asarray(self.correction.theta + sum(effects))

    @cached_property
    def _repeats(self) -> Floats:
        """For each plan that was run: its latest step time, the runs behind that, and its spread. Else NaN."""
        found, asked = np.full((len(self.costed.rows), 3), np.nan), self.correction.age
        keys = configuration_keys(self.costed.rows) if self.correction.repeats else []
        release_sd = np.where(self.costed.plans.routed, ROUTED_RELEASE_SD, DENSE_RELEASE_SD)
        for site in reversed(self.correction.repeats):
            for row, key in enumerate(keys):
                if (latest := site.latest.get(key)) and latest[2] >= asked:
                    seconds, runs, age = latest
                    variance = (
                        max(REPEAT_SD, site.repeat_sd) ** 2 * (1 + 1 / runs) + (age - asked) * release_sd[row] ** 2
                    )
                    found[row] = seconds, runs, np.exp(NORMAL_QUANTILE * np.sqrt(variance))
        return found.T

    @cached_property
    def schedule(self) -> Schedule:
        """The corrected operations. Those of a plan that was run are scaled to its latest time."""
        modelled = schedule(self.costed.plans, self.costed.operations, self._modelled_theta)
        if np.isnan(self._repeats[0]).all():
            return modelled
        shift = np.nan_to_num(np.log(self._repeats[0] / modelled.step))[:, None] * as_array({"step": 1})
        return schedule(self.costed.plans, self.costed.operations, self._modelled_theta + shift)

    @cached_property
    def spread(self) -> Floats:
        """The factor from each step time to either end of its 90% interval."""
        _, gradient = self.costed.log_times(self._modelled_theta)
        unseen = ~self._architectures.is_in(list(self.correction.architectures)).fill_null(True).to_numpy()
        noise = self.correction.scatter * noise_of(self.costed.plans.routed)
        variance = (gradient @ self.correction.covariance * gradient).sum(axis=1)
        variance += unseen * (gradient**2 @ as_array(ARCHITECTURE_WIDTHS) ** 2) + noise**2
        modelled = np.exp(self.correction.quantile * np.sqrt(variance))
        return np.asarray(np.where(np.isnan(self._repeats[2]), modelled, self._repeats[2]))

    @cached_property
    def calibrated_share(self) -> Floats:
        """The share of each step's operation time that calibrated models gave."""
        return calibrated_share(self.costed.plans, self.costed.operations)

    def sources(self) -> list[str]:
        """For each plan, where its operations' costs came from."""
        return [self.costed.costs.describe(share) for share in self.calibrated_share]

    def table(self) -> pl.DataFrame:
        """The plans with their forecasts."""
        step, kinds = self.schedule.step, self.schedule.by_bottleneck()
        evidence = [
            f"{source}; {self.correction.in_full}"
            if np.isnan(runs)
            else f"the latest {'run' if runs == 1 else f'{runs:.0f} runs'} of this configuration, split among {source}"
            for source, runs in zip(self.sources(), self._repeats[1], strict=True)
        ]
        remarks = pl.format("assumed {}", "assumed"), pl.when(pl.col("n_experts") > 0).then(pl.lit(BALANCED))
        return self.costed.rows.with_columns(
            predicted_step_time_s=step,
            low_s=step / self.spread,
            high_s=step * self.spread,
            bottleneck=pl.Series(np.array(list(kinds))[np.argmax(list(kinds.values()), axis=0)]),
            basis=pl.concat_str(pl.Series(evidence), *remarks, separator="; ", ignore_nulls=True),
        )


class Forecaster:
    """Forecasts from a calibration, or from datasheets if there is none."""

    def __init__(self, models: ModelSet | None, catalogue: Catalogue) -> None:
        self.models, self.catalogue = models, catalogue
        self._corrections = read_corrections(models.corrections if models else ())

    def forecast(self, plans: pl.DataFrame) -> tuple[list[Forecast], pl.DataFrame]:
        """Forecasts of the resolved plans, in groups, and the plans that were refused."""
        usable, corrections = plans.filter(pl.col("refusal").is_null()), list[AppliedCorrection]()
        requests = [usable.clear().with_columns(request=pl.lit(0))]
        for (name, cluster, framework, version), rows in usable.partition_by(*SITE, "version", as_dict=True).items():
            device = self.catalogue.resolve(name)
            correction = choose(self._corrections, self.catalogue, device, (cluster, framework), version)
            # A correction holds for the operation models that it was fitted over.
            fitted = zip(SITE[1:], correction.labels, strict=True)
            labels = (pl.col(label).fill_null(pl.lit(value, TEXT)) for label, value in fitted)
            requests.append(rows.with_columns(*labels, request=pl.lit(len(corrections))))
            corrections.append(correction)
        peaks_only = any(each.step_model == 1 for each in self._corrections)
        groups, uncosted = cost_plans(pl.concat(requests), self.models, self.catalogue, peaks_only=peaks_only)
        forecasts = [
            Forecast(group.only((group.rows["request"] == number).to_numpy()), corrections[number])
            for group in groups
            for number in group.rows["request"].unique().sort()
        ]
        return forecasts, pl.concat([plans.filter(pl.col("refusal").is_not_null()), uncosted.drop("request")])

    def table(self, runs: pl.DataFrame) -> pl.DataFrame:
        """The runs, in order, with their forecasts. One that can't be forecast has nulls, and the reason in `basis`."""
        forecasts, refused = self.forecast(resolve_plans(runs, self.catalogue))
        results = [each.table().select("row", *FORECAST_COLUMNS) for each in forecasts]
        empty = pl.DataFrame(schema={"row": WHOLE, **FORECAST_COLUMNS})
        ordered = pl.concat([empty, *results, refused.select("row", basis="refusal")], how="diagonal").sort("row")
        return runs.drop(list(FORECAST_COLUMNS), strict=False).hstack(ordered.drop("row"))
