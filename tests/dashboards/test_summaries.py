import json
from datetime import datetime

import pytest
from markdown_it import MarkdownIt

from calib.dashboards.findings import findings
from calib.dashboards.summary import as_json, as_markdown
from tests.dashboards.made_up import SCRIPT, SERIES, contents


def change(number=0, **columns):
    return SERIES | {
        "change_id": f"c0ffee{number:04}", "after": "2026-W10", "verdict": "drift", "affected_ratio": 1.2,
        "summary": "20.0% slower from 2026-W10.", "accepted": False, "gate": True, "note": None,
    } | columns  # fmt: skip


def scored(mape, shapes=50, **columns):
    return (
        SERIES
        | {"mape": mape, "mape_low": mape and mape - 1, "mape_high": mape and mape + 1, "shapes": shapes}
        | columns
    )


def sentences(made, topic, reasons=()):
    return [finding.text for finding in findings(made, reasons, most=5) if finding.topic == topic]


def test_the_summary_says_why_the_gate_tripped_what_changed_and_what_to_look_at():
    made = contents(
        drift=[change()],
        accuracy=[scored(4.0), scored(31.0, op="norm"), scored(None, op="loss")],
        refusals=[{"path": "/a", "status": "refused"}, {"path": "/b", "status": "skipped"}],
    )
    assert as_markdown(made, ["Slower: calib accept c0ffee0000", "norm is over 30%."]).splitlines()[:17] == [
        "## calib: the gate tripped. gemm bf16 on h100_sxm: 20.0% slower from 2026-W10. Id `c0ffee0000`.",
        "",
        "**Why the gate tripped**",
        "",
        "- 1 change has not been accepted.",
        "- norm is over 30%.",
        "",
        "**What changed**",
        "",
        "- gemm bf16 on h100_sxm: 20.0% slower from 2026-W10. Id `c0ffee0000`.",
        "",
        "**What to look at**",
        "",
        "- Held-out MAPE is under 10% for 1 of 2 scored series.",
        "- Least accurate: norm bf16 on h100_sxm: MAPE 31.0% (95% interval 30.0 to 32.0) over 50 shapes.",
        "- Not covered: 1 series with too few shapes to score; 1 file refused.",
        "",
    ]


def test_a_quiet_week_says_how_much_was_compared_and_what_is_unsettled():
    periods = [
        change(verdict=verdict, op=op, gate=False) for op, verdict in (("gemm", "stable"), ("norm", "undecided"))
    ]
    assert as_markdown(contents(drift=periods), []).startswith("## calib: no change to review")
    assert sentences(contents(drift=periods), "Drift") == [
        "No change in the 2 series with a history. For 1, the latest data could not settle it."
    ]


def test_an_accepted_change_shows_its_note():
    made = contents(drift=[change(accepted=True, gate=False, note="new driver")])
    assert sentences(made, "Accepted") == ["gemm bf16 on h100_sxm: 20.0% slower from 2026-W10. Note: new driver"]
    assert sentences(made, "Changed") == []


def test_a_series_that_stopped_arriving_is_named():
    made = contents(lost=[change(summary="Last measured in 2026-W07.")])
    assert sentences(made, "Stopped") == ["gemm bf16 on h100_sxm: Last measured in 2026-W07."]


def test_a_tiny_series_does_not_hide_the_worst_well_measured_one():
    made = contents(accuracy=[scored(90.0, shapes=5, op="loss"), scored(25.0), scored(12.0, op="norm")])
    assert [text.split(" bf16")[0] for text in sentences(made, "Least accurate")] == ["gemm"]


def test_many_changes_are_cut_to_the_largest_in_markdown_and_all_kept_in_json():
    made = contents(
        drift=[change(number, affected_ratio=1.1 + number / 100, summary=f"By {number}.") for number in range(40)]
    )
    first, *_, last = sentences(made, "Changed")
    assert first.endswith("By 39.")
    assert last == "And 35 more changes."
    document = json.loads(as_json(made, ["a reason"]))
    assert len(document["changes"]) == 40
    assert document["gate"] == {"tripped": True, "reasons": ["a reason"]}


def test_a_figure_that_is_not_finite_is_null_in_json():
    [row] = json.loads(as_json(contents(accuracy=[scored(3.0, linear_mape=float("inf"))]), []))["accuracy"]
    assert (row["mape"], row["linear_mape"]) == (3.0, None)


