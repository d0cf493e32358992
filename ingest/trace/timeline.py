"""A trace's events as integer columns: what a profiler's parser produces, and linking and attribution read.

Names and arguments are stored once each, and referred to by number.
"""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import polars as pl

from calib.ingest.spool import SpillStore, Spool
from calib.ingest.trace.kineto.schema import Args, decode_args

NS_PER_US = 1000

DURATION_NS = pl.col("end") - pl.col("start")
# The first start and the last end of some spans. The profiler writes a time that it lost as 0.
BOUNDS = (pl.col("start").filter(pl.col("start") != 0).min(), pl.col("end").max())


class Role(IntEnum):
    """What an event means to calib."""

    OTHER = 0
    OPERATOR = 1
    ANNOTATION = 2
    STEP = 3
    LAUNCH = 4
    KERNEL = 5
    COPY = 6


LABEL_COLUMNS = {
    "category": pl.String, "name": pl.String, "pid": pl.String, "tid": pl.String, "thread": pl.UInt32,
    "role": pl.UInt8, "step": pl.Int64,
}  # fmt: skip


@dataclass(frozen=True)
class Timeline:
    """A trace's complete events.

    `labels` has a row for each distinct category, name and thread. `spans` has, for each role, the `label`, `thread`,
    `start`, `end`, `signature` and `event` (its place in the file) of its events, the `correlation` of launches,
    kernels and copies, and the autograd `node` of the others. `stream_waits` has what the host's calls waited for, if
    the profiler recorded that. Times are in ns, without the base time.
    """

    labels: pl.DataFrame
    spans: dict[Role, Spool]
    signatures: list[bytes]
    events: Spool
    stream_waits: Spool
    timeless_events: int

    @property
    def spill(self) -> SpillStore:
        """Where the events are kept. Tables derived from them can be kept there too."""
        return self.events.spill

    @cached_property
    def markers(self) -> pl.DataFrame:
        """The spans of the steps."""
        return self.spans[Role.STEP].collect()

    @cached_property
    def annotations(self) -> pl.DataFrame:
        """The spans of the annotations. One may last as long as the trace, so all stay in memory."""
        return self.spans[Role.ANNOTATION].collect()

    @cached_property
    def distinct_operators(self) -> pl.DataFrame:
        """Each `label` and `signature` that an operator has."""
        return self.spans[Role.OPERATOR].collect(lambda spans: spans.select("label", "signature").unique()).unique()

    @cached_property
    def has_shapes(self) -> bool:
        """Whether the trace was recorded with `record_shapes`."""
        return any(decode_args(signature).has_shapes for signature in self.signatures)

    @cached_property
    def _carriers(self) -> pl.Series:
        return pl.Series([b'"Collective name"' in signature for signature in self.signatures])

    def carries_collective(self, signature: str = "signature") -> pl.Expr:
        """Whether a row's arguments describe a collective."""
        return pl.lit(self._carriers).gather(pl.col(signature))

    def args(self, signature: int) -> Args:
        """The arguments behind a signature. Number 0 is an event with neither shapes nor a collective."""
        return decode_args(self.signatures[signature])

    def label(self, column: str) -> pl.Expr:
        """A column of `labels`, for each row's `label`."""
        return pl.lit(self.labels[column]).gather(pl.col("label")).alias(column)

    def named(self, pattern: str) -> pl.Expr:
        """Whether a row's name matches a regular expression."""
        return pl.lit(self.labels["name"].str.contains(pattern)).gather(pl.col("label"))
