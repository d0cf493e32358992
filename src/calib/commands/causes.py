"""What lies behind the changes that the dashboard shows: a job's diff and headroom, and a collective's bandwidth."""

import polars as pl

from calib.commands.context import Context
from calib.commands.diff import load_side
from calib.commands.history import History
from calib.commands.steps import by_shape
from calib.dashboards.findings import CHANGE_VERDICTS, urgent_first
from calib.timeline.breakdown import shape_text
from calib.timeline.diff import diff_kernels, diff_operators, diff_parts
from calib.timeline.kernel_names import short_names
from calib.warehouse.columns import SERIES
from calib.warehouse.operations import in_family, link_bytes
from calib.warehouse.store.sweeps import collective_times
from calib.warehouse.store.traces import Selection

# Each takes a fraction of a second, and years of weekly changes must not slow the page.
MOST_DIFFS, MOST_SWEEPS, MOST_HEADROOMS = 8, 40, 24
MOST_BASELINE_PERIODS = 4
LARGEST_ROWS = 30  # of a diff or of a trace's headroom
NAME_WIDTH = 72
BYTES_PER_US_PER_GB_PER_S = 1e3

_IS_CHANGE = pl.col("verdict").is_in(CHANGE_VERDICTS)


def compared_jobs(history: History) -> pl.DataFrame:
    """The jobs' most urgent changes, then their latest periods, with their `source_ids` and `before_ids`."""
    ids, back = pl.col("source_ids"), range(1, MOST_BASELINE_PERIODS + 1)
    periods = history.job_steps().with_columns(
        *(ids.shift(count).over(SERIES).alias(f"back_{count}") for count in back),
        is_latest=pl.struct(SERIES).is_last_distinct(),
    )
    earlier = (pl.when(pl.col("baseline_periods") >= count).then(f"back_{count}").fill_null([]) for count in back)
    return (
        urgent_first(history.comparisons())
        .select("change_id", "verdict", "baseline_periods")
        .join(periods, on="change_id", maintain_order="left")
        .select("change_id", ids, before_ids=pl.concat_list(earlier), is_wanted=_IS_CHANGE | pl.col("is_latest"))
        .filter("is_wanted", pl.col("before_ids").list.len() > 0)
        .head(MOST_DIFFS)
    )


def job_diffs(context: Context, history: History) -> pl.DataFrame:
    """The largest rows of `diff` between each of those and its baseline, `by` part, operator and kernel."""
    frames = []
    for change_id, *ids in compared_jobs(history).select("change_id", "before_ids", "source_ids").iter_rows():
        before, after = (load_side(context, side) for side in ids)
        diffs = {"part": diff_parts, "operator": diff_operators}
        for by, diff in (
            diffs | ({"kernel": diff_kernels} if len(before.kernels) and len(after.kernels) else {})
        ).items():
            rows = diff(before, after).head(LARGEST_ROWS)
            short = pl.col("name").replace(short_names(rows["name"], NAME_WIDTH))
            frames.append(rows.with_columns(short_name=short, by=pl.lit(by), change_id=pl.lit(change_id)))
    return pl.concat(frames, how="diagonal_relaxed") if frames else pl.DataFrame()


def headroom(context: Context, history: History, steps: pl.DataFrame) -> pl.DataFrame:
    """The shapes with most to gain in one rank's trace: of each compared job, and of the latest jobs in `steps`."""
    compared = compared_jobs(history).select("change_id", source_id=pl.col("source_ids").list.min().cast(pl.Int64))
    first_ranks = steps.sort("rank", "source_id").group_by(pl.coalesce("job", "path")).agg(pl.col("source_id").first())
    ids = {*compared["source_id"], *first_ranks["source_id"].top_k(MOST_HEADROOMS)}
    if not ids:
        return pl.DataFrame()
    rows = by_shape(context, Selection(sorted(ids))).filter(pl.int_range(pl.len()).over("source_id") < LARGEST_ROWS)
    return rows.with_columns(shape=shape_text()).join(compared, on="source_id", how="left", maintain_order="left")


def bandwidths(context: Context, history: History) -> pl.DataFrame:
    """For changes in collectives: the bus bandwidth by scale and size, in the baseline's periods and in the change's.

    Each is the median over the files. `slowest_gb_per_s` is that of the slowest file after a change in some hosts.
    """
    changes = urgent_first(history.comparisons().filter(_IS_CHANGE, in_family("collective"))).head(MOST_SWEEPS)
    if changes.is_empty():
        return pl.DataFrame()
    periods = history.cost_over_time().select(*SERIES, "week", "version", "change_id", at=pl.int_range(pl.len()))
    ends = changes.select("change_id", "verdict", "baseline_periods").join(
        periods.select(*SERIES, "change_id", end="at"), on="change_id"
    )
    back = pl.col("end") - pl.col("at")
    sides = ends.join(periods.drop("change_id"), on=SERIES, nulls_equal=True).filter(
        back.is_between(0, pl.col("baseline_periods").fill_null(1))
    )
    times = context.read(collective_times, sides).join(sides, on=(*SERIES, "week", "version"), nulls_equal=True)
    rate = link_bytes() / pl.col("time_us") / BYTES_PER_US_PER_GB_PER_S
    return times.group_by("change_id", "ranks", "nodes", "bytes").agg(
        before_gb_per_s=rate.filter(back > 0).median(),
        after_gb_per_s=rate.filter(back == 0).median(),
        slowest_gb_per_s=rate.filter(back == 0, pl.col("verdict") == "suspect").min(),
    )
