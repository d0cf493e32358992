"""Medians and quartiles of training runs, by any of their columns."""

import difflib
import re
from collections.abc import Sequence

import numpy as np
import polars as pl

from calib.calibrate.accuracy import LEAST_FOR_INTERVALS, median_interval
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

_STORED = {"source_id", "path", "device", "cluster", "framework", "version", "measured_at", *RUN_COLUMNS}


def summarise_runs(runs: pl.DataFrame, by: Sequence[str], metrics: Sequence[str], *, seed: int = 0) -> pl.DataFrame:
    """One row for each group and metric: type 7 quartiles, and a 95% bootstrap interval of the median.

    A metric that a group lacks has no row, but a group with no metric at all keeps one, with `runs` at 0.
    """
    groups = list(dict.fromkeys(find_column(runs, name) for name in by))
    measured = list(dict.fromkeys(_find_metric(runs, name) for name in metrics))
    # The user's names may be anything, those of the statistics included, so columns go by number until the end.
    keys = [f"key {index}" for index in range(len(groups))]
    cells = [runs[name].alias(key) for name, key in zip(groups, keys, strict=True)]
    cells += [runs[name].cast(REAL).alias(str(index)) for index, name in enumerate(measured)]
    numbers = pl.col(str(index) for index in range(len(measured)))
    grouped = (
        pl.DataFrame(cells)
        .group_by(*keys, everything=pl.lit(True))
        .agg(numbers.filter(numbers.is_finite()).sort())
        .sort("everything", *keys, nulls_last=True)
    )
    rows: list[tuple[object, ...]] = []
    owners: list[int] = []  # the group of each row
    for group, samples in enumerate(grouped.select(numbers).iter_rows()):
        found = [(name, *_statistics(values, seed)) for name, values in zip(measured, samples, strict=True) if values]
        rows += found or [(measured[0], 0, *[None] * (len(STATISTICS) - 2))]
        owners += [group] * (len(rows) - len(owners))
    labels = [
        grouped[key].gather(owners).alias(f"by_{name}" if name in STATISTICS else name)
        for name, key in zip(groups, keys, strict=True)
    ]
    return pl.DataFrame([*labels, *pl.DataFrame(rows, STATISTICS, orient="row")])


def _statistics(values: list[float], seed: int) -> tuple[float | None, ...]:
    ordered = np.array(values)
    quartiles = np.quantile(ordered, (0.25, 0.5, 0.75), method="linear").tolist()
    if len(values) < LEAST_FOR_INTERVALS:
        return len(values), *quartiles, None, None
    # A generator of its own keeps a group's interval the same whatever else is summarised.
    return len(values), *quartiles, *median_interval(ordered, np.random.default_rng(seed)).tolist()


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold().replace("#", "n").replace("/", "per"))


def _filled(runs: pl.DataFrame) -> list[str]:
    return [column.name for column in runs if column.count()]


def _spelt(runs: pl.DataFrame, names: Sequence[str]) -> list[str]:
    """Those of some columns that the runs fill, as they spell them."""
    spellings = {_key(name): name for name in reversed(_filled(runs))}
    return [spellings[_key(name)] for name in names if _key(name) in spellings]


def find_column(runs: pl.DataFrame, name: str) -> str:
    """The column of this name, whatever its case and punctuation; `lr` also finds a tracker's `params.lr`."""
    filled = _filled(runs)
    if name in filled:
        return name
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
    added = [name for name in _filled(runs) if name not in _STORED and runs.schema[name].is_numeric()]
    return [*_spelt(runs, RESULTS), *sorted(added, key=lambda name: runs.schema[name].is_integer())]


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
