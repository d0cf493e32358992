import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest

import calib
from calib.calibrate.fitting import assessment, groups
from calib.commands.calibration import results
from tests.calibrate.costs.machines import collectives, gemms, slower

RUNS = "gpu,n_gpus,n_layers,d_model,n_heads,vocab_size,seq_len,micro_batch,global_batch,step_time_s\n" + "".join(
    f"h100,8,{layers},2048,16,50304,2048,4,32,{0.02 + layers * 0.008}\n" for layers in (8, 12, 16, 24)
)


def ingested(folder, tables, **options):
    for name, table in tables.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        table.write_csv(folder / name)
    warehouse = calib.open(folder / "calib.duckdb")
    warehouse.ingest([folder / name for name in tables], jobs=1, **options)
    return warehouse


def count(warehouse, table):
    return warehouse.sql(f"select count(*) from {table}").item()


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """Thirty-three series, of which thirty have two shapes, each measured twice."""
    pair = pl.concat([gemms(2), slower(gemms(2), 1.1)])
    small = pl.concat(pair.with_columns(cluster=pl.lit(f"a-rather-long-cluster-name-{i}")) for i in range(30))
    tables = {
        "gemm.csv": gemms(60, noise=0.05),
        "nccl.csv": pl.concat([collectives(), collectives("all_gather")]),
        "small.csv": small,
    }
    warehouse = ingested(tmp_path_factory.mktemp("fitted"), tables)
    warehouse.fit(jobs=1)
    return warehouse


def test_a_report_gives_held_out_errors_with_intervals_beside_a_linear_baseline(fitted):
    row = fitted.report(op="gemm").row(0, named=True)
    assert (row["op"], row["device"], row["shapes"], row["held_out_shapes"]) == ("gemm", "h100_sxm", 60, 60)
    assert row["mape_low"] < 4 < row["mape_high"] < row["linear_mape"]  # the mean size of 5% noise is 4%
    assert row["median_error_low"] < row["median_error"] < row["median_error_high"] < row["p90_error"]


def test_a_series_with_too_few_shapes_says_so_and_shows_its_noise(fitted):
    row = fitted.report(cluster="a-rather-long-cluster-name-3").row(0, named=True)
    assert (row["shapes"], row["calls"], row["mape"]) == (2, 4, None)
    assert "too few shapes" in row["note"]
    assert 3 < row["noise"] < 8


def test_the_table_fits_100_columns_and_counts_the_rows_that_it_leaves_out(fitted, cli):
    done = cli("report", "--db", fitted.path)
    assert max(map(len, done.out.splitlines())) <= 100
    assert done.out.count("h100_sxm") == 25
    assert all(op in done.out for op in ("all_gather", "all_reduce", "too few shapes"))
    assert "8 more" in done.err
    assert cli("report", "--db", fitted.path, "--all").out.count("h100_sxm") == 33
    assert len(cli("report", "--db", fitted.path, "--format", "json").rows) == 33


def test_a_report_is_filtered_by_any_spelling(fitted, cli):
    assert fitted.report(op="AllReduce", device="NVIDIA H100 80GB HBM3", dtype="half")["op"].to_list() == ["all_reduce"]
    assert "There are: h100_sxm" in cli("report", "--db", fitted.path, "--device", "b200").err


def test_the_worst_shapes_and_the_parameters_are_shown(fitted, cli):
    worst = fitted.report(worst=True, op="gemm")
    assert worst["error"].abs().is_sorted(descending=True)
    assert worst["path"].str.ends_with("gemm.csv").to_list() == [True] * 5
    assert "m=" in cli("report", "--worst", "--db", fitted.path).out
    assert "(82%)" in cli("parameters", "--db", fitted.path, "--op", "all_reduce").out  # 370 of 450 GB/s
    assert "two generations" in cli("report", "--generations", "--db", fitted.path).err


def test_a_report_imports_nothing_heavy(fitted):
    script = (
        "import sys; import calib; calib.open(sys.argv[1]).report();"
        "sys.exit(len({'scipy', 'statsmodels', 'calib.calibrate.models'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", script, fitted.path], check=False).returncode == 0


def test_only_what_changed_is_refitted_and_past_calibrations_stay(tmp_path, monkeypatch):
    warehouse = ingested(tmp_path, {"gemm.csv": gemms(12, noise=0.05)})
    first = warehouse.fit()
    fits, fit_groups = [], assessment.fit_groups
    monkeypatch.setattr("calib.commands.fit.fit_groups", lambda batch: fits.extend(batch) or fit_groups(batch))
    assert warehouse.fit().equals(first)
    assert (count(warehouse, "calibrations"), fits) == (1, [])

    assert len(ingested(tmp_path, {"nccl.csv": collectives()}).fit()) == 2
    assert [group.shapes["op"][0] for group in fits] == ["all_reduce"]
    assert (count(warehouse, "_store.models"), count(warehouse, "accuracy")) == (2, 3)
    assert warehouse.report(calibration=1).equals(first)

    assert warehouse.fit(seed=7).filter(op="gemm")["mape"][0] != first["mape"][0]
    recorded = warehouse.sql("select seed, calib_version, source_ids from calibrations order by calibration_id")
    assert recorded.rows() == [(seed, calib.__version__, ids) for seed, ids in ((0, [1]), (0, [1, 2]), (7, [1, 2]))]
    with pytest.raises(calib.CalibError, match=r"no calibration 9\. They run from 1 to 3"):
        warehouse.report(calibration=9)


