"""Synthetic traces of a machine with known costs, through `fit`, `report` and `predict`."""

import json
import math
import pickle

import polars as pl
import pytest

import calib
from calib.calibrate.fitting.report import gated_series
from tests.calibrate.costs.machines import collectives, gemm_us, gemms, slower
from tests.ingest.trace.building import H100, Trace, comms, rank_trace, shapes

MIB = 2**20
GEMM = {"op": "gemm", "device": "h100", "dtype": "bf16"}
ADD = {"op": "elementwise", "operator": "aten::add", "device": "h100", "dtype": "bf16"}


def mm(m, n, k, factor=1.0):
    return "aten::mm", shapes([m, k], [k, n]), factor * gemm_us(m, n, k)


def add(rows, *, strided=False):
    """Three tensors of 2 kB a row, at 2,800 GB/s, or at half of that if one is transposed."""
    strides = {"Input Strides": [[1024, 1], [1, rows] if strided else [1024, 1], []]}
    return "aten::add", shapes([rows, 1024], [rows, 1024], 1) | strides, 2 + rows * 6144 / 2.8e6 * (1 + strided)


def job(path, calls, device=H100):
    trace, at = Trace(device), 100
    for name, args, time_us in calls:
        trace.call(name, at, round(time_us, 3), args)
        at += 20 + math.ceil(time_us)
    return trace.write(path)


def fitted(folder, *files):
    warehouse = calib.open(folder / "calib.duckdb")
    warehouse.ingest(files, jobs=1)
    warehouse.fit(jobs=1)
    return warehouse


def table(path, frame):
    frame.write_csv(path)
    return path


def asked(warehouse, **shape):
    return warehouse.predict(**shape).row(0, named=True)


def width(row):
    return row["high_us"] / row["low_us"]


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    """A job whose GEMMs take 1.5 times as long as the benchmark beside it, and whose softmax then slows by a tenth."""
    folder = tmp_path_factory.mktemp("traced")
    products = [mm(*shape, factor=1.5) for shape in gemms(25, seed=3, octaves=(8, 12)).select("m", "n", "k").rows()]
    sums = [add(rows, strided=strided) for rows in (2**10, 2**13, 2**15, 2**16, 2**17) for strided in (False, True)]
    softmax = [("aten::_softmax", shapes([4096, 512], -1, False), time_us) for time_us in (10, 10, 11, 11)]
    custom = [("mine::kernel", shapes([2**20]), 9000.0)]
    calls = 3 * [*products, mm(1024, 1024, 1024, 1.5), *sums] + softmax + custom
    return fitted(folder, job(folder / "job.json", calls), table(folder / "gemms.csv", gemms(60, noise=0.01)))


def test_a_traced_call_is_costed_from_its_own_repeats_beside_a_benchmark(traced):
    shape, truth = GEMM | {"m": 1024, "n": 1024, "k": 1024}, gemm_us(1024, 1024, 1024)
    for timing, factor in ((None, 1.5), ("kernel", 1.5), ("benchmark", 1)):
        assert asked(traced, **shape, timing=timing)["predicted_us"] == pytest.approx(factor * truth, rel=0.03)


def test_a_jobs_new_call_is_costed_from_traces_and_any_other_from_the_benchmark(traced):
    shape, truth = GEMM | {"m": 1536, "n": 1280, "k": 1792}, gemm_us(1536, 1280, 1792)
    assert asked(traced, **shape, timing="kernel")["predicted_us"] == pytest.approx(1.5 * truth, rel=0.12)
    assert asked(traced, **shape)["predicted_us"] == pytest.approx(truth, rel=0.05)


@pytest.mark.parametrize(("rows", "tolerance"), [(2**15, 0.001), (50_000, 0.1)], ids=["traced", "new"])
def test_calls_of_equal_bytes_are_told_apart_by_their_traits(traced, rows, tolerance):
    for variant, strided in (("plain", False), ("strided permuted", True)):
        found = asked(traced, **ADD, bytes=rows * 6144, elements=rows * 1024, tensors=2, variant=variant)
        assert found["predicted_us"] == pytest.approx(add(rows, strided=strided)[2], rel=tolerance)


