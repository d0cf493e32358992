"""Held-out errors of step-time forecasts on published runs: the tables of docs/forecast-method.md.

python benchmarks/forecast_accuracy.py CORPUS [--only modern|older]
python benchmarks/forecast_accuracy.py --timings
"""

import argparse
import os
import statistics
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import polars as pl
from timing import timed_calib

import calib
from calib.calibrate.accuracy import summarise
from calib.calibrate.model_set import ModelSet
from calib.forecast.correction.fitting import learn_corrections
from calib.forecast.correction.forecaster import Forecaster
from calib.forecast.scenario.columns import peak_tflops
from calib.forecast.scenario.defaults import resolve_plans
from calib.forecast.scenario.job import FLOPS_PER_PARAM
from calib.forecast.scenario.schema import Training
from calib.forecast.step.config_arrays import Floats, PlanArrays
from calib.forecast.step.memory import activations_gib, state_gib, usable_gib
from calib.ingest.reading import ReadOptions
from calib.ingest.tables import read_runs
from calib.warehouse.devices import built_in_catalogue

Pairs = Sequence[tuple[pl.DataFrame, pl.DataFrame]]  # runs that are given, and those to forecast

CATALOGUE = built_in_catalogue()
EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
FEW_RUNS, DRAWS, REPEATS = 5, 10, 5
MEMORY_COLUMNS = ("memory_gib", "memory_gb")
MEMORY_QUANTILES = (0.5, 0.1, 0.9)
UNFUSED = {"attention_kernel": "unfused"}
# What vTrain's files leave out, from its authors' simulator settings.
VTRAIN = UNFUSED | {
    "gpu": "a100_80gb",
    "gpus_per_node": "8",
    "network_gbit_per_gpu": "100",
    "precision": "fp16",
    "recompute": "full",
    "vocab_size": "50257",
}
OPERATIONS = (
    "a100_sxm/gemm/trtllm/1.0.0/gemm_perf.parquet",
    "a100_sxm/attention/vllm/0.14.0/context_attention_perf.parquet",
    "a100_sxm/comm/nccl/2.27.3/nccl_perf.parquet",
    "h100_sxm/gemm/trtllm/1.3.0rc20/gemm_perf.parquet",
    "h100_sxm/attention/vllm/0.24.0/context_attention_perf.parquet",
    "h100_sxm/comm/nccl/2.29.2/nccl_perf.parquet",
)


@dataclass(frozen=True)
class Table:
    """Published runs, and the columns whose values are left out in turn."""

    path: str
    left_out: Sequence[str] = ("model",)
    only: Mapping[str, object] = field(default_factory=dict)
    constants: Mapping[str, str] = field(default_factory=dict)
    peer: str = ""

    def read(self, corpus: Path) -> pl.DataFrame:
        """The runs that have a result and can be forecast."""
        runs = read_runs(corpus / "runs" / self.path, ReadOptions(constants=self.constants))
        if "steady_median_mtok_s" in runs.columns:
            rate = 1e6 * pl.col("steady_median_mtok_s").cast(pl.Float64)
            runs = runs.with_columns(step_time_s=pl.col("global_batch") * pl.col("seq_len") / rate)
        runs = runs.filter(pl.col("step_time_s") > 0, **self.only)
        return runs.filter(resolve_plans(runs, CATALOGUE)["refusal"].is_null())


TITAN = {"sequence_parallel": "true"}
TABLES = {
    "llm-foundry A100 80GB": Table("llm-foundry/a100.csv", only={"gpu": "a100_80gb"}),
    "llm-foundry A100 40GB": Table("llm-foundry/a100.csv", only={"gpu": "a100_40gb"}),
    "llm-foundry H100": Table("llm-foundry/h100.csv"),
    "vTrain, one node": Table(
        "vtrain/ground_truth_single.csv", ("d_model", "micro_batch"), {}, VTRAIN, peer="vTrain 8.37"
    ),
    "vTrain, several nodes": Table("vtrain/ground_truth_multi.csv", ("d_model",), {}, VTRAIN, peer="vTrain 14.73"),
    "Megatron": Table("megatron-2022/a100.csv", constants=UNFUSED, peer="Calculon 3.65"),
    "torchtitan H100": Table("torchtitan/llama3.csv", ("table",), {"gpu": "h100_96gb_hbm2e_500w"}, TITAN),
    "torchtitan H200": Table("torchtitan/llama3.csv", ("n_gpus",), {"gpu": "h200"}, TITAN),
    "Ultra-Scale sweep H100": Table("ultrascale/h100.csv"),
    "GH200, 20M parameters": Table("gh200/group-medians.csv", left_out=(), only={"method": "sync"}),
}
BORROWED = (
    ("llm-foundry A100 80GB", "llm-foundry H100"),
    ("llm-foundry H100", "llm-foundry A100 80GB"),
    ("llm-foundry A100 80GB", "llm-foundry A100 40GB"),
)
GENERATIONS = {"h100_sxm": 0, "b200_sxm": 1, "gb200": 1, "b300_sxm": 2, "gb300": 2}
FIRST_TESTED_RELEASE = 2
ALIKE = ("gpu", "precision", "routed")  # given up from the left, where no run is alike
UNLABELLED = ("llm-foundry A100 80GB", "llm-foundry H100", "Ultra-Scale sweep H100")


