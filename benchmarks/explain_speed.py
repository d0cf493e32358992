"""How long `calib diff`, `calib steps` and `calib replay` take on a job of eight ranks, and how that grows.

    python benchmarks/explain_speed.py TRACE

TRACE is one rank's trace. It is copied to make two jobs of eight ranks, a week apart, and then made four times as long.
"""

import argparse
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import msgspec
from ingest_speed import JSON_LOAD, RANKS, content, write_long_trace
from timing import timed, timed_calib

WEEK_NS = 7 * 24 * 3600 * 10**9
COPIES = (1, 4)  # of the trace's events in one rank


def write_jobs(trace: Path, folder: Path, copies: int) -> int:
    """Write before/ and after/, and return the kernels of one job."""
    compact_mb = len(msgspec.json.format(content(trace), indent=-1)) / 1e6
    write_long_trace(trace, folder / "long.json", (copies - 0.5) * compact_mb)
    envelope = msgspec.json.decode((folder / "long.json").read_bytes())
    for week, side in enumerate(("before", "after")):
        (folder / side).mkdir()
        for rank in range(RANKS):
            own = {
                "distributedInfo": envelope.get("distributedInfo", {}) | {"rank": rank, "world_size": RANKS},
                "baseTimeNanoseconds": envelope.get("baseTimeNanoseconds", 0) + week * WEEK_NS,
            }
            (folder / side / f"rank{rank}.json").write_bytes(msgspec.json.encode(own | envelope | own))
    return RANKS * sum(event.get("cat", "").lower() == "kernel" for event in envelope["traceEvents"])


def measure(trace: Path, copies: int, rounds: int) -> None:
    """Print a row for each command. Other work on the machine only adds time, so the best round counts."""
    # Inputs are written by another process, because a child's peak memory starts at its parent's.
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1) as writer:
        folder = Path(scratch)
        kernels = writer.submit(write_jobs, trace, folder, copies).result()
        warehouse, before, after = folder / "calib.duckdb", folder / "before", folder / "after"
        timed_calib("ingest", warehouse, before)
        timed_calib("ingest", warehouse, after)
        one_job = [part for source_id in range(1, RANKS + 1) for part in ("--source", source_id)]
        commands = {
            "diff": ("diff", before, after),
            "diff --by kernel": ("diff", before, after, "--by", "kernel"),
            "diff --by shape": ("diff", before, after, "--by", "shape"),
            "steps --by shape": ("steps", "--by", "shape", *one_job),
            "replay --by step": ("replay", "--by", "step", "--scale", "gemm=0.5", *one_job),
        }
        ranks = sorted(before.iterdir())
        size = f"{RANKS} ranks x {copies} | {kernels:,}"
        peer = min(timed(sys.executable, "-c", JSON_LOAD, *ranks) for _ in range(rounds))
        print(f"| `json.load` of one job | {size} | {peer.wall_s:.2f} | {peer.cpu_s:.2f} | {peer.peak_mb:,.0f} | 1 |")
        for label, (command, *arguments) in commands.items():
            best = min(timed_calib(command, warehouse, *arguments) for _ in range(rounds))
            figures = f"{best.wall_s:.2f} | {best.cpu_s:.2f} | {best.peak_mb:,.0f} | {best.wall_s / peer.wall_s:.2f}"
            print(f"| `{label}` | {size} | {figures} |", flush=True)


def main() -> None:
    """Print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print("| Work | Job | Kernels | Wall s | CPU s | Peak MB | Over `json.load` |")
    print("| --- | --- | ---: | ---: | ---: | ---: | ---: |")
    for copies in COPIES:
        measure(options.trace, copies, options.rounds)


if __name__ == "__main__":
    main()