def test_neither_the_order_of_ingestion_nor_the_workers_change_the_result(tmp_path, monkeypatch):
    tables = {"a.csv": gemms(15, noise=0.05), "b.csv": gemms(15, seed=1, noise=0.05), "c.csv": collectives()}
    together = ingested(tmp_path / "one", tables, measured_at="2026-03-02")
    for name in reversed(tables):
        apart = ingested(tmp_path / "two", {name: tables[name]}, measured_at="2026-03-02")
    expected = together.fit(jobs=1)
    monkeypatch.setattr(groups, "WORKER_START_S", 0)
    monkeypatch.setattr(groups, "BATCH_S", 1e-9)
    assert apart.fit(jobs=2).equals(expected)
    for warehouse in (together, apart):
        warehouse.export(warehouse.path.with_name("models.json"))
    assert (tmp_path / "one/models.json").read_bytes() == (tmp_path / "two/models.json").read_bytes()


def test_two_fits_at_once_both_succeed_and_store_one_calibration(tmp_path, monkeypatch):
    from threading import Barrier

    warehouse = ingested(tmp_path, {"gemm.csv": gemms(8)})
    both_fitting, fit_groups = Barrier(2, timeout=60), assessment.fit_groups
    monkeypatch.setattr("calib.commands.fit.fit_groups", lambda batch: (both_fitting.wait(), fit_groups(batch))[1])
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: calib.open(warehouse.path).fit(), range(2))
    assert first.equals(second)
    assert (count(warehouse, "calibrations"), count(warehouse, "_store.models")) == (1, 1)


def test_a_fit_that_fails_to_store_leaves_nothing(tmp_path, monkeypatch):
    warehouse = ingested(tmp_path, {"gemm.csv": gemms(3)})
    monkeypatch.setattr("calib.warehouse.store.calibrations.store", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        warehouse.fit()
    assert count(warehouse, "_store.models") == 0


def test_runs_alone_can_be_fitted_and_exported(tmp_path, cli):
    (tmp_path / "runs.csv").write_text(RUNS)
    cli("ingest", "runs.csv", "--jobs", 1)
    assert [row["op"] for row in cli("fit", "--format", "json").rows] == ["training_step"]
    assert cli("export", "models.json").status == 0
    assert len(json.loads((tmp_path / "models.json").read_text())["corrections"]) == 1


def test_sources_with_nothing_usable_give_an_empty_calibration_and_a_warning(tmp_path, cli):
    warehouse = ingested(tmp_path, {"runs.csv": pl.read_csv(RUNS.encode()).drop("gpu")})
    done = cli("fit")
    assert (done.status, done.out, "nothing to fit" in done.err, "no gpu" in done.err) == (0, "", True, True)
    warehouse.export(tmp_path / "models.json")
    assert calib.load_models(tmp_path / "models.json").series.is_empty()


def test_without_a_calibration_or_anything_to_fit_the_next_step_is_named(tmp_path, cli):
    warehouse = ingested(tmp_path, {"gemm.csv": gemms(3)})
    for command in (["report"], ["parameters"], ["export", "x.json"], ["predict", "--table", "gemm.csv"]):
        done = cli(*command)
        assert (done.status, "Run `calib fit` first" in done.err) == (1, True)
    warehouse.forget(1)
    done = cli("fit")
    assert (done.status, "nothing to fit" in done.err) == (1, True)


@pytest.mark.parametrize(
    ("folders", "factor", "warns"),
    [(("east", "west"), 1.3, True), (("east", "west"), 1.05, False), (("2026-W02", "2026-W03"), 1.3, False)],
    ids=["two sites", "close enough", "drift"],
)
def test_sources_that_disagree_are_named(tmp_path, cli, folders, factor, warns):
    shapes = collectives(ranks=(8,))
    ingested(tmp_path, {f"{folders[0]}/a.csv": shapes, f"{folders[1]}/a.csv": slower(shapes, factor)})
    message = cli("fit").err
    assert all(part in message for part in (*folders, "30%", "--cluster")) if warns else "warning" not in message


def test_sources_whose_differences_cancel_over_all_sizes_are_named(tmp_path, cli):
    shapes = collectives(ranks=(8,), octaves=range(10, 28))
    tilted = slower(shapes, pl.Series([2.5] * 6 + [1.0] * 6 + [0.4] * 6))
    ingested(tmp_path, {"east/a.csv": shapes, "west/a.csv": tilted})
    assert "2.5 times over a range of sizes" in cli("fit").err


def test_a_collective_with_many_shapes_gets_a_model_of_its_own(tmp_path):
    many = collectives(ranks=range(2, 9), octaves=range(10, 26))
    warehouse = ingested(tmp_path, {"nccl.csv": pl.concat([many, collectives("reduce"), collectives("broadcast")])})
    assert len(warehouse.fit()) == 3
    assert count(warehouse, "_store.models") == 2


def test_training_sized_collectives_of_a_real_log_are_within_their_targets(tmp_path, corpus):
    warehouse = calib.open(tmp_path / "calib.duckdb")
    warehouse.ingest(corpus / "nccl/a100-sxm-abhivijay96", jobs=1)
    warehouse.fit(jobs=1)
    shapes = results(warehouse._context, "held_out", None).filter(pl.col("bytes").is_between(2**20, 150 * 2**20))
    errors = dict(shapes.group_by("op").agg(100 * (pl.col("predicted_us") / pl.col("time_us") - 1).abs().mean()).rows())
    assert errors["all_gather"] <= 4.5
    assert errors["all_reduce"] <= 5
