"""The search for deployments: every way to draw islands from the pools, and the front of throughput against cost."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import polars as pl

from calib.forecast.correction.forecaster import BALANCED, Forecaster
from calib.forecast.report.batch_split import Indices, shortest_steps
from calib.forecast.report.metrics import SECONDS_PER_HOUR
from calib.forecast.report.reliability import overhead
from calib.forecast.report.warnings import input_warnings
from calib.forecast.scenario.job import Job
from calib.forecast.search.layouts import USUAL, Option, island_options
from calib.forecast.step import diloco
from calib.forecast.step.config_arrays import Floats
from calib.warehouse.columns import REAL, TEXT, WHOLE, Schema
from calib.warehouse.errors import InputError

MOST_DEPLOYMENTS = 200_000
MOST_SIZES = 32  # of the islands of one pool
PERCENT = 100
NOMINAL_TOKENS = 1e9  # what is priced if the scenario has no `tokens`
DEEPEST_FALL = 0.99  # of a price: a choice that flips only when nodes are as good as free doesn't flip
TIE = 1e-9  # figures that differ by less than this share are equal

FRONT_COLUMNS: Schema = {
    "choice": TEXT,
    **{f"{name}{end}": REAL for name in ("tokens_per_s", "cost_usd") for end in ("", "_low", "_high")},
    **dict.fromkeys(("wall_clock_h", "step_time_s", "stall_s"), REAL),
    **dict.fromkeys(("n_gpus", "islands"), WHOLE),
    **dict.fromkeys(("plan", "evidence", "basis"), TEXT),
}


@dataclass(frozen=True, slots=True)
class SearchResult:
    """The front, from its fastest plan, and what to know about it."""

    front: pl.DataFrame
    warnings: tuple[str, ...]
    notes: tuple[str, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class _Deployments:
    """Deployments as rows: how many islands of each option, and what follows from that."""

    counts: Floats
    nodes: Floats  # by pool
    n_gpus: Floats
    inner_s: Floats
    stall_s: Floats
    step_s: Floats
    hours: Floats
    usd: Floats  # by pool


@cache
def _partitions(units: int, parts: int, largest: int) -> int:
    """The ways to choose at most `parts` sizes up to `largest` that sum to at most `units`."""
    sizes = range(1, min(units, largest) + 1) if parts else ()
    return 1 + sum(_partitions(units - size, min(parts - 1, units - size), size) for size in sizes)


def _granules(pools: Sequence[int], max_islands: int) -> list[int]:
    """For each pool, the nodes that it hands out at a time: one, unless there would be too many deployments."""
    granules = [1] * len(pools)
    while True:
        units = [nodes // granule for nodes, granule in zip(pools, granules, strict=True)]
        ways = (_partitions(count, min(count, max_islands), count) for count in units)
        if max(units) == 1 or (max(units) <= MOST_SIZES and math.prod(ways) <= MOST_DEPLOYMENTS):
            return granules
        granules[units.index(max(units))] *= 2


def _every_count(options: Sequence[Option], pools: Sequence[int], max_islands: int) -> Floats:
    """Every choice of one to `max_islands` islands that the pools hold."""
    counts, free, room = np.zeros((1, 0), np.int16), np.array([pools]), np.array([max_islands])
    for option in options:
        ways = np.minimum(room, free[:, option.pool] // option.nodes) + 1
        parents = np.repeat(np.arange(len(ways)), ways)
        taken = np.arange(len(parents)) - (np.cumsum(ways) - ways)[parents]
        counts, free, room = np.column_stack([counts[parents], taken]), free[parents], room[parents] - taken
        free[:, option.pool] -= taken * option.nodes
    return counts[1:].astype(float)


def _evaluate(job: Job, options: Sequence[Option], counts: Floats, batch: int) -> _Deployments:
    inner_s, settings = shortest_steps([option.stairs for option in options], counts, batch), job.scenario.diloco
    stall_s, step_s = np.zeros_like(inner_s), inner_s
    if settings:
        exchange = diloco.exchange_s(settings, job.n_params or 0, counts.sum(axis=1))
        stall_s, step_s = diloco.stall_s(settings, exchange, inner_s), diloco.mean_step_s(settings, exchange, inner_s)
    nodes = counts @ [[option.nodes * (option.pool == pool) for pool in range(len(job.sites))] for option in options]
    n_gpus = np.minimum(nodes * [site.gpus_per_node for site in job.sites], [site.n_gpus for site in job.sites]).sum(
        axis=1
    )
    sizes, which = np.unique(n_gpus, return_inverse=True)
    failures = np.array([overhead(job, int(size)).factor for size in sizes])[which]
    steps = (job.scenario.training.tokens or NOMINAL_TOKENS) / (job.batch_tokens or 1)
    hours = steps * step_s * failures / SECONDS_PER_HOUR
    with np.errstate(invalid="ignore"):  # a run that never ends has no cost, even in a pool that it doesn't use
        usd = hours[:, None] * nodes * [site.usd_per_node_hour or 0 for site in job.sites]
    return _Deployments(
        counts=counts, nodes=nodes, n_gpus=n_gpus, inner_s=inner_s, stall_s=stall_s, step_s=step_s, hours=hours, usd=usd
    )


def _front(found: _Deployments) -> Indices:
    """From the fastest, each deployment that is cheaper than all the faster ones. Ties go to the fewest islands."""
    cost = np.where(np.isfinite(found.hours), found.usd.sum(axis=1), np.inf)
    order = np.lexsort((found.counts.sum(axis=1), cost, found.step_s))
    cheapest_so_far = np.minimum.accumulate(np.append(np.inf, cost[order]))[:-1]
    return order[cost[order] < cheapest_so_far * (1 - TIE)]


def price_flips(usd: Floats, chosen: Floats, pool: int) -> tuple[float | None, float | None]:
    """The fall and the rise of one pool's price, as fractions, at which a rival in `usd` becomes the cheaper."""
    lead, exposure = usd.sum(axis=1) - chosen.sum(), chosen[pool] - usd[:, pool]
    differs = np.abs(exposure) > TIE * chosen.sum()
    changes = lead[differs] / exposure[differs]
    falls, rises = changes[(exposure[differs] < 0) & (changes > -DEEPEST_FALL)], changes[exposure[differs] > 0]
    return float(falls.max()) if len(falls) else None, float(rises.min()) if len(rises) else None


