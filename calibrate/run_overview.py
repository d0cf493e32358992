"""The summaries of runs that the dashboard offers. A static page computes nothing, so they are all made beforehand."""

import polars as pl

from calib.calibrate.runs import (
    CAMPAIGN_GROUPS,
    STATISTICS,
    default_grouping,
    default_metrics,
    grouping_columns,
    numeric_metrics,
    summarise_runs,
)
from calib.warehouse.columns import TEXT

MOST_GROUPINGS, MOST_METRICS = 40, 12
MOST_GROUPS = 2000  # over all groupings but the first; each group costs a bootstrap for each metric
THROUGHPUT = "tokens_per_s_per_gpu"

_PLACE = ("device", "cluster")  # in every grouping, so that the page's filters apply and devices are never pooled
_BY_PLACE = "device"


def run_groups(runs: pl.DataFrame, seed: int) -> pl.DataFrame:
    """Medians and quartiles for each grouping (`by`), `group` and `metric`, the usual ones first."""
    metrics = list(dict.fromkeys([*default_metrics(runs), *numeric_metrics(runs)]))[:MOST_METRICS]
    if not metrics:
        return pl.DataFrame()
    metrics.sort(key=lambda metric: metric != THROUGHPUT)
    usual, *others = (_summary(runs, by, metrics, seed) for by in _groupings(runs))
    has_column = pl.col("group").is_not_null() | (pl.col("by") == _BY_PLACE)
    return pl.concat([usual, *(rows.filter(has_column) for rows in others)]).filter(pl.col("runs") > 0)


def _groupings(runs: pl.DataFrame) -> list[tuple[str, ...]]:
    usual = tuple(name for name in default_grouping(runs) if name not in _PLACE)
    campaign = [CAMPAIGN_GROUPS] if set(CAMPAIGN_GROUPS) <= set(usual) else []
    singles = [(name,) for name in grouping_columns(runs) if name not in (*_PLACE, "path")]
    singles.sort(key=lambda by: by != ("model",))
    chosen, groups = [usual], 0
    for by in dict.fromkeys([*campaign, *singles, ()]):
        groups += pl.DataFrame([runs[name] for name in (*_PLACE, *by)]).n_unique()
        if by != usual and (not by or (groups <= MOST_GROUPS and len(chosen) < MOST_GROUPINGS)):
            chosen.append(by)
    return chosen


def _summary(runs: pl.DataFrame, by: tuple[str, ...], metrics: list[str], seed: int) -> pl.DataFrame:
    summary = summarise_runs(runs, [*_PLACE, *by], metrics, seed=seed)
    # By position, since a user's column may be named like a statistic or a pattern.
    cells = [pl.lit(f"{name}=") + _as_text(summary.to_series(index)) for index, name in enumerate(by, len(_PLACE))]
    group = pl.concat_str(cells, separator=" ", ignore_nulls=True) if cells else pl.lit("")
    return summary.select(*_PLACE, *STATISTICS, by=pl.lit(", ".join(by) or _BY_PLACE), group=group.replace("", None))


def _as_text(column: pl.Series) -> pl.Expr:
    return pl.lit((column.dt.date() if column.dtype == pl.Datetime else column).cast(TEXT))


def _model() -> pl.Expr:
    """A run's model by name, else by shape, and its sequence length, on which tokens a second depend as much."""
    name = pl.coalesce("model", pl.format("{} layers of {}", "n_layers", "d_model"))
    return pl.concat_str(name, pl.format(", {} tokens", "seq_len").fill_null("")).alias("model")


def run_points(runs: pl.DataFrame) -> pl.DataFrame:
    """The runs that have a scale and a throughput."""
    placed = runs.filter(pl.col("n_gpus") > 0, pl.col(THROUGHPUT) > 0)
    name = pl.concat_str("run_id", _model(), separator=": ", ignore_nulls=True)
    return placed.select(*_PLACE, _model(), "n_gpus", THROUGHPUT, run=name)


def run_scaling(runs: pl.DataFrame, seed: int) -> pl.DataFrame:
    """Each model's median throughput at each scale."""
    points = run_points(runs)
    return summarise_runs(points, [*_PLACE, "model", "n_gpus"], [THROUGHPUT], seed=seed) if len(points) else points
