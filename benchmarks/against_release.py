"""This calib's speed beside another release's.

    python benchmarks/against_release.py OTHER/bin/python TRACE CORPUS [--only ranks long recalibrate page cost]

TRACE is copied to make eight ranks, and repeated to make one long trace. CORPUS is a folder to recalibrate, which needs
GEMMs in some table. The releases take turns. Other work on the machine only adds time, so each one's best round counts.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from pathlib import Path

from ingest_speed import RANKS, write_long_trace, write_ranks
from timing import Usage, timed

NEW_SHAPES = 300
# Models are loaded, and the first call made, before the clock starts. No shape comes twice, so none is remembered.
COST = f"""
import pathlib, sys, time, calib
warehouse = calib.open(sys.argv[1])
series = warehouse.sql('''
    select op, device, dtype, framework from measurements
    where op = 'gemm' and excluded is null group by all order by count(*) desc, device, dtype, framework limit 1
''').row(0, named=True)
models = calib.load_models(sys.argv[2])
models.cost(**series, m=1, n=4096, k=4096)
wall_s, cpu_s = time.perf_counter(), time.process_time()
for index in range({NEW_SHAPES}):
    models.cost(**series, m=100 + 7 * index, n=4096, k=4096)
pathlib.Path(sys.argv[3]).write_text(f"{{time.perf_counter() - wall_s}} {{time.process_time() - cpu_s}}")
"""


class Release:
    """One calib, with a folder for what it writes."""

    def __init__(self, folder: Path, *python: object) -> None:
        self._folder, self._python = folder, python
        self._fitted: Path | None = None
        folder.mkdir()

    def _calib(self, *arguments: object) -> Usage:
        return timed(*self._python, "-m", "calib", *arguments)

    def ingest(self, path: Path) -> Usage:
        """Ingest into a new warehouse."""
        with tempfile.TemporaryDirectory(dir=self._folder) as folder:
            return self._calib("ingest", path, "--db", Path(folder) / "calib.duckdb")

    def recalibrate(self, corpus: Path) -> Usage:
        """The first weekly job of a new warehouse. A corpus may hold files that are refused."""
        self._fitted = Path(tempfile.mkdtemp(dir=self._folder))
        arguments = (corpus, "--out", self._fitted / "out", "--db", self._fitted / "calib.duckdb")
        usage = timed(*self._python, "-m", "calib", "recalibrate", *arguments, statuses=(0, 1))
        self._calib("export", self._fitted / "models.json", "--db", self._fitted / "calib.duckdb")  # fails if no fit
        return usage

    def _fitted_on(self, corpus: Path) -> Path:
        if self._fitted is None:
            self.recalibrate(corpus)
        assert self._fitted is not None
        return self._fitted

    def page(self, corpus: Path) -> Usage:
        """The page of the warehouse that this release made of the corpus."""
        fitted = self._fitted_on(corpus)
        return self._calib("dashboard", "--out", fitted / "page.html", "--db", fitted / "calib.duckdb")

    def cost(self, corpus: Path) -> Usage:
        """One call's milliseconds, in the series of GEMMs with most measurements."""
        fitted = self._fitted_on(corpus)
        usage = timed(*self._python, "-c", COST, fitted / "calib.duckdb", fitted / "models.json", fitted / "cost")
        wall_ms, cpu_ms = (1000 * float(total_s) / NEW_SHAPES for total_s in (fitted / "cost").read_text().split())
        return Usage(wall_ms, cpu_ms, usage.peak_mb)


def compare(label: str, unit: str, work: Callable[[Release], Usage], releases: list[Release], rounds: int) -> None:
    """Print one row of the table."""
    turns = zip(*([work(release) for release in releases] for _ in range(rounds)), strict=True)
    other, this = (min(usages)._replace(peak_mb=max(usage.peak_mb for usage in usages)) for usages in turns)
    cells = (
        *(f"{usage.wall_s:.3g} {unit}" for usage in (other, this)),
        f"{other.wall_s / this.wall_s:.2f}",
        f"{other.cpu_s / this.cpu_s:.2f}",
        f"{other.peak_mb:,.0f}, {this.peak_mb:,.0f}",
    )
    print(f"| {label} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    """Print a Markdown table."""
    names = ("ranks", "long", "recalibrate", "page", "cost")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("python", "trace", "corpus"):
        parser.add_argument(name, type=lambda text: Path(text).absolute())
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--long-mb", type=float, default=1000)
    options = parser.parse_args()
    # Inputs are written by another process, because a child's peak memory starts at its parent's.
    with tempfile.TemporaryDirectory() as folder, chdir(folder), ProcessPoolExecutor(1) as writer:
        scratch, corpus = Path(folder), options.corpus
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # as installed, neither compiles its source at each start
        releases = [
            Release(scratch / "other", "env", "-u", "PYTHONPATH", options.python),
            Release(scratch / "this", sys.executable),
        ]
        ranks, long_trace = scratch / "ranks", scratch / "long.json"
        if "ranks" in options.only:
            writer.submit(write_ranks, options.trace, ranks).result()
        if "long" in options.only:
            writer.submit(write_long_trace, options.trace, long_trace, options.long_mb).result()
        rows: dict[str, tuple[str, str, Callable[[Release], Usage]]] = {
            "ranks": (f"Ingesting {RANKS} ranks", "s", lambda release: release.ingest(ranks)),
            "long": (f"One trace of {options.long_mb:,.0f} MB", "s", lambda release: release.ingest(long_trace)),
            "recalibrate": ("A first `recalibrate`", "s", lambda release: release.recalibrate(corpus)),
            "page": ("Its page", "s", lambda release: release.page(corpus)),
            "cost": ("`models.cost()` of a new shape", "ms", lambda release: release.cost(corpus)),
        }
        print("| Work | Other | This | Times as fast | By CPU time | Peak MB: other, this |")
        print("| --- | ---: | ---: | ---: | ---: | ---: |")
        for name in options.only:
            compare(*rows[name], releases, options.rounds)


if __name__ == "__main__":
    main()
