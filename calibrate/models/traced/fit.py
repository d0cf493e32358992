"""From traced calls to the pooled model, and to each call's time as the others predict it."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from calib.calibrate.models.design import datasheet_rates
from calib.calibrate.models.model import INTERVAL_SIDES
from calib.calibrate.models.physics import Array, Flags, Indices
from calib.calibrate.models.shape_arrays import Shapes
from calib.calibrate.models.traced.design import CONSTANT, NAME, PARTS, design_calls, group_of
from calib.calibrate.models.traced.model import CALL_COLUMNS, Place, TracedDevice, TraceModel, Weights, rate_log_sd
from calib.calibrate.models.traced.regression import (
    CALL_LOG_SD,
    JOB_LOG_SD,
    OPAQUE_CALL_LOG_SD,
    CallCorrection,
    evaluate,
    fit_weights,
    jitter_variance,
    part_variances,
)
from calib.calibrate.models.validation import COVERAGE
from calib.warehouse.columns import SHAPE_COLUMNS, conform
from calib.warehouse.devices import Device
from calib.warehouse.operations import in_family
from calib.warehouse.traits import OPAQUE_OPS

PLACE = ("device", "cluster", "framework")
# The deviations of the weights' normal priors, for any trait and for an opaque operator's name.
SHARED_SDS, DEVICE_SDS = (0.25, 0.7), (0.15, 0.5)
PLACE_SD = 0.1
FOLDS = 10
TWINS_PER_OCTAVE = 4
MOST_FITTED_CALLS = 20_000  # more add nothing to the weights
# Standard deviations in half a 90% interval, as held-out calls of the public traces gave them. They count as this many
# of the warehouse's own held-out calls.
USUAL_REACH, USUAL_OPAQUE_REACH, USUAL_REACH_CALLS = 2.5, 6.0, 30
WEIGHT_DIGITS = 6

Scope = tuple[str, object]  # whose weights these are: all devices', one device's, one place's or one job's


class TracedCalls:
    """Calls as arrays. The frame has the PLACE, `timing`, and the CALL_COLUMNS other than `place`."""

    def __init__(self, calls: pl.DataFrame, devices: Mapping[str, Device]) -> None:
        self.timing, self.devices = calls["timing"][0], devices
        self.places = calls.select(PLACE).unique(maintain_order=True)
        numbered = calls.join(self.places.with_row_index("place"), PLACE, nulls_equal=True, maintain_order="left")
        self.frame = conform(numbered, CALL_COLUMNS).with_row_index("row")
        self.log_us = np.log(calls["time_us"].to_numpy())
        self.opaque = calls["op"].is_in(OPAQUE_OPS).to_numpy()
        self.variances = np.where(self.opaque, OPAQUE_CALL_LOG_SD, CALL_LOG_SD) ** 2 + jitter_variance(self.log_us)
        self._by_op = self._rows_by(pl.col("op"))
        self._by_group = self._rows_by(pl.col("op").replace({op: group_of(op) for op in calls["op"].unique()}))
        self._design()

    def _rows_by(self, key: pl.Expr) -> dict[tuple[str, str], Indices]:
        groups = self.frame.group_by("device", key, maintain_order=True).agg("row")
        return {(device, name): np.array(rows) for device, name, rows in groups.iter_rows()}

    def _design(self) -> None:
        from scipy import sparse

        self.start_us, self.kinds = np.empty((len(self.frame), len(PARTS))), np.empty(len(self.frame), dtype=object)
        self.features = np.empty(len(self.frame), dtype=object)
        self.columns: dict[tuple[Scope, str], int] = {}
        entries = []
        for calls in self.frame.partition_by("place", "op", "dtype"):
            device, place, op, dtype = calls.select("device", "place", "op", "dtype").row(0)
            design = design_calls(
                Shapes.of(calls), op, dtype, datasheet_rates(self.devices[device], dtype), self.timing
            )
            rows, jobs = calls["row"].to_numpy().astype(int), calls["job"].to_numpy()
            self.start_us[rows], self.kinds[rows] = design.start_us, design.kinds
            self.features[rows] = np.fromiter(design.features, dtype=object)
            for name, values in design.traits.items():
                scopes: dict[Scope, Flags] = dict.fromkeys([("all", None), ("device", device)], values != 0)
                if name[2:] == group_of(op):
                    scopes |= {("place", place): values != 0, **{("job", job): jobs == job for job in np.unique(jobs)}}
                for scope, has in scopes.items():
                    column = self.columns.setdefault((scope, name), len(self.columns))
                    cells = len(PARTS) * rows[has] + PARTS.index(name[0])
                    entries.append((values[has], cells, np.full(len(cells), column)))
        values, *where = map(np.concatenate, zip(*entries, strict=True))
        self.traits = sparse.csr_array((values, tuple(where)), shape=(self.start_us.size, len(self.columns)))
        self.prior_sds = np.array([self._prior_sd(*column) for column in self.columns])

    def _prior_sd(self, scope: Scope, name: str) -> float:
        kind, is_name = scope[0], name[2:].startswith(NAME)
        if kind == "device" and name[2:] == CONSTANT:
            return rate_log_sd(self.devices[str(scope[1])])
        return {"all": SHARED_SDS[is_name], "device": DEVICE_SDS[is_name], "place": PLACE_SD, "job": JOB_LOG_SD}[kind]

    def weights(self, known: Flags) -> Array:
        """The weights that some of the calls give. A new job has none of its own."""
        rows = np.flatnonzero(known)[:: 1 + len(known) // MOST_FITTED_CALLS]
        if not len(rows):
            return np.zeros(len(self.columns))
        traits = self.traits[(len(PARTS) * rows[:, None] + np.arange(len(PARTS))).ravel()]
        weights = fit_weights(traits, self.start_us[rows], self.log_us[rows], self.variances[rows], self.prior_sds)
        return weights.round(WEIGHT_DIGITS) * [kind != "job" for (kind, _), _ in self.columns]

    def _log_scales(self, weights: Array) -> Array:
        log_scales: Array = (self.traits @ weights).reshape(self.start_us.shape)
        return log_scales

    def _part_variances(self, shares: Array, known: Flags) -> dict[tuple[str, str], Array]:
        return {
            key: part_variances(shares[kept], self.variances[kept], rate_log_sd(self.devices[key[0]]))
            for key, rows in self._by_group.items()
            for kept in [rows[known[rows]]]
        }

    def predict_held_out(self, known: Flags) -> tuple[Array, Array]:
        """The log times of the calls that aren't `known`, and their deviations, from those that are."""
        log_scales = self._log_scales(self.weights(known))
        fitted = evaluate(self.start_us, log_scales)
        variances, residuals = self._part_variances(fitted.slopes, known), self.log_us - fitted.log_us
        log_us, log_sd = np.empty((2, len(known)))
        for (device, op), rows in self._by_op.items():
            kept, features = known[rows], np.stack(list(self.features[rows]))
            if len(asked := rows[~kept]):
                correction = CallCorrection(
                    features[kept], *(each[rows[kept]] for each in (self.kinds, residuals, self.log_us))
                )
                base = evaluate(self.start_us[asked], log_scales[asked])
                found = correction.at(features[~kept], self.kinds[asked], base, variances[device, group_of(op)])
                log_us[asked], log_sd[asked] = found
        return log_us[~known], log_sd[~known]

    def folds(self, seed: int) -> Indices:
        """Each call's fold. Twins share one, on every device and in every dtype, or they would predict each other."""
        sizes = (TWINS_PER_OCTAVE * pl.col(name).cast(pl.Float64).log(2) for name in SHAPE_COLUMNS)
        kind = pl.when(in_family("memory")).then("operator").otherwise("op")
        twins = self.frame.select(pl.struct(kind, *(size.round().alias(f"{at}") for at, size in enumerate(sizes))))
        groups = twins.to_series().rank("dense").to_numpy() - 1
        folds: Indices = (np.random.default_rng(seed).permutation(groups.max() + 1) % FOLDS)[groups]
        return folds

    def model(self, reach: float, opaque_reach: float) -> TraceModel:
        """The model of all the calls."""
        everything = np.ones(len(self.frame), dtype=bool)
        weights, by_scope = self.weights(everything), dict[Scope, Weights]()
        for (scope, name), weight in zip(self.columns, weights.tolist(), strict=True):
            by_scope.setdefault(scope, {})[name] = weight
        variances = self._part_variances(evaluate(self.start_us, self._log_scales(weights)).slopes, everything)
        devices = {
            name: TracedDevice(
                datasheet=self.devices[name],
                weights=by_scope["device", name],
                part_variances={group: tuple(its.tolist()) for (of, group), its in variances.items() if of == name},
            )
            for name in self.places["device"]
        }
        places = [Place(**row, weights=by_scope["place", at]) for at, row in enumerate(self.places.to_dicts())]
        calls = {column.name: column.to_list() for column in self.frame.select(*CALL_COLUMNS) if column.count()}
        return TraceModel(
            timing=self.timing,
            weights=by_scope["all", None],
            devices=devices,
            places=places,
            reach=reach,
            opaque_reach=opaque_reach,
            calls=calls,
        )


