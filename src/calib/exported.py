"""Exported models, for use inside a simulator. Nothing here opens a warehouse."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import polars as pl

from calib.calibrate.model_set import ModelSet
from calib.ingest.reading import ReadOptions
from calib.ingest.text import decode_text
from calib.options import Decimal, PathLike
from calib.table_input import Cell, Table, one_shape, predict_request
from calib.warehouse.columns import SERIES, TEXT, WHOLE
from calib.warehouse.devices import built_in_catalogue
from calib.warehouse.errors import CalibError, InputError

if TYPE_CHECKING:
    from calib.forecasting import Knowledge

REMEMBERED_SHAPES = 100_000  # a simulator asks for the same few shapes again and again


@dataclass(frozen=True, slots=True)
class Cost:
    """One shape's predicted time, with its 90% interval."""

    predicted_us: float
    low_us: float
    high_us: float
    extrapolated: bool
    basis: str


class Models:
    """The operation models of one calibration, and what it learnt from whole runs."""

    def __init__(self, models: ModelSet, file: Path | None = None) -> None:
        self._models, self._file = models, file
        self._remembered_cost = lru_cache(REMEMBERED_SHAPES)(self._cost)

    def __repr__(self) -> str:
        return f"<calib models of {len(self._models.series)} series>"

    def __reduce__(self) -> tuple[type["Models"], tuple[ModelSet, Path | None]]:
        """A simulator may send its models to worker processes; the memory of shapes stays behind."""
        return Models, (self._models, self._file)

    @property
    def series(self) -> pl.DataFrame:
        """What was measured: one row per series, with its number of `shapes`."""
        schema = {**dict.fromkeys(SERIES, TEXT), "shapes": WHOLE}
        return pl.DataFrame([[getattr(s, name) for name in schema] for s in self._models.series], schema, orient="row")

    def predict(self, table: Table | None = None, **columns: Cell) -> pl.DataFrame:
        """Operations' times with 90% intervals, as `Warehouse.predict` gives them.

        Args:
            table: An operation table, as a file or a frame. Without it, `columns` give one shape.
            columns: `op`, `device`, `dtype`, labels and shape columns. They fill what a table lacks or leaves empty.

        >>> shapes = pl.DataFrame({"m": [128, 256], "n": 2048, "k": 1024})
        >>> len(calib.load_models("models.json").predict(shapes, op="gemm", device="a100", dtype="bf16"))
        2
        """
        return predict_request(self._models, table, columns, ReadOptions())

    def cost(
        self,
        *,
        op: str | None = None,
        device: str | None = None,
        dtype: str | None = None,
        m: int | None = None,
        n: int | None = None,
        k: int | None = None,
        batch: int | None = None,
        heads: int | None = None,
        kv_heads: int | None = None,
        seq_q: int | None = None,
        seq_kv: int | None = None,
        head_dim: int | None = None,
        value_dim: int | None = None,
        causal: bool | None = None,
        window: int | None = None,
        bytes: int | None = None,
        ranks: int | None = None,
        nodes: int | None = None,
        **shape: Cell,
    ) -> Cost:
        """One shape's time, which is remembered for the next call. Raises `CalibError` if no model covers it.

        Args:
            op: The operation, such as `gemm`, `attention` or `all_reduce`.
            device: Its id, name or alias.
            dtype: Such as `bf16`.
            m: GEMM: rows, or tokens.
            n: GEMM: outputs.
            k: GEMM: inputs.
            batch: Products or sequences; 1 if not given.
            heads: Attention: query heads.
            kv_heads: Attention: key heads; `heads` if not given.
            seq_q: Attention: queries in a sequence.
            seq_kv: Attention: keys; `seq_q` if not given.
            head_dim: Attention: the size of a head.
            value_dim: Attention: the size of a value head, if it isn't `head_dim`.
            causal: Attention: its mask.
            window: Attention: a sliding window, if any.
            bytes: A collective's size, or the bytes that a memory-bound operator moves.
            ranks: Collective: its ranks.
            nodes: Collective: its nodes; 1 if not given.
            shape: Any other column of an operation table: `cluster`, `framework`, `timing`, `operator` or a trait.

        >>> cost = calib.load_models("models.json").cost(op="gemm", device="a100", dtype="bf16", m=100, n=2048, k=1024)
        >>> cost.low_us < cost.predicted_us < cost.high_us
        True
        """
        named = {name: cell for name, cell in locals().items() if cell is not None and name not in ("self", "shape")}
        return self._remembered_cost(**named, **shape)

    def forecast(
        self,
        scenario: PathLike | Mapping[str, Any] | None = None,
        *,
        table: PathLike | pl.DataFrame | None = None,
        sweep: bool = False,
        trace: PathLike | None = None,
        map: Mapping[str, str] | None = None,
        set: Mapping[str, object] | None = None,
        decimal: Decimal | None = None,
    ) -> pl.DataFrame:
        """A scenario's figures, or the step time of each row of a run table, as `Warehouse.forecast` gives them.

        Args:
            scenario: A TOML file, or a dictionary of its tables.
            table: A run table, as a file or a frame, in place of a scenario.
            sweep: Give the scenario's step at each batch size instead.
            trace: Write the step's graph to this file, for Perfetto.
            map: The table's own column names, and what calib calls them.
            set: Columns to add to the table, and their value.
            decimal: The table's decimal mark, where it is ambiguous.

        >>> scenario = {
        ...     "model": {"preset": "llama-3-8b"},
        ...     "training": {"seq_len": 8192, "global_batch": 64, "micro_batch": 1},
        ...     "layout": {"sharding": "full_shard"},
        ...     "island": {"gpu": "h100", "nodes": 2},
        ... }
        >>> calib.load_models("models.json").forecast(scenario)["figure"][0]
        'step_time_s'
        """
        from calib.forecasting import forecast

        return forecast(
            self._knowledge, scenario, table=table, sweep=sweep, trace=trace, map=map, set=set, decimal=decimal
        )

    def search(
        self, scenario: PathLike | Mapping[str, Any], *, keep: float = 0.99, plot: PathLike | None = None
    ) -> pl.DataFrame:
        """The deployments that no other beats in both throughput and cost, as `Warehouse.search` gives them.

        Args:
            scenario: A TOML file whose islands are pools of nodes, or a dictionary of its tables.
            keep: The share of the best throughput that the cheapest plan must keep.
            plot: Draw the front in this HTML file.

        >>> calib.load_models("models.json").search("search.toml")["choice"][0].startswith("fastest")
        True
        """
        from calib.forecasting import search

        return search(self._knowledge, scenario, keep=keep, plot=plot)

    @cached_property
    def _knowledge(self) -> "Knowledge":
        """The export's figures for its devices, and today's for devices and figures that it lacks."""
        from calib.forecasting import Knowledge

        known = self._models.catalogue.devices
        catalogue = built_in_catalogue().continuing(known.keys()).extended(msgspec.to_builtins(known), "the export")
        return Knowledge(self._models, catalogue, self._file)

    def _cost(self, **shape: Cell) -> Cost:
        row = self._models.predict_one(one_shape(shape))
        if row["predicted_us"] is None:
            raise CalibError(f"No prediction: {row['basis']}.")
        return Cost(**row)


def load_models(path: str | os.PathLike[str]) -> Models:
    """Read what `calib export` or `calib recalibrate` wrote. It predicts exactly as the warehouse does.

    Args:
        path: The JSON file.

    >>> "gemm" in calib.load_models("models.json").series["op"]
    True
    """
    file = Path(path).expanduser().absolute()
    try:
        return Models(ModelSet.from_json(decode_text(file.read_bytes())), file)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. `calib export PATH` writes such a file.") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
