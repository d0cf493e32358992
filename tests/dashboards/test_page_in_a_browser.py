"""The page as a reader meets it."""

import threading
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import holoviews as hv
import polars as pl
import pytest
from playwright.sync_api import expect

import calib
from calib.commands.dashboard import open_server
from calib.dashboards.page import as_html
from calib.dashboards.views import CHARTS
from calib.warehouse.errors import CalibError
from tests.dashboards.made_up import (
    FORMULA,
    NOTE,
    ODD_SERIES,
    PLOT,
    SCRIPT,
    SERIES,
    TEX,
    all_reduces,
    contents,
    gemms,
    write_csv,
)

VIEWS = {
    "trust": ("Can I trust the models?", ["accuracy"]),
    "fleet": ("How is the fleet drifting?", ["fleet_cost", "fleet_error"]),
    "series": ("Where is this one wrong?", ["agreement", "error_by_flops", "roofline"]),
    "changes": ("What changed, and when?", ["cost", "prospective"]),
    "cause": ("Why did it change?", ["cost"]),
    "hardware": ("What did the new hardware buy?", ["speedup", "share_of_peak", "next_generation"]),
    "runs": ("How did the runs go?", ["run_groups", "scaling", "forecasts"]),
    "steps": ("Where did the step go?", ["steps"]),
    "inventory": ("What is in here?", []),
}


@pytest.mark.parametrize("view", VIEWS)
def test_each_view_is_titled_by_its_question_and_draws_its_plots_inside_the_window(tab, view):
    question, charts = VIEWS[view]
    tab.open(view=view, series=ODD_SERIES if view == "changes" else "gemm bf16 on h100_sxm", operation="gemm bf16")
    assert tab.page.inner_text("h1") == question
    assert tab.page.locator(".plot").count() == len(charts)
    for chart in charts:
        expect(tab.page.locator(f"#chart-{chart} canvas").first).to_be_visible()
        assert tab.drawn(chart, CHARTS[chart].layers[0].slots[0])
        assert tab.downloaded(f"chart-{chart}")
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
    assert cell.startswith("bf16")


def test_a_cell_leads_to_its_series(tab):
    tab.open(view="trust")
    tab.page.click("#grid a[title^='gemm bf16 on a100']")
    tab.settle()
    assert tab.page.input_value("#pick-series") == "gemm bf16 on a100_sxm_80gb"
    assert sorted(tab.drawn("agreement", "x")) == pytest.approx(sorted(r["time_us"] for r in gemms("", 2.5)), rel=1e-4)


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
    assert {part in series for series in tab.cells("accuracy", "Series")} == {True}


def test_filters_that_leave_nothing_offer_to_be_cleared(tab):
    tab.open(view="series", device="a100_sxm_80gb", op="all_reduce")
    tab.page.click("text=Clear the filters")
    expect(tab.page.locator("#chart-agreement")).to_be_visible()


def test_a_table_sorts_both_ways(tab, warehouse):
    tab.open(view="trust")
    shapes = warehouse.report()["shapes"].sort().to_list()
    for expected in (shapes[::-1], shapes):
        tab.page.click("#accuracy th >> text=Shapes")
        assert [int(cell) for cell in tab.cells("accuracy", "Shapes")] == expected[:10]


def test_a_name_that_is_a_formula_is_text_in_the_csv(tab):
    tab.open(view="trust", cluster=FORMULA)
    assert [(row["device"], row["cluster"]) for row in tab.downloaded("accuracy")] == [(SCRIPT, f"'{FORMULA}")]


def test_hovering_shows_the_shape_and_its_source_as_text(tab):
    tab.open(view="series", series=ODD_SERIES)
    shown = tab.hovered("agreement", tab.drawn("agreement", "shape").index("m=128 n=1024 k=1024 batch=1"))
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
    assert "The straggler is rank 2." in tab.page.inner_text("[role=alert]")
    tab.pick("step", "")
    [job] = warehouse.stragglers().to_dicts()
    assert f"is rank 2, which caused {job['caused_pct']:.0f}% of the waiting" in tab.page.inner_text("[role=alert]")


