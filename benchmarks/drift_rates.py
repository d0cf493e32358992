"""How often `calib drift` cries wolf, and how soon it finds a planted change, on simulated weeks.

    python benchmarks/drift_rates.py [--seed 0] [--only cases|small]

Calls vary by 3% and whole weeks by 1%, unless a case says otherwise. Planted series share each warehouse with
quiet ones, because false-discovery control asks more of a change that stands alone. Small sites have
only their own few series to learn their noise from, so each of them is a warehouse of its own.
"""

import argparse
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path

import numpy as np
import polars as pl
from synthetic_weeks import FIRST_MONDAY, WEEK_SD, gemm_shapes, one_week

import calib

NODES, SIZES = 32, 2 ** np.arange(10, 34)

Rows = Callable[[np.random.Generator], Callable[[int], pl.DataFrame]]


@dataclass(frozen=True)
class Case:
    """From week `onset`, the planted series' rows are multiplied by `change(weeks since, rows)`."""

    name: str
    rows: Rows
    change: Callable[[int, pl.DataFrame], np.ndarray | float] | None = None
    quiet: int = 180
    planted: int = 20
    onset: int = 4
    weeks: int = 5
    week_sd: float = WEEK_SD


def same_shapes(count: int, calls: int = 1) -> Rows:
    def start(rng: np.random.Generator) -> Callable[[int], pl.DataFrame]:
        rows = pl.concat([gemm_shapes(count, rng)] * calls)
        return lambda _: rows

    return start


def job_of_29(rng: np.random.Generator) -> Callable[[int], pl.DataFrame]:
    """Two shapes take 86% of the time."""
    rows = pl.concat([gemm_shapes(29, rng).with_columns(time_us=np.append(np.linspace(5, 15, 27), [830, 830]))] * 25)
    return lambda _: rows


def new_shapes(rng: np.random.Generator) -> Callable[[int], pl.DataFrame]:
    shapes = gemm_shapes(400, rng)[rng.permutation(400)]
    return lambda week: shapes[100 * week : 100 * (week + 1)]


def node_pairs(rng: np.random.Generator) -> Callable[[int], pl.DataFrame]:
    shapes = pl.DataFrame({"bytes": SIZES, "time_us": 20 + SIZES / 1e5}).with_columns(
        op=pl.lit("all_reduce"), dtype=pl.lit("fp32"), device=pl.lit("h100_sxm"), ranks=16, nodes=2
    )

    def pairs(_: int) -> pl.DataFrame:
        hosts = [f"n{one:02},n{other:02}" for one, other in rng.permutation(NODES).reshape(-1, 2)]
        teams = pl.DataFrame({"hosts": hosts, "own": np.exp(rng.normal(0, WEEK_SD, len(hosts)))})
        return teams.join(shapes, how="cross").with_columns(pl.col("time_us") * pl.col("own")).drop("own")

    return pairs


def slow_node(factor: float) -> Callable[[int, pl.DataFrame], np.ndarray]:
    return lambda _, rows: np.where(rows["hosts"].str.contains("n07"), factor, 1)


def scales(_: np.random.Generator) -> Callable[[int], pl.DataFrame]:
    sweep = pl.DataFrame({"bytes": SIZES, "time_us": 20 + SIZES / 1e5})
    rows = sweep.join(pl.DataFrame({"nodes": 2 ** np.arange(6)}), how="cross").with_columns(
        op=pl.lit("all_reduce"), dtype=pl.lit("fp32"), device=pl.lit("h100_sxm"), ranks=8 * pl.col("nodes")
    )
    return lambda _: rows


def slow_scale(_: int, rows: pl.DataFrame) -> np.ndarray:
    return np.where((rows["nodes"] == 16) & (rows["bytes"] >= 2**28), 2, 1)


SMALL_SERIES, SMALL_SDS, SMALL_WEEKS = (3, 6, 10), (0.02, 0.03, 0.05), 26
SMALL_COMPARISONS = 1500  # in each setting

