import json
from datetime import datetime

import pytest

from calib.warehouse.errors import InputError
from tests.ingest.nccl.logs import ALL_TIMES, DEVICE, MIB, RCCL_CSV, RCCL_JSON, SECRET, calls, only, read, report

RESULTS = json.loads(report())["results"]


def test_a_report_multiplies_its_processes_by_their_threads_and_gpus(tmp_path):
    reading = read(tmp_path, report(), "out.json.0")
    got = reading.tables["measurements"]
    assert got["time_us"].to_list() == ALL_TIMES
    assert only(got, "op", "dtype", "ranks", "nodes", "hosts", "excluded") == (
        "all_gather",
        "fp16",
        8,
        2,
        "ash,elm",
        None,
    )
    assert (reading.device_name, reading.version, reading.warnings) == (DEVICE, "2.29.2", ())
    assert reading.measured_at == datetime(2026, 3, 2, 8, 15)
    assert SECRET not in repr((got.rows(), reading))


def test_a_report_saved_again_by_another_tool_reads_the_same(tmp_path):
    saved = json.dumps(json.loads(report()), indent=2, sort_keys=True).encode("utf-16")
    assert calls(tmp_path, saved).equals(calls(tmp_path, report()))


def test_a_pasted_report_reads_the_same(tmp_path):
    assert calls(tmp_path, f"```json\n{report()}\n```\n").equals(calls(tmp_path, report()))


def test_an_unreadable_date_and_an_unknown_type_are_pointed_out(tmp_path):
    reading = read(tmp_path, report(start_time="02/03/2026", results=[RESULTS[0] | {"type": "f4e2m1"}]))
    assert (reading.measured_at, only(reading.tables["measurements"], "dtype")) == (None, "f4e2m1")
    assert ["--measured-at" in reading.warnings[0], "f4e2m1" in reading.warnings[1]] == [True, True]


def test_an_unfinished_report_gives_its_whole_results(tmp_path):
    reading = read(tmp_path, report()[: report().index("250.75")])
    assert reading.tables["measurements"]["time_us"].to_list() == ALL_TIMES[:4]
    assert "breaks off" in reading.warnings[0]


@pytest.mark.parametrize(
    "content",
    [
        report()[: report().index(SECRET) + len(SECRET)],
        report().replace(SECRET, f"{SECRET}\\q"),
        report(results=SECRET),
        report() + report(),
    ],
    ids=["cut", "bad-escape", "wrong-type", "two-reports"],
)
def test_a_refusal_never_quotes_the_environment(tmp_path, content):
    with pytest.raises(InputError) as refusal:
        read(tmp_path, content)
    assert SECRET not in str(refusal.value)


@pytest.mark.parametrize(
    ("timing", "reason"),
    [
        ({"time": 40.5, "alg_bw": 25.89, "nwrong": 3.0}, "wrong results"),
        ({"time": "nan", "alg_bw": "nan", "nwrong": None}, "no time"),
        ({"cpu_time": 4.5, "alg_bw": 25.89, "nwrong": 0.0}, "launch time, not a duration"),
    ],
)
def test_unfit_timings_of_a_report_are_excluded(tmp_path, timing, reason):
    got = calls(tmp_path, report(results=[RESULTS[0] | {"out_of_place": timing}]))
    assert got["excluded"][0] == reason


def test_a_result_without_halves_is_counted_in_a_warning(tmp_path):
    reading = read(tmp_path, report(results=[RESULTS[0], {"size": 64, "count": 4, "type": "half"}]))
    assert len(reading.tables["measurements"]) == 2
    assert "1 of the results" in reading.warnings[0]


@pytest.mark.parametrize(
    "content",
    [
        RCCL_CSV,
        RCCL_CSV.replace(",", ", "),
        RCCL_CSV.replace(",", "\t"),
        RCCL_CSV.replace(",", ";").replace(".", ",").replace('"', ""),
        RCCL_CSV.replace("collective,", "collective,nodes,"),
        RCCL_CSV.replace("#wrong", "#wrong,"),
        "Week 10\n\n" + RCCL_CSV.replace("numCycle,collective", "NUMCYCLE,Collective") + ",,,\n",
        RCCL_JSON,
        "\n".join(map(json.dumps, json.loads(RCCL_JSON))),
    ],
    ids=["csv", "spaces", "tabs", "semicolons", "named-nodes", "padded", "title", "json", "json-lines"],
)
def test_rccl_records_are_one_measurement_each(tmp_path, content):
    got = calls(tmp_path, content)
    assert got.select("bytes", "in_place", "time_us", "excluded").rows() == [
        (MIB, False, 52.43, None),
        (MIB, True, 50.0, "wrong results"),
        (4 * MIB, False, 104.86, None),
    ]
    assert only(got, "op", "dtype", "ranks", "nodes", "device") == ("all_reduce", "fp16", 16, 2, None)


def test_an_rccl_build_without_mpi_is_one_node(tmp_path):
    content = """numCycle,collective,gpus,size,type,redop,inplace,time,algbw,busbw,#wrong
0,"AlltoAll",4,1000000,"float","none",0,50.0,20.0,15.0,"0"
"""
    assert only(calls(tmp_path, content), "op", "ranks", "nodes") == ("all_to_all", 4, 1)


def test_a_bad_rccl_cell_is_refused_with_its_line_and_column(tmp_path):
    with pytest.raises(InputError, match=r"line 3: .*time"):
        read(tmp_path, RCCL_CSV.replace("50.000000", "fast"))


def test_rccl_records_without_a_type_land_with_a_warning(tmp_path):
    reading = read(tmp_path, RCCL_JSON.replace('"type": "half", ', ""))
    assert only(reading.tables["measurements"], "op", "dtype") == ("all_reduce", "unknown")
    assert "the type unknown" in reading.warnings[0]
