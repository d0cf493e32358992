"""How well `calib replay` predicts what was not traced: other steps of a job, and the job on another device.

The devices are an H100 and an MI300X, on which four jobs were traced. A prediction from models comes from a warehouse
that holds the other seven traces, and never the one that it is compared with.
"""

import tempfile
from pathlib import Path

import polars as pl
from cost_data import corpus_parser

import calib
from calib.commands.context import Context
from calib.commands.replay import read_rank
from calib.timeline.replay import Rank, Replay, split_waiting
from calib.warehouse.devices import built_in_catalogue

ERRORS = ("replay", "unchanged")
DEVICES = ("h100", "mi300x")
SHAPED_US = "select sum(time_us) from measurements where memory_bytes is not null"


def datasheet_speedup(source: str, target: str) -> float:
    """The peer: the ratio of the bf16 peaks, by which a plan would usually be scaled."""
    old, new = (built_in_catalogue().resolve(device).peak_tflops["bf16"] for device in (source, target))
    return new / old


def with_twins_times_us(own: Rank, twin: Rank) -> float:
    """A step's time, when each op's kernels take as long in all as they do in its twin."""
    group, work_ns = pl.coalesce("op", "kind").alias("group"), pl.col("work_ns")
    [work], [twins] = split_waiting([own]), split_waiting([twin])
    totals = twins.group_by(group).agg(twin_ns=work_ns.sum())
    work = work.with_columns(group).join(totals, on="group", how="left", maintain_order="left")
    work = work.with_columns(work_ns * pl.col("twin_ns").fill_null(0) / work_ns.sum().over("group"))
    return float(Replay([own], [work]).steps(0)["predicted_us"].item())


def other_steps(rank: Rank) -> pl.DataFrame:
    """Each step's errors, in percent, when its kernels' times are put on the graph of each other step."""
    [work] = split_waiting([rank])
    key = ("step", "name", "stream", "nth")
    work = work.with_columns(nth=pl.int_range(pl.len()).over(key[:-1]))
    steps = Replay([rank], [work]).steps(0).filter(pl.col("step").is_in(work["step"].implode()))
    traced_us, parts = steps["traced_us"], []
    for shift in range(1, len(steps)):
        order = pl.int_range(shift, shift + len(steps), eager=True) % len(steps)
        moved = pl.col("step").replace_strict(steps["step"][order], steps["step"], default=None)
        theirs = work.select(moved, *key[1:], pl.col("work_ns", "waiting_ns").name.prefix("its_"))
        mixed = work.join(theirs, on=key, how="left", maintain_order="left").with_columns(
            pl.coalesce(f"its_{column}", column).alias(column) for column in ("work_ns", "waiting_ns")
        )
        predicted_us = Replay([rank], [mixed]).steps(0).join(steps, on="step", how="semi", maintain_order="left")
        errors = {"replay": predicted_us["predicted_us"] / traced_us[order], "unchanged": traced_us / traced_us[order]}
        later = (order > 0) & (pl.int_range(len(steps), eager=True) > 0)  # neither step is the trace's first
        parts.append(pl.DataFrame({name: 100 * (ratio - 1).abs() for name, ratio in errors.items()} | {"later": later}))
    return pl.concat(parts).with_columns(steps=len(steps))


