"""Measure this machine, fit its operations, and forecast the training step of three transformers that it never ran.

    python benchmarks/close_the_loop.py

The three are also timed, without the profiler, in rounds before and after the measuring. No whole step is ingested,
so the forecasts rest on operation costs alone. The differences between rounds are the machine's own noise.
"""

import argparse
import statistics
import tempfile
from dataclasses import asdict
from pathlib import Path

import polars as pl

import calib
from calib.measure.catalogue import Configuration, Decoder, Mlp
from calib.measure.machine import Machine, find_machine
from calib.measure.training import Trainer

ROUNDS_EACH_SIDE, STEPS_A_ROUND = 2, 3


def transformer(
    layers: int, width: int, heads: int, kv_heads: int, mlp: Mlp, d_ff: int, vocabulary: int, length: int, batch: int
) -> Configuration:
    sizes = {"n_layers": layers, "d_model": width, "n_heads": heads, "n_kv_heads": kv_heads, "d_ff": d_ff}
    model = Decoder(**sizes, mlp=mlp, vocab_size=vocabulary)
    return Configuration(architecture=model, seq_len=length, micro_batch=batch)


# The catalogue has two layers and vocabularies in multiples of 128, so it holds none of these.
HELD_OUT = {
    "wide batch": transformer(4, 384, 6, 6, "gelu", 1536, 8000, 256, 4),
    "long, gated": transformer(6, 512, 8, 2, "swiglu", 1408, 12_000, 640, 1),
    "deep, narrow": transformer(10, 256, 4, 4, "gelu", 1024, 20_000, 128, 6),
}


def timed_rounds(machine: Machine) -> list[dict[str, object]]:
    """The median step of each transformer in each round, built afresh every time."""
    rounds = []
    for _ in range(ROUNDS_EACH_SIDE):
        for name, configuration in HELD_OUT.items():
            trainer = Trainer(machine, configuration)
            rounds.append({"model": name, "round_s": statistics.median(trainer.step() for _ in range(STEPS_A_ROUND))})
    return rounds


def plans(machine: Machine) -> pl.DataFrame:
    """The three as a run table with no results."""
    layout = {"gpu": machine.name, "n_gpus": 1, "precision": machine.dtype, "tied_embeddings": True}
    return pl.DataFrame(
        {"model": name, **asdict(each.architecture), **layout, "seq_len": each.seq_len}
        | {"micro_batch": each.micro_batch, "global_batch": each.micro_batch}
        for name, each in HELD_OUT.items()
    )


def compare(forecasts: pl.DataFrame, rounds: pl.DataFrame) -> pl.DataFrame:
    """Each forecast beside its timed step, and the mean distance of a round from that step."""
    timed, predicted = pl.col("round_s").median(), pl.col("predicted_step_time_s")
    steps = rounds.group_by("model").agg(timed_s=timed, noise_pct=100 * (pl.col("round_s") / timed - 1).abs().mean())
    return forecasts.join(steps, on="model", maintain_order="left").select(
        "model",
        "timed_s",
        predicted,
        "low_s",
        "high_s",
        error_pct=100 * (predicted / pl.col("timed_s") - 1),
        noise_pct="noise_pct",
    )


def close_the_loop(folder: Path, minutes: float, max_step_s: float) -> None:
    machine = find_machine(cpu=False, dtype=None)
    warehouse = calib.open(folder / "calib.duckdb")
    rounds = timed_rounds(machine)
    outcomes = warehouse.measure(folder / "measured", minutes=minutes, max_step_s=max_step_s)
    rounds += timed_rounds(machine)
    warehouse.ingest(folder / "measured", jobs=1)
    report = warehouse.fit(jobs=1)
    forecasts = warehouse.forecast(table=plans(machine))
    if forecasts["predicted_step_time_s"].has_nulls():
        raise SystemExit(f"No forecast: {forecasts['basis'][0]}. Try more --minutes.")
    results = compare(forecasts, pl.DataFrame(rounds))

    software, recorded = machine.software(), outcomes.filter(kind="transformer")["path"].count()
    print(f"{machine.name}, {machine.dtype}, PyTorch {software['torch']}: {recorded} transformers\n")
    style = {"tbl_formatting": "MARKDOWN", "tbl_hide_column_data_types": True, "tbl_hide_dataframe_shape": True}
    with pl.Config(**style, tbl_rows=-1, float_precision=3):
        print(report.select("op", "dtype", "shapes", "mape", "median_error", "noise"), results, sep="\n\n")
    error_pct, noise_pct = results["error_pct"].abs().mean(), results["noise_pct"].mean()
    print(f"\nStep time: MAPE {error_pct:.1f}%, with noise of {noise_pct:.1f}% between rounds.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=2, help="the budget of `calib measure` (default: 2)")
    parser.add_argument("--max-step-s", type=float, default=0.3, help="its largest step (default: 0.3)")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the traces and the warehouse in this folder")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        close_the_loop(arguments.keep or Path(scratch), arguments.minutes, arguments.max_step_s)


if __name__ == "__main__":
    main()