def test_rows_of_measurements_are_predicted_as_they_are_from_a_file(traced, tmp_path):
    calls = traced.sql("from measurements where op = 'elementwise'")
    found = traced.predict(table(tmp_path / "calls.csv", calls.drop("time_us")))
    assert found["predicted_us"].to_list() == pytest.approx(calls["time_us"].to_list(), rel=1e-5)


def test_a_column_that_only_shares_a_traits_name_is_ignored(traced):
    shape = ADD | {"bytes": 10**8}
    assert asked(traced, **shape, elements="many", tensors=-1)["low_us"] == asked(traced, **shape)["low_us"]


def test_the_report_is_in_order_of_time_and_scores_every_traced_series(traced):
    report = traced.report().filter(timing="kernel")
    times = dict(traced.sql("select op, sum(time_us) from measurements where timing = 'kernel' group by op").rows())
    assert report["op"].to_list() == sorted(times, key=times.get, reverse=True)
    expected = [100 * times[op] / sum(times.values()) for op in report["op"]]
    assert report["time_share_pct"].to_list() == pytest.approx(expected, rel=1e-3)
    assert report.select(pl.col("mape", "weighted_error").null_count()).row(0) == (0, 0)
    assert report.filter("opaque")["op"].to_list() == ["custom"]
    assert sorted(gated_series(report)["op"]) == ["elementwise", "gemm"]


def test_the_repeat_error_is_that_of_later_calls(traced):
    errors = dict(traced.report().filter(timing="kernel").select("op", "repeat_error").rows())
    assert errors == pytest.approx({"softmax": 100 / 11, "gemm": 0, "elementwise": 0, "custom": None}, abs=1e-4)


def test_a_held_out_error_has_not_seen_the_calls_own_time(traced):
    assert traced.report(op="custom")["mape"].item() > 90  # nothing else hints that 2 MB could take 9 ms


def test_the_terminal_shows_opaque_operators_apart(traced, cli):
    out = cli("report", "--db", traced.path).out
    places = [out.index(text) for text in ("Traced calls", "softmax", "Opaque", "custom", "benchmarks")]
    assert places == sorted(places)
    assert all(heading in out for heading in ("time %", "weighted", "repeat"))


def test_a_benchmarks_interval_holds_the_spread_that_the_warehouse_shows(traced, tmp_path):
    shape = {"op": "gemm", "dtype": "bf16", "m": 16384, "n": 16384, "k": 16384, "device": "h100"}
    alone, in_a_job = asked(traced, **shape), asked(traced, **shape, timing="kernel")
    assert in_a_job["predicted_us"] == alone["predicted_us"]
    assert alone["high_us"] < 1.4 * alone["predicted_us"] < in_a_job["high_us"]
    assert "as learnt here" in in_a_job["basis"]


def test_the_spread_narrows_where_jobs_agree_with_benchmarks(tmp_path):
    benchmark, shape = table(tmp_path / "gemms.csv", gemms(60, noise=0.01)), GEMM | {"m": 64, "n": 64, "k": 64}
    usual = asked(fitted(tmp_path, benchmark), **shape, timing="kernel")
    products = [mm(*shape) for shape in gemms(60, seed=3, octaves=(9, 11)).select("m", "n", "k").rows()]
    learnt = asked(fitted(tmp_path, job(tmp_path / "job.json", products)), **shape, timing="kernel")
    assert "as is usual" in usual["basis"]
    assert width(learnt) < 1.4 < 2 < width(usual)


def test_a_micro_benchmark_that_a_profiler_timed_is_still_a_benchmark(tmp_path):
    profiled = gemms(30).with_columns(timing=pl.lit("kernel"), framework=pl.lit("vidur"))
    warehouse = fitted(tmp_path, table(tmp_path / "gemms.csv", profiled))
    assert width(asked(warehouse, **GEMM, **profiled.select("m", "n", "k").row(0, named=True), timing="kernel")) > 1.5


