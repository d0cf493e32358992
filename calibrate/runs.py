"""Medians and quartiles of training runs, by any of their columns."""

import difflib
import re
import statistics
from collections.abc import Sequence
from functools import cache, lru_cache, partial

import numpy as np
import polars as pl

from calib.calibrate.accuracy import LEAST_FOR_INTERVALS, median_draws, median_interval
from calib.warehouse.columns import REAL, TEXT, WHOLE
from calib.warehouse.errors import CalibError
from calib.warehouse.runs import CAMPAIGN_RATES, RESULTS, RUN_COLUMNS

STATISTICS = {"metric": TEXT, "runs": WHOLE, **dict.fromkeys(("q1", "median", "q3", "median_low", "median_high"), REAL)}
CAMPAIGN_COSTS = ("validationSeconds", "sessionSeconds", "peakGiB")
CAMPAIGN_GROUPS = ("method", "horizon")
USUAL_METRICS = ("tokens_per_s", "tokens_per_s_per_gpu", "step_time_s", "mfu_pct")
MOST_DEFAULT_METRICS = 6
MOST_GROUPS = 100  # of a column that is worth offering as a grouping
LISTED_COLUMNS = 40
RUN_COUNTS = ("runs", "n_runs", "num_runs")
CACHED_GROUPS = 4096  # the dashboard meets the same runs under many groupings
CACHED_SIZES = 512

UNFINISHED = pl.col("status").is_in(["failed", "running"])

_QUARTILE = re.compile(r"(?<![a-z\d])q([13])(?![a-z\d])", re.IGNORECASE)
_STORED = {"source_id", "path", "device", "cluster", "framework", "version", "measured_at", *RUN_COLUMNS}


def summarise_runs(runs: pl.DataFrame, by: Sequence[str], metrics: Sequence[str], *, seed: int = 0) -> pl.DataFrame:
    """One row for each group and metric: type 7 quartiles, and a 95% bootstrap interval of the median.

    A metric that a group lacks has no row, but a group with no metric at all keeps one, with `runs` at 0.
    A row that sums up several runs counts as all of them. Their spread is known only where it is a group by itself.
    """
    groups = list(dict.fromkeys(find_column(runs, name) for name in by))
    measured = list(dict.fromkeys(_find_metric(runs, name) for name in metrics))
    # The user's names may be anything, those of the statistics included, so columns go by number until the end.
    keys = [f"key {index}" for index in range(len(groups))]
    cells = [runs[name].alias(key) for name, key in zip(groups, keys, strict=True)]
    cells += [runs[name].cast(REAL).alias(str(index)) for index, name in enumerate(measured)]
    numbers = pl.col(str(index) for index in range(len(measured)))
    counts = _run_counts(runs)
    cells += [counts.alias("count"), pl.int_range(len(runs), eager=True).alias("row")]
    grouped = (
        pl.DataFrame(cells)
        .group_by(*keys, everything=pl.lit(True))
        .agg(numbers.filter(numbers.is_finite()).sort(), summed=pl.col("row").filter(pl.col("count") > 1))
        .sort("everything", *keys, nulls_last=True)
    )
    rows: list[tuple[object, ...]] = []
    owners: list[int] = []  # the group of each row
    published = cache(partial(_published_quartiles, runs))
    for group, (summed, *samples) in enumerate(grouped.select("summed", numbers).iter_rows()):
        found: list[tuple[object, ...]] = []
        for name, values in filter(lambda pair: pair[1], zip(measured, samples, strict=True)):
            if own := [row for row in summed if runs[name][row] is not None]:
                q1, q3 = published(name).row(own[0]) if len(values) == 1 else (None, None)
                count = len(values) + sum(counts[row] - 1 for row in own)
                found.append((name, count, q1, statistics.median(values), q3, None, None))
            else:
                found.append((name, *_statistics(tuple(values), seed)))
        rows += found or [(measured[0], 0, *[None] * (len(STATISTICS) - 2))]
        owners += [group] * (len(rows) - len(owners))
    labels = [
        grouped[key].gather(owners).alias(f"by_{name}" if name in STATISTICS else name)
        for name, key in zip(groups, keys, strict=True)
    ]
    return pl.DataFrame([*labels, *pl.DataFrame(rows, STATISTICS, orient="row")])


def _run_counts(runs: pl.DataFrame) -> pl.Series:
    """How many runs each row stands for: its `runs`, if it also has a quartile, as a published summary does."""
    quartiles = [runs[name].is_not_null() for name in runs.columns if _QUARTILE.search(name)]
    counted = [runs[name].cast(WHOLE, strict=False) for name in _spelt(runs, RUN_COUNTS)] if quartiles else []
    if not counted:
        return pl.repeat(1, len(runs), eager=True)
    return pl.select(pl.when(pl.any_horizontal(quartiles)).then(pl.coalesce(counted)).fill_null(1)).to_series()


def _published_quartiles(runs: pl.DataFrame, metric: str) -> pl.DataFrame:
    """A summary's `q1` and `q3` of a metric: `x_q1_s` for `x_median_s` or `x_s`, and `steady_q1_s` for `s`."""
    per_gpu = metric == "tokens_per_s_per_gpu"
    wanted = _key("tokens_per_s" if per_gpu else metric).replace("median", "")
    found: dict[str, list[pl.Series]] = {"1": [], "3": []}
    for name in runs.columns:
        mark = _QUARTILE.search(name)
        if mark and wanted in (_key(_QUARTILE.sub("", name)), _key(name[mark.end() :])):
            found[mark[1]].append(runs[name].cast(REAL, strict=False) / (runs["n_gpus"] if per_gpu else 1))
    unknown = pl.repeat(None, len(runs), dtype=REAL, eager=True)
    return pl.select(q1=pl.coalesce(*found["1"], unknown), q3=pl.coalesce(*found["3"], unknown))