CASES = (
    Case("No change, 40 shapes", same_shapes(40), quiet=200, planted=0, weeks=27),
    Case("No change, weeks vary by 2%", same_shapes(40), quiet=50, planted=0, weeks=27, week_sd=0.02),
    Case("No change, weeks vary by 4%", same_shapes(40), quiet=50, planted=0, weeks=27, week_sd=0.04),
    Case("10% step, 40 shapes", same_shapes(40), lambda *_: 1.1),
    Case("6% step, 40 shapes", same_shapes(40), lambda *_: 1.06, weeks=8),
    Case("10% step, a job of 3 shapes", same_shapes(3, 50), lambda *_: 1.1),
    Case("20% in the 2 heaviest of 29", job_of_29, lambda _, rows: np.where(rows["time_us"] > 100, 1.2, 1)),
    Case("2% more every week", same_shapes(40), lambda since, _: 1.02 ** (since + 1), weeks=12),
    Case("1% more every week", same_shapes(40), lambda since, _: 1.01 ** (since + 1), weeks=12),
    Case("15% step, 100 new shapes a week", new_shapes, lambda *_: 1.15, quiet=60, onset=3, weeks=4),
    Case("1 node of 32 at half speed", node_pairs, slow_node(2), quiet=60),
    Case("1 node of 32 15% slower", node_pairs, slow_node(1.15), quiet=60),
    Case("Large messages at half speed, at 1 scale of 6", scales, slow_scale, quiet=60),
    Case("10% step in the second week", same_shapes(40), lambda *_: 1.1, onset=1, weeks=2),
    Case("10% step, weeks vary by 2%", same_shapes(40), lambda *_: 1.1, weeks=8, week_sd=0.02),
)


def simulate(case: Case, rng: np.random.Generator) -> pl.DataFrame:
    """Each comparison's `alarm`, its week's `number`, and whether its series is `planted`."""
    rows_of, weeks = case.rows(rng), []
    for week in range(case.weeks):
        rows = rows_of(week)
        factors = np.ones((case.planted + case.quiet, len(rows)))
        if case.change and week >= case.onset:
            factors[: case.planted] = case.change(week - case.onset, rows)
        weeks.append(one_week(rows, week, factors, rng, case.week_sd))
    with tempfile.TemporaryDirectory(prefix="calib-rates-") as scratch:
        pl.concat(weeks).write_parquet(Path(scratch, "weeks.parquet"))
        warehouse = calib.open(Path(scratch, "calib.duckdb"))
        warehouse.ingest(Path(scratch, "weeks.parquet"), jobs=1)
        compared = warehouse.drift()
    return compared.with_columns(
        alarm=pl.col("verdict").is_in(["drift", "local", "suspect"]),
        number=(pl.col("week") - FIRST_MONDAY).dt.total_days() // 7,
        planted=pl.col("cluster").str.tail(3).cast(int) < case.planted,
    )


def describe(case: Case, compared: pl.DataFrame) -> str:
    changed = pl.col("planted") & (pl.col("number") >= case.onset)
    quiet = compared.filter(~changed)
    false_alarms = f"{quiet['alarm'].sum()} of {len(quiet):,}"
    if not case.planted:
        late = quiet.filter(2 * pl.col("number") > case.weeks)
        return f"| {case.name} | {false_alarms} ({late['alarm'].sum()} in the second half) | | |"
    delays = compared.filter(changed, "alarm").group_by("cluster").agg(pl.col("number").min() - case.onset)["number"]
    later = f"{len(delays)} within {case.weeks - case.onset} weeks" if case.weeks > case.onset + 1 else ""
    return f"| {case.name} | {false_alarms} | {(delays == 0).sum()} of {case.planted} | {later} |"


def small_sites(series: int, week_sd: float, rng: np.random.Generator) -> str:
    """The false alarms of many such sites in their first half year."""
    case = Case("", same_shapes(20), quiet=series, planted=0, weeks=SMALL_WEEKS, week_sd=week_sd)
    alarms = pl.concat(simulate(case, rng)["alarm"] for _ in range(SMALL_COMPARISONS // series // (SMALL_WEEKS - 1)))
    return f"{alarms.sum()} ({alarms.sum() / len(alarms):.1%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=("cases", "small"))
    seed, only = attrgetter("seed", "only")(parser.parse_args())
    if only != "small":
        print("| Simulated case | False alarms | Found in its first week | Found in all |\n| --- | --- | --- | --- |")
        for number, case in enumerate(CASES):
            print(describe(case, simulate(case, np.random.default_rng([seed, number]))), flush=True)
    if only != "cases":
        print(
            f"\n| False alarms in {SMALL_COMPARISONS:,} | Weeks vary by {' | '.join(f'{sd:.0%}' for sd in SMALL_SDS)} |"
        )
        print("| --- " * (1 + len(SMALL_SDS)) + "|")
        for series in SMALL_SERIES:
            rng = np.random.default_rng([seed, len(CASES), series])
            print(f"| {series} series | {' | '.join(small_sites(series, sd, rng) for sd in SMALL_SDS)} |", flush=True)


if __name__ == "__main__":
    main()