def test_a_trace_lends_its_own_times_to_a_device_that_was_never_measured(traced):
    shape = {"op": "softmax", "operator": "aten::_softmax", "dtype": "bf16", "bytes": 8 * MIB, "timing": "kernel"}
    assert 10.5 * 3350 / 4800 < asked(traced, **shape, device="h200")["predicted_us"] < 10.5


def test_an_export_predicts_traced_calls_as_the_warehouse_does(traced, tmp_path):
    calls = traced.sql("from measurements").with_columns(pl.col("m", "bytes") * (1 + pl.int_range(pl.len()) % 2))
    traced.export(tmp_path / "models.json")
    models = calib.load_models(tmp_path / "models.json")
    assert models.predict(calls).equals(traced.predict(calls))
    assert pickle.loads(pickle.dumps(models)).predict(calls).equals(models.predict(calls))


@pytest.mark.parametrize(
    ("column", "cell"), [("time_us", -1), ("time_us", "long"), ("place", 7), ("op", "fft"), ("bytes", None)]
)
def test_an_export_with_damaged_calls_is_refused(traced, tmp_path, column, cell):
    traced.export(tmp_path / "models.json")
    document = json.loads((tmp_path / "models.json").read_text())
    document["trace_models"][0]["calls"][column][0] = cell
    (tmp_path / "models.json").write_text(json.dumps(document))
    with pytest.raises(calib.InputError, match=r"damaged: `\$.trace_models"):
        calib.load_models(tmp_path / "models.json")


@pytest.mark.parametrize("form", ["trace", "table"])
def test_one_tiny_call_sets_no_rate(tmp_path, form):
    tiny = ADD | {"device": "mystery", "bytes": 48, "time_us": 3.0}
    trace = job(tmp_path / "job.json", [("aten::add", shapes([8], [8], 1), 3.0)], "mystery")
    warehouse = fitted(tmp_path, trace if form == "trace" else table(tmp_path / "add.csv", pl.DataFrame([tiny])))
    large = asked(warehouse, **ADD | {"device": "mystery", "bytes": 10**9})
    assert large["low_us"] < 10**9 / 5e6 < large["predicted_us"] < 10**9 / 5e5 < large["high_us"]  # 5 and 0.5 TB/s


def test_a_wider_type_is_not_charged_for_the_elements_of_a_narrow_one(tmp_path):
    masks = job(tmp_path / "job.json", [("aten::all", shapes([4096], dtype="bool"), 3.0)])
    warehouse = fitted(tmp_path, masks)
    for device, bytes_per_us in (("h100", 3.35e6), ("h200", 4.8e6)):  # the datasheets' bandwidths
        found = asked(warehouse, op="reduction", device=device, dtype="fp32", bytes=10**9)
        assert 1 < found["predicted_us"] / (10**9 / bytes_per_us) < 2


def test_only_opaque_calls_can_be_fitted_and_reported(tmp_path, cli):
    warehouse = fitted(tmp_path, job(tmp_path / "job.json", [("mine::kernel", shapes([1000]), 9.0)]))
    assert warehouse.report().select("opaque", "held_out_shapes").rows() == [(True, 1)]
    assert "100% of the traced time that is fitted" in cli("report", "--db", warehouse.path).out


def test_traced_calls_count_only_since_the_last_change(tmp_path):
    sizes = gemms(20, seed=3, octaves=(9, 12)).select("m", "n", "k").rows()
    weeks = [
        job(tmp_path / f"2026-W{week:02}/job.json", 3 * [mm(*size, factor + week / 10_000) for size in sizes[skipped:]])
        for week, factor, skipped in (*((week, 1, 0) for week in range(2, 8)), (8, 2, 1))
    ]
    found = fitted(tmp_path, *weeks).predict(pl.DataFrame(sizes, ["m", "n", "k"], orient="row"), **GEMM)
    assert found["predicted_us"].to_list() == pytest.approx([2 * gemm_us(*size) for size in sizes], rel=0.01)


