from datetime import UTC, datetime, timedelta, timezone

import polars as pl
import pytest

from calib.ingest.tables.dates import parse_moment, parse_moments
from calib.warehouse.errors import InputError

DAYS = ["2026-01-19", "2026/1/19", "20260119", "19.01.2026", "19/01/26", "1/19/2026", "19-Jan-26", "19 January 2026",
        "Mon, Jan 19th, 2026", "2026-W04", "46041", "2026-Jan-19", "19Jan26", "19. Januar 2026", "2026-01-19 UTC",
        "2026-01-19+00:00"]  # fmt: skip
MOMENTS = ["2026-01-19T14:30:00Z", "2026-01-19 14:30", "2026-01-19T15:30:00.000+01:00", "2026-01-19 09:00:00-0530",
           "1/19/2026 2:30 PM", "19.01.2026, 14:30:00 UTC", "20260119T143000Z", "1768833000", "1768833000000",
           "46041,6041666667", "Mon Jan 19 14:30:00 2026", "2026-01-19 15:30 GMT+1", "20260119_143000",
           "2026-01-19 14:30:00 +0000 UTC", "Jan 19, 2026 at 2:30 p.m."]  # fmt: skip


def test_common_spellings_of_a_day():
    assert {text: parse_moment(text) for text in DAYS} == dict.fromkeys(DAYS, datetime(2026, 1, 19))


def test_common_spellings_of_a_moment_give_utc():
    assert {text: parse_moment(text) for text in MOMENTS} == dict.fromkeys(MOMENTS, datetime(2026, 1, 19, 14, 30))


@pytest.mark.parametrize("first", ["2026-01-19", "2026-01-19 00:00:00.000", "2026-01-19T01:00:00+01:00"])
def test_a_column_may_mix_spellings(first):
    assert set(parse_moments(pl.Series([first, "19-01-26", "Jan 19 2026"]), None)) == {datetime(2026, 1, 19)}


def test_noon_and_midnight_on_a_twelve_hour_clock():
    assert [parse_moment(f"2026-01-19 12:05 {half}").hour for half in ("am", "pm")] == [0, 12]


def test_day_and_month_in_doubt_need_the_option():
    with pytest.raises(InputError, match=r"'01/02/2026'.*--date-order"):
        parse_moment("01/02/2026")
    assert parse_moment("01/02/2026", "dmy") == datetime(2026, 2, 1)
    assert parse_moment("01/02/2026", "mdy") == datetime(2026, 1, 2)


@pytest.mark.parametrize(
    ("other", "first"), [("13/02/2026", datetime(2026, 2, 1)), ("02/13/2026", datetime(2026, 1, 2))]
)
def test_one_date_of_a_column_settles_the_order_of_all(other, first):
    assert parse_moments(pl.Series(["01/02/2026", None, other]), None).to_list() == [first, None, datetime(2026, 2, 13)]


@pytest.mark.parametrize(
    "text",
    [
        "",
        "soon",
        "2026-02-30",
        "2026-01-19 25:00",
        "2026-01-19 14:30 CST",
        "41",
        "0001-01-01",
        "Jan 2026",
        "19 Jan",
        "14:30",
        "010203",
        "1.2.3",
    ],
)
def test_what_is_no_date_is_refused(text):
    with pytest.raises(InputError, match="is not a date"):
        parse_moment(text)


def test_a_typed_column_in_another_zone_gives_utc():
    moment = datetime(2026, 1, 19, 15, 30, tzinfo=timezone(timedelta(hours=1))).astimezone(UTC)
    cells = pl.Series([moment]).dt.convert_time_zone("Asia/Tokyo")
    assert parse_moments(cells, None).item() == datetime(2026, 1, 19, 14, 30)


def test_a_tables_message_names_the_line_of_a_doubtful_date(read):
    with pytest.raises(InputError, match=r"line 3, column 'Date': '01/02/2026'.*--date-order"):
        read("tokens_per_s,Date\n1,01/01/2026\n2,01/02/2026\n")


def test_a_year_in_front_is_followed_by_the_month_whatever_the_order_of_other_dates():
    assert parse_moments(pl.Series(["13/02/2026", "2026/2/1"]), "dmy")[1] == datetime(2026, 2, 1)


def test_a_column_with_both_orders_is_refused():
    with pytest.raises(InputError, match="'02/13/2026' is not a date"):
        parse_moments(pl.Series(["13/02/2026", "02/13/2026"]), None)


@pytest.mark.parametrize(
    ("table", "day"),
    [
        ("End Time\n1,2026-01-20", 20),
        ("End Time,Created\n1,2026-01-20,2026-01-19", 19),
        ("end_time\n1,12.5", None),
    ],
)
def test_a_run_with_no_start_is_dated_by_its_end(read, table, day):
    assert read(f"tokens_per_s,{table}\n").tables["runs"]["measured_at"].dt.day().item() == day
