"""Whole runs as observations: a configuration is a shape, and its time is the inverse of its throughput."""

import msgspec
import polars as pl

from calib.warehouse.columns import REAL, SHAPE_COLUMNS, TEXT, conform
from calib.warehouse.plausible import PLAUSIBLE_RESULTS
from calib.warehouse.runs import RESULTS, RUN_COLUMNS, RUN_OP

RUN_TIMING = "run"
_NOT_SETTINGS = ("run_id", "status", "gpu", *RESULTS)
_REMARKS = r"(?i)(?:^|[\W_])(?:notes?|comments?|remarks?|description)$"
_BY_TOKENS, _BY_MFU = "(by tokens/s)", "(by MFU)"
_TOLD_FIRST = ("model", "n_gpus", "seq_len", "global_batch", "micro_batch", "tp", "pp")
SETTINGS = (*_TOLD_FIRST, *(name for name in RUN_COLUMNS if name not in (*_TOLD_FIRST, *_NOT_SETTINGS)))
_PLACE = ("device", "cluster", "framework")

col = pl.col


def run_observations(runs: pl.DataFrame) -> pl.DataFrame:
    """One observation for each finished run with a result. `runs` has the columns of the view, and those of sources."""
    timed = (
        runs.filter(col("status").ne_missing("failed"))
        .with_columns(**_time_and_unit())
        .filter(col("time_us").is_between(*PLAUSIBLE_RESULTS))
        .with_row_index("run")
    )
    settings = [pl.format(f"{name}={{}}", name) for name in SETTINGS]
    observed = timed.join(_own_settings(timed), on="run", how="left", maintain_order="left").with_columns(
        op=pl.lit(RUN_OP),
        dtype=pl.lit(None, TEXT),
        device=col("device").fill_null("unknown"),
        timing=pl.lit(RUN_TIMING),
        operator=pl.concat_str(*settings[:1], "own", *settings[1:], "unit", separator=" ", ignore_nulls=True),
        hosts=pl.lit(None, TEXT),
        calls=pl.lit(1, pl.Int64),
        log_sd=pl.lit(None, REAL),
    )
    return conform(observed, SHAPE_COLUMNS)


def is_step_time(configuration: str) -> bool:
    """Whether the time of a configuration, as `run_observations` names it, is that of a step."""
    return not configuration.endswith((_BY_TOKENS, _BY_MFU))


def _time_and_unit() -> dict[str, pl.Expr]:
    """A step's time if it can be told, else a token's. The two are never compared, so the unit joins the shape."""
    rate = pl.coalesce("tokens_per_s", col("tokens_per_s_per_gpu") * col("n_gpus").fill_null(1))
    step_s = pl.coalesce("step_time_s", col("global_batch") * col("seq_len") / rate)
    unit = pl.when(step_s.is_not_null()).then(None).when(rate.is_not_null()).then(pl.lit(_BY_TOKENS))
    return {
        "time_us": 1e6 * pl.coalesce(step_s, 1 / rate, 1 / col("mfu_pct")),
        "unit": unit.otherwise(pl.lit(_BY_MFU)),
    }


def _own_settings(runs: pl.DataFrame) -> pl.DataFrame:
    """Each run's settings among its file's own columns, as text.

    A setting tells apart runs of one period that are otherwise alike, and its values come back in other periods. A job
    number never comes back, a driver is the same all week, and a remark follows the result: counting those would leave
    nothing to compare just when something had changed.
    """
    cells = pl.DataFrame(
        [
            (run, name, str(value))
            for run, extra in runs.select("run", "extra").drop_nulls().iter_rows()
            for name, value in msgspec.json.decode(extra).items()
            if isinstance(value, str | int)
        ],
        schema={"run": runs.schema["run"], "name": TEXT, "value": TEXT},
        orient="row",
    ).filter(~col("name").str.contains(_REMARKS))
    placed = runs.select("run", *_PLACE, period=pl.struct("week", "version").hash(), known=pl.struct(SETTINGS).hash())
    cells = cells.join(placed.with_columns(alike=pl.len().over(*_PLACE, "period", "known")), on="run")
    column = (*_PLACE, "name")
    judged = cells.with_columns(
        varies=((col("value").n_unique() > 1) | (pl.len() < col("alike").first())).over(*column, "period", "known"),
        recurs=col("period").n_unique().over(*column, "value") > 1,
    ).filter((col("varies").any() & (col("recurs").mean() >= 0.5)).over(column))
    return judged.sort("name").group_by("run").agg(own=pl.format("{}={}", "name", "value").str.join(" "))