def forecast(test: pl.DataFrame, models: ModelSet | None) -> pl.DataFrame:
    """The runs' measured times beside their forecasts."""
    rows = Forecaster(models, CATALOGUE).table(test)
    routed = pl.col("n_experts").is_not_null() if "n_experts" in rows.columns else False
    return rows.select("step_time_s", "predicted_step_time_s", "low_s", "high_s", routed=routed)


def fitted(train: pl.DataFrame) -> ModelSet:
    """A calibration from runs alone."""
    return ModelSet([], CATALOGUE, learn_corrections(train, None, CATALOGUE).corrections)


def splits(runs: pl.DataFrame, columns: Sequence[str]) -> Iterator[tuple[pl.DataFrame, pl.DataFrame]]:
    """Each group of runs after all of the others."""
    return ((runs.join(group, on=columns, how="anti"), group) for group in runs.partition_by(columns))


def draws(runs: pl.DataFrame) -> Iterator[tuple[pl.DataFrame, pl.DataFrame]]:
    """A few runs at random, and the rest."""
    for seed in range(DRAWS):
        shuffled = runs[np.random.default_rng(seed).permutation(len(runs))]
        yield shuffled[:FEW_RUNS], shuffled[FEW_RUNS:]


def held_out(pairs: Iterable[tuple[pl.DataFrame, pl.DataFrame]]) -> pl.DataFrame:
    """Forecasts of each test set, from a fit that never saw it: not even its interval's width did."""
    return pl.concat(forecast(test, fitted(train)) for train, test in pairs)


def parameters(plans: PlanArrays) -> tuple[Floats, Floats]:
    """All of a model's, and its routed experts': not every table states them."""
    embeddings = (2 - plans.tied_embeddings) * plans.vocab_size * plans.d_model
    experts = plans.all_layers * plans.expert_params * plans.expert_split
    return plans.all_layers * plans.layer_params * plans.tp + embeddings + experts, experts


def with_peak_times(runs: pl.DataFrame, keys_seen: float) -> pl.DataFrame:
    """The runs with their step times at an MFU of 1, in `peak_s`. A query sees that share of the keys."""
    rows = resolve_plans(runs, CATALOGUE)
    plans = PlanArrays.of(rows)
    total, experts = parameters(plans)
    active = total - experts * (1 - plans.experts_per_token / np.maximum(1, plans.n_experts))
    keys = plans.n_window_layers * plans.window + (plans.all_layers - plans.n_window_layers) * plans.seq_len * keys_seen
    flops = FLOPS_PER_PARAM * (active + plans.attention_width * keys) * plans.seq_len * rows["global_batch"].to_numpy()
    peaks = [peak_tflops(CATALOGUE.resolve(name), precision) for name, precision in rows["device", "precision"].rows()]
    return runs.with_columns(peak_s=flops / (1e12 * plans.n_gpus * np.array(peaks)), routed=plans.routed)


def constant_mfu(pairs: Pairs, alike: Sequence[str], keys_seen: float) -> pl.DataFrame:
    """A calculator that is given the median MFU of the other runs: of those that are alike, as far as there are any."""
    mfu, forecasts = (pl.col("peak_s") / pl.col("step_time_s")).median(), []
    for train, test in pairs:
        known, asked = with_peak_times(train, keys_seen), with_peak_times(test, keys_seen).with_columns(mfu=None)
        for start in range(len(alike)):
            medians = known.group_by(alike[start:]).agg(found=mfu)
            asked = (
                asked.join(medians, on=alike[start:], how="left")
                .with_columns(mfu=pl.coalesce("mfu", "found"))
                .drop("found")
            )
        predicted = pl.col("peak_s") / pl.col("mfu").cast(pl.Float64).fill_null(known.select(mfu).item())
        forecasts.append(asked.select("routed", "step_time_s", predicted_step_time_s=predicted))
    return pl.concat(forecasts)


def baseline(pairs: Pairs, alike: Sequence[str] = ()) -> str:
    """A constant MFU's MAPE, dense / experts, with attention counted whole or halved: whichever does better."""
    error = (pl.col("predicted_step_time_s") / pl.col("step_time_s") - 1).abs().mean().alias("mape")
    found = pl.concat(constant_mfu(pairs, alike, keys_seen).group_by("routed").agg(error) for keys_seen in (0.5, 1.0))
    return " / ".join(f"{100 * mape:.1f}" for mape in found.group_by("routed").min().sort("routed")["mape"])


