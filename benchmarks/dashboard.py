"""The dashboard's size, its time to build and its time to open: for a corpus, and for ten times its series.

The peer is the least that HoloViews can give: one scatter plot of a thousand points, exported in the same way.
The larger page is synthetic: the corpus's results, repeated under ten cluster names.
"""

import dataclasses
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from cost_data import corpus_parser
from timing import timed, timed_calib

COPIES = 10
OPENINGS = 3
VIEWS = ("fleet", "series", "changes", "cause", "hardware", "runs", "steps", "inventory")
QUIET = ("gpu", "quic", "background-networking", "component-update", "sync")
PEER = """
import pathlib, sys, holoviews, numpy
from calib.dashboards.export import standalone_html
points = holoviews.Points(numpy.random.default_rng(0).random((1000, 2)))
pathlib.Path(sys.argv[1]).write_text(standalone_html(points, "peer"), encoding="utf-8")
"""
PLOTS_DRAWN = "[...Bokeh.index].length > 0 && [...Bokeh.index].every(view => view.is_idle)"


def write_larger(warehouse: Path, page: Path) -> int:
    """Write the page of ten times the series, and return their count."""
    import polars as pl

    from calib.commands.contents import contents_of
    from calib.commands.context import Context
    from calib.dashboards.contents import FRAMES
    from calib.dashboards.page import as_html

    def repeated(frame: pl.DataFrame) -> pl.DataFrame:
        if "cluster" not in frame.columns:
            return frame
        names = (pl.concat_str("cluster", pl.lit(f"copy{copy}"), ignore_nulls=True) for copy in range(COPIES))
        return pl.concat(frame.with_columns(cluster=name) for name in names)

    contents = contents_of(Context.at(warehouse))
    loaders = {name: repeated(contents[name]).clone for name in FRAMES if "op" in FRAMES[name]}
    larger = dataclasses.replace(contents, loaders={**contents.loaders, **loaders})
    page.write_text(as_html(larger), encoding="utf-8")
    return len(larger["accuracy"])


def seconds_to_open(browser, page: Path, views: tuple[str, ...]) -> tuple[float, float]:
    """The median time until the first view's plots are drawn, and the longest of the other views' first times."""

    def wait(tab, address: str, ready: str) -> float:
        started = time.perf_counter()
        tab.goto(address)
        tab.wait_for_function(ready)
        return time.perf_counter() - started

    shown = "document.body.dataset.shown === location.hash"
    first, later = [], []
    for _ in range(OPENINGS):
        tab = browser.new_page(viewport={"width": 1280, "height": 900})
        first.append(wait(tab, page.as_uri(), f"{shown} && {PLOTS_DRAWN}" if views else PLOTS_DRAWN))
        later.append(max((wait(tab, f"{page.as_uri()}#view={view}", shown) for view in views), default=0))
        tab.close()
    return statistics.median(first), statistics.median(later)


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.add_argument("--db", type=Path, help="a warehouse that already holds the fitted corpus")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        peer, page, larger = (folder / f"{name}.html" for name in ("peer", "page", "larger"))
        warehouse = arguments.db or folder / "calib.duckdb"
        if not arguments.db:  # through the API, since the command exits 1 on the corpus's broken files
            job = "import sys, calib; calib.open(sys.argv[1]).recalibrate(sys.argv[2], out=sys.argv[3])"
            timed(sys.executable, "-c", job, warehouse, arguments.corpus, folder / "report")
        peer_build, build = timed(sys.executable, "-c", PEER, peer), timed_calib("dashboard", warehouse, "--out", page)
        series = write_larger(warehouse, larger) // COPIES

        from playwright.sync_api import sync_playwright

        with sync_playwright() as playwright:
            flags = [f"--disable-{feature}" for feature in QUIET]
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
            peer_s, _ = seconds_to_open(browser, peer, ())
            ratio = build.wall_s / peer_build.wall_s
            print(f"Built in {build.wall_s:.1f} s ({build.cpu_s:.1f} s of CPU), {ratio:.1f} times the peer's time.")
            print("| Page | MB | First view, s | × the peer | Slowest other view, s |\n| --- | --- | --- | --- | --- |")
            for count, file in ((series, page), (series * COPIES, larger)):
                first_s, later_s = seconds_to_open(browser, file, VIEWS)
                size_mb = file.stat().st_size / 1e6
                print(f"| {count:,} series | {size_mb:.1f} | {first_s:.1f} | {first_s / peer_s:.1f} | {later_s:.1f} |")
            browser.close()


if __name__ == "__main__":
    main()
