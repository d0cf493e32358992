"""All the models of one calibration, and the predictions that they give together."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from math import isnan
from typing import Any

import msgspec
import numpy as np
import polars as pl

from calib.calibrate.models.model import INTERVAL_SIDES
from calib.calibrate.models.shape_arrays import Shapes
from calib.calibrate.models.traced import TraceModel
from calib.calibrate.prediction.answers import Answer, Answerer
from calib.calibrate.prediction.document import FORMAT, Document, StoredModel, decode_document, format_version
from calib.calibrate.prediction.requests import Cells, InvalidRows, read_requests
from calib.calibrate.prediction.selection import SeriesQuery
from calib.calibrate.prediction.series import FittedSeries, LabelledModel, series_of, traced_series_of
from calib.calibrate.prediction.spread import Spreads
from calib.warehouse.columns import FLAG, REAL, TEXT
from calib.warehouse.devices import Catalogue

ANSWER_COLUMNS = {**dict.fromkeys(INTERVAL_SIDES, REAL), "extrapolated": FLAG, "basis": TEXT}
_SIDES = np.array([[float(side)] for side in INTERVAL_SIDES.values()])

Answers = Callable[[SeriesQuery, Shapes], Iterator[Answer]]


class ModelSet:
    """Operation models, and the corrections that were learnt from whole runs."""

    def __init__(
        self,
        models: Iterable[StoredModel],
        catalogue: Catalogue,
        corrections: Iterable[dict[str, Any]] = (),
        *,
        seed: int = 0,
        calibration_id: int | None = None,
    ) -> None:
        self.stored = list(models)
        self.models = sorted((each for each in self.stored if isinstance(each, LabelledModel)), key=_name)
        self.trace_models = sorted(
            (each for each in self.stored if isinstance(each, TraceModel)), key=lambda pool: pool.timing
        )
        self.spreads = next((each for each in self.stored if isinstance(each, Spreads)), Spreads())
        self.catalogue = catalogue
        self.corrections = list(corrections)
        self.seed = seed
        self.calibration_id = calibration_id
        self.series = [series for labelled in self.models for series in series_of(labelled)]
        self.series += [series for pool in self.trace_models for series in traced_series_of(pool)]
        self._answerer = Answerer(self.series, catalogue, self.spreads)

    @classmethod
    def from_json(cls, text: bytes | str) -> "ModelSet":
        """Read an export."""
        document = decode_document(text)
        catalogue = Catalogue({device.id: device for device in document.devices})
        models: list[StoredModel] = [*document.models, *document.trace_models, document.spreads]
        return cls(models, catalogue, document.corrections, seed=document.seed)

    def to_json(self, calib_version: str) -> bytes:
        """Write an export. It carries the catalogue, so that it predicts the same wherever it is read."""
        devices = list(self.catalogue.devices.values())
        header = (FORMAT, format_version(), calib_version, self.seed)
        document = Document(*header, devices, self.models, self.corrections, self.trace_models, self.spreads)
        return msgspec.json.encode(document) + b"\n"

    def find(
        self, op: str, dtype: str | None, device: str, cluster: str | None = None, framework: str | None = None
    ) -> FittedSeries | None:
        """The best-supported series of an operation on this very device, by stored names."""
        request = SeriesQuery(op, dtype, device, cluster, framework)
        found = self._answerer.own(request, true_costs=True) or self._answerer.own(request, true_costs=False)
        return found[0] if found else None

    def predict(self, table: pl.DataFrame) -> pl.DataFrame:
        """The table with `predicted_us`, its 90% interval, `extrapolated` and `basis`, which explains any null."""
        return self._tabulate(table, self._answerer.answer)

    def predict_from_benchmarks(self, table: pl.DataFrame) -> pl.DataFrame:
        """As `predict`, but only from each device's own benchmarks of the operation: never from traces or borrowed."""
        return self._tabulate(table, self._answerer.from_benchmarks)

    def predict_one(self, shape: Mapping[str, object]) -> dict[str, Any]:
        """What `predict` adds to a table of one row, without the cost of a frame."""
        columns = self._answer({name: [cell] for name, cell in shape.items()}, self._answerer.answer)
        return {name: cell for name, [cell] in columns.items()}

    def _tabulate(self, table: pl.DataFrame, answers_to: Answers) -> pl.DataFrame:
        answers = pl.DataFrame(self._answer(table.to_dict(), answers_to), ANSWER_COLUMNS)
        return pl.DataFrame([*(column for column in table if column.name not in ANSWER_COLUMNS), *answers])

    def _answer(self, table: Mapping[str, Cells], answers_to: Answers) -> dict[str, list[Any]]:
        requests = list(read_requests(table, self.catalogue))
        log_us, log_half_width, outside = np.full((3, len(table["op"])), np.nan)
        basis = np.empty(len(log_us), dtype=object)
        for asked in requests:
            if isinstance(asked, InvalidRows):
                basis[asked.rows] = asked.problem
                continue
            for answer in answers_to(asked.request, asked.shapes):
                rows = asked.rows[answer.rows]
                basis[rows] = answer.basis
                if found := answer.prediction:
                    log_us[rows], log_half_width[rows] = found.log_us, found.log_half_width
                    outside[rows] = found.octaves_outside
        with np.errstate(over="ignore"):
            times_us = zip(INTERVAL_SIDES, np.exp(log_us + _SIDES * log_half_width).tolist(), strict=True)
        return {
            **{name: [None if isnan(cell) else cell for cell in cells] for name, cells in times_us},
            "extrapolated": [None if isnan(octaves) else octaves > 0 for octaves in outside.tolist()],
            "basis": basis.tolist(),
        }


def _name(labelled: LabelledModel) -> tuple[str, ...]:
    model = labelled.model
    parts = (labelled.device, model.family, model.dtype, labelled.cluster, labelled.framework, labelled.timing)
    return (*(part or "" for part in parts), str(model.shapes["op"][0]))
