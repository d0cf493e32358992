import gzip
import io

import polars as pl
import pytest

from calib.warehouse.errors import InputError

HEADER = "op,device,dtype,m,n,k,time_us\n"
FIRST, SECOND = "gemm,H100,bf16,512,4096,64,10.5\n", "gemm,H100,fp16,8192,4096,64,1210.25\n"
CLEAN = HEADER + FIRST + SECOND
SHARED = {"op": "gemm", "device": "H100", "n": 4096, "k": 64, "batch": 1, "timing": "benchmark"}
WANTED = [
    {**SHARED, "dtype": "bf16", "m": 512, "time_us": 10.5},
    {**SHARED, "dtype": "fp16", "m": 8192, "time_us": 1210.25},
]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")

SAME = {
    "clean": CLEAN,
    "gzip": gzip.compress(CLEAN.encode()),
    "parquet": pl.read_csv(io.StringIO(CLEAN)),
    "parquet of text": pl.read_csv(io.StringIO(CLEAN), infer_schema=False),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": GERMAN,
    "quoted decimal commas": CLEAN.replace("10.5", '"10,5"').replace("1210.25", '"1210,25"'),
    "tabs in UTF-16": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "pipes": CLEAN.replace(",", "|"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "Latin-1": CLEAN.replace("time_us", "time (µs)").encode("latin-1"),
    "capitals": CLEAN.upper(),
    "other words": CLEAN.replace(HEADER, "Operation,GPU,Data Type,M,N,K,Latency [us]\n"),
    "spaces": CLEAN.replace(",", " , "),
    "spaces before quotes": HEADER + FIRST.replace(",H100", ', "H100"') + SECOND,
    "title rows": 'GEMM times, week 41\n"op: gemm",,,,,,\n\n' + CLEAN,
    "separator line": "sep=;\n" + GERMAN,
    "comments": "# made by bench.py\n" + HEADER + FIRST + '# a 5" die, hot\n' + SECOND,
    "commented header": "# " + CLEAN,
    "blank rows": HEADER + "\n" + FIRST + ",,,,,,\n   \n" + SECOND + "\n\n",
    "rule": HEADER + "---,---,---,---,---,---,---\n" + FIRST + SECOND,
    "joined files": HEADER + FIRST + HEADER + SECOND,
    "no final newline": CLEAN.rstrip(),
    "trailing separators": HEADER + (FIRST + SECOND).replace("\n", ",\n"),
    "index column": f",{HEADER}0,{FIRST}1,{SECOND}",
    "thousands commas": CLEAN.replace("4096", '"4,096"').replace("1210.25", '"1,210.25"'),
    "thousands points": GERMAN.replace("4096", "4.096").replace("1210", "1.210"),
    "thousands spaces": GERMAN.replace("4096", "4\u202f096").replace("1210", "1 210"),
    "thousands apostrophes": CLEAN.replace("4096", "4'096").replace("1210", "1’210"),
    "whole numbers with points": CLEAN.replace("4096", "4096.0").replace("512", "5.12E+02"),
    "nanoseconds": CLEAN.replace("time_us", "durationNs").replace("10.5", "10500").replace("1210.25", "1210250"),
    "wrapped header": CLEAN.replace("time_us", '"Time\n(us)"'),
    "stray quote in the title": 'A 19" rack\n' + CLEAN.replace("fp16", '"fp16"'),
    "unit twice": CLEAN.replace("time_us", "time_us (µs)"),
    "units row": HEADER.replace("time_us", "time") + ",,,,,,us\n" + FIRST + SECOND,
    "units in cells": CLEAN.replace("time_us", "time").replace("10.5", "10.5 µs").replace("1210.25", "1210250ns"),
}


@pytest.mark.parametrize("form", SAME)
def test_a_saved_form_gives_the_clean_result_with_no_warning(form, rows, read):
    assert rows(SAME[form]) == WANTED
    assert read(SAME[form]).warnings == ()


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (CLEAN + "Total,,,8704,,,1220.75\n", "line 4: the 'Total' row is left out"),
        (CLEAN + "\nExported on Monday\n", "line 5: a single cell"),
    ],
)
def test_lines_that_are_not_rows_are_left_out_with_a_warning(text, warning, rows, read):
    assert rows(text) == WANTED
    assert warning in read(text).warnings[0]


def test_the_size_of_a_batch_of_rows_never_changes_the_result(rows, monkeypatch):
    monkeypatch.setattr("calib.ingest.tables.delimited.BATCH_ROWS", 1)
    assert rows(SAME["blank rows"]) == WANTED


def test_a_run_called_mean_is_not_a_row_of_totals(rows):
    assert [row["run_id"] for row in rows("name,tokens_per_s\nmean,10\nother,12\n")] == ["mean", "other"]


def test_a_short_row_is_kept_and_reported(read):
    reading = read(HEADER + "gemm,H100,bf16,512,4096,10.0\n" + SECOND)
    assert reading.tables["measurements"]["excluded"].to_list() == ["no time", None]
    assert "line 2: fewer cells" in reading.warnings[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + FIRST + SECOND.replace(".", ","), "line 3: has 8 cells, but the header has 7"),
        (HEADER + FIRST + SECOND[:20], "line 3: the last row is cut short"),
        (HEADER + FIRST.replace("H100", '"H100') + SECOND, "line 2: a quote is never closed"),
        (HEADER + FIRST + "\0\0\0" + SECOND, "line 3: holds zero bytes"),
        ("Title\n\n" + CLEAN.replace("8192", "many"), "line 5, column 'm': 'many' is not a number"),
        (CLEAN.replace("H100,bf16", '"H\n100",bf16').replace("8192", "x"), "line 4, column 'm'"),
        (CLEAN.replace("512", "512.5"), "'512.5' is not a whole number"),
        (CLEAN.replace("512", "1e30"), "'1e30' is too large"),
        ("Week 41\n" + HEADER, "a header but no rows"),
    ],
)
def test_a_broken_table_is_refused_with_its_line(text, message, read):
    with pytest.raises(InputError, match=message):
        read(text)
