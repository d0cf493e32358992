"""Plans in groups that share their operation costs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from calib.calibrate.model_set import ModelSet
from calib.forecast.scenario.columns import NARROW, peak_tflops
from calib.forecast.step.config_arrays import Flags, Floats, PlanArrays
from calib.forecast.step.layer_costs import PRIOR_WIDTHS, step_operations
from calib.forecast.step.op_costs import OperationCosts
from calib.forecast.step.operation import Operations
from calib.forecast.step.schedule import parameters_used, schedule
from calib.warehouse.columns import TEXT
from calib.warehouse.devices import Catalogue

DIFFERENCE = 1e-5


@dataclass(frozen=True)
class PlanGroup:
    """Resolved plans with their operations."""

    rows: pl.DataFrame
    plans: PlanArrays
    all_operations: Operations  # the same records in every group, though some take no time
    costs: OperationCosts

    @cached_property
    def operations(self) -> Operations:
        """Those that take time in some plan."""
        return {name: [each for each in phase if each.uncorrected.any()] for name, phase in self.all_operations.items()}

    def only(self, kept: Flags) -> "PlanGroup":
        """Some of the plans."""
        if kept.all():
            return self
        plans, operations = _map_arrays(lambda arrays: arrays[0][..., kept], [[self.plans, self.all_operations]])
        return PlanGroup(self.rows.filter(kept), plans, operations, self.costs)

    def log_times(self, theta: Floats) -> tuple[Floats, Floats]:
        """The logarithm of each plan's step time, and its gradient in the correction. Each plan may have its own."""
        trials = np.atleast_2d(theta) + DIFFERENCE * np.eye(1 + len(PRIOR_WIDTHS))[self._trials, None, 1:]
        values = np.log(schedule(self.plans, self.operations, trials).step)
        gradient = np.zeros((1 + len(PRIOR_WIDTHS), len(self.rows)))
        gradient[self._trials] = (values - values[0]) / DIFFERENCE
        return values[0], gradient[1:].T

    @cached_property
    def _trials(self) -> list[int]:
        """0, and the place from 1 of each parameter that matters to these plans."""
        used = parameters_used(self.plans, self.operations)
        return [0, *(place for place, name in enumerate(PRIOR_WIDTHS, 1) if name in used)]


def joined(groups: Sequence[PlanGroup]) -> PlanGroup:
    """Several groups as one, to be scheduled at once. Its `costs` are the first one's."""
    trees = [[group.plans, group.all_operations] for group in groups]
    plans, operations = _map_arrays(lambda arrays: np.concatenate(arrays, axis=-1), trees)
    return PlanGroup(pl.concat(group.rows for group in groups), plans, operations, groups[0].costs)


def _map_arrays(combine: Callable[[Sequence[Any]], Any], trees: Sequence[Any]) -> Any:
    """Nested records of one form, with the arrays at each place combined."""
    first = trees[0]
    if isinstance(first, np.ndarray):
        return combine(trees)
    if isinstance(first, list):
        return [_map_arrays(combine, items) for items in zip(*trees, strict=True)]
    if isinstance(first, dict):
        return {key: _map_arrays(combine, [tree[key] for tree in trees]) for key in first}
    if names := getattr(first, "__dataclass_fields__", None):
        return type(first)(**{name: _map_arrays(combine, [getattr(tree, name) for tree in trees]) for name in names})
    return first


def cost_plans(
    plans: pl.DataFrame, models: ModelSet | None, catalogue: Catalogue, *, peaks_only: bool = False
) -> tuple[list[PlanGroup], pl.DataFrame]:
    """The resolved plans that can be costed, in groups, and the others, each with its `refusal`."""
    costed, refused = [], [plans.filter(pl.col("refusal").is_not_null())]
    modelled = pl.col("device").is_in(sorted({series.device for series in models.series} if models else ()))
    labels = (pl.when(modelled).then(name).alias(f"{name} of models") for name in ("cluster", "framework"))
    groups = plans.filter(pl.col("refusal").is_null()).group_by("device", "precision", *labels, maintain_order=True)
    for (name, precision, cluster, framework), rows in groups:
        costs = OperationCosts(catalogue.resolve(name), precision, models, (cluster, framework), peaks_only=peaks_only)
        for result in _cost_group(rows.select(plans.columns), costs):
            (costed.append(result) if isinstance(result, PlanGroup) else refused.append(result))
    return costed, pl.concat(refused)


def _cost_group(rows: pl.DataFrame, costs: OperationCosts) -> Iterator[PlanGroup | pl.DataFrame]:
    device, precision = costs.device, costs.precision
    if precision in NARROW and device.peak_tflops and not peak_tflops(device, precision):
        yield rows.with_columns(refusal=pl.lit(f"{device.name} has no {precision} arithmetic", TEXT))
        return
    plans = PlanArrays.of(rows)
    group = PlanGroup(rows, plans, step_operations(plans, costs), costs)
    known = np.isfinite(schedule(plans, group.operations).step)
    if not known.all():
        yield rows.filter(~known).with_columns(refusal=pl.lit(costs.what_is_missing(), TEXT))
    if known.any():
        yield group.only(known)
