"""How steps, operators, kernels and shapes look in the terminal."""

import sys
from textwrap import fill

import polars as pl

from calib.cli.messages import printable
from calib.cli.output import COLUMN_GAP, DEFAULT_ROWS, cell, table_width
from calib.timeline.breakdown import counted_steps, duration, host_runs_ahead, outside_share, shape_text
from calib.timeline.kernel_names import short_names, shorten

RATE_DIGITS = 3  # significant: a CPU's TFLOP/s are hundredths
SHOWN_PER_TRACE = 5
MIN_NAME_WIDTH = 16
BYTE_GROUPS = 4  # commas, up to a petabyte
OPERATOR_WIDTH = 24  # beside a shape
SENTENCE_NAME_WIDTH = 60

_time_us = pl.col("time_us")


def wrapped(paragraph: str) -> str:
    """A paragraph in lines of the table's width, with a blank one after it."""
    return fill(printable(paragraph), table_width(), break_long_words=False, break_on_hyphens=False) + "\n"


def print_paragraph(paragraph: str) -> None:
    """A sentence that is part of the result."""
    sys.stdout.write(wrapped(paragraph) + "\n")
    sys.stdout.flush()


def _room(view: pl.DataFrame, column: str) -> int:
    """The width that the other columns leave for one."""
    others = (each for each in view.iter_columns() if each.name != column)
    widths = (max(map(len, [*each.name.split("\n"), *map(cell, each)])) for each in others)
    return max(table_width() - sum(width + COLUMN_GAP for width in widths), MIN_NAME_WIDTH)


def with_names(view: pl.DataFrame, column: str, shown: int | None) -> pl.DataFrame:
    """Fit a column of names into the room that is left, so that those of the `shown` rows stay distinct."""
    head = view.head(shown or len(view))
    short = short_names(head[column].drop_nulls(), _room(head, column))
    return view.with_columns(pl.col(column).replace(short))


def readable(shape: pl.Expr) -> pl.Expr:
    """A shape's text with its bytes in threes, and without a dtype that the trace didn't record."""
    for _ in range(BYTE_GROUPS):
        shape = shape.str.replace(r"(bytes=\d+)(\d{3})\b", "${1},${2}")
    return shape.str.replace(" unknown( |$)", "$1")