def _islands(options: Sequence[Option], counts: Floats, inner_s: float) -> Iterator[dict[str, Any]]:
    for option, count in zip(options, counts, strict=True):
        if count:
            stair = int(option.stairs.stair_at(inner_s))
            layout = option.layouts.row(int(option.stairs.layouts[stair]), named=True)
            yield {**layout, "option": option, "count": int(count), "sequences": option.stairs.sequences[stair]}


def _describe(job: Job, island: dict[str, Any], share: float) -> str:
    option, keys = island["option"], [key for key, usual in USUAL.items() if island[key] != usual]
    nodes = f"{option.nodes} node{'s' * (option.nodes > 1)} of {job.sites[option.pool].name}"
    settings = " ".join(f"{key}={str(island[key]).lower()}" for key in keys)
    return f"{island['count']} × {nodes} ({settings}; {share:.1%} of the batch{' each' * (island['count'] > 1)})"


def _row(job: Job, options: Sequence[Option], found: _Deployments, index: int) -> dict[str, Any]:
    islands = list(_islands(options, found.counts[index], found.inner_s[index]))
    sequences, spread = (
        sum(each["count"] * each["sequences"] for each in islands),
        max(each["spread"] for each in islands),
    )
    estimates = {"tokens_per_s": (job.batch_tokens or 0) / found.step_s[index], "cost_usd": found.usd[index].sum()}
    ends = {"": 1.0, "_low": 1 / spread, "_high": spread}
    return {
        **{f"{name}{end}": value * factor for name, value in estimates.items() for end, factor in ends.items()},
        "wall_clock_h": found.hours[index],
        "step_time_s": found.step_s[index],
        "stall_s": found.stall_s[index],
        "n_gpus": int(found.n_gpus[index]),
        "islands": sum(each["count"] for each in islands),
        "plan": " + ".join(_describe(job, each, each["sequences"] / sequences) for each in islands),
        "evidence": "estimate",
        "basis": "; ".join(dict.fromkeys(each["option"].correction.in_full for each in islands)),
        **{f"{site.name}_nodes": int(nodes) for site, nodes in zip(job.sites, found.nodes[index], strict=True)},
    }


def _check(job: Job) -> int:
    if why_not := job.why_no_step():
        raise InputError(f"there is nothing to search: {why_not}.")
    for site in job.sites:
        if site.usd_per_node_hour is None:
            raise InputError(f"island {site.name}: a search needs usd_per_node_hour or usd_per_gpu_hour.")
    return job.sequences or 1


