"""Which device work is communication, and which collective each piece of it belongs to."""

from functools import cached_property

import polars as pl

from calib.ingest.spool import Spool
from calib.ingest.trace.nesting import best_per_point
from calib.ingest.trace.operators.calls import Describer
from calib.ingest.trace.operators.collectives import describe_batch, detail, retyped
from calib.ingest.trace.operators.inputs import UNKNOWN_DTYPE, Call
from calib.ingest.trace.timeline import Role
from calib.warehouse.columns import TEXT
from calib.warehouse.operations import COLLECTIVES

_DEVICE_COPY = "^Memcpy (?:DtoD|PtoP)"
_EVENT = ("label", "signature")
_LAUNCH = ("thread", "start")


class Collectives:
    """Finds the collectives of one trace."""

    def __init__(self, describer: Describer, linked: Spool) -> None:
        self._describer, self._timeline, self._linked = describer, describer.timeline, linked

    def find(self, kernels: pl.DataFrame, pairs: pl.DataFrame) -> pl.Series:
        """Whether each kernel or copy communicates: by its name, by its arguments, or by the range that launched it.

        `pairs` are the ranges around the launches, whose `point` is a row of `kernels`.
        """
        timeline, describer = self._timeline, self._describer
        around = pairs.filter("whole").with_columns(communicates=describer.communicates())
        around = around.filter(pl.col("point").is_in(pl.col("point").filter(pl.col("communicates")).implode()))
        direct = best_per_point(around).filter("communicates")["point"]
        # Symmetric memory drives the copy engines through `aten::copy_`. NCCL's callers use that to flatten lists.
        driven = around.filter(timeline.named("^symm_mem::"))["point"]
        by_library = pairs.filter(pl.lit(kernels["library"]).gather(pl.col("point")))["range"]
        beside = around.filter("communicates", pl.col("range").is_in(by_library.implode()))["point"]

        def among(points: pl.Series) -> pl.Expr:
            return pl.col("kernel").is_in(points.implode())

        copies = timeline.named(_DEVICE_COPY) & (among(direct) | among(driven)) & ~among(beside)
        sends = describer.communicates() | timeline.carries_collective() | (among(direct) & ~pl.col("multiplies"))
        return kernels.select(pl.when("copy").then(copies).otherwise(sends)).to_series()

    def owners(self, pairs: pl.DataFrame) -> pl.DataFrame:
        """Of the ranges around each launch, the one that tells most: with its `detail`, and what is `stated` of it."""
        calls = {event: self._describer.collective(*event) for event in pairs.select(_EVENT).unique().iter_rows()}
        told = pl.DataFrame(
            [
                (*event, detail(call), call.dtype if call and call.dtype != UNKNOWN_DTYPE else None)
                for event, call in calls.items()
            ],
            {"label": pl.UInt32, "signature": pl.UInt32, "detail": pl.Int8, "dtype": TEXT},
            orient="row",
        )
        # A list of tensors has no type, but a range inside or around it may.
        pairs = pairs.join(told, on=_EVENT).with_columns(
            lent=pl.when(pl.col("dtype").is_null()).then(pl.col("dtype").min().over("point"))
        )
        best = best_per_point(pairs, pl.col("whole"), pl.col("detail"))
        stated = [
            self._describer.state(retyped(call, dtype)) if dtype and (call := calls[label, signature]) else 0
            for label, signature, dtype in best.select(*_EVENT, "lent").iter_rows()
        ]
        return best.with_columns(stated=pl.Series(stated, dtype=pl.UInt32))

    def explain(self, rows: pl.DataFrame) -> pl.DataFrame:
        """State the collectives that no range around their launch describes, where something else does.

        Adds `batch`: whether a kernel serves calls that were queued before its launch.
        """
        unexplained = rows.filter("collective", ~pl.col("described"))
        facts = unexplained.select("kernel", *_LAUNCH, "library", "rule_op", pl.col("range").is_not_null())
        stated = {}
        for kernel, thread, start, library, op, owned in facts.iter_rows():
            if library and (batch := self._batches.get((thread, start))):
                stated[kernel] = self._describer.state(batch)
            elif owned and op in COLLECTIVES and not library:
                cause = "a custom collective kernel, whose size is data"
                stated[kernel] = self._describer.state(Call(op, excluded=cause, gap="unknown_work"))
        found = pl.col("kernel").replace_strict(stated, default=None, return_dtype=pl.UInt32)
        return rows.with_columns(stated=pl.coalesce(found, "stated"), batch=pl.col("library") & found.is_not_null())

    @cached_property
    def _batches(self) -> dict[tuple[int, int], Call | None]:
        """By the launch that served them: the calls that were queued to be launched together."""
        timeline, library = self._timeline, self._describer.kind("library")
        launches = self._linked.collect(lambda rows: rows.filter(library).select(*_LAUNCH, launched="start"))
        calls = timeline.spans[Role.OPERATOR].collect(lambda spans: spans.filter(timeline.carries_collective()))
        served = calls.sort("start").join_asof(
            launches.drop_nulls().sort("start"), on="start", by="thread", strategy="forward", check_sortedness=False
        )
        queued = served.filter(pl.col("launched") > pl.col("end")).group_by("thread", "launched").agg("signature")
        return {
            (thread, launched): describe_batch(list(map(timeline.args, signatures)), self._describer.envelope)
            for thread, launched, signatures in queued.iter_rows()
        }