def test_the_order_of_ingestion_leaves_the_pooled_model_as_it_is(tmp_path):
    jobs = [job(tmp_path / f"2026-W02/{rows}.json", [add(rows), add(512), mm(rows, 512, 512)]) for rows in (64, 4096)]
    for name, order in (("one", jobs), ("two", jobs[::-1])):
        warehouse = calib.open(tmp_path / f"{name}.duckdb")
        for path in order:
            warehouse.ingest(path, jobs=1)
        warehouse.fit(jobs=1)
        warehouse.export(tmp_path / f"{name}.json")
    assert (tmp_path / "one.json").read_bytes() == (tmp_path / "two.json").read_bytes()


def test_a_collective_on_an_unknown_count_of_nodes_is_neither_fitted_nor_answered(tmp_path, caplog):
    trace = rank_trace(0, world_size=16).collective(100, 900, comms("allreduce", MIB, ranks=range(16)))
    warehouse = fitted(tmp_path, trace.write(tmp_path / "rank0.json"), table(tmp_path / "nccl.csv", collectives()))
    assert warehouse.report()["timing"].to_list() == ["benchmark"]
    assert "count of nodes is unknown" in caplog.text
    calls = warehouse.sql("from measurements where ranks = 16")
    for rows in (calls, table(tmp_path / "calls.csv", calls)):
        found = warehouse.predict(rows).row(0, named=True)
        assert (found["predicted_us"], "nodes is unknown" in found["basis"]) == (None, True)


@pytest.mark.parametrize("sizes", [1, 3])
def test_a_few_traced_collectives_get_a_held_out_error(tmp_path, sizes):
    ranks = [rank_trace(rank, host_name="node1") for rank in range(2)]
    for trace in ranks:
        for size in range(sizes):
            trace.collective(1000 * (size + 1), 30 * 2**size, comms("allreduce", MIB << size))
    warehouse = fitted(tmp_path, *(trace.write(tmp_path / f"rank{rank}.json") for rank, trace in enumerate(ranks)))
    row = warehouse.report().row(0, named=True)
    assert (row["held_out_shapes"], 1 < row["mape"] < 60) == (sizes, True)


def test_parameters_give_the_network_at_each_scale(tmp_path, cli):
    scales = {1: 370, 2: 90, 4: 15, 8: 80}
    sweeps = [collectives(ranks=(8 * nodes,), nodes=nodes, gb_per_s=rate) for nodes, rate in scales.items()]
    warehouse = fitted(tmp_path, table(tmp_path / "nccl.csv", pl.concat(sweeps)))
    rates = warehouse.parameters().filter(unit="GB/s")
    assert dict(rates.select("nodes", "value").rows()) == pytest.approx(scales, rel=0.02)
    assert sorted(warehouse.parameters().filter(unit="us")["ranks"]) == [8, 16, 32, 64]
    assert "64 on 8 nodes" in cli("parameters", "--db", warehouse.path).out


@pytest.mark.parametrize("time_us", [1e308, 1e150, 1e-300])
def test_a_stored_absurd_time_does_not_stop_a_fit(tmp_path, time_us):
    warehouse = calib.open(tmp_path / "calib.duckdb")
    weeks = [table(tmp_path / f"2026-W0{week}.csv", slower(gemms(12), 1 + week / 1000)) for week in (2, 3)]
    warehouse.ingest(*weeks, job(tmp_path / "job.json", [add(64), add(4096)]), jobs=1)
    with warehouse._context.database.writing() as connection:
        connection.execute("update _store.measurements set time_us = ? where position = 0", [time_us])
    report = warehouse.fit(jobs=1)
    assert report.filter(op="gemm")["mape"].item() < 10
    assert report["mape"].is_finite().all()