def scores(rows: pl.DataFrame) -> dict[str, str]:
    """Errors in percent, and how the 90% intervals did."""
    found = summarise(rows["predicted_step_time_s"], rows["step_time_s"])
    return {
        "mape": f"{found.mape:.1f}",
        "median": f"{found.median_error:.1f}",
        "bias": f"{found.bias:+.1f}",
        "too_fast": f"{100 * (rows['predicted_step_time_s'] < rows['step_time_s']).mean():.0f}",
        "covered": f"{100 * rows['step_time_s'].is_between(rows['low_s'], rows['high_s']).mean():.0f}",
        "width": f"{(rows['high_s'] / rows['low_s']).median():.2f}",
    }


def brief(rows: pl.DataFrame) -> str:
    """The MAPE, with the intervals' coverage."""
    return "{mape} ({covered})".format(**scores(rows))


def memory_scores(runs: pl.DataFrame) -> list[str]:
    """The share of runs that are said to fit, as all did; and the estimate over the peak, if the table reports it."""
    rows = resolve_plans(runs, CATALOGUE)
    plans = PlanArrays.of(rows)
    total, experts = map(pl.lit, parameters(plans))
    state = rows.select(state_gib(total, Training().state_bytes_per_param, experts)).to_series().to_numpy()
    usable = [usable_gib(CATALOGUE.resolve(name)) for name in rows["device"]]
    needed, ratios = state + activations_gib(plans), ""
    if reported := next((name for name in MEMORY_COLUMNS if name in runs.columns), None):
        quantiles = np.nanquantile(needed / runs[reported].cast(pl.Float64).to_numpy(), MEMORY_QUANTILES)
        ratios = "{:.2f} ({:.2f} to {:.2f})".format(*quantiles)
    return [f"{100 * np.mean(needed <= usable):.0f}", ratios]


def operation_models(corpus: Path) -> ModelSet:
    """Models of AIConfigurator's A100 and H100 tables."""
    with tempfile.TemporaryDirectory() as folder:
        warehouse = calib.open(Path(folder) / "calib.duckdb")
        warehouse.ingest(*(corpus / "ops/aiconfigurator" / path for path in OPERATIONS), jobs=1)
        warehouse.fit(jobs=1)
        warehouse.export(Path(folder) / "models.json")
        return ModelSet.from_json((Path(folder) / "models.json").read_bytes())


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A Markdown table, row by row."""
    print(f"\n{title}\n\n| {' | '.join(header)} |\n|{' --- |' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def with_runs(name: str, runs: pl.DataFrame) -> list[object]:
    """A row of the first table."""
    columns = TABLES[name].left_out
    found = scores(held_out(splits(runs, columns)))
    few = brief(held_out(draws(runs))) if len(runs) > FEW_RUNS else ""
    figures = (found[key] for key in ("mape", "median", "covered", "width"))
    return [name, f"{len(runs):,}", " × ".join(columns), *figures, few, baseline(list(splits(runs, columns)))]


def without_runs(name: str, runs: pl.DataFrame, operations: ModelSet) -> list[object]:
    """A row of the second table."""
    measured = CATALOGUE.resolve(runs["gpu"][0]).id in {series.device for series in operations.series}
    from_operations, from_datasheet = brief(forecast(runs, operations)) if measured else "", forecast(runs, None)
    bias = scores(from_datasheet)["bias"]
    return [name, from_operations, brief(from_datasheet), bias, TABLES[name].peer, *memory_scores(runs)]


def borrowed(lender: str, borrower: str, runs: Mapping[str, pl.DataFrame]) -> list[object]:
    """A row of the third table."""
    found = scores(forecast(runs[borrower], fitted(runs[lender])))
    figures = (found[key] for key in ("mape", "bias", "too_fast", "covered", "width"))
    return [lender, borrower, scores(forecast(runs[borrower], None))["mape"], *figures]


def modern_runs(corpus: Path) -> pl.DataFrame:
    """The runs of 2024-26 on NVIDIA's GPUs that have an architecture, a possible layout and a step time."""
    paths = sorted((corpus / "modern-runs").glob("*/*.csv"))
    tables = (pl.read_csv(path, infer_schema_length=None, schema_overrides={"version": pl.String}) for path in paths)
    runs = pl.concat(tables, how="diagonal_relaxed").drop_nulls(["n_layers", "step_time_s"]).filter("layout_consistent")
    return runs.with_columns(generation=pl.col("gpu").replace_strict(GENERATIONS, default=None)).drop_nulls(
        "generation"
    )