def share_rows(rows: pl.DataFrame) -> pl.DataFrame:
    """Put first the rows that fit, which are shared among the traces in the order in which they come."""
    rows = rows.sort(pl.int_range(pl.len()).over("source_id") // SHOWN_PER_TRACE, maintain_order=True)
    place = pl.int_range(pl.len())
    rows = rows.with_columns(first_place=place).with_columns(pl.col("first_place").min().over("source_id"))
    return rows.sort(place >= DEFAULT_ROWS, "first_place", maintain_order=True)


def _of_traces(rows: pl.DataFrame, *columns: pl.Expr | str) -> pl.DataFrame:
    """A view with each trace's id, if there are several."""
    return rows.select(*[pl.col("source_id").alias("id")] * (rows["source_id"].n_unique() > 1), *columns)


def step_view(rows: pl.DataFrame, shown: int | None) -> pl.DataFrame:
    """Columns that no row has are left out."""
    file = pl.col("path").str.extract(r"([^/\\]*?)(?:\.pt\.trace)?(?:\.json)?(?:\.gz)?$")
    times = {"step_time": "step", "compute": "compute", "communication": "comm", "exposed_communication": "exposed"}
    times |= {"waiting": "waiting", "idle": "idle"}
    unit, per_us = ("ms", 1e-3) if (counted_steps(rows)["step_us"] >= 1e6).any() else ("us", 1)
    view = rows.select(
        pl.col("source_id").alias("id"),
        file.alias("trace"),
        "rank",
        "step",
        *((pl.col(f"{name}_us") * per_us).round(3).alias(f"{short}\n{unit}") for name, short in times.items()),
        pl.col("waited_for").alias("waited\nfor"),
        pl.col("bottleneck").replace("communication", "comm").alias("bound\nby"),
    )
    view = view.select(column for column in view.iter_columns() if column.count())
    if _room(view, "trace") == MIN_NAME_WIDTH:
        return view.drop("trace", *[f"comm\n{unit}"] * (f"waiting\n{unit}" in view.columns))
    return with_names(view, "trace", shown)


def operator_view(rows: pl.DataFrame, shown: int | None, title: str) -> pl.DataFrame:
    """Operators or annotations."""
    predictions = (pl.col("predicted_us").alias("predicted\nus"), pl.col("predicted_pct").round().alias("for\n%"))
    view = _of_traces(
        rows,
        pl.col("name").fill_null("(none)").alias(title),
        "calls",
        pl.col("share_pct").round(1).alias("share\n%"),
        _time_us.alias("measured\nus"),
        *(predictions if rows["predicted_us"].count() else ()),
        pl.col("tflop_per_s").round_sig_figs(RATE_DIGITS).alias("TFLOP/s"),
        pl.col("gb_per_s").round_sig_figs(RATE_DIGITS).alias("GB/s"),
    )
    return with_names(view, title, shown)


def kernel_view(rows: pl.DataFrame, shown: int | None) -> pl.DataFrame:
    """Kernels, copies and memsets."""
    share = pl.col("share_pct").round(1).alias("share\n%")
    view = _of_traces(
        rows, pl.col("name").alias("kernel"), "calls", _time_us.alias("time\nus"), share, *_gain(rows, shown)
    )
    return with_names(view, "kernel", shown)


def shape_view(rows: pl.DataFrame, shown: int | None) -> pl.DataFrame:
    """A long shape wraps."""
    operator = shorten(rows["operator"].str.strip_prefix("aten::"), OPERATOR_WIDTH)
    shape = readable(pl.concat_str(operator, "dtype", shape_text(), separator=" ", ignore_nulls=True)).alias("shape")
    peak = pl.col("peak_pct").round().alias("peak\n%")
    return _of_traces(rows, shape, "calls", _time_us.alias("time\nus"), peak, *_gain(rows, shown))


def hints(rows: pl.DataFrame, shown: int | None) -> dict[str, int]:
    """The shown rows' hints, numbered. They are too long for a column."""
    distinct = rows.head(shown or len(rows))["hint"].drop_nulls().unique(maintain_order=True)
    return {hint: number for number, hint in enumerate(distinct, 1)}


def _gain(rows: pl.DataFrame, shown: int | None) -> list[pl.Expr]:
    numbers = hints(rows, shown)
    hint = pl.col("hint").replace_strict({text: f"[{number}]" for text, number in numbers.items()}, default="")
    gain = pl.col("recoverable_us").round().alias("to gain\nus")
    return [gain] * bool(rows["recoverable_us"].count()) + [hint] * bool(numbers)


def collective_view(rows: pl.DataFrame, _: int | None) -> pl.DataFrame:
    """Who waited for whom."""
    stacked = pl.col("time_us", "transfer_us", "waiting_us", "waited_for").name.map(
        lambda name: name.replace("_", "\n")
    )
    return rows.select("job", "rank", "step", "op", "bytes", stacked)


def step_sentence(rows: pl.DataFrame) -> str | None:
    """The mean step, if the rows are of one trace or job."""
    steps = counted_steps(rows)
    if rows.select(pl.coalesce("job", "path")).n_unique() > 1 or not (step_us := float(steps["step_us"].sum())):
        return None
    compute_us, exposed_us, idle_us = steps.select("compute_us", "exposed_communication_us", "idle_us").sum().row(0)
    step = duration(step_us / len(steps))
    if host_runs_ahead(steps):
        kernels = duration((compute_us + exposed_us) / len(steps))
        return f"A step's kernels take {kernels}, and its marker only {step}: the host runs ahead of the device."
    rest = "with no kernel."
    if outside := outside_share(rows):
        rest = f"with no kernel of its own. {outside:.0%} of the kernel time is outside the steps, and may fill that."
    return (
        f"A step takes {step}: {compute_us / step_us:.0%} compute, "
        f"{exposed_us / step_us:.0%} exposed communication and {idle_us / step_us:.0%} {rest}"
    )


def headroom_sentence(rows: pl.DataFrame) -> str:
    """What there is to gain, and where most of it is."""
    traces = rows["source_id"].n_unique()
    total_us, gain_us = float(rows["time_us"].sum()), float(rows["recoverable_us"].sum())
    opening = f"Of {duration(total_us)} of traced work{f' in {traces:,} traces' if traces > 1 else ''}"
    if not gain_us:
        return f"{opening}, {_why_no_gain(rows)}."
    name = (
        pl.col("name") if "name" in rows.columns else readable(pl.concat_str("operator", shape_text(), separator=" "))
    )
    top = rows.with_columns(name=name).top_k(1, by="recoverable_us").row(0, named=True)
    [short] = short_names([top["name"]], SENTENCE_NAME_WIDTH).values() if "kind" in top else [top["name"]]
    unknown_us = float(rows.filter(pl.col("recoverable_us").is_null())["time_us"].sum())
    unknown = f" The headroom of {unknown_us / total_us:.0%} of the time is unknown." * (unknown_us >= total_us / 100)
    place = f"{short} of source {top['source_id']}" if traces > 1 else short
    cause = f": {top['hint']}" if top["hint"] else ""
    return (
        f"{opening}, up to {duration(gain_us)} ({gain_us / total_us:.0%}) is recoverable. "
        f"The most, {duration(top['recoverable_us'])}, is in {place}{cause}.{unknown}"
    )


def _why_no_gain(rows: pl.DataFrame) -> str:
    if rows["recoverable_us"].count():
        return "none is known to be recoverable"
    if "kind" in rows.columns:
        return f"the costliest kernel takes {duration(rows.select(_time_us.max()).item())}"
    if not rows["op"].count():
        return "none has a shape, so its headroom is unknown: pass record_shapes=True to the profiler"
    return "nothing is known of the headroom: there is no datasheet for the device, or no size for the calls"
