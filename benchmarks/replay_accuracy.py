"""How well `calib replay` predicts a job on another device, on jobs that were traced on both an H100 and an MI300X.

Each prediction comes from a warehouse that holds the other seven traces, and never the one that it is compared with.
"""

import tempfile
from pathlib import Path

import polars as pl
from cost_data import corpus_parser

import calib
from calib.warehouse.devices import built_in_catalogue

DEVICES = ("h100", "mi300x")
SHAPED_US = "select sum(time_us) from measurements where memory_bytes is not null"


def datasheet_speedup(source: str, target: str) -> float:
    """The peer: the ratio of the bf16 peaks, by which a plan would usually be scaled."""
    old, new = (built_in_catalogue().resolve(device).peak_tflops["bf16"] for device in (source, target))
    return new / old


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
    scaled_us = row["covered_us"] / datasheet_speedup(source.parent.name, target.parent.name)
    return row | {
        "job": source.name.removesuffix(".json.gz"),
        "measured_us": measured_us,
        "error": 100 * (row["predicted_us"] / measured_us - 1),
        "peer_error": 100 * (scaled_us / measured_us - 1),
    }


def main() -> None:
    """Print a Markdown table."""
    folder = corpus_parser(__doc__).parse_args().corpus.resolve() / "traces/tracelens"
    traces = sorted(path for device in DEVICES for path in (folder / device).glob("*.json.gz"))
    pairs = [(one, other) for one in traces for other in traces if one.name == other.name and one != other]
    trials = pl.from_dicts([trial(traces, *pair) for pair in pairs])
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
