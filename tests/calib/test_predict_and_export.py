import inspect
import json
import math
import pickle

import numpy as np
import polars as pl
import pytest

import calib
from calib.calibrate.prediction.document import UPGRADES, decode_model
from calib.warehouse.shapes import DIMENSIONS
from tests.calibrate.costs.machines import collectives, gemm_us, gemms

SHAPE = {"op": "gemm", "device": "h100", "dtype": "bf16", "m": 4096, "n": 4096, "k": 4096}
OPTIONS = [part for name, value in SHAPE.items() for part in (f"--{name}", value)]
ANSWER = ["predicted_us", "low_us", "high_us", "extrapolated", "basis"]


@pytest.fixture(scope="module")
def warehouse(tmp_path_factory):
    folder = tmp_path_factory.mktemp("predicting")
    (folder / "calib.toml").write_text("[devices.mine]\npeak_tflops = { bf16 = 100 }\nmemory_gb_per_s = 1000\n")
    pl.concat([gemms(700, noise=0.01), collectives()], how="diagonal_relaxed").write_csv(folder / "ops.csv")
    opened = calib.open(folder / "calib.duckdb")
    opened.ingest(folder / "ops.csv", jobs=1)
    opened.fit(jobs=1)
    opened.export(folder / "models.json")
    return opened


@pytest.fixture
def export(warehouse):
    return warehouse.path.with_name("models.json")


def test_one_shape_is_predicted_from_options(warehouse, cli):
    [row] = cli("predict", "--db", warehouse.path, *OPTIONS, "--format", "json").rows
    assert row["low_us"] < gemm_us(4096, 4096, 4096) < row["high_us"] < 1.1 * row["low_us"]
    assert "[1] gemm bf16 on h100_sxm" in cli("predict", "--db", warehouse.path, *OPTIONS).out


def test_options_fill_the_gaps_of_a_table(warehouse, cli, tmp_path):
    (tmp_path / "shapes.csv").write_text("layer,op,m,n,k,device\nup,gemm,4096,4096,4096,\ndown,gemm,64,64,64,tpu\n")
    done = cli("predict", "--db", warehouse.path, "--table", "shapes.csv", *OPTIONS[2:6], "--format", "json")
    assert [(row["layer"], row["predicted_us"]) for row in done.rows] == [
        ("up", warehouse.predict(**SHAPE)["predicted_us"][0]),
        ("down", None),
    ]
    assert "no prediction for 1 of 2 rows" in done.err


def test_predict_needs_a_table_or_a_shape(warehouse, cli):
    assert cli("predict", "--db", warehouse.path).status == 2
    with pytest.raises(calib.CalibError, match="'tokens' is not a column"):
        warehouse.predict(**SHAPE, tokens=5)


def test_an_export_predicts_exactly_as_the_warehouse_does(warehouse, export, tmp_path):
    devices = [gemms(20, seed=5, device=device) for device in ("h100_sxm", "b200_sxm", "mine")]
    shapes = pl.concat([*devices, collectives("all_gather")], how="diagonal_relaxed").drop("time_us")
    expected, models = warehouse.predict(shapes), calib.load_models(export)
    assert expected["predicted_us"].null_count() == 0
    assert models.predict(shapes).equals(expected)
    shapes.write_parquet(tmp_path / "shapes.parquet")
    assert models.predict(tmp_path / "shapes.parquet").select(ANSWER).equals(expected.select(ANSWER))


def test_a_simulator_asks_for_one_shape_at_a_time(warehouse, export):
    models = pickle.loads(pickle.dumps(calib.load_models(export)))
    assert models.cost(**SHAPE).predicted_us == warehouse.predict(**SHAPE)["predicted_us"][0]
    assert sorted(models.series["op"]) == ["all_reduce", "gemm"]
    with pytest.raises(calib.CalibError, match="gemm needs k"):
        models.cost(**SHAPE | {"k": None})


def test_every_dimension_is_in_the_signature_of_cost():
    assert DIMENSIONS.keys() <= inspect.signature(calib.Models.cost).parameters.keys()


