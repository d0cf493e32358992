"""What a fit works on: the shapes that it can use, with their repeats, and the traced calls behind them."""

from collections.abc import Iterator

import polars as pl

from calib.calibrate.drift.periods import Series
from calib.warehouse.columns import SERIES, SHAPE_KEY
from calib.warehouse.operations import in_family
from calib.warehouse.plausible import PLAUSIBLE_TIME_US
from calib.warehouse.traits import TRAITS

MOST_JOBS = 5  # of those that ran a call, the latest
SHAPE = (*SERIES, *SHAPE_KEY)

_IMPLAUSIBLE = ~pl.col("time_us").is_between(*PLAUSIBLE_TIME_US).fill_null(False)
_UNKNOWN_NODES = in_family("collective") & pl.col("nodes").is_null()


def in_order(shapes: pl.DataFrame) -> pl.DataFrame:
    """Sorted by SHAPE. A series at a time is quicker, since each fills only a few of the columns."""
    parts = shapes.partition_by(SERIES, as_dict=True)
    ordered = [shapes.clear()]
    for series in sorted(parts, key=lambda labels: Series(*labels).order):
        part = parts.pop(series)
        ordered.append(part.sort([name for name in SHAPE_KEY if part[name].count()] or "op"))
    return pl.concat(ordered, rechunk=True)


def usable_shapes(shapes: pl.DataFrame) -> tuple[pl.DataFrame, list[str]]:
    """The shapes that can be fitted, and a warning for each cause that leaves some out."""
    return shapes.filter(~_IMPLAUSIBLE, ~_UNKNOWN_NODES), list(_left_out(shapes))


def _left_out(shapes: pl.DataFrame) -> Iterator[str]:
    if len(absurd := shapes.filter(_IMPLAUSIBLE)):
        op, time_us, path = absurd.select("op", "time_us", "path").row(0)
        yield (
            f"Shapes left out of the fit, because no call can take their time: {len(absurd):,}. "
            f"The first is {op} at {time_us:.3g} us, in {path}."
        )
    if len(unplaced := shapes.filter(_UNKNOWN_NODES)):
        yield (
            f"Collectives left out of the fit, because their count of nodes is unknown: {len(unplaced):,} shapes, such "
            f"as in {unplaced['path'][0]}. The traces of all of a job's ranks would show it."
        )


def sources_with_repeats(shapes: pl.DataFrame) -> list[int]:
    """The sources whose calls must be read one by one: traces, and tables that hold a shape more than once."""
    wanted = pl.col("log_sd").is_not_null() | (pl.col("timing") != "benchmark")
    return shapes.filter(wanted)["source_id"].unique().to_list()


def current_calls(calls: pl.DataFrame, shapes: pl.DataFrame) -> pl.DataFrame:
    """The calls of the sources that the shapes rest on, moved to the level of each shape's time.

    So they follow the shapes in counting only since their series' last change, and in leaving out suspect hosts.
    """
    current = shapes.filter(~pl.col("rescaled")).select(*SERIES, "source_id", is_current=True).unique()
    known = shapes.select(*SHAPE, "rescaled", own_source="source_id", known_us="time_us", known_calls="calls")
    kept = (
        calls.join(known, on=SHAPE, nulls_equal=True)
        .join(current, on=(*SERIES, "source_id"), how="left", nulls_equal=True)
        .filter((pl.col("source_id") == pl.col("own_source")) | (pl.col("is_current") & ~pl.col("rescaled")))
        .filter(pl.struct("week", "job").rank("dense", descending=True).over(SHAPE) <= MOST_JOBS)
    )
    of_source = pl.col("shape_us").filter(pl.col("source_id").is_first_distinct())
    return kept.with_columns(
        time_us=pl.col("time_us") * pl.col("known_us") / of_source.median().over(SHAPE),
        calls=pl.col("calls") * pl.col("known_calls") / pl.col("calls").sum().over(SHAPE),
    )


def with_repeats(shapes: pl.DataFrame, calls: pl.DataFrame) -> pl.DataFrame:
    """Add the time of each shape's later calls, by how much the earlier ones missed it, and whether it is `traced`."""
    miss_us = (pl.col("expected_later_us") - pl.col("later_us")).abs()
    repeats = calls.group_by(SHAPE).agg(
        later_us=pl.col("later_us").filter(miss_us.is_not_null()).sum(),
        later_miss_us=miss_us.sum(),
        traced=pl.col("is_trace").all(),
    )
    joined = shapes.join(repeats, on=SHAPE, how="left", nulls_equal=True, maintain_order="left")
    return joined.with_columns(pl.col("traced").fill_null(False).all().over(SERIES))


def calls_by_job(calls: pl.DataFrame) -> pl.DataFrame:
    """One row for each distinct call of each job, at its median over the ranks."""
    time_us = pl.col("time_us")
    between_ranks = time_us.log().var().fill_null(0)
    by_job = calls.group_by(*SHAPE, *TRAITS, "job").agg(
        time_us.median(),
        calls=pl.col("calls").sum().round().clip(1).cast(pl.Int64),
        log_sd=(pl.col("log_sd").pow(2).mean().fill_null(0) + between_ranks).sqrt(),
    )
    return by_job.sort(*SHAPE, *TRAITS, "job")