def print_other_steps(folder: Path) -> None:
    """The table for every real trace that has kernels in several steps."""
    with tempfile.TemporaryDirectory(prefix="calib-replay-") as scratch:
        warehouse = calib.open(Path(scratch) / "calib.duckdb")
        warehouse.ingest([path for path in folder.iterdir() if path.is_dir() and path.name != "faults"], jobs=1)
        traces = warehouse.sql(
            "select source_id, path from kernel_totals join sources using (source_id) "
            "group by all having count(distinct step) > 1 order by path"
        )
        errors = {
            str(Path(path).relative_to(folder)): other_steps(read_rank(Context.at(warehouse.path), source_id))
            for source_id, path in traces.iter_rows()
        }
    everything = pl.concat(errors.values())
    print("| Trace | Steps | Mean error, % | Worst, % | The other step's time, % |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for path, rows in errors.items():
        print(
            f"| {path.partition('/')[2].removesuffix('.json.gz')} | {rows['steps'][0]} | {rows['replay'].mean():.1f} "
            f"| {rows['replay'].max():.1f} | {rows['unchanged'].mean():.1f} |"
        )
    for label, rows in {"All": everything, "Without first steps": everything.filter("later")}.items():
        own, peer = (f"MAPE {rows[name].mean():.1f}%, median {rows[name].median():.1f}%" for name in ERRORS)
        print(f"\n{label}, {len(rows)} pairs: {own}. The other step's time: {peer}.\n")


def print_twins_steps(trials: pl.DataFrame) -> None:
    """The table of the twins' step times."""
    methods = ["by_times", "by_models", "unchanged", "by_peaks"]
    print("| Job | Predicted on | Step, ms | With its kernel times, % | With models, % | Unchanged, % | By peaks, % |")
    print("| --- | --- | ---: | ---: | ---: | ---: | ---: |")
    for row in trials.iter_rows(named=True):
        errors = " | ".join(f"{row[method]:+.0f}" for method in methods)
        print(f"| {row['job']} | {row['target_device']} | {row['twin_ms']:.4g} | {errors} |")
    print("| MAPE | | | " + " | ".join(f"{trials[method].abs().mean():.0f}" for method in methods) + " |\n")


def trial(traces: list[Path], source: Path, target: Path) -> dict[str, object]:
    """Predict one trace from its twin."""
    with tempfile.TemporaryDirectory(prefix="calib-replay-") as scratch:
        truth, warehouse = (calib.open(Path(scratch) / name) for name in ("truth.duckdb", "calib.duckdb"))
        truth.ingest(target, jobs=1)
        measured_us = truth.sql(SHAPED_US).item()
        files = warehouse.ingest([trace for trace in traces if trace != target], jobs=1)
        warehouse.fit(jobs=1)
        source_id = files.filter(path=str(source))["source_id"].item()
        [row] = warehouse.replay(target.parent.name, source=source_id).to_dicts()
        [step] = warehouse.replay(target.parent.name, by="step", source=source_id).to_dicts()
        twin_us = truth.replay(by="step")["traced_us"].item()
        own, twin = read_rank(Context.at(warehouse.path), source_id), read_rank(Context.at(truth.path), 1)
    scaled_us = row["covered_us"] / datasheet_speedup(source.parent.name, target.parent.name)
    return row | {
        "job": source.name.removesuffix(".json.gz"),
        "measured_us": measured_us,
        "error": 100 * (row["predicted_us"] / measured_us - 1),
        "peer_error": 100 * (scaled_us / measured_us - 1),
        "twin_ms": twin_us / 1e3,
        "by_models": 100 * (step["predicted_us"] / twin_us - 1),
        "by_times": 100 * (with_twins_times_us(own, twin) / twin_us - 1),
        "unchanged": 100 * (step["traced_us"] / twin_us - 1),
        "by_peaks": 100 * (step["traced_us"] * scaled_us / row["covered_us"] / twin_us - 1),
    }


def main() -> None:
    """Print Markdown tables."""
    folder = corpus_parser(__doc__).parse_args().corpus.resolve() / "traces/tracelens"
    print_other_steps(folder.parent)
    traces = sorted(path for device in DEVICES for path in (folder / device).glob("*.json.gz"))
    pairs = [(one, other) for one in traces for other in traces if one.name == other.name and one != other]
    trials = pl.from_dicts([trial(traces, *pair) for pair in pairs])
    print_twins_steps(trials)
    print("| Job | Predicted on | Covered, % | Predicted, ms | Measured, ms | Error, % | Scaled by peaks, % |")
    print("| --- | --- | ---: | ---: | ---: | ---: | ---: |")
    for row in trials.iter_rows(named=True):
        value, low, high, measured = (row[f"{name}_us"] / 1e3 for name in ("predicted", "low", "high", "measured"))
        print(
            f"| {row['job']} | {row['target_device']} | {row['covered_pct']:.0f} | {value:.3g} [{low:.3g}, {high:.3g}] "
            f"| {measured:.3g} | {row['error']:+.0f} | {row['peer_error']:+.0f} |"
        )
    held = trials.select(pl.col("measured_us").is_between("low_us", "high_us").sum()).item()
    mape, peer_mape = (trials[name].abs().mean() for name in ("error", "peer_error"))
    print(f"\nMAPE {mape:.0f}%, and {peer_mape:.0f}% when scaled by peaks. The interval held {held} of {len(trials)}.")


if __name__ == "__main__":
    main()