@lru_cache(maxsize=CACHED_GROUPS)
def _statistics(values: tuple[float, ...], seed: int) -> tuple[float | None, ...]:
    if values[0] == values[-1]:  # they are sorted
        return len(values), *values[:1] * 3, *[values[0] if len(values) >= LEAST_FOR_INTERVALS else None] * 2
    quartiles = statistics.quantiles(values, method="inclusive")
    if len(values) < LEAST_FOR_INTERVALS:
        return len(values), *quartiles, None, None
    return len(values), *quartiles, *median_interval(np.array(values), _draws(len(values), seed)).tolist()


@lru_cache(maxsize=CACHED_SIZES)
def _draws(size: int, seed: int) -> np.typing.NDArray[np.intp]:
    """A generator of its own keeps a group's interval the same whatever else is summarised."""
    return median_draws(size, np.random.default_rng(seed))


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold().replace("#", "n").replace("/", "per"))


def _filled(runs: pl.DataFrame) -> list[str]:
    return [name for name, nulls in zip(runs.columns, runs.null_count().row(0), strict=True) if nulls < len(runs)]


def _spelt(runs: pl.DataFrame, names: Sequence[str]) -> list[str]:
    """Those of some columns that the runs fill, as they spell them."""
    spellings = {_key(name): name for name in reversed(_filled(runs))}
    return [spellings[_key(name)] for name in names if _key(name) in spellings]


def find_column(runs: pl.DataFrame, name: str) -> str:
    """The column of this name, whatever its case and punctuation; `lr` also finds a tracker's `params.lr`."""
    if name in runs and runs[name].count():
        return name
    filled = _filled(runs)
    by_ending = [each for each in filled if _key(each.rpartition(".")[2]) == _key(name)]
    if alike := _spelt(runs, [name]) or (by_ending if len(by_ending) == 1 else []):
        return alike[0]
    if name in runs.columns:
        return name
    close = by_ending or difflib.get_close_matches(name, filled, n=1)
    hint = f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
    raise CalibError(f"No run has a column {name!r}.{hint} The columns are {_listed(filled)}.")


def _find_metric(runs: pl.DataFrame, name: str) -> str:
    column = runs[find_column(runs, name)]
    if not column.count():
        raise CalibError(f"No run has a value of {column.name!r}. The metrics are {_listed(numeric_metrics(runs))}.")
    if not column.dtype.is_numeric():
        texts = column.drop_nulls().cast(TEXT)
        example = next(iter(texts.filter(texts.cast(REAL, strict=False).is_null())), texts[0])
        raise CalibError(
            f"The column {column.name!r} holds {example[:60]!r}, which is not a number. Group by it with --by, "
            f"or choose a --metric from {_listed(numeric_metrics(runs))}."
        )
    return column.name


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - LISTED_COLUMNS:,} more" if len(names) > LISTED_COLUMNS else ""
    return ", ".join(names[:LISTED_COLUMNS]) + more if names else "none"


def numeric_metrics(runs: pl.DataFrame) -> list[str]:
    """The columns that can be summarised: the results, then the numbers that the files added, fractions first."""
    schema = runs.schema
    added = [name for name in _filled(runs) if name not in _STORED and schema[name].is_numeric()]
    added.sort(key=lambda name: (name in RUN_COUNTS or bool(_QUARTILE.search(name)), schema[name].is_integer()))
    return [*_spelt(runs, RESULTS), *added]


def _campaign_rates(runs: pl.DataFrame) -> list[str]:
    rates = _spelt(runs, CAMPAIGN_RATES)
    return rates if len(rates) == len(CAMPAIGN_RATES) and all(runs.schema[r].is_numeric() for r in rates) else []


def default_metrics(runs: pl.DataFrame) -> list[str]:
    """Speed in its usual forms. The GH200 campaign's three rates each stand alone, followed by its costs."""
    numeric, rates = numeric_metrics(runs), _campaign_rates(runs)
    campaign = [name for name in (*rates, *_spelt(runs, CAMPAIGN_COSTS)) if name in numeric] if rates else []
    others = runs.filter(runs[rates[0]].is_null()) if rates else runs
    return [*_spelt(others, USUAL_METRICS), *campaign] or numeric[:MOST_DEFAULT_METRICS]


def default_grouping(runs: pl.DataFrame) -> list[str]:
    """The device, and whichever of the labels, the model and the size of the job differ between the runs."""
    campaign = _spelt(runs, CAMPAIGN_GROUPS)
    model = ["model"] if runs["model"].count() else ["d_model", "n_layers"]
    wanted = ["cluster", "framework", *(campaign if len(campaign) == len(CAMPAIGN_GROUPS) else []), *model, "n_gpus"]
    return [*_spelt(runs, ["device"]), *(name for name in wanted if runs[name].n_unique() > 1)]


def grouping_columns(runs: pl.DataFrame) -> list[str]:
    """The columns that split the runs into a readable number of groups, the default grouping first."""
    most = min(MOST_GROUPS, max(2, len(runs) // 2))
    splitting = [
        column.name
        for column in runs
        if column.name not in ("source_id", "run_id", "gpu") and not column.dtype.is_float()
        if 1 < column.n_unique() <= most
    ]
    return list(dict.fromkeys([*default_grouping(runs), *splitting]))
