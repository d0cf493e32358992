import polars as pl
import pytest

from calib.calibrate.drift.coverage import lost_coverage
from calib.warehouse.columns import SERIES
from tests.calibrate.drift.weeks import monday


def lost(today, ingested=(), **weeks):
    rows = [("gemm", "bf16", "h100", name, None, "kernel", monday(week)) for name, its in weeks.items() for week in its]
    periods = pl.DataFrame(rows, dict.fromkeys(SERIES, pl.String) | {"week": pl.Date}, orient="row")
    return lost_coverage(
        periods.with_columns(undated=pl.col("cluster") == "undated"), map(monday, ingested), monday(today)
    )


def test_a_weekly_series_that_stops_is_lost_by_the_datas_latest_week():
    [row] = lost(40, going=range(8), stopped=range(5)).to_dicts()
    assert (row["cluster"], row["last_week"], row["weeks_missing"]) == ("stopped", monday(4), 3)
    assert row["summary"] == "Last measured in 2026-W06, after arriving every week."


@pytest.mark.parametrize("weeks", [[0], [0, 1], [0, 4, 8], [-40, -20, 0]], ids=["once", "twice", "monthly", "rarely"])
def test_a_series_that_is_not_due_is_not_lost(weeks):
    assert lost(40, going=range(11), other=weeks).is_empty()


def test_the_week_that_is_still_running_is_not_missed_yet():
    assert lost(5, early=range(6), late=range(5)).is_empty()
    assert lost(6, early=range(6), late=range(5))["cluster"].to_list() == ["late"]


def test_a_pipeline_that_has_stopped_is_lost_by_the_calendar():
    assert lost(6, ingested=range(5), only=range(5)).is_empty()
    [row] = lost(7, ingested=range(5), only=range(5)).to_dicts()
    assert (row["op"], row["last_week"]) == (None, monday(4))


def test_old_history_loaded_in_one_go_is_no_stopped_pipeline():
    assert lost(60, ingested=[50], only=range(5)).is_empty()


def test_one_undated_file_makes_no_series_late_but_a_stream_of_them_does():
    assert lost(60, dated=range(5), undated=[50]).is_empty()
    assert lost(51, dated=range(5), undated=[49, 50])["cluster"].to_list() == ["dated"]
