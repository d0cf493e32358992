"""All the models of one calibration, and the predictions that they give together."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import polars as pl

from calib.calibrate.models.model import INTERVAL_SIDES, Prediction
from calib.calibrate.models.physics import Indices
from calib.calibrate.prediction.borrowing import (
    FEW_SHAPES,
    NORMAL_REACH,
    OTHER_OP_LOG_SD,
    blend,
    find_lenders,
    has_datasheet,
    on_another_network,
)
from calib.calibrate.prediction.document import FORMAT, Document, decode_document, format_version
from calib.calibrate.prediction.requests import Faulty, read_requests
from calib.calibrate.prediction.selection import (
    SeriesQuery,
    closest,
    describe_choice,
    describe_guessed_link,
    other_streams,
    share_out,
    stand_ins,
)
from calib.calibrate.prediction.series import FittedSeries, LabelledModel, series_of
from calib.warehouse.columns import TEXT
from calib.warehouse.devices import Catalogue


@dataclass(frozen=True, slots=True)
class _Answer:
    rows: Indices
    prediction: Prediction | None
    basis: str


class ModelSet:
    """Operation models, and the corrections that were learnt from whole runs."""

    def __init__(
        self,
        models: Iterable[LabelledModel],
        catalogue: Catalogue,
        corrections: Iterable[dict[str, Any]] = (),
        *,
        seed: int = 0,
        calibration_id: int | None = None,
    ) -> None:
        self.models = sorted(models, key=_name)
        self.catalogue = catalogue
        self.corrections = list(corrections)
        self.seed = seed
        self.calibration_id = calibration_id
        self.series = [series for labelled in self.models for series in series_of(labelled)]

    @classmethod
    def from_json(cls, text: bytes | str) -> "ModelSet":
        """Read an export."""
        document = decode_document(text)
        catalogue = Catalogue({device.id: device for device in document.devices})
        return cls(document.models, catalogue, document.corrections, seed=document.seed)

    def to_json(self, calib_version: str) -> bytes:
        """Write an export. It carries the catalogue, so that it predicts the same wherever it is read."""
        devices = list(self.catalogue.devices.values())
        document = Document(FORMAT, format_version(), calib_version, self.seed, devices, self.models, self.corrections)
        return msgspec.json.encode(document) + b"\n"

    def find(
        self, op: str, dtype: str | None, device: str, cluster: str | None = None, framework: str | None = None
    ) -> FittedSeries | None:
        """The best-supported series of an operation on this very device, by stored names."""
        request = SeriesQuery(op, dtype, device, cluster, framework)
        found = self._own(request, true_costs=True) or self._own(request, true_costs=False)
        return found[0] if found else None

    def predict(self, table: pl.DataFrame) -> pl.DataFrame:
        """The table with `predicted_us`, its 90% interval, `extrapolated` and `basis`, which explains any null."""
        return self._tabulate(table, self._answer)

    def predict_from_benchmarks(self, table: pl.DataFrame) -> pl.DataFrame:
        """As `predict`, but only from each device's own benchmarks of the operation: never from traces or borrowed."""
        return self._tabulate(table, self._answer_from_benchmarks)

    def _tabulate(
        self, table: pl.DataFrame, answers_to: Callable[[SeriesQuery, pl.DataFrame], Iterator[_Answer]]
    ) -> pl.DataFrame:
        log_us, log_reach, outside = np.full((3, len(table)), np.nan)
        basis = np.empty(len(table), dtype=object)
        for asked in read_requests(table, self.catalogue):
            if isinstance(asked, Faulty):
                basis[asked.rows] = asked.problem
                continue
            for answer in answers_to(asked.request, asked.shapes):
                rows = asked.rows[answer.rows]
                basis[rows] = answer.basis
                if found := answer.prediction:
                    log_us[rows], log_reach[rows], outside[rows] = found.log_us, found.log_reach, found.extrapolated
        with np.errstate(over="ignore"):
            numbers = {name: np.exp(log_us + side * log_reach) for name, side in INTERVAL_SIDES.items()}
        answers = [pl.Series(name, values, nan_to_null=True) for name, values in numbers.items()]
        answers += [pl.Series("extrapolated", outside, nan_to_null=True) > 0, pl.Series("basis", basis.tolist(), TEXT)]
        replaced = {answer.name for answer in answers}
        return pl.DataFrame([*(column for column in table if column.name not in replaced), *answers])

    def _on_device(self, request: SeriesQuery, *, true_costs: bool) -> list[FittedSeries]:
        here = (each for each in self.series if each.device == request.device and each.is_true_cost == true_costs)
        return [series for series in here if request.accepts_labels(series)]

    def _own(self, request: SeriesQuery, *, true_costs: bool) -> list[FittedSeries]:
        """The device's series that may answer, in order of preference."""
        pool = self._on_device(request, true_costs=true_costs)
        nearest = closest(request, pool)
        if nearest and nearest[0].shapes < FEW_SHAPES and nearest[0].dtype == request.dtype:
            return nearest + stand_ins(request, pool)
        return nearest

    def _answer_from_benchmarks(self, request: SeriesQuery, shapes: pl.DataFrame) -> Iterator[_Answer]:
        pool = [each for each in self._on_device(request, true_costs=True) if each.is_benchmark]
        if candidates := closest(request, [series for series in pool if series.op == request.op]):
            for series, rows in share_out(shapes, candidates):
                yield _Answer(rows, series.model.predict(shapes[rows]), describe_choice(request, series))
        else:
            yield _Answer(np.arange(len(shapes)), None, f"no benchmark of {request.op} on {request.device}")

    def _answer(self, request: SeriesQuery, shapes: pl.DataFrame) -> Iterator[_Answer]:
        """From the device's true costs; else from other devices' true costs; else from its inexact times."""
        everything = np.arange(len(shapes))
        candidates = self._own(request, true_costs=True)
        # If another place has measured this on the device, the label is more likely mistyped than new.
        if not (candidates or self._own(SeriesQuery(request.op, request.dtype, request.device), true_costs=True)):
            candidates = other_streams(request, self._on_device(request, true_costs=True))
            if not candidates and (lenders := find_lenders(request, self.series, self.catalogue)):
                basis = f"not measured on {request.device}: borrowed from {lenders.names}, scaled by the datasheets"
                yield _Answer(everything, on_another_network(lenders.predict(shapes), shapes), basis)
                return
        candidates = (
            candidates
            or self._own(request, true_costs=False)
            or other_streams(request, self._on_device(request, true_costs=False))
        )
        if not candidates:
            yield _Answer(everything, None, self._why_not(request))
            return
        for series, rows in share_out(shapes, candidates):
            guessed = series.model.on_unmeasured_link(shapes)[rows]
            for part in filter(len, (rows[~guessed], rows[guessed])):
                yield _Answer(
                    part, *self._from_series(request, series, shapes if len(part) == len(shapes) else shapes[part])
                )

    def _from_series(self, request: SeriesQuery, series: FittedSeries, shapes: pl.DataFrame) -> tuple[Prediction, str]:
        prediction, basis = series.model.predict(shapes), describe_choice(request, series)
        if series.model.on_unmeasured_link(shapes).any():
            return prediction, f"{basis}; {describe_guessed_link(series)}"
        if series.model.family == "memory" and series.op != request.op:
            return prediction.doubted(NORMAL_REACH * OTHER_OP_LOG_SD), basis
        if len(series.model.time_us) < FEW_SHAPES and series.is_true_cost and not prediction.measured.all():
            lenders = find_lenders(SeriesQuery(request.op, series.dtype, request.device), self.series, self.catalogue)
            if lenders:
                basis += f"; few shapes, so unmeasured ones are partly borrowed from {lenders.names}"
                return blend(prediction, series, lenders, shapes), basis
        return prediction, basis

    def _why_not(self, request: SeriesQuery) -> str:
        wanted = f"no model of {' '.join(filter(None, (request.op, request.dtype)))} on {request.device}"
        others = closest(request, [series for series in self.series if series.device == request.device])
        if others:
            asked = (("cluster", request.cluster), ("framework", request.framework))
            labels = " and ".join(f"{name} {value}" for name, value in asked if value)
            return f"{wanted} with {labels}; there is {', '.join(series.label for series in others)}"
        if has_datasheet(self.catalogue.resolve(request.device), request.op, request.dtype):
            return f"{wanted}, and no other device has {FEW_SHAPES} such shapes to lend"
        return f"{wanted}, and it has no datasheet figures for borrowing one; add them in calib.toml"


def _name(labelled: LabelledModel) -> tuple[str, ...]:
    model = labelled.model
    parts = (labelled.device, model.family, model.dtype, labelled.cluster, labelled.framework, labelled.timing)
    return (*(part or "" for part in parts), str(model.shapes["op"][0]))