@pytest.mark.parametrize(
    "shape",
    [
        SHAPE | {"m": 77, "batch": 3, "timing": "kernel", "variant": "tn bias"},
        SHAPE | {"device": "B200", "dtype": "torch.float16", "m": "4096", "n": 4096.0},
        SHAPE | {"m": np.float32(123_456_792)},
        {"op": "AllReduce", "device": "h100", "dtype": "bf16", "bytes": 10**6, "ranks": 16, "nodes": 2},
    ],
    ids=["a traced call", "borrowed, and spelt otherwise", "a narrow float", "across nodes"],
)
def test_one_shape_costs_what_it_does_in_a_table(export, shape):
    models = calib.load_models(export)
    assert models.cost(**shape) == calib.Cost(*models.predict(pl.DataFrame([shape])).select(ANSWER).row(0))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"m": 0}, "m must be a whole"),
        ({"m": 10**400}, "m must be a whole"),
        ({"tokens": 5}, "'tokens' is not a"),
        ({"op": None}, "its op, device"),
        ({"operator": (8,)}, "one plain value"),
    ],
)
def test_a_wrong_shape_has_no_cost(export, change, message):
    with pytest.raises(calib.CalibError, match=message):
        calib.load_models(export).cost(**SHAPE | change)


def first_model(document):
    return document["models"][0]["model"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda document: document.update(format_version=99), "newer calib"),
        (lambda document: document.pop("format"), "not a file of calib's models"),
        (lambda document: document.pop("models"), "damaged"),
        (lambda document: first_model(document)["time_us"].pop(), "time_us"),
        (lambda document: first_model(document)["shapes"]["ranks"].pop(), "shapes"),
        (lambda document: first_model(document)["shapes"]["ranks"].__setitem__(0, "eight"), "shapes"),
        (lambda document: first_model(document)["coefficients"].popitem(), "coefficients"),
        (lambda document: first_model(document)["covariance"].pop(), "covariance"),
        (lambda document: first_model(document)["lengths"].popitem(), "lengths"),
        (lambda document: first_model(document).update(rates={}), "rates"),
        (lambda document: first_model(document).update(noise=-1), "noise"),
    ],
)
def test_a_newer_or_damaged_export_is_refused(export, tmp_path, damage, message):
    document = json.loads(export.read_text())
    damage(document)
    (tmp_path / "bad.json").write_text(json.dumps(document))
    with pytest.raises(calib.InputError, match=rf"bad\.json: .*{message}"):
        calib.load_models(tmp_path / "bad.json")


def test_models_of_an_earlier_format_are_upgraded_wherever_they_are_kept(warehouse, export, monkeypatch):
    def double_the_reach(model):
        model["reach"] *= 2

    def width(models):
        return math.log(models.predict(**SHAPE).select(pl.col("high_us") / pl.col("low_us")).item())

    before = width(warehouse)
    monkeypatch.setattr("calib.calibrate.prediction.document.UPGRADES", [*UPGRADES, double_the_reach])
    assert [width(warehouse), width(calib.load_models(export))] == pytest.approx([2 * before] * 2)


def test_stored_models_of_a_newer_format_are_refused(warehouse):
    stored = json.loads(warehouse.sql("select document from _store.models")["document"][0])
    with pytest.raises(calib.InputError, match="newer calib"):
        decode_model(json.dumps(stored | {"format_version": stored["format_version"] + 1}))


def test_a_cut_or_missing_export_is_refused(export, tmp_path):
    (tmp_path / "cut.json").write_bytes(export.read_bytes()[:-99])
    for name, message in (("cut.json", "damaged"), ("absent.json", "No such file")):
        with pytest.raises(calib.InputError, match=message):
            calib.load_models(tmp_path / name)


def test_an_export_that_windows_saved_again_still_loads(export, tmp_path):
    (tmp_path / "saved.json").write_text(json.dumps(json.loads(export.read_text()), sort_keys=True), encoding="utf-16")
    assert calib.load_models(tmp_path / "saved.json").cost(**SHAPE) == calib.load_models(export).cost(**SHAPE)


def test_an_export_never_overwrites_the_warehouse(warehouse):
    with pytest.raises(calib.CalibError, match="that is the warehouse"):
        warehouse.export(warehouse.path)