def modern_row(name: str, rows: pl.DataFrame, pairs: Pairs = ()) -> list[object]:
    """A row of the table of modern runs: each figure for dense models, then for mixtures of experts."""
    kinds = [scores(rows.filter(routed=routed)) for routed in (False, True)]
    ours = [" / ".join(kind[key] for kind in kinds) for key in ("mape", "covered", "width")]
    baselines = [baseline(pairs, alike) if pairs else "" for alike in (ALIKE[:2], ALIKE)]
    return [name, f"{(~rows['routed']).sum()} / {rows['routed'].sum()}", *ours, *baselines]


def modern_rows(corpus: Path) -> Iterator[list[object]]:
    """Each way of holding the modern runs out."""
    runs = modern_runs(corpus)
    yield modern_row("None", forecast(runs, None))
    bridge = runs.filter(framework="megatron-bridge")
    later = bridge["version"].unique().sort()[FIRST_TESTED_RELEASE:]
    for name, pairs in {
        "The other models": list(splits(runs, ["model"])),
        "The other generations of GPU": list(splits(runs, ["generation"])),
        "Earlier Megatron-Bridge releases": [
            (bridge.filter(pl.col("version") < each), bridge.filter(version=each)) for each in later
        ],
    }.items():
        yield modern_row(name, held_out(pairs), pairs)
    older = fitted(pl.concat([TABLES[name].read(corpus) for name in UNLABELLED], how="diagonal_relaxed"))
    yield modern_row("Older runs, with no labels on either side", forecast(runs.drop("framework", "version"), older))


def print_modern(corpus: Path) -> None:
    """The table of modern runs, and how the memory model does on those that report their peak."""
    header = ("Runs given", "Runs", "MAPE", "Covered", "Width", "MFU by GPU and precision", "And by dense or MoE")
    print_table("Runs of 2024-26: dense / mixtures of experts", header, modern_rows(corpus))
    runs = modern_runs(corpus)
    kinds = {"Dense": runs.filter(pl.col("n_experts").is_null()), "Experts": runs.drop_nulls("n_experts")}
    print_table(
        "Their memory",
        ("Models", "Said to fit", "Memory"),
        ([name, *memory_scores(rows)] for name, rows in kinds.items()),
    )


def print_older(corpus: Path) -> None:
    """The three tables of older runs."""
    runs = {name: table.read(corpus) for name, table in TABLES.items()}
    print_table(
        "With whole runs",
        ("Table", "Runs", "Left out in turn", "MAPE", "Median", "Covered", "Width", "From 5 runs", "Constant MFU"),
        (with_runs(name, runs[name]) for name, table in TABLES.items() if table.left_out),
    )
    operations = operation_models(corpus)
    print_table(
        "With no whole runs",
        ("Table", "Operation models", "Datasheet", "Datasheet's bias", "Published peer", "Said to fit", "Memory"),
        (without_runs(name, runs[name], operations) for name in TABLES),
    )
    print_table(
        "Borrowing",
        ("Lender", "Borrower", "Datasheet MAPE", "Borrowed MAPE", "Bias", "Too fast", "Covered", "Width"),
        (borrowed(lender, borrower, runs) for lender, borrower in BORROWED),
    )


def print_timings() -> None:
    """The whole commands, start-up included, with no warehouse."""
    rows = (
        timing("forecast", "deepseek-v3.toml"),
        *(timing("search", f"search-{name}.toml") for name in ("h200-a100", "nvl72")),
    )
    print_table(f"Median of {REPEATS} runs", ("Command", "Wall, s", "CPU, s"), rows)


def timing(command: str, example: str) -> list[str]:
    """A row of the table of timings."""
    with tempfile.TemporaryDirectory() as folder:
        usages = [timed_calib(command, Path(folder) / "absent.duckdb", EXAMPLES / example) for _ in range(REPEATS)]
    wall_s, cpu_s, _ = map(statistics.median, zip(*usages, strict=True))
    return [f"`calib {command} examples/{example}`", f"{wall_s:.1f}", f"{cpu_s:.1f}"]


def main() -> None:
    """Print the tables that were asked for."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", nargs="?", type=Path, default=os.environ.get("CALIB_CORPUS"))
    parser.add_argument("--only", choices=("modern", "older"), help="the runs of 2024-26, or those before")
    parser.add_argument("--timings", action="store_true", help="time a forecast and two searches instead")
    arguments = parser.parse_args()
    if arguments.timings:
        print_timings()
    elif arguments.corpus:
        for name, print_tables in {"modern": print_modern, "older": print_older}.items():
            if arguments.only in (None, name):
                print_tables(arguments.corpus)
    else:
        parser.error("name the corpus folder, or set CALIB_CORPUS")


if __name__ == "__main__":
    main()
