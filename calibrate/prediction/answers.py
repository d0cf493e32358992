"""The order in which a request is answered: a call's own repeats, the device's models, then other devices'."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from calib.calibrate.models.model import NORMAL_REACH, Prediction
from calib.calibrate.models.physics import Indices
from calib.calibrate.models.shape_arrays import Shapes
from calib.calibrate.prediction.borrowing import (
    FEW_SHAPES,
    OTHER_OP_LOG_SD,
    blend,
    find_lenders,
    has_datasheet,
    on_another_network,
)
from calib.calibrate.prediction.selection import (
    SeriesQuery,
    assign_series,
    closest,
    describe_choice,
    describe_guessed_link,
    nearer_to_jobs,
    other_streams,
    stand_ins,
)
from calib.calibrate.prediction.series import FittedSeries
from calib.calibrate.prediction.spread import Spreads
from calib.warehouse.devices import Catalogue
from calib.warehouse.operations import FAMILIES


@dataclass(frozen=True, slots=True)
class Answer:
    """Some rows of a request, and where their prediction comes from, or why there is none."""

    rows: Indices
    prediction: Prediction | None
    basis: str


@dataclass(frozen=True, slots=True)
class _Plan:
    """The series that a request may draw on, whatever its shapes."""

    with_repeats: list[FittedSeries]
    true_costs: list[FittedSeries]
    nearest: list[FittedSeries]  # of those
    from_jobs: list[FittedSeries]  # if it names a timing that jobs have measured: the nearest of theirs
    others: list[FittedSeries]  # and then the nearest of the rest


class Answerer:
    """Chooses the series that answer for each shape."""

    def __init__(self, series: Sequence[FittedSeries], catalogue: Catalogue, spreads: Spreads) -> None:
        self._series, self._catalogue, self._spreads = series, catalogue, spreads
        self._by_device: dict[str, list[FittedSeries]] = {}
        for each in series:
            self._by_device.setdefault(each.device, []).append(each)
        self._plans: dict[SeriesQuery, _Plan] = {}  # a simulator asks the same of many shapes, one at a time

    def answer(self, request: SeriesQuery, shapes: Shapes) -> Iterator[Answer]:
        """Every row, once."""
        left, plan = np.arange(len(shapes)), self._plans.get(request) or self._plan(request)
        for series in plan.with_repeats:
            traced = series.model.has_measured(shapes.take(left))
            if len(rows := left[traced]):
                basis = f"{describe_choice(request, series)}; from the call's own repeats"
                yield Answer(rows, series.model.predict(shapes.take(rows)), basis)
            if not len(left := left[~traced]):
                return
        yield from self._from_models(request, plan, shapes, left)

    def from_benchmarks(self, request: SeriesQuery, shapes: Shapes) -> Iterator[Answer]:
        """Every row, from nothing but the device's benchmarks of the operation."""
        pool = [each for each in self._on_device(request, true_costs=True) if each.is_benchmark]
        if candidates := closest(request, [series for series in pool if series.op == request.op]):
            for series, rows in assign_series(shapes, candidates):
                yield Answer(rows, series.model.predict(shapes.take(rows)), describe_choice(request, series))
        else:
            yield Answer(np.arange(len(shapes)), None, f"no benchmark of {request.op} on {request.device}")

    def own(self, request: SeriesQuery, *, true_costs: bool) -> list[FittedSeries]:
        """The device's series that may answer, in order of preference."""
        return _candidates(request, self._on_device(request, true_costs=true_costs))

    def _plan(self, request: SeriesQuery) -> _Plan:
        pool = self._on_device(request, true_costs=True)
        own = [each for each in pool if request.timing and each.op == request.op and each.is_from_jobs]
        from_jobs = _candidates(request, own)
        others = _candidates(request, [each for each in pool if not each.is_from_jobs]) if from_jobs else []
        self._plans[request] = _Plan(self._with_repeats(request), pool, _candidates(request, pool), from_jobs, others)
        return self._plans[request]

    def _on_device(self, request: SeriesQuery, *, true_costs: bool) -> list[FittedSeries]:
        here = self._by_device.get(request.device, [])
        return [series for series in here if series.is_true_cost == true_costs and request.accepts_labels(series)]

    def _with_repeats(self, request: SeriesQuery) -> list[FittedSeries]:
        """The series that may have seen these very calls in a job, those with just the request's labels first."""
        timing = "host" if request.timing == "host" else "kernel"
        found = [
            series
            for series in self._by_device.get(request.device, [])
            if (series.op, series.dtype, series.timing) == (request.op, request.dtype, timing)
            if request.accepts_labels(series)
            if (series.is_from_jobs if request.is_from_a_job else series.is_pooled and request.timing != "benchmark")
        ]
        labels = (request.cluster, request.framework)
        return sorted(found, key=lambda series: ((series.cluster, series.framework) != labels, -series.shapes))

    def _from_models(self, request: SeriesQuery, plan: _Plan, shapes: Shapes, rows: Indices) -> Iterator[Answer]:
        """From the device's true costs; else from other devices' true costs; else from its inexact times."""
        pool, from_jobs, others = plan.true_costs, plan.from_jobs, plan.others
        if request.is_from_a_job and from_jobs and others:
            near = nearer_to_jobs(shapes.take(rows), from_jobs[0], others[0])
            yield from self._from_candidates(request, from_jobs, shapes, rows[near])
            yield from self._from_candidates(request, others, shapes, rows[~near])
            return
        candidates = others if others and request.timing == "benchmark" else plan.nearest
        # If another place has measured this on the device, the label is more likely mistyped than new.
        if not (candidates or self.own(SeriesQuery(request.op, request.dtype, request.device), true_costs=True)):
            candidates = other_streams(request, pool)
            if not candidates and (borrowed := self._borrowed(request, shapes.take(rows))):
                yield Answer(rows, *borrowed)
                return
            candidates = candidates or self._pooled(request, pool)
        inexact = [] if candidates else self._on_device(request, true_costs=False)
        if candidates := candidates or _candidates(request, inexact) or other_streams(request, inexact):
            yield from self._from_candidates(request, candidates, shapes, rows)
        else:
            yield Answer(rows, None, self._why_not(request))

    def _borrowed(self, request: SeriesQuery, shapes: Shapes) -> tuple[Prediction, str] | None:
        if (lenders := find_lenders(request, self._series, self._catalogue)) is None:
            return None
        prediction = on_another_network(lenders.predict(shapes), shapes)
        basis = f"not measured on {request.device}: borrowed from {lenders.names}, scaled by the datasheets"
        return self._widened(request, prediction, basis) if lenders.need_spread else (prediction, basis)

    def _pooled(self, request: SeriesQuery, pool: list[FittedSeries]) -> list[FittedSeries]:
        """A traced device with a datasheet has a level in the pooled model, even for work that it never ran."""
        device = self._catalogue.resolve(request.device)
        if request.dtype is None or FAMILIES[request.op] == "collective":
            return []
        traced = [each for each in pool if each.is_pooled and has_datasheet(device, request.op, request.dtype)]
        return [series.serving(request.op, request.dtype) for series in traced[:1]]

    def _from_candidates(
        self, request: SeriesQuery, candidates: list[FittedSeries], shapes: Shapes, rows: Indices
    ) -> Iterator[Answer]:
        if not len(rows):
            return
        for series, chosen in assign_series(shapes.take(rows), candidates):
            guessed = series.model.on_unmeasured_link(shapes)[rows[chosen]]
            for part in filter(len, (rows[chosen[~guessed]], rows[chosen[guessed]])):
                found = self._from_series(request, series, shapes.take(part))
                yield Answer(part, *(self._widened(request, *found) if series.needs_spread else found))

    def _from_series(self, request: SeriesQuery, series: FittedSeries, shapes: Shapes) -> tuple[Prediction, str]:
        if series.op != request.op:
            series = series.serving(request.op, request.dtype or series.dtype)
        series = series.as_wide_as(request.dtype)
        prediction, basis = series.model.predict(shapes), describe_choice(request, series)
        if series.is_pooled:
            return prediction, basis
        if series.model.on_unmeasured_link(shapes).any():
            return prediction, f"{basis}; {describe_guessed_link(series)}"
        if series.model.family == "memory" and series.op != request.op:
            return prediction.as_unmeasured(NORMAL_REACH * OTHER_OP_LOG_SD), basis
        if series.model.shape_count < FEW_SHAPES and series.is_true_cost and not prediction.measured.all():
            wanted = replace(request, dtype=series.dtype, cluster=None, framework=None, timing=None)
            lenders = find_lenders(wanted, self._series, self._catalogue)
            if lenders and lenders.are_well_measured:
                basis += f"; few shapes, so unmeasured ones are partly borrowed from {lenders.names}"
                return blend(prediction, series, lenders, shapes), basis
        return prediction, basis

    def _widened(self, request: SeriesQuery, prediction: Prediction, basis: str) -> tuple[Prediction, str]:
        if not request.is_from_a_job:
            return prediction, basis
        family = FAMILIES[request.op]
        return self._spreads.widened(prediction, family), f"{basis}; {self._spreads.describe(family)}"

    def _why_not(self, request: SeriesQuery) -> str:
        wanted = f"no model of {' '.join(filter(None, (request.op, request.dtype)))} on {request.device}"
        if others := closest(request, self._by_device.get(request.device, [])):
            asked = (("cluster", request.cluster), ("framework", request.framework))
            labels = " and ".join(f"{name} {value}" for name, value in asked if value)
            return f"{wanted} with {labels}; there is {', '.join(series.label for series in others)}"
        if has_datasheet(self._catalogue.resolve(request.device), request.op, request.dtype):
            return f"{wanted}, and no other device has {FEW_SHAPES} such shapes to lend"
        return f"{wanted}, and it has no datasheet figures for borrowing one; add them in calib.toml"


def _candidates(request: SeriesQuery, pool: Sequence[FittedSeries]) -> list[FittedSeries]:
    """The nearest series. Other dtypes back up a small one, unless it already shares their model."""
    nearest = closest(request, pool)
    if nearest and nearest[0].shapes < FEW_SHAPES and nearest[0].dtype == request.dtype:
        return nearest + [each for each in stand_ins(request, pool) if not (each.is_pooled and nearest[0].is_pooled)]
    return nearest