@pytest.mark.parametrize(
    "name",
    [
        SCRIPT,
        "*a* _b_ ~~c~~",
        "[a](b) ![c](d)",
        "a`b ``c` `",
        "a\n# b\n\n- c",
        "www.a.test a@b.test",
        "&lt; \\ $x$ |",
        "@all #12",
        "(a::b) (*c* d)) ( ) (. e::f().",
    ],
)
def test_a_name_is_only_ever_text_in_markdown(name):
    text = as_markdown(contents(drift=[change(device=name)]), [])
    parser = MarkdownIt("gfm-like")
    heading, line = [token for token in parser.parse(text) if token.type == "inline" and "slower" in token.content]
    assert heading.content.endswith(line.content)
    assert {child.type for child in line.children} == {"text", "code_inline"}
    assert f"on {' '.join(name.split())}: 20.0%" in "".join(child.content for child in line.children)
    assert not {"@", "#", "$"} & {letter for child in line.children if child.type == "text" for letter in child.content}


def test_a_sentences_brackets_and_stops_stay_outside_a_name_set_as_code():
    summary = "gemm<f(x)> (in aten::mm) is slower (a::b and c::d()), see e::f."
    text = as_markdown(contents(drift=[change() | {"summary": summary}]), [])
    assert "`gemm<f(x)>` (in `aten::mm`) is slower (`a::b` and `c::d()`), see `e::f`." in text


def test_slowdowns_come_before_speed_ups_and_the_most_time_first():
    cases = [("faster", -9e6, 0.2), ("slower", 40.0, 3.0), ("slower", 5e3, 1.1)]
    rows = [
        change(number, direction=direction, delta_us=delta_us, affected_ratio=ratio, summary=f"Number {number}.")
        for number, (direction, delta_us, ratio) in enumerate(cases)
    ]
    document = json.loads(as_json(contents(drift=rows), []))
    assert [row["summary"] for row in document["changes"]] == ["Number 2.", "Number 1.", "Number 0."]
    assert document["headline"] == "3 changes to review. gemm bf16 on h100_sxm: Number 2."


def test_with_no_measurement_the_headline_gives_the_reason_and_not_no_change():
    text = as_markdown(contents(exclusions=[{"reason": "no sizes", "rows": 9}]), [])
    assert text.startswith("## calib: nothing could be compared or fitted: every measurement is excluded, most as: no")
    assert "no change" not in text.lower()


def test_a_host_that_is_slow_in_the_first_week_is_in_the_headline():
    first = SERIES | {"week": "2026-03-02", "period": "2026-W10", "summary": "6.0× slower on host c."}
    assert as_markdown(contents(cost=[first]), []).splitlines()[0].endswith("h100_sxm: 6.0× slower on host c.")


def test_accuracy_leads_with_the_series_that_takes_the_time():
    shares = {"gemm": (4.0, 70.0), "norm": (15.0, 20.0), "loss": (90.0, 0.1)}
    made = contents(accuracy=[scored(mape, op=op, time_share_pct=share) for op, (mape, share) in shares.items()])
    assert sentences(made, "Most time")[0].startswith(
        "gemm bf16 on h100_sxm takes 70% of the fitted traced time: MAPE 4.0%"
    )
    assert [text.split()[0] for text in sentences(made, "Least accurate")] == ["norm"]


def test_the_worst_benchmark_is_not_called_the_worst_of_all():
    made = contents(accuracy=[scored(6.0, time_share_pct=70.0), scored(3.0, op="all_gather")])
    assert sentences(made, "Least accurate")[0].endswith("the worst with 20 or more among benchmarks and runs.")


def test_an_undated_trace_of_a_new_job_is_not_said_to_hold_nothing():
    old = [SERIES | {"week": f"2020-03-0{day}", "period": f"2020-W{week}"} for day, week in ((2, 10), (9, 11))]
    new = SERIES | {"op": "job b", "week": "2020-03-16", "period": "2020-W12", "undated": True}
    made = contents(cost=[*old, new], sources=[{"kind": "trace", "measured_at": datetime(2020, 3, 17)}])
    assert "nothing of 2020-W12 could be compared: its series and jobs are all new" in as_markdown(made, [])