def test_a_refused_file_is_listed_with_its_reason(tab, warehouse):
    tab.open(view="inventory")
    assert tab.cells("refusals", "Reason") == warehouse.sql("select message from refusals")["message"].to_list()


def test_an_empty_view_names_the_command_that_would_fill_it(tab, folder):
    (folder / "empty.html").write_text(as_html(contents()), encoding="utf-8")
    for view in VIEWS:
        tab.open((folder / "empty.html").as_uri(), view=view)
        assert tab.page.inner_text(".empty code").startswith("calib ")


def test_a_served_page_follows_the_warehouse_and_says_when_it_cannot(tab, tmp_path):
    served = calib.open(tmp_path / "served.duckdb")
    served.ingest(write_csv(tmp_path / "first.csv", gemms("h100_sxm")), jobs=1)
    with open_server(served._context, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        tab.allowed += (server.url,)
        try:
            tab.open(server.url, view="inventory")
            assert tab.cells("sources", "File") == ["first.csv"]
            served.ingest(write_csv(tmp_path / "second.csv", all_reduces("h100_sxm")), jobs=1)
            expect(tab.page.locator("#sources")).to_contain_text("second.csv", timeout=60_000)
            assert tab.page.inner_text("#notice") == ""
            served.path.write_bytes(b"not a warehouse")
            expect(tab.page.locator("#notice")).to_contain_text("served.duckdb", timeout=60_000)
            tab.page.route("**/edition", lambda route: route.abort())
            expect(tab.page.locator("#notice")).to_contain_text("The server doesn't answer.", timeout=60_000)
        finally:
            tab.open(view="inventory")
            tab.page.unroute_all()
            tab.problems[:] = [problem for problem in tab.problems if "Failed to load resource" not in problem]
            server.shutdown()


@pytest.mark.parametrize(
    "address",
    [
        {"view": "series", "series": f"norm on {SCRIPT}"},
        {"view": "steps", "job": "gone.json"},
        {"view": "steps", "step": "77"},
        {"view": "hardware", "operation": "norm fp4"},
        {"view": "runs", "metric": "loss"},
        {"view": "trust", "device": "k80"},
        {"view": "pie"},
    ],
)
def test_a_link_to_what_is_missing_says_so_and_shows_nothing_else(tab, address):
    tab.open(**address)
    alert = tab.page.inner_text("[role=alert]")
    assert "Not found" in alert
    assert [*address.values()][-1] in alert
    assert tab.page.locator(".card").count() == 0


def test_a_filter_that_leaves_out_the_series_shown_moves_on_to_another(tab):
    tab.open(view="series", series="gemm bf16 on h100_sxm")
    tab.pick("device", "a100_sxm_80gb")
    assert tab.page.input_value("#pick-series") == "gemm bf16 on a100_sxm_80gb"


def test_the_address_keeps_the_default_series_a_search_of_two_words_and_the_order(tab):
    tab.open(view="changes")
    assert parse_qs(urlsplit(tab.page.url).fragment)["series"] == [ODD_SERIES]
    tab.open(view="trust")
    tab.page.fill("#accuracy input", "A100  gemm")
    assert tab.cells("accuracy", "Series") == ["gemm bf16 on a100_sxm_80gb"]
    tab.page.fill("#accuracy input", "h100_sxm bf16")
    tab.page.click("#accuracy th >> text=Series")
    before = tab.cells("accuracy", "Series")
    tab.page.reload()
    tab.settle()
    assert len(before) > 2
    assert tab.cells("accuracy", "Series") == before == sorted(before, key=lambda name: name.replace("_", "!"))
    assert tab.page.input_value("#accuracy input") == "h100_sxm bf16"


def test_the_keyboard_keeps_its_place_when_the_view_changes(tab):
    tab.open(view="trust")
    for link, focused in (("#grid td a", "question"), ("#view-inventory", "view-inventory")):
        tab.page.locator(link).first.press("Enter")
        tab.settle()
        assert tab.page.evaluate("document.activeElement.id") == focused


def test_the_toolbar_is_clear_of_the_highest_point(tab):
    tab.open(view="series", series="gemm bf16 on h100_sxm")
    heights, shapes = (tab.drawn("agreement", column) for column in ("y", "shape"))
    highest = heights.index(max(heights))
    assert shapes[highest] in tab.hovered("agreement", highest)


def test_filtering_to_the_model_of_runs_leads_to_the_runs(tab):
    tab.open(view="series", op="training_step")
    tab.page.click(".empty a")
    expect(tab.page.locator("#forecast-errors")).to_be_visible()


def test_failed_runs_in_the_medians_are_counted(tab):
    tab.open(view="runs", device="gh200", by=TEX, metric="tokens_per_s")
    assert "1 of the 8 runs counted failed" in tab.page.inner_text("[role=alert]")
    assert tab.cells("run-groups", "Failed or running") == ["1", "–"]


def test_a_published_summary_keeps_its_runs_and_quartiles_and_all_its_rates(tab, tmp_path):
    campaign = calib.open(tmp_path / "campaign.duckdb")
    wide = [{"gpu": "h100", "tokens_per_s": 1, **{f"loss_{number}": 0.5 for number in range(20)}}]
    table = Path(__file__).parents[2] / "sample_traces" / "gh200-campaign" / "summary.csv"
    campaign.ingest(write_csv(tmp_path / "wide.csv", wide), table, jobs=1)
    tab.open(campaign.dashboard(tmp_path / "page.html").as_uri(), view="runs", device="gh200")
    published = pl.read_csv(table).select("runs", "steady_q1_tokens_per_s", "tokens_per_s", "steady_q3_tokens_per_s")
    shown = [tuple(int(row[name]) for name in ("runs", "q1", "median", "q3")) for row in tab.downloaded("run-groups")]
    assert sorted(shown) == sorted(published.rows())
    tab.pick("metric", "elapsed_tokens_per_s")
    assert "1,324,000" in tab.page.inner_text("#run-groups")


def test_a_file_of_two_devices_counts_once_and_its_warning_is_listed(tab):
    file = {"source_id": 1, "path": "/a/b.csv", "kind": "op_table", "rows": 1, "message": "3 timings were lost."}
    tab.show({"sources": [file | {"device": "a"}, file | {"device": "b"}]}, view="inventory")
    assert tab.page.inner_text(".tiles dd") == "1"
    assert tab.cells("warnings", "Warning") == ["3 timings were lost."]


def test_a_change_accepted_with_an_empty_note_says_yes(tab):
    change = SERIES | {"after": "2026-W02", "verdict": "drift", "accepted": True, "note": " ", "summary": "Slower."}
    tab.show({"drift": [change]}, view="changes")
    assert tab.cells("changes", "Accepted") == ["yes"]


def test_the_first_view_leads_with_the_series_that_takes_the_time(tab):
    rows = [
        SERIES | {"op": "gemm", "shapes": 6, "mape": 300.0, "time_share_pct": 0.1},
        SERIES | {"op": "norm", "shapes": 900, "mape": 1.0, "time_share_pct": 2.0},
        SERIES | {"op": "norm", "dtype": "fp8", "framework": "te", "shapes": 30, "mape": 4.0, "time_share_pct": 80.0},
    ]
    tab.show({"accuracy": rows, "devices": [{"device": "h100_sxm"}]})
    assert tab.page.inner_text("#grid td a").startswith("fp8 · te\n4.0%")
    assert tab.cells("accuracy", "Share of time") == ["80.0%", "2.0%", "0.1%"]


def test_a_long_cluster_name_leaves_room_for_the_plot_on_a_phone(tab):
    tab.page.set_viewport_size({"width": 390, "height": 800})
    rows = [SERIES | {"cluster": f"{'long-' * 30}{number}", "shapes": 9, "mape": 3.0} for number in range(2)]
    tab.show({"accuracy": rows, "devices": [{"device": "h100_sxm"}]})
    view = f"({PLOT})('accuracy')"
    tab.page.wait_for_function(f"{view}.is_idle && {view}.frame.bbox.width > 0.4 * {view}.bbox.width")
    assert len(set(tab.drawn("accuracy", "y"))) == 2


@pytest.mark.parametrize("view", VIEWS)
def test_on_a_phone_every_figure_of_a_table_is_in_sight(tab, view):
    tab.page.set_viewport_size({"width": 390, "height": 800})
    tab.open(view=view)
    edges = "[...document.querySelectorAll('.list td')].map(cell => cell.getBoundingClientRect().right)"
    assert max(tab.page.evaluate(edges), default=0) <= 390
    tab.page.wait_for_function("document.documentElement.scrollWidth <= 390")


def test_the_fleets_figures_are_those_of_drift_and_a_cell_leads_to_its_series(tab, warehouse):
    tab.open(view="fleet", op="gemm", cluster=FORMULA)
    drift = warehouse.drift().filter(cluster=FORMULA)
    first, *compared = tab.downloaded("heat")
    assert (first["week"], first["ratio"]) == ("2026-W10", "")
    for figure in ("ratio", "ratio_low", "ratio_high"):
        assert [float(row[figure]) for row in compared] == pytest.approx(drift[figure].to_list(), rel=1e-4)
    assert tab.page.locator("#heat td a").all_inner_texts() == ["·", "0%", "+50%"]
    assert tab.drawn("fleet_cost", "y") == pytest.approx([1, 1, 1.5], rel=1e-3)
    tab.pick("measure", "error")
    errors = warehouse.sql(f"select mape from prospective_accuracy where cluster = '{FORMULA}' order by week")
    assert tab.page.locator("#heat td a").all_inner_texts()[1:] == [f"{mape:.1f}%" for mape in errors["mape"]]
    tab.page.click("#heat td a.accepted")
    tab.settle()
    assert tab.page.input_value("#pick-series") == ODD_SERIES


def test_the_fleet_has_generations_in_order_and_marks_new_versions(tab):
    periods = [("2026-12-28", "1.0"), ("2027-01-04", "1.0"), ("2027-01-04", "2.0")]
    cost = [
        SERIES | {"device": device, "week": week, "version": version, "period": f"{week} {version}", "cost": 1.0}
        for device in ("b200_sxm", "v100_sxm_32gb")
        for week, version in periods
    ]
    drift = [row | {"after": row["period"], "ratio": 1.0} for row in cost]
    devices = [{"device": "v100_sxm_32gb"}, {"device": "b200_sxm"}]
    tab.show({"cost": cost, "drift": drift, "devices": devices}, view="fleet")
    assert tab.page.locator("#heat thead th").all_inner_texts() == ["v100_sxm_32gb", "b200_sxm", *["W53", "W01"] * 2]
    assert tab.page.eval_on_selector_all("#heat td a", "all => all.map(a => a.className)") == ["", "", "switched"] * 2
    axis = f"({PLOT})('fleet_cost').model.below[0].formatter"
    weeks = [round(place) for place in tab.drawn("fleet_cost", "x")[:2]]
    assert tab.page.evaluate(f"{axis}.doFormat({weeks})") == ["2026-W53", "2027-W01"]


def test_the_errors_on_later_generations_are_those_of_the_report(tab, warehouse):
    tab.open(view="fleet")
    figures = ("mape", "mape_low", "mape_high", "bias")
    shown = [tuple(float(row[name]) for name in figures) for row in tab.downloaded("transfers")]
    assert shown
    assert sorted(shown) == sorted(warehouse.report(generations=True).select(figures).rows())


@pytest.mark.parametrize(
    ("name", "where", "drawn"),
    [
        ("roofline", {"device": "NVIDIA A100-SXM4-80GB"}, 24),
        ("bus_bandwidth", {"timing": "benchmark"}, 12),
        ("error_by_flops", {"timing": "benchmark", "device": "h100_sxm"}, 24),
        ("cost", {"cluster": FORMULA}, 3),
        ("fleet_cost", {"op": "gemm"}, 3),
        ("accuracy", {"device": "a100_sxm_80gb"}, 1),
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
