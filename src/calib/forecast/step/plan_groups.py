"""Plans in groups that share their operation costs."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from calib.calibrate.model_set import ModelSet
from calib.forecast.scenario.defaults import peak_tflops
from calib.forecast.step.config_arrays import Floats, PlanArrays
from calib.forecast.step.layer_costs import step_operations
from calib.forecast.step.op_costs import OperationCosts
from calib.forecast.step.operation import Operations
from calib.forecast.step.schedule import schedule
from calib.warehouse.columns import TEXT
from calib.warehouse.devices import Catalogue

GROUP = ("device", "precision", "cluster", "framework")


@dataclass(frozen=True, slots=True)
class PlanGroup:
    """Plans of one device, precision, cluster and framework, with their operations."""

    rows: pl.DataFrame
    plans: PlanArrays
    operations: Operations
    costs: OperationCosts

    def log_times(self, theta: Floats) -> Floats:
        """The logarithm of each plan's step time, under each correction."""
        return np.log(schedule(self.plans, self.operations, theta).step)


def cost_plans(
    plans: pl.DataFrame, models: ModelSet | None, catalogue: Catalogue
) -> tuple[list[PlanGroup], pl.DataFrame]:
    """The resolved plans that can be costed, in groups, and the others, each with its `refusal`."""
    costed, refused = [], [plans.filter(pl.col("refusal").is_not_null())]
    for rows in plans.filter(pl.col("refusal").is_null()).partition_by(GROUP):
        for result in _cost_group(rows, models, catalogue):
            (costed.append(result) if isinstance(result, PlanGroup) else refused.append(result))
    return costed, pl.concat(refused)


def _cost_group(
    rows: pl.DataFrame, models: ModelSet | None, catalogue: Catalogue
) -> Iterator[PlanGroup | pl.DataFrame]:
    name, precision, cluster, framework = rows.select(GROUP).row(0)
    device = catalogue.resolve(name)
    if precision == "fp8" and device.peak_tflops and not peak_tflops(device, precision):
        yield rows.with_columns(refusal=pl.lit(f"{device.name} has no fp8 arithmetic", TEXT))
        return
    plans, costs = PlanArrays.of(rows), OperationCosts(device, precision, models, cluster, framework)
    operations = step_operations(plans, costs)
    known = np.isfinite(schedule(plans, operations).step)
    if known.all():
        yield PlanGroup(rows, plans, operations, costs)
        return
    yield rows.filter(~known).with_columns(refusal=pl.lit(costs.what_is_missing(), TEXT))
    if known.any():
        yield from _cost_group(rows.filter(known), models, catalogue)
