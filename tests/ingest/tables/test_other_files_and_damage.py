import csv
import io
from contextlib import suppress

import polars as pl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from calib.ingest import tables
from calib.ingest.content import Content
from calib.ingest.tables import delimited, parquet
from calib.warehouse.errors import InputError, UnknownFormatError

OPERATIONS = (
    "op,dtype,m,n,k,causal,time (ms),date,note\n"
    'gemm,bf16,512,"4,096",64,,10.5,2026-01-19T10:00:00Z,"a, ""b"""\n'
    "gemm,fp16,8192,4096,64,no,1210.25,19 Jan 2026,\n"
)
RUNS = (
    "id;State;n_gpus;seq_len;global_batch;tokens_per_s;lr;Created\na;ok;8;2.048;16;1.234,5;0,1;19.01.2026\nb;;;;;7;;\n"
)
# Each example writes over the last one's file, so the fixtures needn't be fresh.
reusing_fixtures = settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])

OTHER_FILES = {
    "README.md": "# Times\n\nThe columns are op, device, dtype, m, n, k, time_us.\nMore text.\nAnd more.\n",
    "example.md": f"# Times\n\nAn example:\n\n```\n{OPERATIONS}```\n",
    "summary.md": "# Report\n\n| op | dtype | m | time_us |\n|---|---|---|---|\n| gemm | bf16 | 1 | 2 |\n",
    "LICENSE": "Copyright (c) 2026, Someone\n\nPermission is granted, free of charge, to anyone.\n",
    "models.json": '{"op": "gemm", "dtype": "bf16",\n"time_us": 1, "m": 2}',
    "index.html": "<!DOCTYPE html>\nop,dtype,m,n,k,time_us\ngemm,bf16,1,1,1,1\n",
    "bench.py": "#!/usr/bin/env python\nop, dtype, m, n, k, time_us = row\nprint(op, dtype, m, n, k)\n",
    "calib.duckdb": b"\x01\x02\x03\x04\x05\x06\x07\x08DUCK" + bytes(100),
    "report.csv": "op,dtype,device,shapes,mape,median_error\ngemm,bf16,h100,10,3.1,2.0\n",
    "predicted.csv": "op,dtype,m,n,k,predicted_us\ngemm,bf16,1,1,1,2\n",
    "runs.csv": "n_gpus,tp,pp,dp,metric,runs,q1,median,q3\n8,1,1,8,tokens_per_s,3,1,2,3\n",
    "people.csv": "id,name,date,status\n1,Kim,2026-01-19,ok\n",
    "people.parquet": pl.DataFrame({"id": [1], "name": ["Kim"]}),
    "attention.csv": "time_stats.attn_prefill.median,n_embd\n1,2\n",
}


@pytest.mark.parametrize("name", OTHER_FILES)
def test_a_file_that_is_not_our_table_is_of_no_known_format(name, save, read):
    if tables.recognises(Content(save(OTHER_FILES[name], name))):
        with pytest.raises(UnknownFormatError):
            read(OTHER_FILES[name], name)
    else:
        assert name.endswith((".json", ".html", ".py", ".duckdb"))


def test_an_unknown_table_is_told_of_map_and_a_workbook_of_csv(read):
    with pytest.raises(UnknownFormatError, match=r"'speed', 'cards'.*--map"):
        read("speed,cards\n1,2\n")
    with pytest.raises(UnknownFormatError, match="Save the sheet as CSV"):
        read(b"PK\x03\x04\x14\0\0\0xl/workbook.xml")


def test_a_line_past_the_limit_is_refused(read):
    start = "tokens_per_s,note\n1,a\n2,"
    assert len(read(start + "x" * (delimited.MAX_LINE_CHARACTERS - 2) + "\n\n3,b\n").tables["runs"]) == 3
    with pytest.raises(InputError, match="line 3: is longer than the limit of 1,048,576"):
        read(start + "x" * delimited.MAX_LINE_CHARACTERS + "\n3,b\n")


def test_too_many_columns_are_refused(read):
    with pytest.raises(InputError, match="limit of 20,000 columns"):
        read("tokens_per_s" + ",a" * 20_000 + "\n1" + ",1" * 20_000 + "\n")


def test_a_parquet_file_past_the_limit_is_refused_unread(read, monkeypatch):
    monkeypatch.setattr(parquet, "MAX_CELLS", 2)
    with pytest.raises(InputError, match="has 3 rows of 1 columns, and the limits are"):
        read(pl.DataFrame({"tokens_per_s": [1, 2, 3]}))


def as_parquet(text):
    file = io.BytesIO()
    pl.read_csv(io.StringIO(text)).write_parquet(file, compression="uncompressed")
    return file.getvalue()


def test_a_cut_parquet_file_is_refused_as_damaged(read):
    with pytest.raises(InputError, match="damaged or cut short"):
        read(as_parquet(OPERATIONS)[:-20])


@pytest.mark.parametrize(
    "whole", [OPERATIONS.encode(), RUNS.encode(), as_parquet(OPERATIONS)], ids=["ops", "runs", "parquet"]
)
@reusing_fixtures
@given(data=st.data())
def test_a_cut_or_corrupted_table_is_read_or_refused(whole, read, data):
    start = data.draw(st.integers(0, len(whole)))
    lost = data.draw(st.sampled_from([0, 1, 2, 9, len(whole)]))
    junk = data.draw(st.binary(max_size=3) | st.text(',;"\n\t#.-e0 ', max_size=3).map(str.encode))
    with suppress(InputError):
        [frame, *_] = read(whole[:start] + junk + whole[start + lost :]).tables.values()
        assert len(frame) >= 1


@reusing_fixtures
@given(
    runs=st.lists(st.tuples(st.text('ab,;"\t| \n', max_size=6), st.integers(1, 10**9)), min_size=1, max_size=5),
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    line_end=st.sampled_from(["\n", "\r\n", "\n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    grouped=st.booleans(),
)
def test_layout_never_changes_the_result(rows, runs, separator, quoting, line_end, encoding, grouped):
    wanted = [(f"x{name}x", hundredths / 100) for name, hundredths in runs]
    marks = str.maketrans(".,", ",." if separator == ";" else ".,")
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, quoting=quoting, lineterminator=line_end)
    writer.writerow(["model", "tokens_per_s"])
    writer.writerows((name, format(rate, ",.2f" if grouped else ".2f").translate(marks)) for name, rate in wanted)
    assert [(run["model"], run["tokens_per_s"]) for run in rows(text.getvalue().encode(encoding))] == wanted


@pytest.mark.parametrize(
    ("ending", "warns"), [("16", True), ("1", True), ("16\n", False), ("160", False), ("21.5", False)]
)
def test_a_last_row_that_may_be_cut_short_gets_a_warning(read, ending, warns):
    rows = "".join(f"gemm,bf16,{m},8,8,{m}.5\n" for m in (5, 120, 130, 140))
    reading = read(f"op,dtype,m,n,k,time_us\n{rows}gemm,bf16,160,8,8,{ending}")
    assert ["line 6" in warning for warning in reading.warnings] == [True] * warns