def _reach(scores: Array, usual: float) -> float:
    """The standard deviations that hold 90% of held-out calls. A few calls barely move it from the usual."""
    found = float(np.quantile(scores, COVERAGE)) if len(scores) else usual
    return (len(scores) * found + USUAL_REACH_CALLS * usual) / (len(scores) + USUAL_REACH_CALLS)


def fit_and_validate_traces(
    calls: pl.DataFrame, devices: Mapping[str, Device], *, seed: int = 0
) -> tuple[TraceModel, pl.DataFrame]:
    """The model, and each call's `predicted_us`, `low_us` and `high_us` when it and its twins were held out."""
    problem = TracedCalls(calls, devices)
    folds, (log_us, log_sd) = problem.folds(seed), np.empty((2, len(calls)))
    for fold in np.unique(folds):
        log_us[folds == fold], log_sd[folds == fold] = problem.predict_held_out(folds != fold)
    scores = np.abs(log_us - problem.log_us) / log_sd
    reach, opaque_reach = (
        _reach(scores[~problem.opaque], USUAL_REACH),
        _reach(scores[problem.opaque], USUAL_OPAQUE_REACH),
    )
    log_half_width = np.where(problem.opaque, opaque_reach, reach) * log_sd
    times_us = {name: np.exp(log_us + side * log_half_width) for name, side in INTERVAL_SIDES.items()}
    return problem.model(reach, opaque_reach), pl.DataFrame(times_us)


def refit_without(model: TraceModel, device: str) -> TraceModel:
    """The model that the other devices' calls give, for testing on this one's."""
    places = pl.DataFrame([[getattr(place, name) for name in PLACE] for place in model.places], PLACE, orient="row")
    calls = model.frame.drop("place").hstack(places[model.frame["place"]]).with_columns(timing=pl.lit(model.timing))
    devices = {name: its.datasheet for name, its in model.devices.items()}
    return TracedCalls(calls.filter(pl.col("device") != device), devices).model(model.reach, model.opaque_reach)
