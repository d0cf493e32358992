from datetime import datetime

import pytest

from tests.ingest.nccl.logs import calls, lines, log, only, read, report, text


@pytest.mark.parametrize(
    "line",
    [
        "Mon Jan  5 14:00:00 UTC 2026",
        "Mon Jan  5 02:00:00 PM CET 2026",
        "Mon 05 Jan 2026 02:00:00 PM PST",
        "Mon  5 Jan 14:00:00 GMT 2026",
        "Mon Jan  5 11:00:00 -03 2026",
        "Mon, 05 Jan 2026 15:00:00 +0100",
        "Mo 5. Jan 14:00:00 CET 2026",
        "lun. 05 janv. 2026 14:00:00 CET",
        "2026-01-05T14:00:00+00:00",
        "2026-01-05 09:00:00.000000000-05:00",
        " 0: Mon Jan  5 14:00:00 2026",
        "=== Job started at Mon Jan  5 14:00:00 UTC 2026 ===",
    ],
)
def test_what_date_prints_dates_the_run_below(tmp_path, line):
    assert only(calls(tmp_path, text([line, *lines()])), "measured_at") == datetime(2026, 1, 5, 14)


@pytest.mark.parametrize("line", ["2026-01-05", "2026年 01月 05日 星期一 14:00:00 CST"])
def test_a_day_is_enough(tmp_path, line):
    assert only(calls(tmp_path, text([line, *lines()])), "measured_at") == datetime(2026, 1, 5)


@pytest.mark.parametrize("lead_in", ["Linux ash 5.15.0-91 #101-Ubuntu SMP", "Last login:", "Build date:"])
def test_other_dates_are_not_the_runs(tmp_path, lead_in):
    assert read(tmp_path, text([f"{lead_in} Tue Nov 14 13:30:08 UTC 2023", *lines()])).measured_at is None


def test_a_date_in_an_unknown_language_is_pointed_out_and_the_last_one_not_used_for_it(tmp_path):
    reading = read(tmp_path, text(["2026-01-05", *lines(), "Mo 5. Okt 14:00:00 CEST 2026", *lines()]))
    assert reading.tables["measurements"]["measured_at"].null_count() == 6
    assert "date can't be read" in reading.warnings[0]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("-R 2 -D1", ["(-R)", "(-D)"]),
        ("--average=3", ["(-a)"]),
        ("-a 0 --local_register 1", ["(-R)", "(-a)"]),
        ("-R 0 -D 0 -a 1 -r 1 | tee -a 2.log", []),
    ],
)
def test_flags_that_change_what_is_timed_get_a_warning(tmp_path, arguments, named):
    echoed = f"+ srun -D 1 -a 3 ./build/all_reduce_perf -b 8 {arguments}\n{log()}"
    for content in (echoed, report(args=["all_gather_perf", *arguments.partition("|")[0].split()])):
        warnings = " ".join(read(tmp_path, content).warnings)
        assert [flag for flag in ("(-R)", "(-D)", "(-a)") if flag in warnings] == named
