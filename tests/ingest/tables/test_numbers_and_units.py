import pytest

from calib.warehouse.errors import InputError


def gemms(*times, header="time_us", m="64", separator=";"):
    lines = [("op", "dtype", "m", "n", "k", header), *(("gemm", "bf16", m, "64", "64", time) for time in times)]
    return "".join(separator.join(line) + "\n" for line in lines)


@pytest.mark.parametrize(
    ("table", "options", "times"),
    [
        (gemms("10,5"), {}, [10.5]),
        (gemms("10,500", "10,5"), {}, [10.5, 10.5]),
        (gemms("10,500", "0,125"), {}, [10.5, 0.125]),
        (gemms("10,500", "1,000,000"), {}, [10500, 1e6]),
        (gemms("10,500", "7.25"), {}, [10500, 7.25]),
        (gemms("10.500", "7,25"), {}, [10500, 7.25]),
        (gemms("10,500", m="4,096"), {}, [10500]),
        (gemms("10.500", m="4.096"), {}, [10500]),
        (gemms("10,500"), {"decimal": "comma"}, [10.5]),
        (gemms("10,500"), {"decimal": "point"}, [10500]),
        (gemms("10.500"), {"decimal": "comma"}, [10500]),
        (gemms("10.25"), {"decimal": "comma"}, [10.25]),
        (gemms("10.500", separator=","), {}, [10.5]),
        (gemms("10.500", m="4096", separator="\t"), {}, [10.5]),
        (gemms("1,00,000.5", "1.5e3", "\uff11\uff12.\uff15"), {}, [100000.5, 1500, 12.5]),
    ],
)
def test_the_decimal_mark_is_read_from_the_column_then_the_option_then_the_file(table, options, times, rows):
    assert [row["time_us"] for row in rows(table, **options)] == times


@pytest.mark.parametrize("table", [gemms("7", "10,500"), gemms("7", "10.500"), gemms("7", '"10,500"', separator=",")])
def test_a_number_that_reads_both_ways_is_refused_naming_the_option(table, read):
    with pytest.raises(InputError, match=r"line 3, column 'time_us': '10.500' may be a fraction.*--decimal"):
        read(table)


def test_a_column_with_both_decimal_marks_is_refused_at_the_odd_one(read):
    with pytest.raises(InputError, match=r"line 3.*'2,5'.*mixes"):
        read(gemms("1.5", "2,5", "3.5"))


@pytest.mark.parametrize(
    ("header", "time_us"),
    [("latency (ms)", 2500), ("Time [s]", 2.5e6), ("time_ns", 0.0025), ("Duration in microseconds", 2.5)],
)
def test_a_headers_unit_is_converted(header, time_us, rows):
    assert rows(gemms("2.5", header=header))[0]["time_us"] == time_us


@pytest.mark.parametrize("header", ["latency", "Time", "time (cycles)", "time_us (ms)"])
def test_a_unit_is_never_guessed(header, read, rows):
    with pytest.raises(InputError, match=r"doesn't state a unit.*--map"):
        read(gemms("2.5", header=header))
    assert rows(gemms("2.5", header=header), renames={header: "time_ms"})[0]["time_us"] == 2500


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (gemms("2 ms", "3", header="time"), "line 3.*has no unit"),
        (gemms("2 parsecs"), "not a number in a known unit"),
        (gemms("2 us", header="time_ms"), "not in the unit that its header gives"),
        (gemms("2 ms", header="time_us"), "not in the unit that its header gives"),
        ("op,dtype,ranks,size (MB),time_us\nall_reduce,fp16,8,1,20\n", r"'size \(MB\)' doesn't state a unit"),
    ],
)
def test_units_that_leave_doubt_are_refused(table, message, read):
    with pytest.raises(InputError, match=message):
        read(table)


@pytest.mark.parametrize("cell", ["", " ", "NA", "n/a", "NaN", "null", "None", "-", "#DIV/0!", "inf"])
def test_a_missing_time_keeps_its_row_as_excluded(cell, read):
    reading = read(gemms("1.5", cell))
    assert reading.tables["measurements"]["excluded"].to_list() == [None, "no time"]
    assert "1 of 2 rows are kept but excluded; the first is line 3" in reading.warnings[0]


def test_two_columns_for_one_field_must_agree_or_be_chosen_from(read, rows):
    table = "op,dtype,m,n,k,latency_ms,duration_us\ngemm,bf16,1,1,1,2,{}\n"
    assert rows(table.format(2000))[0]["time_us"] == 2000
    with pytest.raises(InputError, match="--map 'latency_ms=time_us'"):
        read(table.format(7))
    assert rows(table.format(7), renames={"duration_us": "time_us"})[0]["time_us"] == 7


def test_a_mapped_column_is_converted_from_the_unit_that_its_header_names(read):
    reading = read(gemms("2.5", header="wall (ms)"), renames={"wall (ms)": "time_us"})
    assert reading.tables["measurements"]["time_us"].item() == 2500
    assert "'wall (ms)' is converted" in reading.warnings[0]


def test_a_runs_impossible_result_is_taken_as_empty_with_a_warning(read):
    reading = read("run_id,step_time_s\na,1.5\nb,1e308\nc,1e-308\n")
    assert reading.tables["runs"]["step_time_s"].to_list() == [1.5, None, None]
    assert "line 3, column 'step_time_s': '1e308' is no possible result" in reading.warnings[0]
