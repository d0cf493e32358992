"""The summaries of runs that the dashboard offers. A static page computes nothing, so they are all made beforehand."""

from itertools import compress

import polars as pl

from calib.calibrate.runs import (
    CAMPAIGN_GROUPS,
    STATISTICS,
    UNFINISHED,
    default_grouping,
    default_metrics,
    grouping_columns,
    numeric_metrics,
    summarise_runs,
)
from calib.warehouse.columns import TEXT

MOST_GROUPINGS, MOST_METRICS = 40, 60
METRICS_OF_A_FILE = 12
MOST_GROUPS = 2000  # over all groupings but the first; each group costs a bootstrap for each metric
THROUGHPUT = "tokens_per_s_per_gpu"

_PLACE = ("device", "cluster")  # in every grouping, so that the page's filters apply and devices are never pooled
_BY_PLACE = "device"
_GROUP = (*_PLACE, "group", "metric")


def run_groups(runs: pl.DataFrame, seed: int) -> pl.DataFrame:
    """Medians and quartiles for each grouping (`by`), `group` and `metric`, the usual ones first."""
    metrics = _metrics(runs)
    if not metrics:
        return pl.DataFrame()
    usual, *others = _groupings(runs)
    grouped = [(usual, runs)]
    grouped += [
        (by, runs.filter(pl.any_horizontal(not by, *(runs[name].is_not_null() for name in by)))) for by in others
    ]
    return pl.concat(_with_unfinished(its_runs, by, metrics, seed) for by, its_runs in grouped)


def _with_unfinished(runs: pl.DataFrame, by: tuple[str, ...], metrics: list[str], seed: int) -> pl.DataFrame:
    """The summary, with how many of each group's runs failed or are still running."""
    counts = _summary(runs.filter(UNFINISHED), by, metrics, seed).select(*_GROUP, unfinished="runs").unique(_GROUP)
    return _summary(runs, by, metrics, seed).join(counts, _GROUP, "left", nulls_equal=True, maintain_order="left")


def _metrics(runs: pl.DataFrame) -> list[str]:
    """Each file's first metrics, so that a wide table doesn't crowd out another's."""
    metrics = list(dict.fromkeys([*default_metrics(runs), *numeric_metrics(runs)]))
    counts = pl.DataFrame([runs[name].alias(str(index)) for index, name in enumerate(metrics)])
    chosen: set[str] = set()
    for _, *filled in counts.group_by(runs["source_id"]).agg(pl.all().count()).iter_rows() if metrics else ():
        chosen.update(list(compress(metrics, filled))[:METRICS_OF_A_FILE])
    return sorted(filter(chosen.__contains__, metrics), key=lambda metric: metric != THROUGHPUT)[:MOST_METRICS]


def _groupings(runs: pl.DataFrame) -> list[tuple[str, ...]]:
    usual = tuple(name for name in default_grouping(runs) if name not in _PLACE)
    campaign = [CAMPAIGN_GROUPS] if set(CAMPAIGN_GROUPS) <= set(usual) else []
    singles = [(name,) for name in grouping_columns(runs) if name not in (*_PLACE, "path")]
    singles.sort(key=lambda by: by not in (("model",), ("status",)))
    chosen, groups = [usual], 0
    for by in dict.fromkeys([*campaign, *singles, ()]):
        groups += pl.DataFrame([runs[name] for name in (*_PLACE, *by)]).n_unique()
        if by != usual and (not by or (groups <= MOST_GROUPS and len(chosen) < MOST_GROUPINGS)):
            chosen.append(by)
    return chosen


def _summary(runs: pl.DataFrame, by: tuple[str, ...], metrics: list[str], seed: int) -> pl.DataFrame:
    filled = [name for name in metrics if runs[name].count()]
    if not filled:
        return pl.DataFrame(schema={**dict.fromkeys(_PLACE, TEXT), **STATISTICS, "by": TEXT, "group": TEXT})
    summary = summarise_runs(runs, [*_PLACE, *by], filled, seed=seed)
    # By position, since a user's column may be named like a statistic or a pattern.
    cells = [pl.lit(f"{name}=") + _as_text(summary.to_series(index)) for index, name in enumerate(by, len(_PLACE))]
    group = pl.concat_str(cells, separator=" ", ignore_nulls=True) if cells else pl.lit("")
    rows = summary.select(*_PLACE, *STATISTICS, by=pl.lit(", ".join(by) or _BY_PLACE), group=group.replace("", None))
    return rows.filter(pl.col("runs") > 0)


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
