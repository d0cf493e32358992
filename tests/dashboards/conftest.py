"""One warehouse, one Chromium and one tab serve the tests of the page."""

import csv
import os
import shutil
import uuid
from pathlib import Path
from urllib.parse import urlencode

import pytest
from playwright.sync_api import sync_playwright

import calib
from calib.dashboards.page import as_html
from tests.calib.store import updated_history
from tests.dashboards.made_up import (
    FORMULA,
    NOTE,
    PLOT,
    SCRIPT,
    TEX,
    WEEKS,
    all_reduces,
    contents,
    gemms,
    write_csv,
)

SAMPLES = Path(__file__).parents[2] / "sample_traces" / "synthetic" / "h100"
WINDOW = {"width": 1280, "height": 900}
QUIET = ("gpu", "quic", "background-networking", "component-update", "sync")


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("dashboard")


@pytest.fixture(scope="session")
def warehouse(folder):
    odd = [
        row
        for week, slowness in zip(WEEKS, (2, 2, 3), strict=True)
        for row in gemms(SCRIPT, slowness, cluster=FORMULA, version=TEX, measured_at=week)
    ]
    usual = [*gemms("a100_sxm_80gb", 2.5), *gemms("h100_sxm"), *all_reduces("h100_sxm")]
    runs = [{"run_id": n, "gpu": "gh200", TEX: n % 2, "tokens_per_s": 1000 * (n + 1)} for n in range(8)]
    runs[0]["status"] = "failed"
    tables = {"<i>odd.csv": odd, "usual.csv": usual, "runs.csv": runs}
    (folder / "broken.csv").write_text("op,device,dtype,m,n,k,time_us\n")
    files = [*(write_csv(folder / name, rows) for name, rows in tables.items()), folder / "broken.csv"]
    warehouse = calib.open(folder / "calib.duckdb")
    warehouse.ingest(*files, SAMPLES / "2026-W52" / "job", SAMPLES / "runs.csv", jobs=1)
    updated_history(warehouse)
    warehouse.fit(jobs=1)
    warehouse.accept(all=True, note=NOTE)
    warehouse.dashboard(folder / "page.html")
    return warehouse


class Tab:
    def __init__(self, page, file):
        self.page, self.file, self.problems = page, file, []
        page.on("console", lambda line: line.type in ("error", "warning") and self.problems.append(line.text))
        page.on("pageerror", lambda error: self.problems.append(str(error)))
        page.on("request", lambda request: self._check(request.url))
        self.allowed = ("file:", "data:", "blob:")

    def _check(self, url):
        if not url.startswith(self.allowed):
            self.problems.append(f"requested {url}")

    def open(self, at=None, **address):
        self.page.goto(f"{at or self.file.as_uri()}#{urlencode(address)}")
        self.settle()

    def settle(self):
        self.page.wait_for_function("document.body.dataset.shown === location.hash")

    def pick(self, key, value):
        self.page.select_option(f"#pick-{key}", value)
        self.settle()

    def drawn(self, chart, column, layer=0):
        """A column of the data that Bokeh holds for a plot."""
        source = f"({PLOT})('{chart}').model.document.get_model_by_name('layer-{layer}').data_source"
        return self.page.evaluate(f"[...{source}.data['{column}']]")

    def show(self, frames, **address):
        """Open the page of frames that are given by hand."""
        file = self.file.with_name(f"{uuid.uuid4()}.html")
        file.write_text(as_html(contents(**frames)), encoding="utf-8")
        self.open(file.as_uri(), **address)

    def hovered(self, chart, index):
        """The tooltip of one point of a plot's first layer."""
        place = f"""() => {{
            const {{frame, el, model}} = ({PLOT})('{chart}');
            el.scrollIntoView({{block: 'center'}});
            const {{x, y}} = model.document.get_model_by_name('layer-0').data_source.data;
            const box = el.getBoundingClientRect();
            return [box.x + frame.x_scale.compute(x[{index}]), box.y + frame.y_scale.compute(y[{index}])];
        }}"""
        self.page.wait_for_function(f"({PLOT})('{chart}').is_idle")
        for _ in range(100):
            self.page.mouse.move(*self.page.evaluate(place), steps=2)
            self.page.wait_for_timeout(50)
            if shown := self.page.locator(".bk-tooltip-row-value").all_text_contents():
                return " ".join(shown)
        return ""

    def cells(self, card, label):
        return self.page.locator(f"#{card} td[data-label='{label}']").all_inner_texts()

    def downloaded(self, card):
        with self.page.expect_download() as download:
            self.page.click(f"#{card} .csv")
        with Path(download.value.path()).open(newline="", encoding="utf-8-sig") as file:
            return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def only_tab(folder):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    assert chromium, "Chromium must be installed where CI is set"
    with sync_playwright() as playwright:
        flags = ["--no-first-run", *(f"--disable-{feature}" for feature in QUIET)]
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)
        yield Tab(browser.new_page(viewport=WINDOW), folder / "page.html")
        browser.close()


@pytest.fixture
def tab(only_tab, warehouse):
    """Every test also fails on a console error, a request to the network, or a name that ran as a script."""
    only_tab.problems.clear()
    yield only_tab
    only_tab.page.set_viewport_size(WINDOW)
    assert only_tab.problems == []
    assert only_tab.page.evaluate("window.hacked") is None
