"""One warehouse, one Chromium and one tab serve every test here."""

import csv
import os
import shutil
import threading
from pathlib import Path
from urllib.parse import urlencode

import holoviews as hv
import pytest
from playwright.sync_api import expect, sync_playwright

import calib
from calib.commands.dashboard import open_server
from calib.commands.drift import updated_history
from calib.dashboards.page import as_html
from calib.dashboards.views import CHARTS
from calib.warehouse.errors import CalibError
from tests.dashboards.made_up import FORMULA, SCRIPT, TEX, WEEKS, all_reduces, contents, gemms, write_csv

SAMPLES = Path(__file__).parents[2] / "sample_traces" / "synthetic" / "h100"
NOTE = "<b>new</b> $$driver$$"
ODD_SERIES = f"gemm bf16 on {SCRIPT} at {FORMULA}"
VIEWS = {
    "trust": ("Can I trust the models?", ["accuracy"]),
    "series": ("Where is this one wrong?", ["agreement", "error_by_flops", "roofline"]),
    "changes": ("What changed, and when?", ["cost", "prospective"]),
    "hardware": ("What did the new hardware buy?", ["speedup", "share_of_peak", "next_generation"]),
    "runs": ("How did the runs go?", ["run_groups", "scaling", "forecasts"]),
    "steps": ("Where did the step go?", ["steps"]),
    "inventory": ("What is in here?", []),
}
QUIET = ("gpu", "quic", "background-networking", "component-update", "sync")
PLOT = """name => [...Bokeh.index].find(view => view.el.closest(`#chart-${name}`))"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("dashboard")


@pytest.fixture(scope="module")
def warehouse(folder):
    odd = [
        row
        for week, slowness in zip(WEEKS, (2, 2, 3), strict=True)
        for row in gemms(SCRIPT, slowness, cluster=FORMULA, version=TEX, measured_at=week)
    ]
    usual = [*gemms("a100_sxm_80gb", 2.5), *gemms("h100_sxm"), *all_reduces("h100_sxm")]
    runs = [{"run_id": n, "gpu": "gh200", TEX: n % 2, "tokens_per_s": 1000 * (n + 1)} for n in range(8)]
    tables = {"<i>odd.csv": odd, "usual.csv": usual, "runs.csv": runs}
    (folder / "broken.csv").write_text("op,device,dtype,m,n,k,time_us\n")
    files = [*(write_csv(folder / name, rows) for name, rows in tables.items()), folder / "broken.csv"]
    warehouse = calib.open(folder / "calib.duckdb")
    warehouse.ingest(*files, SAMPLES / "2026-W52" / "job", SAMPLES / "runs.csv", jobs=1)
    updated_history(warehouse._context, jobs=1)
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

    def cells(self, card, column):
        return self.page.locator(f"#{card} tbody td:nth-child({column})").all_inner_texts()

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
        yield Tab(browser.new_page(viewport={"width": 1280, "height": 900}), folder / "page.html")
        browser.close()


@pytest.fixture
def tab(only_tab, warehouse):
    """Every test also fails on a console error, a request to the network, or a name that ran as a script."""
    only_tab.problems.clear()
    yield only_tab
    assert only_tab.problems == []
    assert only_tab.page.evaluate("window.hacked") is None


@pytest.mark.parametrize("view", VIEWS)
def test_each_view_is_titled_by_its_question_and_draws_its_plots_inside_the_window(tab, view):
    question, charts = VIEWS[view]
    tab.open(view=view, series=ODD_SERIES if view == "changes" else "gemm bf16 on h100_sxm", operation="gemm bf16")
    assert tab.page.inner_text("h1") == question
    assert tab.page.locator(".plot").count() == len(charts)
    for chart in charts:
        expect(tab.page.locator(f"#chart-{chart} canvas").first).to_be_visible()
        assert tab.drawn(chart, CHARTS[chart].layers[0].slots[0])
    assert tab.page.evaluate("document.documentElement.scrollWidth") <= 1280


def test_the_figures_are_those_of_the_report(tab, warehouse):
    def key(row):
        return row["op"], row["dtype"] or None, row["device"], row["timing"]

    tab.open(view="trust")
    report = {key(row): row for row in warehouse.report().to_dicts()}
    shown = {key(row): row for row in tab.downloaded("accuracy")}
    assert shown.keys() == report.keys()
    for series, row in shown.items():
        for figure in ("shapes", "mape", "mape_low", "mape_high", "median_error", "median_error_high"):
            assert (float(row[figure]) if row[figure] else None) == report[series][figure]
    a100 = report["gemm", "bf16", "a100_sxm_80gb", "benchmark"]
    cell = tab.page.inner_text("#grid a[title^='gemm bf16 on a100']")
    assert f"{a100['mape']:.1f}% [{a100['mape_low']:.1f}, {a100['mape_high']:.1f}]" in cell
    assert f"median {a100['median_error']:.1f}" in cell
    assert "24 shapes" in cell


def test_a_cell_leads_to_its_series(tab):
    tab.open(view="trust")
    tab.page.click("#grid a[title^='gemm bf16 on a100']")
    tab.settle()
    assert tab.page.input_value("#pick-series") == "gemm bf16 on a100_sxm_80gb"
    assert sorted(tab.drawn("agreement", "x")) == pytest.approx(sorted(r["time_us"] for r in gemms("", 2.5)), rel=1e-4)


def test_a_link_to_a_series_that_is_gone_says_so(tab):
    tab.open(view="series", series=f"norm on {SCRIPT}")
    assert f"has no norm on {SCRIPT}" in tab.page.inner_text("[role=alert]")


def test_a_filter_changes_what_is_drawn_and_the_address_keeps_it(tab, warehouse):
    tab.open(view="trust")
    assert len(tab.drawn("accuracy", "x")) > 1
    tab.pick("device", "a100_sxm_80gb")
    tab.page.click("nav >> text=Where is this one wrong?")
    tab.page.go_back()
    tab.page.reload()
    tab.settle()
    assert tab.drawn("accuracy", "x") == warehouse.report(device="a100_sxm_80gb")["mape"].to_list()
    assert tab.page.locator("#grid td a").count() == 1


@pytest.mark.parametrize(
    ("key", "value", "part"),
    [("op", "all_reduce", "all_reduce"), ("dtype", "fp32", "fp32"), ("cluster", FORMULA, SCRIPT)],
)
def test_each_filter_narrows_the_series(tab, key, value, part):
    tab.open(view="trust")
    tab.pick(key, value)
    assert {part in series for series in tab.cells("accuracy", 1)} == {True}


def test_filters_that_leave_nothing_offer_to_be_cleared(tab):
    tab.open(view="series", device="a100_sxm_80gb", op="all_reduce")
    tab.page.click("text=Clear the filters")
    expect(tab.page.locator("#chart-agreement")).to_be_visible()


def test_a_table_sorts_both_ways(tab, warehouse):
    tab.open(view="trust")
    shapes = warehouse.report()["shapes"].sort().to_list()
    for expected in (shapes[::-1], shapes):
        tab.page.click("#accuracy th >> text=Shapes")
        assert [int(cell) for cell in tab.cells("accuracy", 2)] == expected[:10]


def test_a_name_that_is_a_formula_is_text_in_the_csv(tab):
    tab.open(view="trust", cluster=FORMULA)
    assert [(row["device"], row["cluster"]) for row in tab.downloaded("accuracy")] == [(SCRIPT, f"'{FORMULA}")]


def test_hovering_shows_the_shape_and_its_source_as_text(tab):
    tab.open(view="series", series=ODD_SERIES)
    index = tab.drawn("agreement", "shape").index("m=128 n=1024 k=1024 batch=1")
    x, y = (tab.drawn("agreement", axis)[index] for axis in "xy")
    place = f"""() => {{
        const {{frame, el}} = ({PLOT})('agreement'), box = el.getBoundingClientRect();
        return [box.x + frame.x_scale.compute({x}), box.y + frame.y_scale.compute({y})];
    }}"""

    def hovered():
        tab.page.mouse.move(*tab.page.evaluate(place), steps=2)
        return " ".join(tab.page.locator(".bk-tooltip-row-value").all_text_contents())

    tab.page.wait_for_function(f"({PLOT})('agreement').is_idle")
    shown = next(filter(None, (tab.page.wait_for_timeout(50) or hovered() for _ in range(100))))
    assert "m=128 n=1024 k=1024" in shown
    assert "<i>odd.csv" in shown


def test_a_change_is_marked_with_the_note_it_was_accepted_with(tab):
    tab.open(view="changes")
    assert tab.drawn("cost", "y") == pytest.approx([1, 1, 1.5], rel=1e-3)
    assert [mark.strip() for mark in tab.drawn("cost", "mark", layer=6)] == [f"drift: {NOTE}"]
    assert NOTE in tab.page.inner_text("#changes")
    tab.open(view="trust")
    assert NOTE in tab.page.inner_text("#findings")


def test_runs_that_a_grouping_leaves_out_are_counted(tab):
    tab.open(view="runs", by="model", metric="tokens_per_s")
    assert "Left out for lack of model: 8 runs." in tab.page.inner_text("#chart-run_groups")


def test_runs_group_by_a_column_of_the_users_own_with_type_7_quartiles(tab):
    tab.open(view="runs", by=TEX, metric="tokens_per_s")
    rows = [[row[name] for name in ("group", "q1", "median", "q3")] for row in tab.downloaded("run-groups")]
    assert rows == [[f"{TEX}=0", "2500", "4000", "5500"], [f"{TEX}=1", "3500", "5000", "6500"]]
    tab.pick("metric", TEX)  # now an axis label, which Bokeh would typeset with a MathJax that it lacks
    tab.page.wait_for_function(f"({PLOT})('run_groups').is_idle")


def test_a_step_is_shown_by_rank_with_its_straggler(tab, warehouse):
    tab.open(view="steps", step=1)
    compute_ms = warehouse.steps(step=1).sort("rank")["compute_us"] / 1000
    assert tab.drawn("steps", "x1") == pytest.approx(compute_ms.to_list())
    assert "The straggler is rank 2." in tab.page.inner_text("#chart-steps")


def test_a_refused_file_is_listed_with_its_reason(tab, warehouse):
    tab.open(view="inventory")
    assert tab.cells("refusals", 3) == warehouse.sql("select message from refusals")["message"].to_list()


def test_an_empty_view_names_the_command_that_would_fill_it(tab, folder):
    (folder / "empty.html").write_text(as_html(contents()), encoding="utf-8")
    for view in VIEWS:
        tab.open((folder / "empty.html").as_uri(), view=view)
        assert tab.page.inner_text(".empty code").startswith("calib ")


def test_a_served_page_follows_the_warehouse_and_keeps_its_view(tab, tmp_path):
    served = calib.open(tmp_path / "served.duckdb")
    served.ingest(write_csv(tmp_path / "first.csv", gemms("h100_sxm")), jobs=1)
    with open_server(served._context, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        tab.allowed += (server.url,)
        try:
            tab.open(server.url, view="inventory")
            assert tab.cells("sources", 2) == ["first.csv"]
            served.ingest(write_csv(tmp_path / "second.csv", all_reduces("h100_sxm")), jobs=1)
            expect(tab.page.locator("#sources")).to_contain_text("second.csv", timeout=60_000)
        finally:
            tab.open(view="inventory")
            server.shutdown()


@pytest.mark.parametrize(
    ("name", "where", "drawn"),
    [
        ("roofline", {"device": "NVIDIA A100-SXM4-80GB"}, 24),
        ("bus_bandwidth", {"timing": "benchmark"}, 12),
        ("error_by_flops", {"timing": "benchmark", "device": "h100_sxm"}, 24),
        ("cost", {"cluster": FORMULA}, 3),
    ],
)
def test_a_notebook_gets_the_plot_as_a_holoviews_object(warehouse, name, where, drawn):
    plot = warehouse.plot(name, **where)
    assert len(plot.traverse(specs=[hv.Points])[0]) == drawn
    assert hv.render(plot).title.text.startswith(CHARTS[name].title)


@pytest.mark.parametrize(
    ("name", "where", "message"),
    [
        ("pie", {}, "roofline"),
        ("roofline", {"colour": "red"}, "dtype"),
        ("roofline", {"op": "norm", "dtype": "x"}, "nothing"),
    ],
)
def test_a_plot_that_cannot_be_made_says_why(warehouse, name, where, message):
    with pytest.raises(CalibError, match=message):
        warehouse.plot(name, **where)