def _remarks(job: Job, granules: Sequence[int]) -> Iterator[str]:
    if not job.scenario.diloco:
        yield "With no [diloco] table, only plans on one island were tried."
    if job.architecture and job.architecture.n_experts:
        yield f"{BALANCED[0].upper()}{BALANCED[1:]}."
    if not job.scenario.training.tokens:
        yield f"With no tokens in [training], the cost is that of {NOMINAL_TOKENS:,.0f} tokens."
    for site, granule in zip(job.sites, granules, strict=True):
        if granule > 1:
            yield f"The nodes of {site.name} were drawn {granule} at a time, to keep the search short."


def _sensitivity(name: str, fall: float | None, rise: float | None) -> str:
    changes = [
        f"{verb} by {abs(change):.1%}" for verb, change in (("falls", fall), ("rises", rise)) if change is not None
    ]
    if not changes:
        return f"The choice holds at any price of {name}: no plan that is fast enough would overtake it."
    return f"The choice flips if the price of {name} {' or '.join(changes)}."


def search_deployments(job: Job, forecaster: Forecaster, keep: float) -> SearchResult:
    """The front, with its fastest plan and the cheapest that keeps a share of that one's throughput marked."""
    batch, pools = _check(job), [site.nodes for site in job.sites]
    max_islands = job.scenario.search.max_islands if job.scenario.diloco else 1
    granules = _granules(pools, max_islands)
    options = [
        option
        for pool, (nodes, granule) in enumerate(zip(pools, granules, strict=True))
        for option in island_options(job, pool, sorted({*range(granule, nodes + 1, granule), nodes}), forecaster, batch)
    ]
    if not options:
        raise InputError("no layout fits in memory on these pools. Add nodes, shorten seq_len, or fix fewer settings.")
    found = _evaluate(job, options, _every_count(options, pools, max_islands), batch)
    front = _front(found)
    if not len(front):
        raise InputError("failures come faster than any of the plans recovers. Check [reliability].")
    eligible = np.isfinite(found.hours) & (found.step_s * keep <= found.step_s[front[0]])
    chosen = int(np.flatnonzero(eligible[front])[-1])
    flips = {
        site.name: price_flips(found.usd[eligible], found.usd[front[chosen]], pool)
        for pool, site in enumerate(job.sites)
    }
    rows = [_row(job, options, found, index) for index in front]
    warnings = [
        *input_warnings(job),
        *dict.fromkeys(f"{each.correction.in_full}." for each in options if each.correction.caveat),
    ]
    notes = [*_remarks(job, granules), _verdict(rows, chosen, len(found.counts))]
    notes += [_sensitivity(name, *changes) for name, changes in flips.items()]
    return SearchResult(_marked(rows, chosen, flips), tuple(warnings), tuple(notes))


def _verdict(front: list[dict[str, Any]], choice: int, tried: int) -> str:
    fastest, chosen, among = front[0], front[choice], f"Of {tried:,} deployment{'s' * (tried != 1)}"
    if len(front) == 1:
        return f"{among}, the fastest is also the cheapest."
    if chosen is fastest:
        return f"{among}, the fastest is also the cheapest that is fast enough. Try a lower --keep."
    kept, saved = chosen["tokens_per_s"] / fastest["tokens_per_s"], 1 - chosen["cost_usd"] / fastest["cost_usd"]
    return f"{among}, the choice keeps {kept:.1%} of the best throughput for {saved:.1%} less."


def _marked(
    rows: list[dict[str, Any]], chosen: int, flips: dict[str, tuple[float | None, float | None]]
) -> pl.DataFrame:
    marks: list[dict[str, Any]] = [{"choice": "fastest" if index == 0 else None} for index in range(len(rows))]
    marks[chosen]["choice"] = "cheapest" if chosen else "fastest, cheapest"
    columns = dict(FRONT_COLUMNS)
    for name, changes in flips.items():
        percents = {
            f"{name}_flip_{way}_pct": change and PERCENT * change
            for way, change in zip(("down", "up"), changes, strict=True)
        }
        marks[chosen] |= percents
        columns |= {f"{name}_nodes": WHOLE, **dict.fromkeys(percents, REAL)}
    return pl.DataFrame([row | mark for row, mark in zip(rows, marks, strict=True)], columns)
